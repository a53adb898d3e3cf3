//! The one error type of the transport.

use std::{fmt, io, sync::Arc};

/// Why a connection could not be made, or why it ended.
///
/// The text names the cause and what to check; [`kind`](Self::kind) is for programs.
#[derive(Clone)]
pub struct Error(Arc<Details>);

struct Details {
    kind: ErrorKind,
    message: String,
}

/// The class of an [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An address is malformed or cannot be used in this role.
    InvalidAddress,
    /// A setting or an argument is out of range.
    InvalidInput,
    /// This build or this host has no RDMA.
    NoDevice,
    /// Another listener has the address.
    AddressInUse,
    /// The name did not resolve, or there is no route to the peer.
    Unreachable,
    /// The peer's host answered, but nothing is listening there.
    NotListening,
    /// The peer's kernel took the attempt for a connection that it still remembers.
    Stale,
    /// The listener refused the connection.
    Rejected(RejectReason),
    /// Connecting or the handshake took too long.
    TimedOut,
    /// One side closed the connection in an orderly way.
    Closed,
    /// The connection broke.
    Disconnected,
    /// The peer stopped answering keepalives, or stopped reading.
    PeerDead,
    /// The peer broke the protocol, or speaks another one.
    Protocol,
    /// Memory could not be allocated or registered.
    OutOfMemory,
    /// The RDMA device went away.
    DeviceRemoved,
    /// A call to the device or the operating system failed.
    Io,
    /// The connection was made, but the path does not carry full-size packets.
    LargePacketsLost,
    /// The server does not have the session that was to be resumed.
    SessionUnknown,
    /// The peer does not use TLS, a certificate was refused, or a packet was not authentic.
    Tls,
    /// Bytes of an arena are borrowed. They can be had later, or by a method that waits.
    Busy,
    /// The server's health service does not say that it is serving.
    Unhealthy,
}

/// Why a listener refused a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RejectReason {
    /// It has reached its limit of connections or of memory.
    Busy,
    /// It is shutting down.
    Draining,
    /// It shares no protocol version with the connector.
    Version,
    /// It does not admit this peer.
    NotAllowed,
    /// It gave no reason, or one that this version does not know.
    Unspecified,
    /// It takes only connections with TLS.
    TlsRequired,
}

impl Error {
    /// Makes an error, for example in a custom resolver.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self(Arc::new(Details { kind, message }))
    }

    /// The class of this error.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// Puts what was being done in front of the text.
    pub(crate) fn context(self, what: impl fmt::Display) -> Self {
        Self::new(self.kind(), format!("{what}: {self}"))
    }

    #[cold]
    pub(crate) fn protocol(what: impl fmt::Display) -> Self {
        Self::new(
            ErrorKind::Protocol,
            format!("the peer broke the protocol: {what}"),
        )
    }

    pub(crate) fn rejected(reason: RejectReason) -> Self {
        Self::new(
            ErrorKind::Rejected(reason),
            format!("the server rejected the connection: {reason}"),
        )
    }

    pub(crate) fn disconnected() -> Self {
        Self::new(ErrorKind::Disconnected, "the peer disconnected")
    }

    pub(crate) fn io(step: &str, error: &io::Error) -> Self {
        use io::ErrorKind as Io;
        let (kind, hint) = match error.kind() {
            Io::AddrInUse => (ErrorKind::AddressInUse, "; another listener has the port"),
            Io::AddrNotAvailable => (
                ErrorKind::InvalidAddress,
                "; the address does not belong to this host",
            ),
            Io::ConnectionRefused => (
                ErrorKind::NotListening,
                "; nothing is listening there: check the port and that the server runs",
            ),
            Io::HostUnreachable | Io::NetworkUnreachable => (ErrorKind::Unreachable, ""),
            Io::TimedOut => (ErrorKind::TimedOut, ""),
            Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe | Io::UnexpectedEof => {
                (ErrorKind::Disconnected, "")
            }
            _ => (ErrorKind::Io, ""),
        };
        Self::new(kind, format!("{step}: {error}{hint}"))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.kind())
    }
}

impl std::error::Error for Error {}

impl fmt::Display for RejectReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Busy => "it is busy (at its limit of connections or of registered memory)",
            Self::Draining => "it is shutting down",
            Self::Version => "it speaks another version of the protocol",
            Self::NotAllowed => "this peer is not allowed to connect",
            Self::Unspecified => "it gave no reason",
            Self::TlsRequired => "it requires TLS, and this side is not set up for that",
        })
    }
}
