//! The generated code is committed, so that this crate needs no build script.

use std::{env, fs, path::Path};

#[test]
fn the_committed_code_is_what_the_generator_makes() {
    let fresh = Path::new(env!("CARGO_TARGET_TMPDIR")).join("standard-services");
    let protos = [
        "proto/grpc/health/v1/health.proto",
        "proto/grpc/reflection/v1/reflection.proto",
        "proto/grpc/reflection/v1alpha/reflection.proto",
    ];
    rdma_rpc_build::configure()
        .out_dir(&fresh)
        .extern_path(".grpc.reflection.v1alpha", "crate::reflection::pb")
        .compile_protos(&protos, &["proto"])
        .unwrap();
    for package in ["health.v1", "reflection.v1", "reflection.v1alpha"] {
        let name = format!("grpc.{package}.rs");
        let (fresh, committed) = (fresh.join(&name), Path::new("src/generated").join(&name));
        assert!(
            fs::read(&fresh).unwrap() == fs::read(&committed).unwrap(),
            "{name} is out of date; in this crate's folder, run: cp {fresh:?} {committed:?}"
        );
    }
}
