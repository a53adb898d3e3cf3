//! Safe, owned RDMA verbs and an async connection manager for tokio.
//!
//! A [`Listener`] yields [`Request`]s and a client resolves a [`Route`]. Either becomes a
//! [`Connection`] when it is given a [`QueuePair`]. The queue pair owns each posted buffer until
//! the request completes, so safe code cannot free or touch memory that the card may use.
//!
//! ```no_run
//! # #[cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]
//! # mod example {
//! use rdma_core_rs::{
//!     Chunk, Completion, ConnectParams, ProtectionDomain, QueueConfig, QueuePair,
//!     ResolveOptions, Route, Signal,
//! };
//!
//! # async fn run() -> Result<(), Box<dyn std::error::Error>> {
//! let server: std::net::SocketAddr = "192.0.2.1:7471".parse()?;
//! let route = Route::resolve(server, &ResolveOptions::new()).await?;
//!
//! let domain = ProtectionDomain::new(route.device())?;
//! let (region, mut chunks) = domain.allocate(1, 4096)?;
//! let mut queue = QueuePair::<Chunk, Chunk>::new(&domain, &QueueConfig::new())?;
//! queue.push_recv(0, [(chunks.remove(0), &region)])?;
//!
//! let mut connection = route.connect(queue, &ConnectParams::new(), b"hello").await?;
//! connection.established().await?;
//!
//! let queue = connection.queue_pair();
//! // Some cards take no inline data: see `max_inline`.
//! queue.push_inline(1, b"ping", Signal::No)?;
//! queue.post()?;
//! if let Completion::Received(mut done) = queue.completion().await? {
//!     let len = done.result()?;
//!     let reply = done.next().expect("one buffer was posted");
//!     println!("{:?}", &reply[..len]);
//! }
//! # Ok(()) } }
//! ```
//!
//! # Features
//!
//! `dlopen` (the default) loads libibverbs and librdmacm at run time. `verbs` links to them, and
//! wins if both are on. With neither, or off Linux, this crate is empty.
//!
//! # Threads
//!
//! One thread sleeps until a device reports an event or is removed, or an address changes. Another
//! sleeps on the one CM event channel that all routes, requests and connections share.
//!
//! Async functions and destructors make their slow calls on short-lived threads of this crate, so
//! neither a task nor a runtime's shutdown waits for them. Plain functions that open or create
//! something, such as [`Listener::bind`] and [`QueuePair::new`], wait for the card's firmware on the
//! caller's thread.
//!
//! # Panics
//!
//! Waiting for requests or completions needs a tokio runtime. Without one the result is [`Error::NoRuntime`], but
//! tokio panics if the runtime was built without I/O.
#![cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]

mod blocking;
mod cm;
mod device;
mod error;
mod mailbox;
mod memory;
mod queue;
mod readable;
mod sync;
mod sys;

pub use blocking::{offload, offload_setup};
pub use cm::{
    AckTimeout, Address, Cause, ConnectParams, Connection, Event, Failure, FailureEvent, IbAddress,
    ListenOptions, Listener, Request, ResolveOptions, RetryCount, Route, local_addresses,
};
pub use device::{
    Device, DeviceEvent, DeviceEvents, Fabric, Gid, Identity, Limits, Port, PortState,
    next_network_change,
};
pub use error::{Error, Result};
pub use memory::{
    Chunk, LocalAccess, MemoryRegion, ProtectionDomain, RecvBuffer, RemoteAccess, RemoteAddress,
    RemoteRegion, SendBuffer, StableMemory,
};
pub use queue::{
    Completion, CompletionGroup, Done, List, QueueConfig, QueuePair, RecvList, Routed, SendList,
    Signal, WorkError,
};
