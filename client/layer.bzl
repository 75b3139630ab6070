"""One layer of the client library: a folder, a target, and who may depend on it."""

load("//tools:cc.bzl", "library")

# From the bottom up. A layer is visible only to those after it, and to the tests.
_LAYERS = ["support", "wire", "gpu", "memory", "cache", "session", "transfer", "names", "peer", "abi"]

def layer(name, visibility = [], **kwargs):
    above = _LAYERS[_LAYERS.index(name) + 1:]
    library(
        name = name,
        srcs = native.glob(["*.cc"]),
        hdrs = native.glob(["*.h"]),
        copts = ["-ffunction-sections", "-fvisibility=hidden"],
        visibility = visibility + ["//client/%s:__pkg__" % layer for layer in above] + ["//tests:__subpackages__"],
        **kwargs
    )
