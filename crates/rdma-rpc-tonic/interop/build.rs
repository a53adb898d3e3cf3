//! Generates native and tonic stubs that share their messages.

use std::{env, error::Error, fs, path::Path};

fn main() -> Result<(), Box<dyn Error>> {
    let (protos, includes) = (["proto/interop.proto"], ["proto"]);
    rdma_rpc_build::compile_protos(&protos, &includes)?;

    let folder = Path::new(&env::var("OUT_DIR")?).join("tonic");
    fs::create_dir_all(&folder)?;
    tonic_prost_build::configure()
        .out_dir(folder)
        .build_transport(false)
        .extern_path(".interop.v1", "crate::pb")
        .compile_fds(protox::compile(protos, includes)?)?;
    Ok(())
}
