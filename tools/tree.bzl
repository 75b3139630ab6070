"""Describes a folder of build outputs, which copy_tree.py then fills."""

def _place(target, destination):
    files = target[DefaultInfo].files.to_list()
    if not destination.endswith("/"):
        if len(files) != 1:
            fail("%s is several files: end %r with a slash" % (target.label, destination))
        return {destination: files[0]}
    folder, _, prefix = destination.partition(" from ")
    if not prefix:
        return {folder + file.basename: file for file in files}
    return {folder + file.short_path[len(prefix):]: file for file in files}

def _tree(ctx):
    placed = {}
    for target, destination in ctx.attr.files.items():
        placed.update(_place(target, destination))
    manifest = ctx.actions.declare_file(ctx.label.name + ".json")
    ctx.actions.write(manifest, json.encode({
        "files": {path: file.path for path, file in placed.items()},
        "links": ctx.attr.links,
    }))
    return [DefaultInfo(files = depset([manifest] + placed.values()))]

tree = rule(
    implementation = _tree,
    attrs = {
        "files": attr.label_keyed_string_dict(
            allow_files = True,
            doc = """Where each target goes: "a/name" for its one file, "a/" for its files by their
            base names, or "a/ from b/" for its files by their paths below b/.""",
        ),
        "links": attr.string_dict(doc = "Symbolic links: their paths, and what they point to."),
    },
)
