//! Generates the services, and names the condition under which verbs are compiled.

use std::env::var;

fn main() -> Result<(), rdma_rpc_build::Error> {
    println!("cargo::rustc-check-cfg=cfg(has_verbs)");
    let wanted = var("CARGO_FEATURE_VERBS").is_ok() || var("CARGO_FEATURE_DLOPEN").is_ok();
    if wanted && var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux") {
        println!("cargo::rustc-cfg=has_verbs");
    }
    // Only the tests use notes.proto.
    let protos = ["echo", "check", "notes"].map(|name| format!("proto/{name}.proto"));
    rdma_rpc_build::compile_protos(&protos, &["proto"])
}
