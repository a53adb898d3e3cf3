//! The parsers of a peer's bytes, for fuzzing. What they accept must survive being encoded again.

use bytes::Bytes;

use super::{
    frame::{Frame, Opening, RecordHeader},
    limits::Limits,
    sections::{decode_metadata, decode_status, encode_metadata, encode_status},
};

#[cfg(feature = "fuzzing")]
pub use crate::proto::fuzzing::run_protocol;

/// The least `max_metadata`, which a short input can reach.
const METADATA_LIMIT: usize = 1 << 10;

/// Reads `input` as the limits in a greeting.
pub fn parse_limits(input: &[u8]) {
    if let Ok(limits) = Limits::decode(input) {
        assert_eq!(Limits::decode(&limits.encode()).ok(), Some(limits));
    }
}

/// Reads `input` as a frame.
pub fn parse_frame(input: &[u8]) {
    let Ok(frame) = Frame::decode(Bytes::copy_from_slice(input)) else {
        return;
    };
    let again = match &frame {
        Frame::Open {
            call,
            opening,
            header,
            data,
        } => {
            let opening = Opening {
                method: opening.method,
                name: opening.name.as_deref(),
                timeout_micros: opening.timeout_micros,
            };
            encode_record(*call, Some(&opening), header, data)
        }
        Frame::Data { call, header, data } => encode_record(*call, None, header, data),
        Frame::Control(control) => {
            let mut bytes = vec![0; control.len()];
            control.encode(&mut bytes);
            bytes
        }
        Frame::More { .. } | Frame::Chunk { .. } | Frame::Unknown => return,
    };
    assert_eq!(Frame::decode(again.into()).ok(), Some(frame));
}

pub(crate) fn encode_record(
    call: u32,
    opening: Option<&Opening<&str>>,
    header: &RecordHeader,
    data: &[u8],
) -> Vec<u8> {
    let mut bytes = vec![0; header.prefix_len(opening)];
    header.encode(call, opening, &mut &mut bytes[..]);
    bytes.extend(data);
    bytes
}

/// Reads `input` as metadata, and as a status with trailers.
pub fn parse_sections(input: &[u8]) {
    let bytes = Bytes::copy_from_slice(input);
    if let Ok(metadata) = decode_metadata(bytes.clone(), METADATA_LIMIT) {
        let again = encode_metadata(&metadata, METADATA_LIMIT);
        assert_eq!(again.ok().as_ref(), Some(&bytes));
    }
    if let Err(status) = decode_status(bytes, METADATA_LIMIT) {
        let encode = |status| encode_status(&status, usize::MAX).expect("a status can be sent on");
        let first = encode(status);
        let again = decode_status(first.clone(), METADATA_LIMIT);
        assert_eq!(again.err().map(encode), Some(first));
    }
}
