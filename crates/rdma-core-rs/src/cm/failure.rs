//! What a failed CM event means. The same status reads differently by event and by fabric.

use std::{fmt, io};

use crate::Fabric;

/// The CM event that reported a [`Failure`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum FailureEvent {
    /// `ADDR_ERROR`: no device reaches the address.
    AddressError,
    /// `ROUTE_ERROR`: no path was found.
    RouteError,
    /// `CONNECT_ERROR`: the handshake failed.
    ConnectError,
    /// `UNREACHABLE`: the peer did not answer.
    Unreachable,
    /// `REJECTED`: the peer's kernel or application said no.
    Rejected,
}

/// A [`Failure`], sorted by what can be done about it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Cause {
    /// The host is up, and nothing listens on that port.
    NothingListening,
    /// The peer still had an old connection with this queue pair number, and has now dropped it.
    /// Try again at once.
    StaleConnection,
    /// The listener rejected or dropped the request. Its private data may say why.
    Refused,
    /// The peer gave up on the handshake.
    Abandoned,
    /// The peer is short of resources.
    NoResources,
    /// The two sides' parameters do not fit, and trying again will not help.
    Incompatible,
    /// No RDMA device or path leads to the address.
    NoRoute,
    /// The peer did not answer.
    NoAnswer,
    /// Anything else.
    Other,
}

/// Why resolving or connecting failed, or why a connection broke.
///
/// A call that fails at once is reported like the event that another fabric would give.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Failure {
    event: FailureEvent,
    status: i32,
    fabric: Option<Fabric>,
    private_data: Vec<u8>,
}

impl Failure {
    pub(super) fn new(
        event: FailureEvent,
        status: i32,
        fabric: Option<Fabric>,
        private_data: Vec<u8>,
    ) -> Self {
        Self {
            event,
            status,
            fabric,
            private_data,
        }
    }

    /// The event.
    pub fn event(&self) -> FailureEvent {
        self.event
    }

    /// The event's status: a negated errno, or if positive an InfiniBand CM code.
    pub fn status(&self) -> i32 {
        self.status
    }

    /// What came with a rejection. InfiniBand and RoCE pad it with zeros.
    pub fn private_data(&self) -> &[u8] {
        &self.private_data
    }

    /// The kind of failure.
    pub fn cause(&self) -> Cause {
        self.decode().0
    }

    fn decode(&self) -> (Cause, &'static str) {
        use FailureEvent::*;
        const NOT_LISTENING: (Cause, &str) = (
            Cause::NothingListening,
            "nothing is listening: check the port and that the server is running",
        );
        const REFUSED: (Cause, &str) = (
            Cause::Refused,
            "the listener refused or dropped the request: check the server's log",
        );
        const NO_ANSWER: (Cause, &str) = (
            Cause::NoAnswer,
            "the peer did not answer: check that its host is up, has an RDMA device on this network, and is not behind a firewall",
        );

        let errno = self.status.saturating_neg();
        match (self.event, self.status) {
            (AddressError, _) if matches!(errno, libc::ETIMEDOUT | libc::EHOSTUNREACH) => NO_ANSWER,
            (AddressError, _) => (
                Cause::NoRoute,
                "no RDMA device reaches that address: compare `ip route get` with `rdma link show`",
            ),
            (RouteError, _) if self.fabric == Some(Fabric::InfiniBand) => (
                Cause::NoRoute,
                "no path to the peer: check the subnet manager and the partition key",
            ),
            (RouteError, _) => (
                Cause::NoRoute,
                "no path to the peer: use the address of an RDMA interface, not loopback",
            ),
            (Rejected, 8) => NOT_LISTENING,
            (Rejected, 10) => (
                Cause::StaleConnection,
                "stale connection: the peer remembered this queue pair from before a restart, so connect again",
            ),
            (Rejected, 28) => REFUSED,
            (Rejected, 4) => (
                Cause::Abandoned,
                "the peer gave up waiting for the handshake",
            ),
            (Rejected, 1 | 3) => (
                Cause::NoResources,
                "the peer is out of queue pairs or other resources",
            ),
            (Rejected, 12 | 13) => (
                Cause::NoRoute,
                "the peer cannot use this path: check GIDs, VLANs and the RoCE version on both sides",
            ),
            (Rejected, 26) => (
                Cause::Incompatible,
                "the peer cannot use this MTU: make it the same on both sides",
            ),
            (Rejected, 5 | 9 | 27 | 31 | 35) => (
                Cause::Incompatible,
                "the peer does not support these connection parameters",
            ),
            // Some iWARP cards report an application's rejection with this errno too.
            (Rejected, _) if errno == libc::ECONNREFUSED && self.private_data.is_empty() => {
                NOT_LISTENING
            }
            (Rejected, _) if matches!(errno, libc::ECONNREFUSED | libc::ECONNRESET) => REFUSED,
            (Rejected, _) => (Cause::Other, "the peer rejected the connection"),
            // Service-resolution codes, which look like EPERM and ENOENT.
            (Unreachable, 1) => NOT_LISTENING,
            (Unreachable, 2) => REFUSED,
            (Unreachable, 3..) => (Cause::Other, "the peer could not resolve the service"),
            (Unreachable, _) => NO_ANSWER,
            (ConnectError, _) if errno == libc::ETIMEDOUT => NO_ANSWER,
            (ConnectError, _) => (
                Cause::Other,
                "the handshake failed: check that the peer is an RDMA listener on the same kind of fabric",
            ),
        }
    }
}

impl fmt::Display for Failure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = match self.event {
            FailureEvent::AddressError => "ADDR_ERROR",
            FailureEvent::RouteError => "ROUTE_ERROR",
            FailureEvent::ConnectError => "CONNECT_ERROR",
            FailureEvent::Unreachable => "UNREACHABLE",
            FailureEvent::Rejected => "REJECTED",
        };
        write!(f, "{} ({event}", self.decode().1)?;
        if let Some(fabric) = self.fabric {
            write!(f, " on {fabric}")?;
        }
        write!(f, ", status {}", self.status)?;
        // librdmacm reports its own failures as a bare -1, which is not EPERM.
        if self.status < -1 {
            write!(
                f,
                ": {}",
                io::Error::from_raw_os_error(self.status.saturating_neg())
            )?;
        }
        f.write_str(")")
    }
}

impl std::error::Error for Failure {}

#[cfg(test)]
mod tests {
    use super::FailureEvent::*;
    use super::*;

    #[test]
    fn statuses_are_decoded_by_event_and_fabric() {
        let (roce, iwarp) = (Fabric::Roce, Fabric::Iwarp);
        for (event, status, fabric, data, cause, text) in [
            (
                Rejected,
                8,
                roce,
                "",
                Cause::NothingListening,
                "nothing is listening",
            ),
            (
                Rejected,
                10,
                roce,
                "",
                Cause::StaleConnection,
                "stale connection",
            ),
            (
                Rejected,
                28,
                roce,
                "",
                Cause::Refused,
                "REJECTED on RoCE, status 28)",
            ),
            (
                Rejected,
                -libc::ECONNREFUSED,
                iwarp,
                "",
                Cause::NothingListening,
                "Connection refused",
            ),
            (
                Rejected,
                -libc::ECONNREFUSED,
                iwarp,
                "no",
                Cause::Refused,
                "listener refused",
            ),
            (
                Rejected,
                -libc::ECONNRESET,
                iwarp,
                "",
                Cause::Refused,
                "listener refused",
            ),
            (
                Unreachable,
                -libc::ETIMEDOUT,
                roce,
                "",
                Cause::NoAnswer,
                "did not answer",
            ),
            (
                RouteError,
                -libc::ENODEV,
                roce,
                "",
                Cause::NoRoute,
                "not loopback",
            ),
            (
                RouteError,
                -libc::ETIMEDOUT,
                Fabric::InfiniBand,
                "",
                Cause::NoRoute,
                "subnet manager",
            ),
            (
                ConnectError,
                i32::MIN,
                roce,
                "",
                Cause::Other,
                "handshake failed",
            ),
        ] {
            let failure = Failure::new(event, status, Some(fabric), data.into());
            assert_eq!(failure.cause(), cause, "{failure}");
            assert!(failure.to_string().contains(text), "{failure}");
        }
    }

    #[test]
    fn codes_that_only_look_like_an_errno_are_not_shown_as_one() {
        for (event, status) in [(Unreachable, 1), (Unreachable, 2), (AddressError, -1)] {
            let text = Failure::new(event, status, None, Vec::new()).to_string();
            assert!(text.ends_with(&format!("status {status})")), "{text}");
        }
    }
}
