//! Generates the tests' services.

fn main() -> Result<(), rdma_rpc_build::Error> {
    rdma_rpc_build::compile_protos(&["proto/grpc_testing.proto"], &["proto"])?;
    rdma_rpc_build::configure()
        .build_dyn(true)
        .compile_protos(&["proto/probe.proto", "proto/comments.proto"], &["proto"])?;
    rdma_rpc_build::configure()
        .build_dyn(true)
        .extern_path(".probe.v1", "::rdma_rpc_tests::pb")
        .type_attribute(".awkward.v1.Result", "#[derive(PartialOrd)]")
        .out_dir(format!(
            "{}/awkward",
            std::env::var("OUT_DIR").expect("cargo sets OUT_DIR")
        ))
        .prost(|config| _ = config.include_file("all.rs"))
        .compile_protos(
            &["proto/awkward.proto", "proto/no_package.proto"],
            &["proto"],
        )
}
