//! Which method a call is for.

use std::{fmt, sync::Arc};

/// The path of a method, `/package.Service/Method`, and how a channel may treat its calls.
///
/// Only the path travels to the server.
#[derive(Clone)]
pub struct Method {
    path: Path,
    idempotent: bool,
    server_streaming: bool,
}

#[derive(Clone)]
enum Path {
    Static(&'static str),
    Shared(Arc<str>),
}

impl Method {
    /// A method that is not idempotent, and has one reply.
    #[inline]
    pub const fn from_static(path: &'static str) -> Self {
        Self::at(Path::Static(path))
    }

    /// The same, for a path that is known only at run time.
    pub fn new(path: impl Into<Arc<str>>) -> Self {
        Self::at(Path::Shared(path.into()))
    }

    #[inline]
    const fn at(path: Path) -> Self {
        Self {
            path,
            idempotent: false,
            server_streaming: false,
        }
    }

    /// Lets a channel send a call again when it may already have run.
    #[must_use]
    #[inline]
    pub const fn idempotent(mut self) -> Self {
        self.idempotent = true;
        self
    }

    /// Makes a call return at the response's headers, and not at its end.
    #[must_use]
    #[inline]
    pub const fn server_streaming(mut self) -> Self {
        self.server_streaming = true;
        self
    }

    /// `/package.Service/Method`
    #[inline]
    pub fn path(&self) -> &str {
        match &self.path {
            Path::Static(path) => path,
            Path::Shared(path) => path,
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
        self.idempotent
    }

    /// Whether [`server_streaming`](Self::server_streaming) was set.
    #[inline]
    pub fn is_server_streaming(&self) -> bool {
        self.server_streaming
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
