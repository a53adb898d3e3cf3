//! How a call failed.

use std::{borrow::Cow, error::Error as StdError, fmt, sync::Arc};

use bytes::Bytes;
use tower::BoxError;

use crate::{Address, metadata::MetadataMap};

macro_rules! codes {
    ($($number:literal $code:ident $constructor:ident $meaning:literal,)*) => {
        /// gRPC's status codes, with gRPC's numbers.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum Code {
            /// Not an error.
            Ok = 0,
            $(#[doc = $meaning] $code = $number,)*
        }

        impl Code {
            /// The code with this number, or [`Unknown`](Self::Unknown).
            pub fn from_i32(number: i32) -> Self {
                match number {
                    0 => Self::Ok,
                    $($number => Self::$code,)*
                    _ => Self::Unknown,
                }
            }
        }

        impl Status {$(
            #[doc = $meaning]
            pub fn $constructor(message: impl Into<String>) -> Self {
                Self::new(Code::$code, message)
            }
        )*}
    };
}

codes! {
    1 Cancelled cancelled "The caller gave the call up.",
    2 Unknown unknown "An error that fits no other code.",
    3 InvalidArgument invalid_argument "The request is wrong whatever the state of the system.",
    4 DeadlineExceeded deadline_exceeded "The deadline passed first.",
    5 NotFound not_found "What was asked for does not exist.",
    6 AlreadyExists already_exists "What was to be created exists.",
    7 PermissionDenied permission_denied "The caller is known, and may not do this.",
    8 ResourceExhausted resource_exhausted "A limit or a budget was reached.",
    9 FailedPrecondition failed_precondition "The system is not in the state that the call needs.",
    10 Aborted aborted "The call lost a conflict with another.",
    11 OutOfRange out_of_range "The request reaches past the valid range.",
    12 Unimplemented unimplemented "The server has no such service or method.",
    13 Internal internal "Something that should hold does not.",
    14 Unavailable unavailable "The server cannot be reached or cannot serve for now.",
    15 DataLoss data_loss "Data was lost or damaged.",
    16 Unauthenticated unauthenticated "The caller has not shown valid credentials.",
}

/// The failure of a call: a [`Code`], a message, and optionally details and trailers.
///
/// Printing it escapes control characters, since the message may come from a peer.
#[derive(Clone)]
pub struct Status(Box<Details>);

#[derive(Clone)]
struct Details {
    code: Code,
    message: String,
    details: Bytes,
    metadata: MetadataMap,
    source: Option<Arc<dyn StdError + Send + Sync>>,
    may_have_run: bool,
    server: Option<Address>,
}

impl Status {
    /// A status with this code and message.
    #[cold]
    pub fn new(code: Code, message: impl Into<String>) -> Self {
        Self::with_details(code, message, Bytes::new())
    }

    /// A status with details, by convention an encoded `google.rpc.Status`.
    pub fn with_details(code: Code, message: impl Into<String>, details: Bytes) -> Self {
        Self(Box::new(Details {
            code,
            message: message.into(),
            details,
            metadata: MetadataMap::new(),
            source: None,
            may_have_run: true,
            server: None,
        }))
    }

    /// The status for an error of a tower stack.
    ///
    /// A `Status` anywhere in its chain of sources is returned as it is. tower's `Elapsed` becomes
    /// `DeadlineExceeded`, its `Overloaded` becomes `ResourceExhausted`, and the rest `Unknown`.
    pub fn from_error(error: impl Into<BoxError>) -> Self {
        let error = match error.into().downcast::<Self>() {
            Ok(status) => return *status,
            Err(error) => error,
        };
        let first: &(dyn StdError + 'static) = &*error;
        for cause in std::iter::successors(Some(first), |error| (*error).source()) {
            if let Some(status) = cause.downcast_ref::<Self>() {
                return status.clone();
            } else if cause.is::<tower::timeout::error::Elapsed>() {
                return Self::deadline_exceeded(error.to_string());
            } else if cause.is::<tower::load_shed::error::Overloaded>() {
                return Self::resource_exhausted(error.to_string()).ran(false);
            }
        }
        Self::unknown(error.to_string()).caused_by(error)
    }

    /// The class of the failure.
    pub fn code(&self) -> Code {
        self.0.code
    }

    /// The message, exactly as it was written. Escape it before showing it.
    pub fn message(&self) -> &str {
        &self.0.message
    }

    /// The details, or nothing.
    pub fn details(&self) -> &[u8] {
        &self.0.details
    }

    /// The trailers that travel with this status.
    pub fn metadata(&self) -> &MetadataMap {
        &self.0.metadata
    }

    /// The trailers, to change.
    pub fn metadata_mut(&mut self) -> &mut MetadataMap {
        &mut self.0.metadata
    }

    /// Whether the handler may have seen the call. If not, it is safe to make it again.
    ///
    /// It is false only when the request never left this process, or the server refused it
    /// before any service saw it. It does not travel: a handler that passes on such a status
    /// has itself run, and its caller is told so.
    pub fn may_have_run(&self) -> bool {
        self.0.may_have_run
    }

    /// On a client, the server that the call failed on, named as by [`Response::server`](crate::Response::server).
    /// For a call with a [`Route`](crate::channel::Route) that found no connection, the first that it waited for.
    /// It does not travel.
    pub fn server(&self) -> Option<&Address> {
        self.0.server.as_ref()
    }

    #[cold]
    pub(crate) fn at_server(mut self, server: Option<&Address>) -> Self {
        self.0.server = server.cloned().or(self.0.server);
        self
    }

    pub(crate) fn ran(mut self, may_have_run: bool) -> Self {
        self.0.may_have_run = may_have_run;
        self
    }

    pub(crate) fn with_code(mut self, code: Code) -> Self {
        self.0.code = code;
        self
    }

    pub(crate) fn caused_by(mut self, source: impl Into<BoxError>) -> Self {
        self.0.source = Some(source.into().into());
        self
    }

    #[cold]
    pub(crate) fn over_limit(what: &str, size: usize, setting: &str, limit: usize) -> Self {
        Self::resource_exhausted(format!(
            "{what} of {size} B is over the receiver's {setting} limit of {limit} B"
        ))
    }
}

/// Whether `c` could move a cursor, start a line or turn the direction of text.
pub fn is_unsafe_to_show(c: char) -> bool {
    let marks = ['\u{61c}', '\u{200e}', '\u{200f}'];
    let layout = matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    c.is_control() || layout || marks.contains(&c)
}

fn escaped(text: &str) -> Cow<'_, str> {
    if !text.contains(is_unsafe_to_show) {
        return text.into();
    }
    let mut shown = String::new();
    for c in text.chars() {
        match is_unsafe_to_show(c) {
            true => shown.extend(c.escape_default()),
            false => shown.push(c),
        }
    }
    shown.into()
}

impl fmt::Display for Code {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

impl fmt::Display for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.code(), escaped(self.message()))
    }
}

impl fmt::Debug for Status {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Status")
            .field("code", &self.0.code)
            .field("message", &self.0.message)
            .field("may_have_run", &self.0.may_have_run)
            .field("server", &self.0.server)
            .finish_non_exhaustive()
    }
}

impl StdError for Status {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(self.0.source.as_deref()?)
    }
}

impl From<std::io::Error> for Status {
    fn from(error: std::io::Error) -> Self {
        use std::io::ErrorKind as Io;
        let code = match error.kind() {
            Io::NotFound => Code::NotFound,
            Io::AlreadyExists => Code::AlreadyExists,
            Io::PermissionDenied => Code::PermissionDenied,
            Io::InvalidInput => Code::InvalidArgument,
            Io::UnexpectedEof => Code::OutOfRange,
            Io::TimedOut => Code::DeadlineExceeded,
            Io::StorageFull | Io::QuotaExceeded | Io::OutOfMemory => Code::ResourceExhausted,
            _ => Code::Internal,
        };
        Self::new(code, error.to_string()).caused_by(error)
    }
}

impl From<crate::Error> for Status {
    fn from(error: crate::Error) -> Self {
        use crate::ErrorKind as Kind;
        let code = match error.kind() {
            Kind::InvalidAddress | Kind::InvalidInput => Code::InvalidArgument,
            Kind::Busy => Code::Aborted,
            Kind::OutOfMemory => Code::ResourceExhausted,
            _ => Code::Unavailable,
        };
        Self::new(code, error.to_string()).caused_by(error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peers_text_is_shown_escaped_and_kept_whole() {
        let text = "é \"x\"\n\x1b[2J\u{202e}";
        let status = Status::internal(text);
        assert_eq!(status.to_string(), r#"Internal: é "x"\n\u{1b}[2J\u{202e}"#);
        assert_eq!(status.message(), text);
    }
}
