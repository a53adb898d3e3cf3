# shellcheck shell=bash
# A crate outside the workspace, as a new user would make it.

# write_new_crate FOLDER: its dependencies on our crates are read from standard input, as the lines
# of a manifest from `[dependencies]` on.
write_new_crate() {
  mkdir -p "$1"/{proto,src}
  cp -p "${root:?}/proto/greeter.proto" "$1/proto/"
  cp -p "$root/scripts/lib/new-crate/build.rs" "$1/"
  cp -p "$root/scripts/lib/new-crate/main.rs" "$1/src/"
  { printf '[package]\nname = "new-crate"\nedition = "2024"\n\n[workspace]\n\n' && cat; } >"$1/Cargo.toml"
}

# with_only_rust FOLDER COMMAND...: runs it where nothing can be found but Rust and its linker.
with_only_rust() {
  local tools=$1/tools sysroot
  sysroot=$(rustc --print sysroot)
  mkdir -p "$tools"
  ln -sf "$sysroot"/bin/{cargo,rustc} "$(command -v ld)" "$tools/"
  # rustc links through cc, which can compile nothing here, since it finds no assembler.
  ln -sf "$(command -v cc)" "$tools/"
  PATH=$tools LIBCLANG_PATH=$tools CC=/bin/false CXX=/bin/false "${@:2}"
}

# Builds the README's lines of installation with nothing but Rust, and tries the program with
# the RDMA libraries and without.
check_build_with_only_rust() {
  local folder target=${CARGO_TARGET_DIR:-$root/target}/only-rust said
  folder=$(mktemp -d -t rdma-new-crate.XXXXXX)
  # shellcheck disable=SC2064 # the folder is known now
  trap "rm -rf '$folder'" EXIT
  awk '/^```toml/ { found = 1; next } found && /^```/ { exit } found' "$root/README.md" |
    sed "s|\.\./rdma-rpc/|$root/|" | write_new_crate "$folder"
  cp "$root/Cargo.lock" "$folder/"
  say "building a new crate with no libclang, cmake, pkg-config or C++ compiler"
  with_only_rust "$folder" cargo build --quiet --manifest-path "$folder/Cargo.toml" --target-dir "$target"
  local program=$target/debug/new-crate

  # Files that cannot be loaded stand in for absent libraries.
  touch "$folder"/{libibverbs,librdmacm}.so.1
  LD_LIBRARY_PATH=$folder "$program" tcp://127.0.0.1:0
  said=$(LD_LIBRARY_PATH=$folder "$program" rdma://0.0.0.0:0 2>&1) || true
  [[ $said == *'libibverbs1, librdmacm1'* ]] || die "rdma:// did not name the packages: $said"

  "$root/scripts/lab" -- "$program" rdma://192.0.2.1:0
}
