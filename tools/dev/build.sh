# shellcheck shell=bash
#> build [--arch=arm64] [BAZEL_FLAG...]
#>     Fills out/{bin,lib,include,python}, and out/test with the tests' helper programs.
#>     RDMAREG_OUT names another folder. --arch=arm64 cross-compiles into out/arm64.
# shellcheck disable=SC2034 # build_tree reads it.
[[ " $* " != *" --arch=arm64 "* ]] || OUT=${RDMAREG_OUT:-out/arm64}
build_tree out "$@"
