#!/bin/sh
# Unpacks Debian's arm64 builds of the named packages, and of all that they depend on, into a folder.
# Usage: arm-sysroot.sh FOLDER PACKAGE...
# apt works on lists of its own in that folder, so this needs no root and installs nothing on the machine.
set -eu

mkdir -p "$1"
root=$(cd "$1" && pwd)
shift
[ "$(cat "$root/packages" 2>/dev/null)" != "$*" ] || exit 0

state=$root/apt
mkdir -p "$state/lists/partial" "$state/archives/partial"
: >"$state/status"
apt_for_arm() {
  apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)" \
    -o Dir::State="$state" -o Dir::State::status="$state/status" -o Dir::Cache="$state" -o Debug::NoLocking=true "$@"
}
echo "Unpacking arm64 libraries into $root"
apt_for_arm update
apt_for_arm install --download-only --no-install-recommends "$@"
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[ -e "$root/lib" ] || ln -s usr/lib "$root/lib"
rm -r "$state"

# An absolute link would lead to this machine's own files.
find "$root" -type l -lname '/*' | while read -r link; do ln -sfnr "$root$(readlink "$link")" "$link"; done
echo "$*" >"$root/packages"
