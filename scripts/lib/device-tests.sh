# shellcheck shell=bash
# Runs the tests that need an RDMA device: built on the host, run in one guest for each driver.

# list_test_binaries CARGO_ARG...: builds the tests, and prints "FOLDER<tab>BINARY" for each binary.
list_test_binaries() {
  cargo test --no-run --message-format json-render-diagnostics "$@" |
    jq --raw-output 'select(.executable and .profile.test)
      | (.manifest_path | rtrimstr("/Cargo.toml")) + "\t" + .executable' || die "the tests did not build"
}

# list_device_tests FILTER CARGO_ARG...: the same for those with an ignored test matching FILTER.
list_device_tests() {
  local filter=$1 binaries folder binary tests
  binaries=$(list_test_binaries "${@:2}") || exit
  [[ $binaries ]] || return 0
  while IFS=$'\t' read -r folder binary; do
    tests=$("$binary" --list --ignored "$filter" </dev/null) || die "cannot list the tests of $binary"
    [[ $tests != *': test'* ]] || printf '%s\t%s\n' "$folder" "$binary"
  done <<<"$binaries"
}

# run_device_tests "DEVICE..." SECONDS FILTER CARGO_ARG...: a DEVICE is a driver, or a card profile
# to impose on rxe.
run_device_tests() {
  local devices=$1 limit=$2 filter=$3 plan device choice name failed=() pass_on=()
  need_packages jq
  plan=$(list_device_tests "$filter" "${@:4}") || exit
  [[ $plan ]] || die "found no device test${filter:+ whose name contains \"$filter\"}"
  for name in RUST_BACKTRACE RUST_LOG RUST_TEST_NOCAPTURE; do
    [[ ! -v $name ]] || pass_on+=(--env "$name=${!name}")
  done
  for device in $devices; do
    say "device tests on $device"
    choice=--card
    [[ $device != @(rxe|siw) ]] || choice=--driver
    "${root:?}/scripts/lab" "$choice" "$device" --timeout "$limit" "${pass_on[@]}" -- \
      "$root/scripts/lib/guest-run-tests" "$plan" "$filter" || failed+=("$device")
  done
  ((${#failed[@]} == 0)) || die "device tests failed on: ${failed[*]}"
}
