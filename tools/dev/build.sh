# shellcheck shell=bash
#> build [BAZEL_FLAG...]
#>     Fills out/{bin,lib,include,python}, and out/test with the tests' helper programs.
#>     RDMAREG_OUT names another folder.
build_tree out "$@"
