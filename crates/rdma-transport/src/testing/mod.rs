//! Tools for this workspace's tests: faults for `mem://`, and a peer that sends any bytes.
//! Not a stable API.

mod fabrics;
mod parsers;
mod raw_peer;

pub use fabrics::{Fabric, eventually, is_with_tls, open_sockets, pattern, with_tls};
pub use parsers::{parse_handshake, parse_packet};
pub use raw_peer::RawPeer;

#[cfg(target_os = "linux")]
pub use crate::memory::stand_in::{StandIn, Traits};
pub use crate::{
    fabric::sim::{
        controls::{Resources, Sim},
        faults::{Faults, Hardware, Incident, Order, Step},
        table::Id,
    },
    memory::copier::copy_on_this_thread,
    transfer::losses::{lose_lane_after, lose_link_after},
    wire::Side,
};
