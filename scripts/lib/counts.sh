# shellcheck shell=bash
# Costs that do not depend on timing, for the benchmarks and for the tests that guard them.

# count instructions|allocations|system-calls|brk COMMAND...: prints the total of a whole run. It fails,
# and prints nothing, if the run does.
count() {
  local log total
  log=$(mktemp)
  case $1 in
    instructions) valgrind --log-file="$log" --tool=callgrind --callgrind-out-file=/dev/null "${@:2}" ;;
    allocations) valgrind --log-file="$log" "${@:2}" ;;
    system-calls | brk)
      strace --follow-forks --trace="${1/system-calls/all}" --summary-only --summary-columns=name,calls --output="$log" "${@:2}"
      ;;
  esac >/dev/null && total=$(tr -d , <"$log" | sed -n 's/.*\(Collected :\|heap usage:\|^total\) *\([0-9]*\).*/\2/p')
  rm "$log"
  [[ ${total:-} ]] && echo "$total"
}

# count_in_slow_motion COMMAND...: its instructions, with its clock slowed about as much as valgrind slows
# it. Otherwise a long run would have more keepalives for each connection, which a native one does not.
count_in_slow_motion() {
  # shellcheck disable=SC2016 # for the inner shell
  faketime -f '+0 x0.02' bash -c 'source "$0" && count instructions "$@"' "${BASH_SOURCE[0]}" "$@"
}

# count_per_call WHAT ROUNDS CALLS COMMAND...: COMMAND's last argument, left off, is a number of rounds
# of CALLS calls. The difference between two lengths of run leaves out starting and stopping.
count_per_call() {
  local short long
  short=$(count "$1" "${@:4}" "$2") && long=$(count "$1" "${@:4}" $((6 * $2))) &&
    awk "BEGIN { printf \"%.3f\", ($long - $short) / (5 * $2) / $3 }"
}
