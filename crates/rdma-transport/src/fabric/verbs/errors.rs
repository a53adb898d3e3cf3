//! Sorts the errors of `rdma-core-rs` into our kinds. Their text already says what to check.

use rdma_core_rs::{self as rdma, Cause};

use super::domain;
use crate::{Error, ErrorKind, RejectReason};

#[cold]
pub(super) fn convert(error: rdma::Error) -> Error {
    use rdma::Error::*;
    let kind = match &error {
        LibraryMissing | LibraryTooOld(_) | NoDevice | UnknownDevice(_) | Unusable(_)
        | NoInfiniBand | NoGuid | Forked => ErrorKind::NoDevice,
        DeviceRemoved(_) => {
            domain::retire_removed();
            ErrorKind::DeviceRemoved
        }
        AddressInUse(_) => ErrorKind::AddressInUse,
        AddressNotAvailable(_) | SeveralPorts(_) => ErrorKind::InvalidAddress,
        Connection(failure) => match failure.cause() {
            Cause::NothingListening => ErrorKind::NotListening,
            Cause::StaleConnection => ErrorKind::Stale,
            Cause::Refused | Cause::Incompatible => ErrorKind::Rejected(RejectReason::Unspecified),
            Cause::NoResources => ErrorKind::Rejected(RejectReason::Busy),
            Cause::NoRoute | Cause::NoAnswer => ErrorKind::Unreachable,
            _ => ErrorKind::Disconnected,
        },
        LockedMemory { .. }
        | Os {
            errno: libc::ENOMEM,
            ..
        }
        | Os {
            call: "ibv_create_cq",
            errno: libc::EIO,
            ..
        } => ErrorKind::OutOfMemory,
        OutOfRange { .. } | Invalid(_) => ErrorKind::InvalidInput,
        Closed => return Error::disconnected(),
        _ => ErrorKind::Io,
    };
    Error::new(kind, error.to_string())
}

/// A card refuses a post only once its queue pair has stopped, which the CM may not have said yet.
#[cold]
pub(super) fn failed_post(error: rdma::Error) -> Error {
    match error {
        rdma::Error::Os { .. } => broke(error),
        error => convert(error),
    }
}

#[cold]
pub(super) fn failed_completion(error: rdma::WorkError) -> Error {
    if error.is_flushed() {
        Error::disconnected()
    } else if error.is_timeout() {
        Error::new(ErrorKind::PeerDead, error.to_string())
    } else {
        broke(error)
    }
}

fn broke(error: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Disconnected,
        format!("the connection broke: {error}"),
    )
}
