//! Tools for this workspace's tests: faults for `mem://`, and a peer that sends any bytes.
//! Not a stable API.

mod fabrics;
mod parsers;
mod raw_peer;
mod sim;

pub use fabrics::{Fabric, eventually, is_with_tls, pattern, with_tls};
pub use parsers::{parse_handshake, parse_packet};
pub use raw_peer::RawPeer;
pub use sim::{Resources, Sim};

pub use crate::{
    fabric::sim::{
        faults::{Faults, Hardware, Incident, Order, Step},
        table::Id,
    },
    link::lifecycle::Side,
};
