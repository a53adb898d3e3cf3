//! The parsers of a peer's bytes, for fuzzing. What they accept must survive being encoded again.

use bytes::Bytes;
use rdma_transport::link::Offer;

use super::{
    brief::Brief,
    frame::{Frame, Opening, RecordHeader},
    limits::Limits,
    sections::{decode_status, encode_status},
};
use crate::metadata::MetadataMap;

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
    let frame = Frame::decode(Bytes::copy_from_slice(input));
    if let Some((call, opening, brief)) = Brief::decode(input) {
        // The short way reads just what the long one does.
        let body = [brief.metadata, brief.message].concat();
        let again = encode_record(call, opening.as_ref(), &brief.header(), &body);
        assert_eq!(
            Frame::decode(again.into()).ok().as_ref(),
            Some(frame.as_ref().unwrap())
        );
    }
    let Ok(frame) = frame else {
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
        Frame::More { .. } | Frame::Unknown => return,
    };
    assert_eq!(Frame::decode(again.into()).ok(), Some(frame));
}

/// An offer of `len` bytes, in pieces of up to 4 KiB.
pub(crate) fn offer(id: u32, len: usize) -> Offer {
    let mut bytes = [0; Offer::SIZE];
    bytes[..4].copy_from_slice(&id.to_le_bytes());
    bytes[4..12].copy_from_slice(&(len as u64).to_le_bytes());
    bytes[12..16].copy_from_slice(&4096u32.to_le_bytes());
    Offer::decode(bytes).expect("it is lawful")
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
    if let Ok(metadata) = MetadataMap::decode(bytes.clone(), METADATA_LIMIT) {
        let mut again = MetadataMap::new();
        for (key, value) in metadata.iter() {
            again.append(key, value.clone());
        }
        assert_eq!(again.encoded(METADATA_LIMIT).ok(), Some(input));
    }
    if let Err(status) = decode_status(bytes, METADATA_LIMIT) {
        let encode = |status| encode_status(&status, usize::MAX).expect("a status can be sent on");
        let first = encode(status);
        let again = decode_status(first.clone(), METADATA_LIMIT);
        assert_eq!(again.err().map(encode), Some(first));
    }
}
