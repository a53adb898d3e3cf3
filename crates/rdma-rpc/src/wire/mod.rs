//! The bytes that two RPC peers exchange inside the transport's frames. `docs/wire.md`
//! describes them.

pub(crate) mod frame;
#[cfg(test)]
mod golden;
pub(crate) mod limits;
pub(crate) mod sections;

use bytes::Bytes;

use crate::{Error, ErrorKind};

/// The peer's fault, which ends the connection.
#[cold]
pub(crate) fn violation(what: impl std::fmt::Display) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format!("the peer broke the protocol: {what}"),
    )
}

/// Runs every parser of a peer's bytes over `input`, for fuzzing.
pub fn parse_everything(input: &[u8]) {
    let bytes = Bytes::copy_from_slice(input);
    if let Ok(frame::Frame::Signal(signal)) = frame::Frame::decode(bytes.clone()) {
        let mut again = vec![0; signal.len()];
        signal.encode(&mut again);
        assert!(frame::Frame::decode(again.into()).is_ok());
    }
    if let Ok(limits) = limits::Limits::decode(input) {
        assert!(limits.validate().is_ok());
    }
    if let Ok(metadata) = sections::decode_metadata(bytes.clone(), 1 << 16) {
        let again = sections::encode_metadata(&metadata, 1 << 16).ok();
        assert_eq!(again.as_ref(), Some(&bytes));
    }
    let _ = sections::decode_status(bytes, 1 << 16);
}
