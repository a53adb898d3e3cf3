//! Whole clients and servers, through generated code.

mod attachment_faults;
mod attachments;
mod broken_peers;
mod clusters;
mod conformance;
mod deadlines;
mod extremes;
mod generated;
#[cfg(feature = "grpc")]
mod grpc;
mod large_messages;
mod layers;
mod overload;
mod paths;
mod pauses;
mod reconnect;
mod resumption;
mod runtimes;
mod segments;
mod shutdown;
mod streams;
mod threads;
#[cfg(feature = "tls")]
mod tls;
mod unread_replies;
mod user_code;

use rdma_transport::testing::{Fabric, Sim};

/// An address for one more server, since a simulated network has room for only one.
fn another_address(fabric: &Fabric) -> rdma_rpc::Address {
    match fabric {
        Fabric::Sim(_) => Sim::new().address(),
        _ => fabric.address(),
    }
}
