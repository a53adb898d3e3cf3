//! tonic's stubs over the bridge, with each other and with native ones.

mod grpc_server;
mod handlers;
mod large_messages;
mod layers;
mod native_client;
mod rig;
mod routing;
mod tonic_client;
mod traps;

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("interop.v1");
}

#[allow(unreachable_pub)]
mod grpc {
    include!(concat!(env!("OUT_DIR"), "/tonic/interop.v1.rs"));
}
