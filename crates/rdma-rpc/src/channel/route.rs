//! Which of a balancing channel's servers may take a call.

use super::ring::hash_of_key;
use crate::Address;

/// Which servers of a [balancing](super::ChannelBuilder::balance) channel may take a call. Give it to
/// [`Request::with_route`](crate::Request::with_route).
///
/// ```
/// use rdma_rpc::{Request, channel::Route};
///
/// // Only the key's owner. While that is down, the call waits as for any connection.
/// let write = Request::new(()).with_key("user/17");
/// let copy = Request::new(()).with_route(Route::key("user/17").replica(1));
/// // The owner, or else the first replica.
/// let read = Request::new(()).with_route(Route::key("user/17").or_next(1));
/// ```
///
/// It does not travel, and such a call never uses the channel's fallback. On a channel that does not
/// balance, it fails with `FailedPrecondition`.
#[derive(Clone, Debug)]
#[must_use]
pub struct Route {
    pub(super) aim: Aim,
    pub(super) replica: usize,
    pub(super) alternatives: usize,
    pub(super) fails_fast: bool,
}

#[derive(Clone, Debug)]
pub(super) enum Aim {
    Key(u64),
    Server(Address),
}

impl Route {
    #[inline]
    fn to(aim: Aim) -> Self {
        Self {
            aim,
            replica: 0,
            alternatives: 0,
            fails_fast: false,
        }
    }

    /// The server that owns `key`, on the [`Ring`](super::Ring) of the channel's list.
    #[inline]
    pub fn key(key: impl AsRef<[u8]>) -> Self {
        Self::to(Aim::Key(hash_of_key(key.as_ref())))
    }

    /// The server that has this address in the channel's list, as [`Response::server`](crate::Response::server)
    /// gives it. If there is none, the call fails with `Unavailable`.
    pub fn server(address: Address) -> Self {
        Self::to(Aim::Server(address))
    }

    /// The key's replica with this number, where 0 is its owner. Each is on another server, and a call for
    /// one that the list is too short for fails with `FailedPrecondition`.
    #[inline]
    pub fn replica(mut self, number: usize) -> Self {
        self.replica = number;
        self
    }

    /// Lets the call go to any of the key's next `count` replicas, in their order, when those before are down
    /// or ejected. A [hedge](super::Hedge) goes there too. With `usize::MAX`, any server may take the call.
    ///
    /// A server that is new in the list counts as down once it has refused, or has not connected in a second.
    #[inline]
    pub fn or_next(mut self, count: usize) -> Self {
        self.alternatives = count;
        self
    }

    /// Fails the call at once, with `Unavailable`, if every server that may take it is down.
    #[inline]
    pub fn fail_fast(mut self) -> Self {
        self.fails_fast = true;
        self
    }
}
