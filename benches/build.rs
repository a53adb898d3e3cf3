//! Generates the echo service.

fn main() -> Result<(), rdma_rpc_build::Error> {
    rdma_rpc_build::compile_protos(&["../proto/echo.proto"], &["../proto"])
}
