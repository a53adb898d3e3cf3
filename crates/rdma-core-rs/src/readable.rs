//! Waiting on a descriptor that a C library owns.

use std::os::fd::RawFd;
use std::task::{Context, Poll, ready};

use tokio::io::Interest;
use tokio::io::unix::{AsyncFd, AsyncFdReadyGuard};

use crate::{Error, Result};

/// Joins a runtime on the first wait, so its owner can be made on any thread. It has to be dropped
/// before the descriptor is closed and its number reused.
#[derive(Debug)]
pub(crate) struct Readable {
    fd: RawFd,
    registered: Option<AsyncFd<RawFd>>,
}

impl Readable {
    pub(crate) fn new(fd: RawFd) -> Self {
        Self {
            fd,
            registered: None,
        }
    }

    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<AsyncFdReadyGuard<'_, RawFd>>> {
        let fd = match &mut self.registered {
            Some(fd) => fd,
            slot @ None => slot.insert(register(self.fd)?),
        };
        Poll::Ready(ready!(fd.poll_read_ready(cx)).map_err(|_| Error::NoRuntime))
    }
}

// The replacement needs a very recent tokio. Its condition holds: owners drop this before closing.
#[allow(deprecated)]
fn register(fd: RawFd) -> Result<AsyncFd<RawFd>> {
    tokio::runtime::Handle::try_current().map_err(|_| Error::NoRuntime)?;
    AsyncFd::with_interest(fd, Interest::READABLE).map_err(|error| match error.raw_os_error() {
        Some(errno) => Error::os("epoll_ctl", errno),
        None => Error::NoRuntime,
    })
}

pub(crate) fn set_nonblocking(fd: RawFd) -> Result<()> {
    // SAFETY: F_SETFL takes an integer and touches no memory.
    crate::error::check("fcntl", unsafe {
        libc::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK)
    })
}
