//! Which method a call is for.

use std::{
    collections::BTreeSet,
    fmt,
    sync::{Arc, Mutex},
};

use crate::sync::lock;

/// The path of a method, `/package.Service/Method`, and how a channel may treat its calls.
///
/// Only the path travels to the server. If a server passes a request's method on to a channel, that call returns at
/// the headers when its response turns out to be a stream.
#[derive(Clone)]
pub struct Method(Path);

/// The flags are in each variant, where they take no space beside the tag. That keeps a request
/// small enough to be moved without a call to `memcpy`.
#[derive(Clone)]
enum Path {
    Static(Flags, &'static str),
    Shared(Flags, Arc<str>),
}

#[derive(Clone, Copy)]
struct Flags {
    idempotent: bool,
    replies: Replies,
}

/// What a caller knows of a response, which decides when its call returns.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Replies {
    /// It returns at the end.
    One,
    /// It returns at the headers.
    Stream,
    /// The method came over the wire, which does not say. A proxy must not wait for the end of a stream.
    Unknown,
}

const PLAIN: Flags = Flags {
    idempotent: false,
    replies: Replies::One,
};

impl Method {
    /// A method that is not idempotent, and has one reply.
    #[inline]
    pub const fn from_static(path: &'static str) -> Self {
        Self(Path::Static(PLAIN, path))
    }

    /// The same, for a path that is known only at run time.
    pub fn new(path: impl Into<Arc<str>>) -> Self {
        Self(Path::Shared(PLAIN, path.into()))
    }

    /// A method that is as cheap to clone as a static one, unless the process has met too many. A
    /// server clones one for each call, often on another core than the one that drops it.
    pub(crate) fn interned(path: Box<str>) -> Self {
        /// Peers choose the names, so together they keep at most 256 KiB.
        const MOST: usize = 1024;
        static PATHS: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
        let mut paths = lock(&PATHS);
        match paths.get(&*path) {
            Some(known) => Self::from_static(known),
            None if paths.len() >= MOST => Self::new(path),
            None => {
                let path = Box::leak(path);
                paths.insert(path);
                Self::from_static(path)
            }
        }
    }

    fn flags(&self) -> Flags {
        let (Path::Static(flags, _) | Path::Shared(flags, _)) = &self.0;
        *flags
    }

    const fn flags_mut(&mut self) -> &mut Flags {
        let (Path::Static(flags, _) | Path::Shared(flags, _)) = &mut self.0;
        flags
    }

    /// Lets a channel send a call again when it may already have run.
    #[must_use]
    #[inline]
    pub const fn idempotent(mut self) -> Self {
        self.flags_mut().idempotent = true;
        self
    }

    /// Makes a call return at the response's headers, and not at its end.
    #[must_use]
    #[inline]
    pub const fn server_streaming(mut self) -> Self {
        self.flags_mut().replies = Replies::Stream;
        self
    }

    /// `/package.Service/Method`
    #[inline]
    pub fn path(&self) -> &str {
        match &self.0 {
            Path::Static(_, path) => path,
            Path::Shared(_, path) => path,
        }
    }

    /// `package.Service`
    pub fn service(&self) -> &str {
        self.parts().0
    }

    /// `Method`
    pub fn name(&self) -> &str {
        self.parts().1
    }

    /// Whether [`idempotent`](Self::idempotent) was set.
    pub fn is_idempotent(&self) -> bool {
        self.flags().idempotent
    }

    /// Whether [`server_streaming`](Self::server_streaming) was set.
    #[inline]
    pub fn is_server_streaming(&self) -> bool {
        self.replies() == Replies::Stream
    }

    #[inline]
    pub(crate) fn replies(&self) -> Replies {
        self.flags().replies
    }

    /// For one that a peer has named.
    pub(crate) fn of_unknown_shape(mut self) -> Self {
        self.flags_mut().replies = Replies::Unknown;
        self
    }

    fn parts(&self) -> (&str, &str) {
        let path = self.path().trim_start_matches('/');
        path.split_once('/').unwrap_or((path, ""))
    }
}

/// A path is safe to log, and fits the first frame of a call.
pub(crate) fn is_valid_path(path: &[u8]) -> bool {
    path.len() <= 255 && path.starts_with(b"/") && path.iter().all(u8::is_ascii_graphic)
}

impl From<&'static str> for Method {
    fn from(path: &'static str) -> Self {
        Self::from_static(path)
    }
}

impl From<String> for Method {
    fn from(path: String) -> Self {
        Self::new(path)
    }
}

impl fmt::Display for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.path())
    }
}

impl fmt::Debug for Method {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self.path(), f)
    }
}
