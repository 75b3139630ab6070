workspace(name = "rdmareg")

# Bazel downloads these by default. Supplying them locally keeps the build offline.
[local_repository(
    name = name,
    path = "third_party/bazel/" + folder,
) for name, folder in {
    "bazel_skylib": "skylib",
    "remote_coverage_tools": "coverage",
    "rules_cc": "rules_cc",
    "rules_java": "rules_java",
    "rules_python": "rules_python",
}.items()]
