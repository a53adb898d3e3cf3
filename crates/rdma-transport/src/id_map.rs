//! A map by the small numbers that name transfers.

use std::{
    collections::HashMap,
    hash::Hash,
    ops::{Deref, DerefMut},
};

use foldhash::fast::FixedState;

/// It keeps room for this many when it is empty.
const KEPT: usize = 128;

/// A hash map that is quick for small keys, and gives its memory back when it empties.
///
/// A peer may choose the keys, so each has a seed of its own. That comes from `fastrand`, so that a
/// simulation can repeat the order of its entries.
#[derive(Debug)]
pub struct IdMap<K, V>(HashMap<K, V, FixedState>);

impl<K: Eq + Hash, V> IdMap<K, V> {
    /// Takes an entry out.
    #[inline]
    pub fn remove(&mut self, key: &K) -> Option<V> {
        let value = self.0.remove(key);
        if self.0.is_empty() && self.0.capacity() > 2 * KEPT {
            self.0.shrink_to(KEPT);
        }
        value
    }
}

impl<K, V> Default for IdMap<K, V> {
    fn default() -> Self {
        Self(HashMap::with_hasher(FixedState::with_seed(fastrand::u64(
            ..,
        ))))
    }
}

impl<K, V> Deref for IdMap<K, V> {
    type Target = HashMap<K, V, FixedState>;

    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<K, V> DerefMut for IdMap<K, V> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}
