//! Names the one condition under which the verbs fabric is compiled.

use std::env::var;

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    println!("cargo::rustc-check-cfg=cfg(has_verbs)");
    let wanted = var("CARGO_FEATURE_VERBS").is_ok() || var("CARGO_FEATURE_DLOPEN").is_ok();
    if wanted && var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cfg=has_verbs");
    }
}
