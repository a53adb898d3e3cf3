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

# check_profiles_bite COMMAND CARD...: a profile that imposed nothing would pass every test, so the
# library must be seen to meet each card's firmware and its limit on inline data.
check_profiles_bite() {
  local card said
  # rxe itself allows 512 B, which is less than mlx5 does.
  local -A inline=([mlx5]=512 [irdma]=101 [bnxt_re]=96 [erdma]=96 [cxgb4]=280 [mana]=0)
  for card in "${@:2}"; do
    # shellcheck disable=SC2016 # for the guest's shell
    said=$("$root/scripts/lab" --card "$card" -- sh -c \
      '"$0" serve rdma://192.0.2.1:7471 >/dev/null & sleep 2; "$0" check rdma://192.0.2.1:7471 | head -n 5' "$1")
    [[ $said == *"firmware modelled $card,"*"limits: inline ${inline[$card]} B"* ]] || die "under $card, check said: $said"
  done
}
