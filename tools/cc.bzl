"""C++ rules with the project's flags, which travel with a target into other workspaces."""

_COPTS = [
    "-std=c++20",
    "-Wall",
    "-Wextra",
    "-Wno-missing-field-initializers",
    "-Wno-unused-parameter",
]

def library(copts = [], **kwargs):
    native.cc_library(copts = _COPTS + copts, linkstatic = True, **kwargs)

def binary(copts = [], **kwargs):
    native.cc_binary(copts = _COPTS + copts, **kwargs)

def program(linkopts = [], **kwargs):
    """A program that we ship. It finds the libraries that come with it, wherever it is unpacked."""

    # Unlike RUNPATH, the older RPATH also serves for the libraries that those libraries need.
    search = "-Wl,--disable-new-dtags,-rpath,$$ORIGIN/../lib/rdmareg"
    binary(linkopts = [search, "-Wl,--gc-sections"] + linkopts, **kwargs)

def test(copts = [], deps = [], **kwargs):
    # GoogleTest's macros are slow to optimise, and the code under test is optimised already.
    native.cc_test(
        copts = _COPTS + ["-O0", "-U_FORTIFY_SOURCE"] + copts,
        deps = deps + ["//third_party:gtest"],
        **kwargs
    )
