//! How gRPC puts a call into HTTP, for the `grpc://` server and the tonic bridge.

mod compression;
mod framing;
pub mod headers;
pub mod timeout;

pub use self::{
    compression::Encoding,
    framing::{COPY_LIMIT, Deframer, Framed, PREFIX, append, append_arrived, prefix},
};
use crate::Status;

/// The failure of a call that never left this process.
pub fn unsent(status: Status) -> Status {
    status.ran(false)
}
