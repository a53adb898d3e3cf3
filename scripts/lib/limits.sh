# shellcheck shell=bash
# The tests that give input past a stated limit, each alone under a cap on memory and time: the module
# `extremes`, and those whose names begin with limit_. Many announce 4 GiB, so a side that allocated
# before it checked would fail here.

limits_memory_mib=512 limits_seconds=15

# capped FOLDER BINARY TEST: the cap counts all private memory that is mapped, touched or not.
capped() {
  env --chdir "$1" prlimit --core=0 --data=$((limits_memory_mib << 20)) timeout "$limits_seconds" "$2" --exact "$3" 2>&1
}

# tests_named TEXT: prints "FOLDER<tab>BINARY<tab>TEST" for each that needs no device.
tests_named() {
  local folder binary
  while IFS=$'\t' read -r folder binary; do
    comm -23 <("$binary" --list "$1" | sort) <("$binary" --list --ignored "$1" | sort) |
      sed -n "s|^\(.*\): test$|$folder\t$binary\t\1|p"
  done <<<"$binaries"
}

check_limits() {
  local binaries name found folder binary test output ran=0 failed=()
  need_rust
  need_packages jq
  binaries=$(list_test_binaries --workspace) || exit
  for name in ::limit_ extremes::; do
    found=$(tests_named "$name")
    [[ $found ]] || die "no test's name contains '$name'"
    while IFS=$'\t' read -r folder binary test; do
      ran=$((ran + 1))
      output=$(capped "$folder" "$binary" "$test" </dev/null) || { echo "$output" >&2 && failed+=("$test"); }
    done <<<"$found"
  done
  ((${#failed[@]} == 0)) || die "failed under the cap: ${failed[*]}"

  IFS=$'\t' read -r folder binary test < <(tests_named an_arena_may_be_larger_than_4_gib)
  [[ $(capped "$folder" "$binary" "$test") == *'memory allocation of'* ]] || die "the cap let $test map 5 GiB"
  say "$ran tests passed, each within $limits_memory_mib MiB and $limits_seconds s"
}
