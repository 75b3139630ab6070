# shellcheck shell=bash
# What the commands of ./dev share. The working directory is the checkout.

# Debian's Python, which sees Debian's modules. The first on PATH may be another.
PYTHON=/usr/bin/python3
OUT=${RDMAREG_OUT:-out}
export CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/rdmareg

say() { echo "dev: $*" >&2; }

die() {
  say "$@"
  exit 1
}

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=600 "$@" \
    </dev/null >&2
}

# need GROUP...: installs what is missing of those groups of tools/packages.txt.
need() {
  local missing
  command -v dpkg-query >/dev/null || return 0 # Not Debian: the packages are up to the user.
  mapfile -t missing < <(
    comm -23 \
      <(awk -v groups=" $* " 'index(groups, " " $1 " ") { for (i = 2; i <= NF; i++) print $i }' \
        tools/packages.txt | sort -u) \
      <(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u)
  )
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  apt_get update || say "could not refresh the package lists; trying those that are here"
  apt_get install --no-install-recommends "${missing[@]}" ||
    die "could not install: ${missing[*]}"
}

# build_tree NAME [BAZEL_FLAG...]: builds the `tree` //:NAME and copies it into $OUT.
build_tree() {
  local name=$1
  shift
  need build
  bazel build --show_result=0 --ui_event_filters=-info "$@" "//:$name" </dev/null >&2
  "$PYTHON" tools/copy_tree.py "bazel-bin/$name.json" "$OUT"
}
