# shellcheck shell=bash
#> lint [PATH...]
#>     Runs clang-format, clang-tidy, shellcheck, flake8 and mypy, on everything by default.
need build lint test

mapfile -t files < <(git ls-files --cached --others --exclude-standard -- "$@" | sort -u |
  while read -r file; do [[ ! -f $file ]] || echo "$file"; done)
((${#files[@]})) || die "no files under: $*"
failed=()

# check NAME PATTERN EXCEPT COMMAND...: runs COMMAND on the files that match, if any do.
check() {
  local chosen
  mapfile -t chosen < <(printf '%s\n' "${files[@]}" | grep -E "$2" | grep -vE "${3:-^$}")
  ((${#chosen[@]})) || return 0
  say "$1: ${#chosen[@]} files"
  "${@:4}" "${chosen[@]}" </dev/null || failed+=("$1")
}

tidy() {
  local rules='kind("cc_(library|binary|test) rule", //...)' quiet=--ui_event_filters=-info
  local targets sources unbuilt
  # Naming the targets takes in those tagged `manual` too.
  targets=$(bazel query "$quiet" --noshow_progress "$rules") || return
  sources=$(bazel query "$quiet" --noshow_progress "labels(srcs, $rules)") || return
  unbuilt=$(printf '%s\n' "$@" | grep -vxFf <(sed 's|^//:\?||; s|:|/|' <<<"$sources"))
  [[ -z $unbuilt ]] || say "clang-tidy cannot check what is in no Bazel target:"$'\n'"$unbuilt"
  # shellcheck disable=SC2086 # Labels have no spaces.
  bazel build "$quiet" --keep_going --show_result=0 --aspects=//tools:tidy.bzl%tidy \
    --output_groups="$(IFS=, && echo "$*")" $targets && [[ -z $unbuilt ]]
}

check clang-format '\.(c|cc|h|hpp)$' '' clang-format --dry-run --Werror
check shellcheck '^dev$|^tools/bazel$|^\.ci/run$|\.(sh|bash|postinst|prerm|postrm)$' '' \
  shellcheck -x
check flake8 '\.py$' '' "$PYTHON" -m flake8
check mypy '\.py$' '^tests/' "$PYTHON" -m mypy
check clang-tidy '\.(c|cc)$' '^tools/guest/rxe_dmabuf\.c$' tidy

((${#failed[@]} == 0)) || die "lint failed: ${failed[*]}"
say "lint passed"
