# shellcheck shell=bash
# Checking a check: changes are planted, one at a time, in a copy of the source.

# enter_copy NAME: makes the copy in target/NAME, and goes there.
enter_copy() {
  copy=${root:?}/target/$1
  mkdir -p "$copy"
  # A file that has since been moved would clash with its new self.
  find "$copy" -mindepth 1 -maxdepth 1 ! -name target -exec rm -rf {} +
  git -C "$root" ls-files -z | tar -C "$root" --null -T - -c | tar -C "$copy" -x --touch
  cd "$copy" || exit
  # It is built once for each change, and runs only briefly.
  export CARGO_PROFILE_DEV_OPT_LEVEL=0 CARGO_TARGET_DIR=$copy/target
}

# change FILE OLD NEW: FILE is under crates/.
change() {
  local source
  source=$(<"crates/$1")
  [[ $source == *"$2"* ]] || die "cannot plant a change: crates/$1 no longer has '$2'"
  printf '%s\n' "${source/"$2"/"$3"}" >"crates/$1"
  changed+=("$1")
}

undo_changes() {
  local file
  for file in "${changed[@]}"; do cp "$root/crates/$file" "crates/$file"; done
  changed=()
}
