//! The crate's error type.

use std::ffi::c_int;
use std::io;
use std::ops::RangeInclusive;

use crate::{Address, Failure, sys};

/// A result whose error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation failed.
#[derive(Clone, Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The `dlopen` build found no C libraries on this host.
    #[error(
        "libibverbs.so.1 or librdmacm.so.1 could not be loaded: install rdma-core \
         (on Debian: libibverbs1, librdmacm1 and ibverbs-providers)"
    )]
    LibraryMissing,
    /// This host has no RDMA device.
    #[error(
        "no RDMA device found: check `rdma link show`, that the card's provider is installed \
         (ibverbs-providers) and that /dev/infiniband is visible to this process"
    )]
    NoDevice,
    /// This process was forked from one that had already used RDMA.
    #[error(
        "this process is a fork of one that had already used RDMA, whose devices it cannot use: \
         fork before the first use, or start the child with exec (in Python, the \"spawn\" method)"
    )]
    Forked,
    /// No device has this name.
    #[error("no RDMA device is named {0:?}: `rdma link show` lists them")]
    UnknownDevice(String),
    /// The named device was removed. Open it again once it has returned.
    #[error("RDMA device {0} was removed")]
    DeviceRemoved(String),
    /// An [`IbAddress`](crate::IbAddress) was used on a host without InfiniBand.
    #[error(
        "GID addresses (AF_IB) need a native InfiniBand port and this host has none: \
         on RoCE and iWARP, use the interface's IP address"
    )]
    NoInfiniBand,
    /// Something else is listening there.
    #[error("{0} is already in use: `rdma resource show cm_id` shows RDMA listeners")]
    AddressInUse(Address),
    /// The local address belongs to no RDMA device.
    #[error("{0} is not an address of an RDMA device on this host")]
    AddressNotAvailable(Address),
    /// Resolving or connecting failed, or the connection ended.
    #[error(transparent)]
    Connection(#[from] Failure),
    /// A registration would pass the locked-memory limit.
    #[error(
        "cannot lock {wanted} more bytes of memory, with a limit of {limit} bytes: raise it with \
         `ulimit -l` or systemd's LimitMEMLOCK, or grant CAP_IPC_LOCK"
    )]
    #[non_exhaustive]
    LockedMemory {
        /// The size of the registration.
        wanted: usize,
        /// The process's `RLIMIT_MEMLOCK`.
        limit: u64,
    },
    /// A number is outside what the protocol or the device allows.
    #[error("{name} is {value}, but must be from {min} to {max}")]
    #[non_exhaustive]
    OutOfRange {
        /// What the number means.
        name: &'static str,
        /// The number given.
        value: u64,
        /// The least allowed.
        min: u64,
        /// The most allowed.
        max: u64,
    },
    /// The arguments do not fit together.
    #[error("{0}")]
    Invalid(&'static str),
    /// Every slot of the send or receive queue is taken.
    #[error("the work queue is full: poll for completions first")]
    QueueFull,
    /// A send was pushed before [`Event::Established`](crate::Event::Established).
    #[error("nothing can be sent before the connection is established")]
    NotEstablished,
    /// The connection has ended, or an earlier post failed.
    #[error("the queue pair is closed: its connection has ended or a post has failed")]
    Closed,
    /// An event was awaited outside a tokio runtime, or its runtime has shut down.
    #[error("waiting for RDMA events needs a running tokio runtime")]
    NoRuntime,
    /// A library or system call failed.
    #[error("{call} failed: {}{}", describe(*errno), hint(call, *errno))]
    #[non_exhaustive]
    Os {
        /// The C function.
        call: &'static str,
        /// Its error number, or 0 if it set none.
        errno: i32,
    },
    /// The `dlopen` build found C libraries that lack this function.
    #[error("libibverbs or librdmacm has no {0}: install rdma-core 23 or newer")]
    LibraryTooOld(&'static str),
    /// The device cannot be opened or has no reliable connections, or that is so of every device.
    /// The text gives each one's reason.
    #[error("{0}")]
    Unusable(String),
    /// The device's node GUID is 0, and the connection manager cannot use such a device.
    #[error(
        "the device's node GUID is 0, as an SR-IOV function's is until it is given one: on its host, \
         run `ip link set PF vf N mac MAC` for RoCE or `ip link set PF vf N node_guid GUID` for \
         InfiniBand, and then bind the function to its driver again"
    )]
    NoGuid,
    /// A GID can be reached from these ports, which may be on different fabrics.
    #[error(
        "several InfiniBand ports have the destination's subnet prefix, so set the source to one of: {0}"
    )]
    SeveralPorts(String),
}

impl Error {
    pub(crate) fn os(call: &'static str, errno: c_int) -> Self {
        Self::Os { call, errno }
    }

    /// The error of a call that has just set `errno`.
    pub(crate) fn last(call: &'static str) -> Self {
        Self::os(call, sys::errno())
    }

    /// Whether this process is at its limit of open files, or the system is.
    pub(crate) fn is_lack_of_descriptors(&self) -> bool {
        matches!(
            self,
            Self::Os {
                errno: libc::EMFILE | libc::ENFILE,
                ..
            }
        )
    }

    pub(crate) fn io(call: &'static str, error: &io::Error) -> Self {
        Self::os(call, error.raw_os_error().unwrap_or(libc::EIO))
    }
}

fn describe(errno: c_int) -> String {
    match errno {
        0 => "the provider gave no reason".into(),
        _ => io::Error::from_raw_os_error(errno).to_string(),
    }
}

fn hint(call: &str, errno: c_int) -> &'static str {
    match errno {
        libc::EIO if call == "ibv_create_cq" => {
            "; erdma says this of any cause, so check the locked-memory limit (`ulimit -l`) first"
        }
        // libibverbs says this of a file that is closed to the user, too.
        libc::ENOENT if call == "ibv_open_device" => {
            "; check the permissions of /dev/infiniband, and that the device's file is there"
        }
        libc::EACCES | libc::EPERM => {
            "; check the permissions of /dev/infiniband, and that a port below 1024 is not asked for"
        }
        libc::EFAULT if call == "ibv_reg_mr" => {
            "; the kernel cannot pin these pages: they may be protected, a device's, past the end of \
             their file, or a file's that the card was to write"
        }
        libc::EMFILE => "; raise `ulimit -n`",
        libc::ENOMEM => "; check the locked-memory limit (`ulimit -l`)",
        _ => "",
    }
}

/// Checks a call that returns 0 or an error number.
#[inline]
pub(crate) fn check(call: &'static str, result: c_int) -> Result<()> {
    match result {
        0 => Ok(()),
        _ => Err(Error::os(call, sys::verb_errno(result))),
    }
}

/// Calls a constructor that fails by returning null. Some providers do not set `errno` then, so an
/// old value must not be there to be taken for the cause.
pub(crate) fn created<T>(call: &'static str, create: impl FnOnce() -> *mut T) -> Result<*mut T> {
    sys::clear_errno();
    let pointer = create();
    if pointer.is_null() {
        Err(Error::last(call))
    } else {
        Ok(pointer)
    }
}

#[inline]
pub(crate) fn in_range(
    name: &'static str,
    value: usize,
    range: RangeInclusive<usize>,
) -> Result<()> {
    if range.contains(&value) {
        return Ok(());
    }
    let (min, max) = (*range.start() as u64, *range.end() as u64);
    Err(Error::OutOfRange {
        name,
        value: value as u64,
        min,
        max,
    })
}
