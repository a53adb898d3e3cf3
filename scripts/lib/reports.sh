# shellcheck shell=bash
# Reads the lines of NAME=NUMBER that a probe process leaves in a log of two-guests.sh.

# Keeps the whole reports: a log also has complaints, and its last line may be half written.
only_reports() { grep ' lock_limit_kib=' || true; }

# figure PROCESS NAME: its latest value, or -1 before the first report.
figure() {
  local line
  line=" $(tail -n 20 "${lab:?}/$1.log" | only_reports | tail -n 1)"
  if [[ $line =~ \ $2=([0-9]+) ]]; then echo "${BASH_REMATCH[1]}"; else echo -1; fi
}

# reaches PROCESS NAME VALUE
reaches() {
  ! tail -n 20 "$lab/$1.log" | grep -E '^probe: |panicked' >&2 || die "$1 has failed"
  (($(figure "$1" "$2") >= $3))
}

# has PROCESS NAME VALUE
has() { (($(figure "$1" "$2") == $3)); }

# gains PROCESS NAME MORE: waits until the figure has grown.
gains() { eventually "$2 grows by $3 in $1" reaches "$1" "$2" $(($(figure "$1" "$2") + $3)); }

log_exceeds() { (($(wc -l <"$lab/$1.log") > $2)); }

# next_report PROCESS: waits for a report that was begun after this call.
next_report() { eventually "$1 reports" log_exceeds "$1" $(($(wc -l <"$lab/$1.log") + 1)); }

# median_memory PROCESS NAME QUARTER: those KiB in that quarter of its life. The buffer pool is left
# out: it has a limit of its own, and fills slowly as rare sizes coincide.
median_memory() {
  only_reports <"$lab/$1.log" |
    sed -nE "s/.* $2=([0-9]+) .* pool_kib=([0-9]+) .*/\\1 \\2/p" |
    awk -v quarter="$3" '{ kib[NR] = $1 - $2 }
      END { for (i = int(NR * (quarter - 1) / 4) + 1; i <= NR * quarter / 4; i++) print kib[i] }' |
    sort --numeric-sort | awk '{ kib[NR] = $1 } END { print kib[int((NR + 1) / 2)] }'
}

# is_flat PROCESS NAME ALLOWANCE: prints the trend. The first quarter is for warming up.
is_flat() {
  local kib=() quarter
  for quarter in 1 2 3 4; do kib+=("$(median_memory "$1" "$2" "$quarter")"); done
  [[ ${kib[1]} && ${kib[3]} ]] || die "the log of $1 has too few reports of $2"
  echo "  $1  $2 by quarter: ${kib[*]}, beside a pool of $(figure "$1" pool_kib)"
  ((kib[3] <= kib[1] + $3))
}

# memory_is_flat PROCESS: the live heap varies with the calls in flight. Resident memory also has
# what the allocator keeps from the busiest moment.
memory_is_flat() { is_flat "$1" heap_kib 1024 && is_flat "$1" rss_kib 8192; }
