//! Generates the echo services, and tonic's stubs for some of them.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let [echo, cost, parity] = [
        "../proto/echo.proto",
        "proto/cost.proto",
        "proto/parity.proto",
    ];
    rdma_rpc_build::compile_protos(&[echo, cost, parity], &["../proto", "proto"])?;

    let folder = Path::new(&env::var("OUT_DIR")?).join("tonic");
    fs::create_dir_all(&folder)?;
    let tonic = tonic_prost_build::configure().build_transport(false);
    let tonic = tonic
        .out_dir(folder)
        .extern_path(".cost.v1", "crate::stubs::native")
        .extern_path(".parity.v1", "crate::native");
    Ok(tonic.compile_fds(protox::compile([cost, parity], ["proto"])?)?)
}
