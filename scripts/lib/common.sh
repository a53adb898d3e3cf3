# shellcheck shell=bash
# Where things are, and how the scripts talk. Every script sources this first.

# shellcheck disable=SC2034 # read by the scripts that source this file
{
  root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
  cache=${XDG_CACHE_HOME:-$HOME/.cache}/rdma-rpc
}

# Debian keeps depmod and mkfs off an ordinary user's PATH, though they need no privilege.
PATH=$PATH:/usr/sbin:/sbin

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

# A script whose status 1 means something else sets failure_status.
die() {
  say "$@"
  exit "${failure_status:-1}"
}

usage_error() {
  say "$* (see $0 --help)"
  exit 2
}

# The help text is the comment under the calling script's first line.
print_help() { awk 'NR > 1 { if (!sub(/^# ?/, "")) exit; print }' "$0"; }

# need_value "$@": the option in $1 must be followed by something.
need_value() { [[ $# -ge 2 && $2 != -- ]] || usage_error "$1 needs a value"; }

# need_number OPTION VALUE MIN MAX
need_number() {
  if [[ ! $2 =~ ^[1-9][0-9]{0,8}$ ]] || (($2 < $3 || $2 > $4)); then
    usage_error "$1 takes a whole number from $3 to $4, not '$2'"
  fi
}

need_driver() { [[ $1 == rxe || $1 == siw ]] || usage_error "--driver takes rxe or siw, not '$1'"; }

# build_once DIR FUNCTION [ARG...]: unless DIR exists, runs FUNCTION in an empty folder, and moves
# the `out` folder that it fills to DIR. Concurrent callers wait, and none sees half a result.
build_once() {
  local result=$1
  shift
  [[ ! -d $result ]] || return 0
  mkdir -p "${result%/*}" || die "cannot write to ${result%/*}; set XDG_CACHE_HOME"
  (
    flock 9
    [[ ! -d $result ]] || exit 0
    rm -rf "$result.work"
    mkdir -p "$result.work/out"
    trap 'rm -rf "$result.work"; [[ -d $result ]] || die "could not build $result"' EXIT
    cd "$result.work" || exit
    "$@"
    mv out "$result"
  ) 9>"$result.lock"
}

# A short name for the contents of some files, for cache keys.
fingerprint() { cat "$@" | sha256sum | cut -c1-12; }
