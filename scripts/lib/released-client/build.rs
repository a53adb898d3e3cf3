//! The build script of the wire check's client.

fn main() -> Result<(), rdma_rpc_build::Error> {
    rdma_rpc_build::compile_protos(&["proto/echo.proto", "proto/check.proto"], &["proto"])
}
