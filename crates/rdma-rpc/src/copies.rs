//! Why data that could have moved in place was copied, and what to do about it.

use std::{
    collections::BTreeMap,
    ops::AddAssign,
    sync::Mutex,
    time::{Duration, Instant},
};

use rdma_transport::link::CopyReason;

use crate::{Peer, Scheme, Status, sync::lock};

/// The least time between two warnings for one reason, in the whole process.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

macro_rules! reasons {
    ($($(#[$doc:meta])* $field:ident, $variant:ident: $advice:literal,)*) => {
        /// How many attachments and large messages this side has copied, by reason.
        ///
        /// Up to 16 KiB of each, such as a header, may be copied without counting.
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct Copies {
            $($(#[$doc])* pub $field: u64,)*
        }

        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(crate) enum Copied {
            $($variant,)*
        }

        impl Copies {
            pub(crate) fn count(&mut self, reason: Copied) {
                match reason {
                    $(Copied::$variant => self.$field += 1,)*
                }
            }
        }

        impl AddAssign for Copies {
            fn add_assign(&mut self, other: Self) {
                $(self.$field += other.$field;)*
            }
        }

        impl Copied {
            pub(crate) fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => stringify!($field),)*
                }
            }

            fn advice(self) -> &'static str {
                match self {
                    $(Self::$variant => $advice,)*
                }
            }
        }
    };
}

reasons! {
    /// Neighbouring segments were under 4 KiB each.
    small_segments, SmallSegments: "its segments are under 4 KiB; use larger ones",
    /// The memory came from neither a `Buffer` nor an `Arena`.
    unregistered, Unregistered:
        "its memory is not registered; take it from a BufferPool or an Arena",
    /// The locked-memory limit, or the device, did not allow the memory to be registered.
    registration_refused, RegistrationRefused:
        "its memory could not be registered; raise the locked-memory limit, as with `ulimit -l`",
    /// The memory was a mapping of a file that no card may use as it is.
    file_mapping, FileMapping:
        "its memory is a writable mapping of a file; map the file read-only, and use Arena::register_read_only",
    /// The connection had no second queue pair, as on `tcp://` or with TLS.
    no_queue_pair, NoQueuePair:
        "the connection has no second queue pair; use rdma:// without TLS, and see the log for why one did not open",
    /// The card gathers too few segments in one SEND.
    too_many_segments, TooManySegments:
        "it has too many segments for this card to gather; use fewer and larger ones",
    /// It was device memory, and had no dma-buf or the card took none.
    device_memory, DeviceMemory:
        "it is device memory that this card cannot reach; that takes a card and a GPU driver with dma-buf",
    /// The peer could not move it in place.
    peer, Peer:
        "the peer cannot move it in place; see the peer's log",
    /// It was under way when its queue pair was lost, and was finished by copying.
    resumed, Resumed:
        "it was under way when its queue pair was lost; see the log for why that happened",
}

pub(crate) fn can_move_in_place(peer: &Peer) -> bool {
    peer.address().scheme() != Scheme::Tcp && !peer.is_encrypted()
}

impl From<CopyReason> for Copied {
    fn from(reason: CopyReason) -> Self {
        match reason {
            CopyReason::SmallSegments => Self::SmallSegments,
            CopyReason::Unregistered => Self::Unregistered,
            CopyReason::RegistrationRefused => Self::RegistrationRefused,
            CopyReason::FileMapping => Self::FileMapping,
            CopyReason::TooManySegments => Self::TooManySegments,
            CopyReason::DeviceMemory => Self::DeviceMemory,
            CopyReason::Peer => Self::Peer,
            CopyReason::Resumed => Self::Resumed,
            _ => Self::NoQueuePair,
        }
    }
}

impl Copied {
    /// What `require_zero_copy` makes of it.
    pub(crate) fn refusal(self) -> Status {
        Status::failed_precondition(format!(
            "require_zero_copy is set, and an attachment would be copied: {}",
            self.advice()
        ))
    }

    /// Nobody expects `tcp://` or TLS not to copy, so they get no warning.
    pub(crate) fn warn(self, peer: &Peer) {
        static LAST: Mutex<BTreeMap<Copied, Instant>> = Mutex::new(BTreeMap::new());
        if !can_move_in_place(peer) {
            return;
        }
        let mut last = lock(&LAST);
        if last
            .get(&self)
            .is_none_or(|at| at.elapsed() >= WARNING_INTERVAL)
        {
            last.insert(self, Instant::now());
            drop(last);
            tracing::warn!(peer = %peer.address(), reason = self.name(), "bulk data is being copied: {}", self.advice());
        }
    }
}
