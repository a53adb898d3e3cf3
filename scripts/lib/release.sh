# shellcheck shell=bash
# The released commit, and the checks that today's code keeps its promises.

readonly released=d755fa795c808b351a20c471945544331992ac04
readonly semver_checks_version=0.51.0
# Everything that is built from the released source, which never changes.
readonly release=${cache:?}/release-${released::7}

# Puts the released source in $release/source.
need_released_source() {
  need_packages git
  [[ -d $release/source ]] || git -C "${root:?}" cat-file -e "$released" ||
    die "this clone lacks the released commit; run: git fetch --unshallow"
  build_once "$release/source" unpack_release
}

unpack_release() { git -C "$root" archive "$released" | tar -x -C out; }

# Builds $release/command/rdma-rpc.
need_released_command() {
  need_released_source
  need_verbs_build
  build_once "$release/command" build_released_command
}

build_released_command() {
  say "building the released command; this happens once"
  cargo build --quiet --locked --manifest-path "$release/source/Cargo.toml" \
    --target-dir "$release/target" --package rdma-rpc-cli
  cp "$release/target/debug/rdma-rpc" out/
}

# Builds $release/target/release/{cost,rdma-rpc}: today's benchmark on the released libraries, and
# the released command.
build_released_benchmarks() {
  local folder=$release/benchmarks
  need_released_source
  [[ -d $folder ]] || cp -a "$release/source" "$folder"
  rm -rf "$folder/benches"
  # With their times, so that cargo builds again only what has changed.
  cp -a "$root"/{benches,Cargo.lock} "$folder/"
  sed -i 's/^\(dlopen\|tls\) = .*/\1 = []/; s/, "tls", "unreleased"]/]/' "$folder/benches/Cargo.toml"
  cargo build --release --manifest-path "$folder/Cargo.toml" --target-dir "$release/target" \
    --package rdma-rpc-benches --package rdma-rpc-cli --bin cost --bin rdma-rpc
}

install_semver_checks() {
  say "building cargo-semver-checks; this happens once, and takes some minutes"
  # It has little to read, so a quick build matters more than a quick run.
  CARGO_PROFILE_RELEASE_OPT_LEVEL=0 CARGO_PROFILE_RELEASE_LTO=off CARGO_PROFILE_RELEASE_DEBUG=false \
    CARGO_PROFILE_RELEASE_CODEGEN_UNITS=16 \
    cargo install --quiet --locked cargo-semver-checks --version "$semver_checks_version" --root out
}

# check_public_items CRATE...: their items and features, with the default binding.
check_public_items() {
  local tool=$cache/cargo-semver-checks-$semver_checks_version crate
  local -A features=([rdma-rpc]=metrics [rdma-rpc-tonic]=remote-addr)
  build_once "$tool" install_semver_checks
  # It gives each crate and version a target folder, and would build the dependencies in every one.
  local -x CARGO_BUILD_BUILD_DIR=${CARGO_TARGET_DIR:-$root/target}/semver-build
  for crate; do
    # A minor release may add to the API, and that is all.
    "$tool/bin/cargo-semver-checks" semver-checks --package "$crate" --release-type minor \
      --baseline-root "$release/source" --default-features ${features[$crate]:+--features "${features[$crate]}"} ||
      die "$crate breaks its released API"
  done
}

# released_programs GENERATOR: sets `programs` to a copy of the released workspace whose libraries
# are today's. GENERATOR is the checkout whose rdma-rpc-build writes the stubs.
released_programs() {
  programs=${CARGO_TARGET_DIR:-$root/target}/released-programs
  local from=$release/source
  rm -rf "$programs/source"
  mkdir -p "$programs/source/crates"
  # With their times, so that cargo builds again only what has changed.
  cp -a "$from"/{Cargo.toml,examples,proto} "$root/Cargo.lock" "$programs/source/"
  cp -a "$from/crates/rdma-rpc-cli" "$programs/source/crates/"
  (
    cd "$programs/source" || exit
    sed -Ei -e 's|^members = .*|members = ["examples", "crates/rdma-rpc-cli"]|' \
      -e "s|version = \"[^\"]*\", path = \"(crates/rdma-rpc-build)|path = \"$1/\1|" \
      -e "s|version = \"[^\"]*\", path = \"(crates/)|path = \"$root/\1|" Cargo.toml
    sed -i "s|\"\.\./crates/|\"$root/crates/|" examples/Cargo.toml
    # Of the released command only the tests are wanted, to be run against today's.
    echo 'fn main() {}' >crates/rdma-rpc-cli/src/main.rs
    sed -i 's|CARGO_BIN_EXE_rdma-rpc|TODAYS_COMMAND|' crates/rdma-rpc-cli/tests/command/support.rs
  )
}

test_released_programs() {
  cargo test --quiet --manifest-path "$programs/source/Cargo.toml" --target-dir "$programs/target" "$@"
}

# Users may have committed their stubs, so the released generator's output must compile too.
check_released_examples() {
  local generator
  for generator in "$release/source" "$root"; do
    say "the released examples, with stubs from the generator in $generator"
    released_programs "$generator"
    test_released_programs --package rdma-rpc-examples --features metrics ||
      die "the released examples do not work with today's crates"
  done
}

check_released_flags_and_output() {
  say "the released command's tests, on today's command"
  released_programs "$root"
  TODAYS_COMMAND=$(build_binary rdma-rpc-cli rdma-rpc) test_released_programs --package rdma-rpc-cli --test command ||
    die "today's command breaks the released one's flags or output"
}

# Builds $release/target/debug/released-client: the cases of `rdma-rpc check` on the released library.
build_released_client() {
  local folder=$release/client command=$root/crates/rdma-rpc-cli
  mkdir -p "$folder"/{src,proto}
  # install -C leaves a file alone unless it differs, so cargo has nothing to do next time.
  install -Cm 644 "$root/scripts/lib/released-client/main.rs" "$command"/src/{echo.rs,check/{calls,pb}.rs} "$folder/src/"
  install -Cm 644 "$command"/proto/{echo,check}.proto "$folder/proto/"
  install -Cm 644 "$root/scripts/lib/released-client"/{build.rs,Cargo.toml} "$folder/"
  [[ -e $folder/Cargo.lock ]] || cp "$root/Cargo.lock" "$folder/"
  env -u CARGO_PROFILE_DEV_OPT_LEVEL \
    cargo build --quiet --manifest-path "$folder/Cargo.toml" --target-dir "$release/target"
}

# check_wire tcp|rxe...
check_wire() {
  local today fabric peers certificates=${CARGO_TARGET_DIR:-$root/target}/certificates
  "$root/scripts/lib/make-certificates" "$certificates"
  need_released_command
  build_released_client
  today=$(build_binary rdma-rpc-cli rdma-rpc)
  peers=("$root/scripts/lib/wire-check" "$release/command/rdma-rpc" "$release/target/debug/released-client" "$today" "$certificates")
  for fabric; do
    case $fabric in
      tcp) "${peers[@]}" tcp://127.0.0.1:0 ;;
      rxe) "$root/scripts/lab" --timeout 900 -- "${peers[@]}" rdma://192.0.2.1:0 ;;
    esac || die "today's wire differs from the released one on $fabric"
  done
}
