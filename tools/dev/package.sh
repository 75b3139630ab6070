# shellcheck shell=bash
#> package [deb] [wheel] [image]
#>     Writes the Debian package, the wheel and the container image to out/dist, and prints
#>     their paths.
declare -A builders=(
  [deb]=deploy/debian/build_deb.py
  [wheel]=deploy/python/build_wheel.py
  [image]=deploy/image/build_image.py
)
(($#)) || set -- deb wheel image
for kind; do [[ ${builders[$kind]-} ]] || die "no package '$kind': choose deb, wheel or image"; done

need package
products=$(mktemp -d)
trap 'rm -rf "$products"' EXIT
OUT=$products build_tree products
mkdir -p "$OUT/dist"
for kind; do "$PYTHON" "${builders[$kind]}" "$products" "$OUT/dist"; done
