# shellcheck shell=bash
# The tests that give input past a stated limit, each alone under a cap on memory and time. Many of
# them announce 4 GiB, so a side that allocated before it checked would fail here.

limits_memory_mib=512 limits_seconds=15

# Each is a part of some tests' names, after the limits that they pass.
limits_tests=(
  # max_message, max_metadata and max_attachment, from a user and from a peer
  the_largest_message_passes_and_a_larger_one_fails_alone
  metadata_travels_both_ways_at_any_size_up_to_the_limit
  one_that_is_refused_or_too_large_never_moves
  an_announced_size_over_a_limit_fails_only_its_call
  a_size_over_a_limit_is_refused_before_its_data
  compressed_requests_are_served_within_the_limit
  more_metadata_than_a_header_map_holds_is_an_error
  # The length of a path, and the size of a frame
  bad_calls_get_clear_errors_and_others_go_on
  each_failure_has_its_status_and_spares_the_connection
  an_oversized_frame_is_refused_and_the_connection_goes_on
  # Segments and offers
  too_many_segments_to_move_in_place_can_be_refused
  gathering_a_stream_past_its_limit_on_offers_is_an_error_that_names_it
  # Calls, connections, sessions and memory_budget
  a_greedy_connection_leaves_
  calls_are_limited_for_a_connection_and_in_all
  the_limit_on_waiting_calls_fails_only_new_ones
  a_filter_and_a_connection_limit_give_their_reasons
  a_server_that_allows_no_session_or_has_no_room_gives_the_usual_errors
  a_wait_for_memory_that_never_comes_free_ends_with_an_error
  a_thousand_clients_that_never_read_stay_within_the_ceiling
  too_little_locked_memory_is_explained_and_spares_existing_connections
  # Windows, credits, pings and the other rules of the wire
  each_offence_of_
  a_flood_of_pings_is_cut_off
  # The ranges of settings and options, and the command's input
  extremes::
  _out_of_range_
  wrong_usage_is_status_2_and_names_the_cause
  a_unary_request_comes_from_the_argument_or_from_stdin
)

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
  for name in "${limits_tests[@]}"; do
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
