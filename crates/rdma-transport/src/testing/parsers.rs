//! The parsers of a peer's bytes, for fuzzing. What they accept must survive being encoded again.

use bytes::Bytes;

use crate::wire::{
    greeting::Greeting,
    packet,
    private_data::PrivateData,
    session::SessionFrame,
    transfer::{Offer, TransferFrame},
};

/// Reads `input` as CM private data, and as a greeting.
pub fn parse_handshake(input: &[u8]) {
    if let Ok(data) = PrivateData::decode(input) {
        assert_eq!(PrivateData::decode(&data.encode()).ok(), Some(data));
    }
    if let Ok(greeting) = Greeting::decode(input) {
        assert_eq!(Greeting::decode(&greeting.encode()).ok(), Some(greeting));
    }
}

/// Reads `input` as a packet, and passes on the content of each frame.
pub fn parse_packet(input: &[u8], mut each_frame: impl FnMut(&[u8])) {
    let Ok((header, frames)) = packet::Header::decode(input) else {
        return;
    };
    let (mut frames, mut again) = (Bytes::copy_from_slice(frames), header.encode().to_vec());
    while let Ok((kind, content)) = packet::split_frame(&mut frames) {
        each_frame(&content);
        if let Ok(frame) = SessionFrame::decode(kind, &content) {
            let mut space = [0; SessionFrame::LONGEST];
            let (kind, len) = frame.encode(&mut space);
            assert!(SessionFrame::decode(kind, &space[..len]).ok() == Some(frame));
        }
        if let Ok(frame) = TransferFrame::decode(kind, &content) {
            let mut space = vec![0; frame.len()];
            frame.encode(&mut space);
            assert_eq!(TransferFrame::decode(kind, &space).ok(), Some(frame));
        }
        if let Some((bytes, offer)) = content
            .first_chunk()
            .and_then(|it| Some((it, Offer::decode(*it)?)))
        {
            assert_eq!(offer.encode(), *bytes);
        }
        again.extend(packet::frame_header(kind, content.len()));
        again.extend(content);
    }
    assert!(input.starts_with(&again));
}
