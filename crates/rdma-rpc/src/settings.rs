//! The settings that channels and servers have in common.

use std::time::Duration;

pub(crate) use rdma_transport::check_range;
use rdma_transport::{Config, Error};

use crate::proto::Options;

#[derive(Clone, Debug, Default)]
pub(crate) struct Settings {
    pub(crate) transport: Config,
    pub(crate) options: Options,
}

impl Settings {
    /// Checks every setting, and returns the transport's, which announce our limits.
    pub(crate) fn transport_config(&self) -> Result<Config, Error> {
        self.options.limits.validate()?;
        let times = Duration::from_millis(10)..=Duration::from_secs(365 * 24 * 3600);
        check_range("offer_timeout", self.options.offer_timeout, times)?;
        self.transport.validate()?;
        Ok(self
            .transport
            .clone()
            .greeting(self.options.limits.encode()))
    }
}

/// The setters of a builder that has a `settings` field.
macro_rules! common_setters {
    () => {
        $crate::settings::common_setters! { @limits
            /// The largest message that this side accepts. Default 16 MiB.
            max_message,
            /// The largest headers, or status with trailers, that this side accepts: at least
            /// 1 KiB, default 64 KiB. Each entry counts 32 B beside its key and value.
            max_metadata,
            /// The largest attachment that this side accepts. Default 1 GiB.
            max_attachment,
        }

        /// How many bytes of a call's messages may wait unread on this side: at least 64 KiB. A message over
        /// half of it is sent only when its reader asks.
        ///
        /// By default it is 128 KiB, and a channel widens it to 1 MiB for a stream of large messages whose
        /// reader has had to wait for the network. On `grpc://` it is 1 MiB. A window that is set here stays as it is.
        pub fn window(mut self, bytes: usize) -> Self {
            let limits = &mut self.settings.options.limits;
            (limits.window, limits.wide_window) = (bytes, bytes);
            self.settings.options.has_own_window = true;
            self
        }

        /// How long an attachment of this side's stays on offer while its receiver neither takes nor drops it:
        /// 10 ms to a year, default 15 minutes. It then lapses, and its memory is free.
        pub fn offer_timeout(mut self, timeout: ::std::time::Duration) -> Self {
            self.settings.options.offer_timeout = timeout;
            self
        }

        /// Fails an attachment over 16 KiB with `FailedPrecondition`, naming the reason, where this
        /// side would otherwise copy it. See [`Copies`](crate::Copies).
        pub fn require_zero_copy(mut self) -> Self {
            self.settings.options.require_zero_copy = true;
            self
        }

        $crate::settings::common_setters! { @transport
            /// The most receives that a connection keeps posted: 3 to 4096, default 16. An idle
            /// connection keeps three.
            slots(slots: usize),
            /// The size of a slot: 512 B to 1 MiB, default 8 KiB (64 KiB on `tcp://`). With TLS the
            /// default is 16 KiB, which is also the most.
            slot_size(bytes: usize),
            /// How to wait for the device. By default, spin briefly and then sleep.
            wait(wait: $crate::Wait),
            /// The time allowed for any TLS handshake, and for the exchange of greetings. Default 10 s,
            /// and 120 s on `grpc://`.
            handshake_timeout(timeout: ::std::time::Duration),
            /// Pings after `interval` of silence, and gives the peer up after `timeout` more.
            /// Defaults 5 s and 10 s. Unless this is set, `grpc://` has only TCP's keepalive.
            keepalive(interval: ::std::time::Duration, timeout: ::std::time::Duration),
            /// Sends no pings, so a peer that dies while no data moves, or that stops reading, is
            /// never noticed.
            no_keepalive(),
            /// The type-of-service byte (DSCP × 4), which chooses the priority on RoCE.
            traffic_class(class: u8),
            /// How long the card waits for an acknowledgement before it sends a packet again: 8 µs
            /// to 60 s. The kernel's default on RoCE is 0.5 to 2 s. After eight such waits in a
            /// row the connection ends. iWARP and `tcp://` ignore it.
            ack_timeout(timeout: ::std::time::Duration),
            /// The InfiniBand partition of `ib://` addresses. Default `0xffff`. `rdma://` refuses
            /// it, since there the IP address's interface decides the partition.
            partition_key(key: u16),
        }
    };
    (@limits $($(#[$doc:meta])* $name:ident,)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, bytes: usize) -> Self {
            self.settings.options.limits.$name = bytes;
            self
        }
    )*};
    (@transport $($(#[$doc:meta])* $name:ident($($argument:ident: $type:ty),*),)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $($argument: $type),*) -> Self {
            self.settings.transport = self.settings.transport.$name($($argument),*);
            self
        }
    )*};
}

pub(crate) use common_setters;
