//! Buffers that a card can use, and the budget of locked memory.
//!
//! Buffers belong to no device. The memory behind one is registered with a device when a
//! connection on that device first needs it, and the device owns the registration. So a buffer
//! outlives reconnects and device removal, and never carries a stale key.
//!
//! A pool's memory passes from one caller to another, but its bytes never do: a [`BufferPool`] gives
//! out zeroes, or a [`BufferWriter`] that shows only what has been written to it.

mod arena;
mod budget;
mod buffer;
mod changes;
pub(crate) mod copier;
pub(crate) mod copy_reason;
mod device;
mod device_memory;
pub(crate) mod footprint;
pub(crate) mod layout;
#[cfg(all(target_os = "linux", not(miri)))]
mod mapping;
mod numa;
mod pool;
mod region;
mod registrar;
mod slot;
pub(crate) mod slot_pool;
mod source;
mod stable;
#[cfg(all(feature = "testing", target_os = "linux"))]
pub(crate) mod stand_in;
mod system;
mod target;
mod writer;

pub use arena::{Arena, DeviceArena, DeviceSlice, DeviceSliceMut, Pages, PagesMut};
#[cfg(has_verbs)]
pub(crate) use budget::Charge;
pub(crate) use budget::{Budget, Purpose};
pub use budget::{Usage, set_limit, usage};
pub use buffer::{Buffer, Returned};
pub use changes::on_change;
pub(crate) use device::{Device, Limits};
pub use device_memory::{DeviceMemory, DmaBuf};
pub use pool::{BufferPool, PoolStats};
pub(crate) use registrar::{Job, Key, Pinned, Registrar, Unregistered};
pub(crate) use slot::Slot;
pub(crate) use source::Cursor;
pub use source::Source;
pub use target::{Filled, Lent, Target};
pub use writer::BufferWriter;

/// The alignment of every buffer from a [`BufferPool`], which suits `O_DIRECT`.
pub const ALIGNMENT: usize = 4096;
