//! Buffers that a card can use, and the budget of locked memory.
//!
//! Buffers belong to no device. The memory behind one is registered with a device when a
//! connection on that device first needs it, and the device owns the registration. So a buffer
//! outlives reconnects and device removal, and never carries a stale key.
//!
//! A pool's memory passes from one caller to another, but its bytes never do: a [`BufferPool`] gives
//! out zeroes, or a [`BufferWriter`] that shows only what has been written to it.

mod arena;
mod borrows;
mod budget;
mod buffer;
pub(crate) mod copy_reason;
mod device;
pub(crate) mod footprint;
mod pages;
mod pool;
mod region;
mod registrar;
mod slot;
pub(crate) mod slot_pool;
mod writer;

pub use arena::Arena;
#[cfg(has_verbs)]
pub(crate) use budget::Charge;
pub(crate) use budget::{Budget, Purpose};
pub use budget::{Usage, set_limit, usage};
pub use buffer::{Buffer, Returned};
pub(crate) use device::{Device, Limits};
pub use pool::{BufferPool, PoolStats};
pub(crate) use registrar::{Job, Key, Pinned, Registrar, Unregistered};
pub(crate) use slot::Slot;
pub use writer::BufferWriter;

/// The alignment of every buffer from a [`BufferPool`], which suits `O_DIRECT`.
pub const ALIGNMENT: usize = 4096;
