//! Limiting how many attempts this process makes on one peer at once.
//!
//! An RDMA attempt registers memory and creates queues on both sides before it can succeed. If a
//! thousand start together they share the time, all run out of it, and all start again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
};

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{Address, sync::lock};

const AT_ONCE: usize = 16;

/// One queue for each peer, so that a silent one holds up no other.
static QUEUES: Mutex<BTreeMap<Address, Weak<Semaphore>>> = Mutex::new(BTreeMap::new());

/// Waits, first come first served, for a permit that lasts until it is dropped.
pub(super) async fn acquire(peer: &Address) -> OwnedSemaphorePermit {
    let permit = queue(peer).acquire_owned().await;
    permit.expect("the semaphore is never closed")
}

fn queue(peer: &Address) -> Arc<Semaphore> {
    let mut queues = lock(&QUEUES);
    if let Some(queue) = queues.get(peer).and_then(Weak::upgrade) {
        return queue;
    }
    queues.retain(|_, queue| queue.strong_count() > 0);
    let queue = Arc::new(Semaphore::new(AT_ONCE));
    queues.insert(peer.clone(), Arc::downgrade(&queue));
    queue
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::*;

    #[test]
    fn a_crowded_peer_holds_up_only_its_own_attempts() {
        let [crowded, other] = ["mem://crowded", "mem://other"].map(|text| text.parse().unwrap());
        let at_once = |peer| acquire(peer).now_or_never();
        let mut permits: Vec<_> = (0..AT_ONCE).map(|_| at_once(&crowded).unwrap()).collect();
        assert!(at_once(&crowded).is_none());
        assert!(at_once(&other).is_some());
        permits.pop();
        assert!(at_once(&crowded).is_some());

        drop(permits);
        assert!(at_once(&other).is_some());
        assert!(!lock(&QUEUES).contains_key(&crowded));
    }
}
