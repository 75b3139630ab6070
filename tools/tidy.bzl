"""An aspect that runs clang-tidy, so that Bazel caches the verdict on each source file.

Each file has an output group of its own, named by its path, so that any subset can be asked for.
"""

def _flags(ctx, compilation):
    flags = [flag for flag in ctx.rule.attr.copts if flag.startswith(("-std", "-D", "-U", "-I"))]
    flags += ["-D" + name for name in compilation.defines.to_list() + ctx.rule.attr.local_defines]
    for option, folders in [
        ("-iquote", compilation.quote_includes),
        ("-I", compilation.includes),
        ("-isystem", compilation.system_includes),
    ]:
        flags += [option + folder for folder in folders.to_list()]
    return flags

def _tidy(target, ctx):
    if ctx.rule.kind not in ("cc_library", "cc_binary", "cc_test"):
        return []
    compilation = target[CcInfo].compilation_context
    groups = {}
    for source in ctx.rule.files.srcs:
        if not source.is_source or source.extension not in ("c", "cc"):
            continue
        verdict = ctx.actions.declare_file("{}.tidy/{}".format(ctx.label.name, source.path))
        ctx.actions.run_shell(
            inputs = depset([source, ctx.file._config], transitive = [compilation.headers]),
            outputs = [verdict],
            command = """out=$1; shift
                clang-tidy --quiet "$@" >"$out" 2>&1 || { grep -v ' generated.$' "$out"; exit 1; }""",
            arguments = [verdict.path, "--config-file=" + ctx.file._config.path, source.path, "--"] +
                        _flags(ctx, compilation),
            use_default_shell_env = True,
            mnemonic = "ClangTidy",
            progress_message = "Linting " + source.path,
        )
        groups[source.path] = [verdict]
    return [OutputGroupInfo(**groups)]

tidy = aspect(
    implementation = _tidy,
    attrs = {"_config": attr.label(default = "//:.clang-tidy", allow_single_file = True)},
)
