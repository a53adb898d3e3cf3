//! Generates the examples' stubs. No protoc is needed.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let protos =
        ["greeter", "numbers", "blocks", "pages"].map(|name| format!("../proto/{name}.proto"));
    rdma_rpc_build::compile_protos(&protos, &["../proto"])?;

    // Only tonic-both needs the rest: tonic's own stubs for the greeter.
    let folder = Path::new(&env::var("OUT_DIR")?).join("tonic");
    fs::create_dir_all(&folder)?;
    tonic_prost_build::configure()
        .out_dir(folder)
        .build_transport(false)
        .extern_path(".greeter.v1", "::rdma_rpc_examples::pb")
        .compile_fds(protox::compile(&protos[..1], ["../proto"])?)?;
    Ok(())
}
