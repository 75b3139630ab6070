#!/usr/bin/env bash
# Prints an Abseil library whose locks TSan can see, building it the first time. Through
# Debian's own build, TSan takes whatever an absl::Mutex guards for a race.
set -euo pipefail
# shellcheck source=tools/lib.sh
source tools/lib.sh

version=$(dpkg-query -W -f '${source:Version}' libabsl-dev)
soname=$(basename "$(readlink /usr/lib/*/libabsl_synchronization.so)")
folder=$CACHE/abseil-tsan-$version

if [[ ! -f $folder/$soname ]]; then
  say "building Abseil $version for TSan"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  cd "$work"
  mkdir -p lists/partial "$folder"
  # The host's sources, as source packages, with lists of their own.
  # shellcheck disable=SC2016
  apt-get indextargets --format 'deb-src $(REPO_URI) $(RELEASE) main' 'Origin: Debian' \
    'Created-By: Packages' | sort -u >sources.list
  apt=(apt-get -q -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
    -o "Dir::State::Lists=$work/lists" -o "Dir::Cache=$work" -o APT::Sandbox::User="$(id -un)")
  "${apt[@]}" update >&2
  "${apt[@]}" source "abseil=$version" >&2

  cd abseil-*/absl/synchronization
  clang++ -std=c++17 -O1 -g1 -DNDEBUG -fPIC -shared -fsanitize=thread "-Wl,-soname,$soname" \
    barrier.cc blocking_counter.cc mutex.cc notification.cc \
    internal/{create_thread_identity,per_thread_sem,waiter}.cc \
    -labsl_{base,graphcycles_internal,malloc_internal,raw_logging_internal,spinlock_wait} \
    -labsl_{stacktrace,symbolize,time} -o "$work/$soname"
  mv "$work/$soname" "$folder"
fi
echo "$folder/$soname"
