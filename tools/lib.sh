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

bazel() { tools/bazel "$@"; }

as_root() {
  if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

apt_get() {
  as_root env DEBIAN_FRONTEND=noninteractive apt-get -q -y -o DPkg::Lock::Timeout=600 "$@" \
    </dev/null >&2
}

# packages_of GROUP...: lists those groups of tools/packages.txt.
packages_of() {
  awk -v groups=" $* " 'index(groups, " " $1 " ") { for (i = 2; i <= NF; i++) print $i }' \
    tools/packages.txt | sort -u
}

# ask_for WHY PACKAGE...: leaves it to the user to install them, and says so once for each.
ask_for() {
  local package new=()
  for package in "${@:2}"; do [[ " ${ASKED_FOR-} " == *" $package "* ]] || new+=("$package"); done
  ((${#new[@]})) || return 0
  export ASKED_FOR="${ASKED_FOR-} ${new[*]}"
  say "$1, so it is up to you to install what these Debian 12 packages provide:"
  fold -s -w 96 <<<"${new[*]}" | sed 's/^/  /' >&2
  say "going on, in case you have. The packages from ./dev package need none of this."
}

# need GROUP...: installs what is missing of those groups of tools/packages.txt.
need() {
  local missing
  mapfile -t missing < <(packages_of "$@")
  if ! command -v apt-get >/dev/null; then
    ask_for "this distribution has no apt" "${missing[@]}"
    return
  fi
  mapfile -t missing < <(comm -23 <(printf '%s\n' "${missing[@]}") \
    <(dpkg-query -W -f '${db:Status-Status} ${Package}\n' | sed -n 's/^installed //p' | sort -u))
  ((${#missing[@]})) || return 0
  say "installing ${missing[*]}"
  apt_get update || say "could not refresh the package lists; trying those that are here"
  apt_get install --no-install-recommends "${missing[@]}" && return
  ! grep -qsx VERSION_CODENAME=bookworm /etc/os-release || die "could not install: ${missing[*]}"
  ask_for "apt failed, and this is not Debian 12" "${missing[@]}"
}

# build_tree NAME [--arch=arm64] [BAZEL_FLAG...]: builds the `tree` //:NAME and copies it into $OUT.
build_tree() {
  local name=$1 flag flags=() toolchain
  need build
  for flag in "${@:2}"; do
    case $flag in
      --arch=arm64)
        need arm64
        toolchain=$(tools/arm64.sh)/toolchain
        flags+=(--platform_suffix=arm64 "--repo_env=CC=$toolchain/clang"
          "--action_env=PATH=$toolchain:/bin:/usr/bin")
        ;;
      --arch*) die "the only other architecture is --arch=arm64" ;;
      *) flags+=("$flag") ;;
    esac
  done
  bazel build --show_result=0 --ui_event_filters=-info "${flags[@]}" "//:$name" </dev/null >&2
  "$PYTHON" tools/copy_tree.py "bazel-bin/$name.json" "$OUT"
}
