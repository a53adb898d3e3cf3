//! How much memory may be locked, by registrations and by queues.

use std::sync::{Arc, LazyLock, Mutex, Weak};

use super::Device;
use crate::{Error, ErrorKind, sync::lock};

/// Optional registrations leave half the budget, up to this much, to new connections.
const HEADROOM: usize = 256 << 20;

/// What locked memory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    /// The slots that a connection cannot do without, or an arena.
    Required,
    /// The rings of a connection's queue pair and completion queue.
    #[cfg_attr(not(any(has_verbs, test)), expect(dead_code))]
    Queues,
    /// Memory that only makes things faster.
    Optional,
    /// Optional slots. They cannot be evicted while links are busy, so they get a quarter at most.
    Slots,
}

impl Purpose {
    pub(super) fn is_optional(self) -> bool {
        matches!(self, Self::Optional | Self::Slots)
    }
}

/// The locked memory of this process.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// Bytes registered with RDMA devices, in whole pages.
    pub registered_bytes: usize,
    /// The most that registrations and queues may lock together, if there is a limit.
    pub limit: Option<usize>,
    /// An estimate of the bytes that the cards' queues lock.
    pub queue_bytes: usize,
}

/// How much memory this process has registered with RDMA devices, and may.
pub fn usage() -> Usage {
    Budget::process().usage()
}

/// Sets how much memory this process's registrations and queues may lock. The default is its locked-memory limit.
pub fn set_limit(bytes: usize) {
    Budget::process().set_limit(bytes);
}

#[derive(Debug, Default)]
pub(crate) struct Budget(Mutex<Books>);

#[derive(Debug, Default)]
struct Books {
    usage: Usage,
    optional: usize,
    slots: usize,
    devices: Vec<Weak<Device>>,
}

/// Bytes taken from a budget until this is dropped.
#[derive(Debug)]
pub(crate) struct Charge {
    budget: Arc<Budget>,
    bytes: usize,
    purpose: Purpose,
}

impl Budget {
    /// The budget that all RDMA devices share.
    pub(crate) fn process() -> &'static Arc<Self> {
        static PROCESS: LazyLock<Arc<Budget>> = LazyLock::new(|| {
            let budget = Budget::default();
            lock(&budget.0).usage.limit = locked_memory_limit();
            Arc::new(budget)
        });
        &PROCESS
    }

    pub(crate) fn usage(&self) -> Usage {
        lock(&self.0).usage
    }

    pub(crate) fn set_limit(&self, bytes: usize) {
        lock(&self.0).usage.limit = Some(bytes);
    }

    pub(super) fn enrol(&self, device: &Arc<Device>) {
        let devices = &mut lock(&self.0).devices;
        devices.retain(|known| known.strong_count() > 0);
        devices.push(Arc::downgrade(device));
    }

    /// The devices that draw on this budget.
    pub(super) fn devices(&self) -> Vec<Arc<Device>> {
        let books = lock(&self.0);
        books.devices.iter().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn nothing(self: &Arc<Self>, purpose: Purpose) -> Charge {
        Charge {
            budget: self.clone(),
            bytes: 0,
            purpose,
        }
    }

    pub(super) fn charge(
        self: &Arc<Self>,
        bytes: usize,
        purpose: Purpose,
    ) -> Result<Charge, Error> {
        let mut books = lock(&self.0);
        let Usage {
            registered_bytes,
            queue_bytes,
            ..
        } = books.usage;
        if let Some(limit) = books.usage.limit
            && (registered_bytes + queue_bytes + bytes > limit
                || purpose.is_optional()
                    && books.optional + bytes > limit - HEADROOM.min(limit / 2)
                || purpose == Purpose::Slots && books.slots + bytes > limit / 4)
        {
            return Err(exhausted(bytes, books.usage));
        }
        books.adjust(purpose, |count| count + bytes);
        let mut charge = self.nothing(purpose);
        charge.bytes = bytes;
        Ok(charge)
    }
}

impl Books {
    fn adjust(&mut self, purpose: Purpose, change: impl Fn(usize) -> usize) {
        let count = match purpose {
            Purpose::Queues => &mut self.usage.queue_bytes,
            _ => &mut self.usage.registered_bytes,
        };
        *count = change(*count);
        super::changes::note();
        if purpose.is_optional() {
            self.optional = change(self.optional);
        }
        if purpose == Purpose::Slots {
            self.slots = change(self.slots);
        }
    }
}

impl Charge {
    /// Gives back what is above `bytes`, and returns how much is missing from them.
    #[cfg(has_verbs)]
    pub(crate) fn lower_to(&mut self, bytes: usize) -> usize {
        let excess = self.bytes.saturating_sub(bytes);
        self.bytes -= excess;
        lock(&self.budget.0).adjust(self.purpose, |count| count - excess);
        bytes - self.bytes
    }

    /// `other` is of the same budget and purpose.
    #[cfg(has_verbs)]
    pub(crate) fn absorb(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        lock(&self.budget.0).adjust(self.purpose, |count| count - self.bytes);
    }
}

fn exhausted(wanted: usize, usage: Usage) -> Error {
    let text = format!(
        "too little locked memory: wanted {wanted} B more with {} B registered and {} B in \
         queues, and the limit is {} B; raise it with `ulimit -l`, LimitMEMLOCK= in a systemd unit, or \
         `--ulimit memlock=-1` for a container",
        usage.registered_bytes,
        usage.queue_bytes,
        usage.limit.unwrap_or(usize::MAX),
    );
    Error::new(ErrorKind::OutOfMemory, text)
}

/// The soft limit, unless there is none or `CAP_IPC_LOCK` lifts it.
#[cfg(all(target_os = "linux", not(miri)))]
fn locked_memory_limit() -> Option<usize> {
    use rustix::{
        process::{Resource, getrlimit},
        thread::{CapabilitySet, capabilities},
    };

    /// The kernel fixes this number, as `PROC_USER_INIT_INO`.
    const FIRST_USER_NAMESPACE: &str = "user:[4026531837]";
    let may_lock =
        capabilities(None).is_ok_and(|it| it.effective.contains(CapabilitySet::IPC_LOCK));
    // The kernel asks for it in the first user namespace, so a rootless container's does not count.
    let namespace = std::fs::read_link("/proc/self/ns/user");
    let nested = namespace.is_ok_and(|name| name.as_os_str() != FIRST_USER_NAMESPACE);
    let limit = getrlimit(Resource::Memlock).current?;
    (!may_lock || nested).then_some(limit as usize)
}

#[cfg(any(not(target_os = "linux"), miri))]
fn locked_memory_limit() -> Option<usize> {
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn optional_memory_leaves_room_for_connections() {
        let budget = Arc::new(Budget::default());
        budget.set_limit(1000);
        let half = budget.charge(500, Purpose::Optional).unwrap();
        assert!(budget.charge(1, Purpose::Optional).is_err());
        let queues = budget.charge(100, Purpose::Queues).unwrap();
        let rest = budget.charge(400, Purpose::Required).unwrap();
        let error = budget.charge(7, Purpose::Required).unwrap_err();
        for part in [
            "wanted 7 B",
            "100 B in queues",
            "limit is 1000 B",
            "ulimit -l",
        ] {
            assert!(error.to_string().contains(part), "{error}");
        }
        drop((half, queues, rest));
        assert_eq!(
            budget.usage().registered_bytes + budget.usage().queue_bytes,
            0
        );
    }
}
