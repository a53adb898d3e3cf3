//! Tools for this workspace's tests: faults for `mem://`, and a peer that sends any bytes.
//! Not a stable API.

mod fabrics;
mod parsers;
mod raw_peer;

pub use fabrics::{Fabric, eventually, is_with_tls, open_sockets, pattern, with_tls};
pub use parsers::{parse_handshake, parse_packet};
pub use raw_peer::RawPeer;

pub use crate::{
    fabric::sim::{
        controls::{Resources, Sim},
        faults::{Faults, Hardware, Incident, Order, Step},
        table::Id,
    },
    transfer::lane::lose_lane_after,
    wire::Side,
};
