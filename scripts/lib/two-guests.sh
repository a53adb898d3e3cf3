# shellcheck shell=bash
# Drives two linked guests from the host. Each runs guest-agent, which lists what it can do.

# Generous, because the lab emulates its CPUs. It only turns a hang into a failure.
patience=120
guests=()

# open_lab SECONDS: sets `lab` to the shared folder. No guest lives longer than SECONDS.
open_lab() {
  guest_limit=$1
  lab=$(realpath "$(mktemp -d -t rdma-guests.XXXXXX)")
  trap close_lab EXIT
  trap 'exit 130' INT
  trap 'exit 143' TERM
}

close_lab() {
  local status=$? log
  ((${#guests[@]} == 0)) || kill "${guests[@]}" 2>/dev/null || true
  wait
  if ((status == 0)); then
    rm -rf "$lab"
    return
  fi
  for log in "$lab"/*.log; do
    [[ ! -s $log ]] || { echo "--- ${log##*/}" && tail -n 6 "$log"; } >&2
  done
  say "failed; the logs are in $lab"
}

# boot HOST [LAB_OPTION...]: returns at once, and `on` waits for the guest.
boot() {
  rm -rf "$lab/host$1"
  mkdir "$lab/host$1"
  "${root:?}/scripts/lab" --link "$lab" --host "$1" --share "$lab" --timeout "$guest_limit" "${@:2}" -- \
    "$root/scripts/lib/guest-agent" "$lab" "$1" >>"$lab/host$1.log" 2>&1 &
  guests[$1]=$!
}

# within SECONDS WHAT CHECK...: waits until CHECK succeeds.
within() {
  local limit=$((SECONDS + $1))
  until "${@:3}"; do
    ((SECONDS < limit)) || die "it did not come true within $1 s that $2"
    sleep 0.1
  done
}

eventually() { within "$patience" "$@"; }

# guest_wrote HOST FILE
guest_wrote() {
  [[ ! -s $lab/host$1/$2 ]] || return 0
  kill -0 "${guests[$1]}" 2>/dev/null || die "guest $1 has ended"
  return 1
}

submit() {
  local box=$lab/host$1
  # The first boot may have to build the guest's image.
  within 400 "guest $1 is up" guest_wrote "$1" up
  rm -f "$box/status"
  printf '%q ' "${@:2}" >"$box/draft"
  mv "$box/draft" "$box/request"
}

# on HOST COMMAND...: runs it there and prints its output. A failure ends the script.
on() {
  submit "$@"
  eventually "guest $1 has done: ${*:2}" guest_wrote "$1" status
  cat "$lab/host$1/output"
  [[ $(<"$lab/host$1/status") == 0 ]] || die "this failed in guest $1: ${*:2}"
}

# crash HOST: its kernel stops dead, with no word to the peer.
crash() {
  local status=0
  submit "$1" crash
  wait "${guests[$1]}" || status=$?
  unset "guests[$1]"
  ((status == 123)) || die "guest $1 should have crashed, but ended with status $status"
}

# These take HOST and CABLE. A guest boots with cable 0, and has a device for that alone.
remove_device() { on "$1" rdma link del "rdma$2"; }
add_device() { on "$1" rdma link add "rdma$2" type rxe netdev "eth$2"; }
lower_mtu() { on "$1" ip link set "eth$2" mtu 1500; }
raise_mtu() { on "$1" ip link set "eth$2" mtu 4200; }

add_second_cable() {
  local host
  for host in 1 2; do
    on "$host" ip link set eth1 mtu 4200 up
    on "$host" ip address add "198.51.100.$host/24" dev eth1
    add_device "$host" 1
  done
}

# lose PERCENT: of the packets in each direction.
lose() { on 1 lose "$1" && on 2 lose "$1"; }

heal() { lose 0; }

lost() { echo $(($(on 1 lost) + $(on 2 lost))); }

# holds HOST RESOURCES: also leaves them in a log, to be shown after a failure.
holds() { [[ $(on "$1" resources | tee "$lab/resources$1.log") == "$2" ]]; }

# baseline HOST IDS: prints its first device's resources, once that has only IDS listening ids and no connection.
baseline() {
  local now
  for _ in $(seq "$patience"); do
    now=$(on "$1" resources)
    # The kernel has one queue pair and one completion queue of its own.
    [[ $now != *"cq 1 qp 1 cm_id $2" ]] || { echo "$now" && return; }
    sleep 0.5
  done
  die "guest $1 has no connection, but holds $now"
}
