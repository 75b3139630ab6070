#!/usr/bin/env bash
# sysroot.sh ARCHITECTURE RELEASE FOLDER PACKAGE...: makes FOLDER, with those Debian packages
# unpacked in it and all that they depend on. A PACKAGE may be the absolute path of a .deb.
# It needs no root, and leaves the host's own packages and lists alone.
set -euo pipefail
architecture=$1 release=$2 folder=$3
shift 3

mkdir -p "$(dirname "$folder")"
work=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
cd "$work"
mkdir -p {lists,archives}/partial root/var/lib/dpkg/{info,updates}
touch status

# The host's mirrors, with their security updates.
# shellcheck disable=SC2016
apt-get indextargets --format 'deb $(REPO_URI) $(RELEASE) main' 'Origin: Debian' \
  'Created-By: Packages' | sed -E "s/ [a-z]+([a-z-]* main)$/ $release\1/" | sort -u >sources.list
apt=(apt-get -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=/dev/null
  -o "Dir::State=$work" -o "Dir::State::status=$work/status" -o "Dir::Cache=$work"
  -o "APT::Architecture=$architecture" -o "APT::Architectures=$architecture"
  -o Acquire::Languages=none -o APT::Sandbox::User="$(id -un)")
"${apt[@]}" update --error-on=any >&2
"${apt[@]}" install --download-only --no-install-recommends "$@" >&2
for package; do [[ $package != /*.deb ]] || cp "$package" archives; done

# No package's scripts can run here, so its records for dpkg-query are written by hand.
echo 1 >root/var/lib/dpkg/info/format
for package in archives/*.deb; do
  # shellcheck disable=SC2016
  name=$(dpkg-deb --show --showformat='${Package}:${Multi-Arch}' "$package" |
    sed "s/:same$/:$architecture/; t; s/:.*//")
  dpkg-deb --vextract "$package" root | sed 's|^\.||; s|/$||; /^$/d' \
    >"root/var/lib/dpkg/info/$name.list"
  { dpkg-deb --field "$package" && printf 'Status: install ok installed\n\n'; } \
    >>root/var/lib/dpkg/status
done
# An absolute link would lead out to the host's files.
find root -type l -lname '/*' | while read -r link; do
  ln -sfnr "root$(readlink "$link")" "$link"
done
mv -T root "$folder"
