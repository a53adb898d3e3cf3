//! Packets on the first queue pair: frames packed into slots, the credits that allow a SEND, and
//! the keepalive.

pub(crate) mod credits;
pub(crate) mod keepalive;
#[cfg(test)]
mod model;
pub(crate) mod recv;
pub(crate) mod ring;
pub(crate) mod send;
