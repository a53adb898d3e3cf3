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

# gains PROCESS NAME MORE: waits until the figure has grown.
gains() { eventually "$2 grows by $3 in $1" reaches "$1" "$2" $(($(figure "$1" "$2") + $3)); }

log_exceeds() { (($(wc -l <"$lab/$1.log") > $2)); }

# next_report PROCESS: waits for a report that was begun after this call.
next_report() { eventually "$1 reports" log_exceeds "$1" $(($(wc -l <"$lab/$1.log") + 1)); }

# median_memory PROCESS QUARTER: resident KiB in that quarter of its life. The buffer pool is left
# out: it has a limit of its own, and fills slowly as rare sizes coincide.
median_memory() {
  only_reports <"$lab/$1.log" |
    sed -E 's/.* rss_kib=([0-9]+) .* pool_kib=([0-9]+) .*/\1 \2/' |
    awk -v quarter="$2" '{ kib[NR] = $1 - $2 }
      END { for (i = int(NR * (quarter - 1) / 4) + 1; i <= NR * quarter / 4; i++) print kib[i] }' |
    sort --numeric-sort | awk '{ kib[NR] = $1 } END { print kib[int((NR + 1) / 2)] }'
}

# memory_is_flat PROCESS: prints the trend. The first quarter is for warming up, and the allowance
# is for the allocator, which keeps what the busiest moment needed.
memory_is_flat() {
  local kib=() quarter allowance=8192
  for quarter in 1 2 3 4; do kib+=("$(median_memory "$1" "$quarter")"); done
  echo "  $1  resident KiB by quarter: ${kib[*]}, beside a pool of $(figure "$1" pool_kib)"
  ((kib[3] <= kib[1] + allowance))
}
