//! Which of a device's interrupts each completion queue gets.
//!
//! Drivers tie each completion vector to one CPU, and give the lowest to the CPUs nearest the card.
//! So only that many are used. Each process starts at a random one, or else the first queue of every
//! process on a host would interrupt the same CPU.

use std::hash::{BuildHasher, RandomState};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

pub(super) struct Vectors {
    count: u32,
    next: AtomicU32,
}

impl Vectors {
    pub(super) fn new(device: &str, available: i32) -> Self {
        let mask = format!("/sys/class/infiniband/{device}/device/local_cpus");
        Self::near(
            &std::fs::read_to_string(mask).unwrap_or_default(),
            available,
        )
    }

    /// `cpus` is a mask in hexadecimal. A software device has none.
    fn near(cpus: &str, available: i32) -> Self {
        let digits = cpus.chars().filter_map(|digit| digit.to_digit(16));
        let available = available.max(1).unsigned_abs();
        Self {
            count: match digits.map(u32::count_ones).sum::<u32>() {
                0 => available,
                near => near.min(available),
            },
            next: AtomicU32::new(RandomState::new().hash_one(()) as u32),
        }
    }

    pub(super) fn next(&self) -> i32 {
        (self.next.fetch_add(1, Relaxed) % self.count) as i32
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn only_the_vectors_near_the_card_are_used_and_each_in_turn() {
        for (cpus, available, used) in [
            ("00ff0000,000000ff\n", 63, 16),
            ("ff\n", 4, 4),
            ("", 8, 8),
            ("", 0, 1),
        ] {
            let vectors = Vectors::near(cpus, available);
            let taken = BTreeSet::from_iter((0..used).map(|_| vectors.next()));
            assert_eq!(taken, BTreeSet::from_iter(0..used));
        }
    }

    #[test]
    fn each_start_is_at_another_vector() {
        let firsts = BTreeSet::from_iter((0..100).map(|_| Vectors::near("", 63).next()));
        assert!(firsts.len() > 20, "{firsts:?}");
    }
}
