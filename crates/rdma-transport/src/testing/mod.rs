//! Tools for this workspace's tests: faults for `mem://`, and a peer that sends any bytes.
//! Not a stable API.

mod fabrics;
mod raw_peer;
mod sim;

pub use fabrics::{Fabric, eventually, pattern};
pub use raw_peer::RawPeer;
pub use sim::{Resources, Sim};

pub use crate::{
    fabric::sim::faults::{Faults, Hardware, Incident, Order, Step},
    link::lifecycle::Side,
};

/// Runs every parser of a peer's bytes over `input`, for fuzzing.
pub fn parse_everything(input: &[u8]) {
    use crate::wire::{greeting::Greeting, packet, private_data::PrivateData};
    if let Ok(data) = PrivateData::decode(input) {
        assert_eq!(PrivateData::decode(&data.encode()).ok(), Some(data));
    }
    if let Ok(greeting) = Greeting::decode(input) {
        assert_eq!(Greeting::decode(&greeting.encode()).ok(), Some(greeting));
    }
    if let Ok((_, frames)) = packet::Header::decode(input) {
        let mut frames = bytes::Bytes::copy_from_slice(frames);
        while packet::split_frame(&mut frames).is_ok() {}
    }
}
