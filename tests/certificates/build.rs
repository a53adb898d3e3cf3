//! Makes the certificates, so that no private key is kept in the repository.

use std::{env, process::Command};

const SCRIPT: &str = "../../scripts/lib/make-certificates";

fn main() {
    println!("cargo::rerun-if-changed={SCRIPT}");
    let folder = env::var("OUT_DIR").expect("cargo sets OUT_DIR");
    let made = Command::new(SCRIPT).arg(folder).status();
    assert!(
        made.is_ok_and(|status| status.success()),
        "the tests need bash and the openssl command, of version 3"
    );
}
