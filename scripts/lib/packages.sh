# shellcheck shell=bash
# Debian packages: installing the missing ones, or unpacking some without installing them.

on_debian_12() {
  grep -qsx 'ID=debian' /etc/os-release && grep -qsx 'VERSION_ID="12"' /etc/os-release
}

package_installed() { [[ $(dpkg-query -W -f '${db:Status-Status}\n' "$1" 2>/dev/null) == installed* ]]; }

# need_packages NAME...
need_packages() {
  local package missing=() elevate=()
  for package; do package_installed "$package" || missing+=("$package"); done
  ((${#missing[@]})) || return 0

  if ! on_debian_12; then
    say "packages are installed only on Debian 12; going on as if you have the equivalents of: ${missing[*]}"
    return 0
  fi
  if ((EUID != 0)); then
    command -v sudo >/dev/null ||
      die "sudo is missing, so run this as root first: apt-get install ${missing[*]}"
    elevate=(sudo)
  fi
  say "installing with ${elevate[*]:+sudo }apt-get: ${missing[*]}"
  mkdir -p "${cache:?}"
  {
    # Two guests may start together, and apt-get does not wait for the lock on its lists.
    flock 7 &&
      "${elevate[@]}" apt-get -qq update &&
      "${elevate[@]}" env DEBIAN_FRONTEND=noninteractive apt-get -qq -o DPkg::Lock::Timeout=300 \
        install --no-install-recommends "${missing[@]}" >/dev/null
  } </dev/null 7>"$cache/apt.lock" || die "that failed; as root, run: apt-get install ${missing[*]}"
}

# private_apt TOOL ARG...: runs apt-get or apt-cache on package lists kept in the current folder.
# The system's lists may be stale or absent, and only root can refresh them.
private_apt() {
  local options=(-o "Dir::State::Lists=$PWD/apt/lists" -o "Dir::Cache=$PWD/apt"
    -o "APT::Sandbox::User=$(id -un)" -o Acquire::Languages=none -o Acquire::Retries=3)
  if [[ ! -d apt ]]; then
    mkdir -p apt/lists/partial apt/archives/partial
    apt-get -qq "${options[@]}" update >&2 || die "cannot fetch Debian's package lists"
  fi
  "$1" "${options[@]}" "${@:2}"
}

# unpack_packages DIR NAME...
unpack_packages() {
  local archive
  private_apt apt-get -qq download "${@:2}" >&2 || die "cannot download ${*:2}"
  for archive in ./*.deb; do
    dpkg-deb --extract "$archive" "$1"
    rm "$archive"
  done
}
