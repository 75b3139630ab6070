"""Generates code from one .proto file with the system's protoc."""

def _generate(name, src, imports, suffixes, flags, edit = ""):
    stem = src[:-len(".proto")]
    outs = [stem + suffix for suffix in suffixes]

    # Imports are written from the repository's root, which in another workspace is a subfolder.
    inside = "/{}/{}".format(native.package_name(), src)
    native.genrule(
        name = name,
        srcs = [src] + imports,
        outs = outs,
        cmd = """
            src=./$(location {src}); out=$(RULEDIR); out=$${{out%/{package}}}
            edited=$$(mktemp -d); trap 'rm -r $$edited' EXIT
            mkdir -p $$edited/{package}; sed '{edit}' $$src >$$edited{inside}
            protoc -I$$edited -I$${{src%{inside}}} {flags} $$edited{inside}
        """.format(
            src = src,
            package = native.package_name(),
            inside = inside,
            flags = flags,
            edit = edit,
        ),
    )
    return outs

def cpp_proto(name, src, imports = [], deps = [], **kwargs):
    """C++ messages. `imports` are the .proto files that `src` imports, `deps` their targets."""
    header, source = _generate(name + "_gen", src, imports, [".pb.h", ".pb.cc"], "--cpp_out=$$out")
    native.cc_library(
        name = name,
        srcs = [source],
        hdrs = [header],
        copts = ["-std=c++20", "-O1", "-w"],
        linkstatic = True,
        deps = deps + ["//third_party:protobuf"],
        **kwargs
    )

def grpc_proto(name, src, messages, imports = [], **kwargs):
    """C++ gRPC stubs and services. `messages` is the cpp_proto of the same file."""
    flags = "--grpc_out=$$out --plugin=protoc-gen-grpc=$$(command -v grpc_cpp_plugin)"
    header, source = _generate(name + "_gen", src, imports, [".grpc.pb.h", ".grpc.pb.cc"], flags)
    native.cc_library(
        name = name,
        srcs = [source],
        hdrs = [header],
        copts = ["-std=c++20", "-O0", "-U_FORTIFY_SOURCE", "-w"],
        linkstatic = True,
        deps = [messages, "//third_party:grpc"],
        **kwargs
    )

def c_proto(name, src, imports = [], deps = [], **kwargs):
    """protobuf-c messages, for the client library."""

    # The client needs no service stubs, and protobuf-c would name one `register`.
    edit = "/^service /,/^}/d"
    suffixes = [".pb-c.h", ".pb-c.c"]
    header, source = _generate(name + "_gen", src, imports, suffixes, "--c_out=$$out", edit)
    native.cc_library(
        name = name,
        srcs = [source],
        hdrs = [header],
        copts = ["-fvisibility=hidden", "-w"],
        linkstatic = True,
        deps = deps + ["//third_party:protobuf_c"],
        **kwargs
    )
