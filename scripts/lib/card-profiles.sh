# shellcheck shell=bash
# The layer that makes a software device behave like a card: see card-profiles.c.

cards=(mlx5 irdma bnxt_re erdma cxgb4 mana)

need_card() { [[ " ${cards[*]} " == *" $1 "* ]] || usage_error "--card takes one of ${cards[*]}, not '$1'"; }

# Sets `card_layer` to the shared library.
need_card_layer() {
  local source=${root:?}/scripts/lib/card-profiles.c
  card_layer=${cache:?}/card-profiles-$(fingerprint "$source")/card-profiles.so
  [[ ! -e $card_layer ]] || return 0
  need_packages gcc libc6-dev libibverbs-dev librdmacm-dev
  # Not linked to the RDMA libraries, which would then be loaded into every program of the guest.
  build_once "${card_layer%/*}" gcc -O2 -Wall -Werror -shared -fPIC -o out/card-profiles.so "$source"
}

# check_profiles_bite RELEASED_COMMAND: a profile that imposed nothing would pass every test. The
# released code cannot work on two of these cards, and must be seen to fail there and nowhere else.
check_profiles_bite() {
  local card said
  # Under mana, the HELLO's missing key stops the queue pair, whose receives are flushed first.
  local -A faults=([bnxt_re]='ibv_create_qp failed' [mana]='the peer disconnected')
  for card in "${cards[@]}"; do
    said=$("$root/scripts/lab" --card "$card" -- "$1" perf rdma://192.0.2.1:0 --serve --calls 10 2>&1) || true
    [[ $said == *"${faults[$card]:-, 0 errors}"* ]] || die "the released command under $card said: $said"
    say "the released command under $card: ${faults[$card]:-works}"
  done
}
