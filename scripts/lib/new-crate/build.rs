//! The build script of the crate that scripts/check-install makes.

fn main() -> Result<(), rdma_rpc_build::Error> {
    rdma_rpc_build::compile_protos(&["proto/greeter.proto"], &["proto"])
}
