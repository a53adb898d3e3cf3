# shellcheck shell=bash
# What a build needs: Rust and a C compiler; for `verbs`, also the RDMA headers and an old libclang.

need_rust() {
  local wanted found
  wanted=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' "${root:?}/Cargo.toml")
  # rustup's folder joins PATH only at the next login.
  command -v cargo >/dev/null || PATH=$PATH:${CARGO_HOME:-$HOME/.cargo}/bin
  found=$(cargo --version 2>/dev/null | cut -d' ' -f2) ||
    die "cargo is missing; install Rust $wanted or newer from https://rustup.rs"
  printf '%s\n' "$wanted" "$found" | sort --version-sort --check=quiet ||
    die "Rust $found is too old; get $wanted or newer with 'rustup update', or from https://rustup.rs"
  need_packages gcc libc6-dev
}

# need_cargo_tool SUBCOMMAND COMPONENT
need_cargo_tool() {
  cargo "$1" --version &>/dev/null || die "'cargo $1' is missing; run: rustup component add $2"
}

need_verbs_build() {
  need_rust
  need_packages libibverbs-dev librdmacm-dev pkgconf
  choose_libclang
}

# The tests of our own binding check it against the headers with both compilers.
need_header_tests() { need_packages gcc-aarch64-linux-gnu libc6-dev-arm64-cross; }

# Prints "MAJOR FOLDER" for each libclang, oldest first.
list_libclangs() {
  local library
  for library in /usr/lib/llvm-*/lib/libclang-[0-9]*.so* /usr/lib64/llvm*/lib*/libclang.so.* \
    /usr/lib/llvm*/lib/libclang.so.* /usr/{,local/}lib{,64}/libclang.so.*; do
    if [[ -e $library && $library =~ (llvm-?|libclang\.so\.)([0-9]+) ]]; then
      echo "${BASH_REMATCH[2]} ${library%/*}"
    fi
  done | sort --numeric-sort
}

# rdma-sys panics in its build with libclang 16 or newer, and left alone it takes the newest.
# Cargo rebuilds it whenever LIBCLANG_PATH changes, so the variable is set only if it has to be.
choose_libclang() {
  [[ -z ${LIBCLANG_PATH:-} ]] || return 0
  local usable newest
  # A libclang is no use without its built-in headers, which the -dev package brings.
  package_installed libclang-15-dev || package_installed libclang-13-dev || need_packages libclang-14-dev
  usable=$(list_libclangs | awk '$1 <= 15 && !system("ls " $2 "/clang/*/include/stddef.h >/dev/null 2>&1")' | tail -n 1)
  newest=$(list_libclangs | tail -n 1)
  [[ $usable ]] || die "rdma-sys needs libclang 15 or older; install one and set LIBCLANG_PATH to its folder"
  [[ ${usable%% *} == "${newest%% *}" ]] || export LIBCLANG_PATH=${usable#* }
}

# build_binary PACKAGE NAME: builds it, and prints its path.
build_binary() {
  need_packages jq
  cargo build --manifest-path "${root:?}/Cargo.toml" --package "$1" --bin "$2" \
    --message-format json-render-diagnostics | jq --raw-output '.executable // empty'
}

# tested_binary NAME: the same for a program as the workspace's tests build it. Any other choice of
# packages has other features, and so builds the dependencies again.
tested_binary() {
  need_packages jq
  cargo test --manifest-path "${root:?}/Cargo.toml" --workspace --no-run --message-format json-render-diagnostics |
    jq --raw-output --arg name "$1" 'select(.target.name == $name and (.profile.test | not)) | .executable // empty'
}

# some_test_passes COMMAND...: runs tests, and fails too if none of them ran.
some_test_passes() {
  local log status=0
  log=$(mktemp)
  "$@" | tee "$log" || status=$?
  if ((status == 0)) && ! grep -q '^test result: ok\. [1-9]' "$log"; then
    say "no test ran"
    status=1
  fi
  rm "$log"
  return "$status"
}
