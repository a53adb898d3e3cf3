//! Snapshots of what a channel or a server has done.

pub use rdma_transport::Stats as TransportStats;

use crate::{Copies, Peer, RailStats};

/// What a channel or a server has done since it was made.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Stats {
    /// Connections made, those that have ended included.
    pub connections_made: u64,
    /// Connections that could not be made, or were refused.
    pub connections_failed: u64,
    /// Times that a channel has turned to its fallback.
    pub fallbacks: u64,
    /// Times that a balancing channel has left a server out, since it was failing or slow.
    pub ejections: u64,
    /// Second attempts that a channel has begun as [hedges](crate::channel::Hedge).
    pub hedges: u64,
    /// Calls begun on any connection. A call that is sent again counts again.
    pub calls: u64,
    /// The counters of every connection, added up.
    pub transport: TransportStats,
    /// The copies of every connection, added up.
    pub copies: Copies,
    /// The connections that are open now.
    pub connections: Vec<ConnectionStats>,
}

/// What one open connection has done and holds. On `grpc://`, only its calls and its part of the budget are counted.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ConnectionStats {
    /// The other end.
    pub peer: Peer,
    /// Whether it has lost its link, and waits to be [resumed](crate::channel::ChannelBuilder::resume).
    pub is_suspended: bool,
    /// Whether a balancing channel is leaving its server out.
    pub is_ejected: bool,
    /// With resumption, the bytes that have been sent and are kept until the peer confirms them.
    pub kept_bytes: usize,
    /// Calls begun.
    pub calls: u64,
    /// Calls that it still keeps a record of.
    pub active_calls: usize,
    /// Attachments and large messages that are offered or on their way, in either direction.
    pub active_attachments: usize,
    /// Bytes of messages that have arrived and wait to be read.
    pub unread_bytes: usize,
    /// On a server, the bytes of large requests that count against its
    /// [`memory_budget`](crate::Server::memory_budget).
    pub request_bytes: usize,
    /// The same for large replies that have yet to leave. An arena's memory does not count.
    pub reply_bytes: usize,
    /// Attachments and large messages that did not move in place.
    pub copies: Copies,
    /// SENDs, doorbells, completions, wake-ups, credit stalls, copied bytes and suspensions.
    pub transport: TransportStats,
    /// With [rails](crate::channel::ChannelBuilder::rails), each pair of cards that it has used or tried.
    pub rails: Vec<RailStats>,
    /// On a client, whether the server has told its addresses, so that `rails` has every further pair that will be tried for now.
    pub are_rails_listed: bool,
}
