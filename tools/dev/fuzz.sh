# shellcheck shell=bash
#> fuzz [SECONDS [NAME...]]
#>     Runs each fuzzer in tests/fuzz under ASan and UBSan, for 600 s unless told otherwise. Their
#>     corpora grow in out/fuzz, where an input that fails is kept too.
need build sanitize
seconds=${1:-600}
names=("${@:2}")
((${#names[@]})) || mapfile -t names < <(basename -s _fuzzer.cc tests/fuzz/*_fuzzer.cc)

bazel build --config=asan --show_result=0 "${names[@]/#///tests/fuzz:}" </dev/null >&2
runtime=$(clang -print-file-name="libclang_rt.asan-$(uname -m).so")
status=0
for name in "${names[@]}"; do
  corpus=out/fuzz/$name
  mkdir -p "$corpus"
  if LD_PRELOAD=$runtime "bazel-bin/tests/fuzz/$name" -max_total_time="$seconds" \
    -artifact_prefix="$corpus-" "$corpus" &>"$corpus.log"; then
    say "$name: $(tail -n 1 "$corpus.log")"
  else
    tail -n 60 "$corpus.log" >&2
    status=1
  fi
done
exit "$status"
