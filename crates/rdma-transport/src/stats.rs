//! Counters of one connection.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A counter that only the connection's driver writes, so adding needs no locked instruction.
#[derive(Debug, Default)]
pub(crate) struct Counter(AtomicU64);

impl Counter {
    #[inline]
    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }

    pub(crate) fn add(&self, amount: usize) {
        self.0.store(self.0.load(Relaxed) + amount as u64, Relaxed);
    }
}

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        /// What one side of a connection has done so far.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Stats {
            $($(#[$doc])* pub $name: u64,)*
        }

        /// The counters behind [`Stats`], which any thread can read while the link runs.
        #[derive(Debug, Default)]
        pub struct Counters {
            $(pub(crate) $name: Counter,)*
        }

        impl Counters {
            /// The current values.
            pub fn snapshot(&self) -> Stats {
                Stats { $($name: self.$name.0.load(Relaxed),)* }
            }
        }

        impl std::ops::AddAssign for Stats {
            fn add_assign(&mut self, other: Self) {
                $(self.$name += other.$name;)*
            }
        }
    };
}

counters! {
    /// SEND work requests posted, on both queue pairs.
    sends,
    /// Calls that posted one or more SENDs.
    doorbells,
    /// Sends and receives that completed.
    completions,
    /// Times that the completion channel ended a sleep.
    wakeups,
    /// Times that frames had to wait for the peer to return credits.
    credit_stalls,
    /// Bytes written into send slots, staged for the second queue pair, or copied out of receive slots.
    copied_bytes,
    /// Bytes sent or received on the second queue pair, that this side did not copy.
    direct_bytes,
    /// Times that a session has lost its link, or left it for a better one.
    suspensions,
    /// Times that it has gone on over a new link.
    resumptions,
}
