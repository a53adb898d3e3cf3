//! Generates the tonic stubs without a .proto file, so that no protoc is needed.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let echo = Method::builder()
        .name("echo")
        .route_name("Echo")
        .input_type("crate::grpc::Payload")
        .output_type("crate::grpc::Payload")
        .codec_path("tonic_prost::ProstCodec");
    let service = Service::builder().package("peers").name("Echo");
    Builder::new().compile(&[service.method(echo.build()).build()]);
    println!("cargo::rerun-if-changed=build.rs");
}
