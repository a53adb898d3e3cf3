# shellcheck shell=bash
# The check that programs written for the release still work.

readonly released=c18f29c9f120dbdb5006939c793ada76464e770d

# Runs the released examples against today's crates. Their tests also compile the code in the released
# README and guide. Users may have committed their stubs, so both generators write them in turn.
check_released_examples() {
  local folder=${CARGO_TARGET_DIR:-${root:?}/target}/released generator
  need_packages git
  git -C "$root" cat-file -e "$released" || die "this clone lacks the released commit; run: git fetch --unshallow"
  for generator in crates "$root/crates"; do
    say "the released examples, with stubs from $generator/rdma-rpc-build"
    rm -rf "$folder/source"
    mkdir -p "$folder/source"
    git -C "$root" archive "$released" Cargo.toml README.md docs examples proto crates/rdma-rpc-build |
      tar -x -C "$folder/source"
    cp "$root/Cargo.lock" "$folder/source/"
    sed -Ei -e 's|^members = .*|members = ["examples"]|' \
      -e "s|version = \"[^\"]*\", path = \"crates(/rdma-rpc-build)|path = \"$generator\1|" \
      -e "s|version = \"[^\"]*\", path = \"crates/|path = \"$root/crates/|" "$folder/source/Cargo.toml"
    sed -i "s|\"\.\./crates/|\"$root/crates/|" "$folder/source/examples/Cargo.toml"
    some_test_passes cargo test --manifest-path "$folder/source/examples/Cargo.toml" \
      --target-dir "$folder/target" --features metrics || die "the released examples do not work with today's crates"
  done
}
