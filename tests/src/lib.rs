//! What the tests share: a service that does as each request says, and a way to run it.

mod cluster;
mod probe;
mod rig;
#[cfg(feature = "tls")]
pub mod tls;

pub use cluster::{Mood, Node, balancing};
pub use probe::{Probe, Record};
pub use rig::{Client, Rig, as_run, assert_fails, echoed, order, settle};

/// The generated code of `probe.proto`.
#[allow(missing_docs)]
pub mod pb {
    rdma_rpc::include_proto!("probe.v1");
}

/// The generated code of `comments.proto`, public so that doctests, rustdoc and clippy check it.
#[allow(missing_docs)]
pub mod comments {
    rdma_rpc::include_proto!("comments.v1");
}
