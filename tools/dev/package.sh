# shellcheck shell=bash
#> package [--arch=arm64] [BAZEL_FLAG...] [deb] [rpm] [tarball] [wheel] [image] [chart] [symbols]
#>     Writes those packages, or all of them, to out/dist with their checksums, and prints their
#>     paths. Those for arm64 go to out/arm64/dist. --copt=-g adds source lines and variables
#>     to the debug symbols.
flags=()
kinds=()
for argument; do
  case $argument in
    -*) flags+=("$argument") ;;
    deb | rpm | tarball | wheel | image | chart | symbols) kinds+=("$argument") ;;
    *) die "no package '$argument': choose deb, rpm, tarball, wheel, image, chart or symbols" ;;
  esac
done

architecture=$(dpkg --print-architecture)
sysroot=/
if [[ " $* " == *" --arch=arm64 "* ]]; then
  architecture=arm64
  sysroot=$(tools/arm64.sh)
  OUT=${RDMAREG_OUT:-out/arm64}
fi

need package
products=$(mktemp -d)
trap 'rm -rf "$products"' EXIT
OUT=$products build_tree products "${flags[@]}"
"$PYTHON" deploy/packaging/main.py --products="$products" --dist="$OUT/dist" \
  --architecture="$architecture" --sysroot="$sysroot" "${kinds[@]}"
