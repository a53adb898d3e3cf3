//! Consistent hashing.

use std::{
    fmt,
    sync::{Arc, OnceLock},
};

use smallvec::{SmallVec, smallvec};
use twox_hash::XxHash64;

use crate::{Address, Error, ToAddress};

/// For each server. Their shares of the keys then have a standard deviation of 4.4%.
const POINTS: u64 = 512;

/// Which servers have each key. A balancing channel routes by the ring of its list, and with the same list a
/// server can tell which keys are its own.
///
/// The answer is the same in every process and release, and in any order of the list. Each server has 512 points,
/// which are the XXH64 of its address as it prints, with the seeds 0 to 511. A key's point is its XXH64 with the
/// seed 0. Its owner has the first point from there upwards, wrapping round, and its replicas are the next
/// different servers. So two programs agree only if they spell each address alike.
///
/// ```
/// # fn main() -> Result<(), rdma_rpc::Error> {
/// let ring = rdma_rpc::channel::Ring::new(["rdma://a:7471", "rdma://b:7471", "rdma://c:7471"])?;
/// let [owner, replica] = [0, 1].map(|number| ring.replicas("user/17").nth(number));
/// assert_ne!(owner, replica);
/// # Ok(()) }
/// ```
#[derive(Clone, Default)]
pub struct Ring(Arc<Inner>);

#[derive(Default)]
struct Inner {
    /// Sorted, and each once.
    servers: Vec<Address>,
    /// Made for the first key, since most channels never see one.
    points: OnceLock<Points>,
}

struct Points {
    hashes: Vec<u64>,
    servers: Vec<u32>,
    /// For each of as many equal parts of the ring as there are points, the first point that is not before it. A binary
    /// search would miss the cache a dozen times.
    starts: Vec<u32>,
}

impl Points {
    fn part_of(&self, hash: u64) -> usize {
        ((u128::from(hash) * self.hashes.len() as u128) >> 64) as usize
    }

    /// The first point from `hash` upwards, wrapping round. `None` if there is no server.
    #[inline]
    fn next_from(&self, hash: u64) -> Option<usize> {
        let start = *self.starts.get(self.part_of(hash))? as usize;
        let steps = self.hashes[start..].iter().position(|point| *point >= hash);
        Some(steps.map_or(0, |steps| start + steps))
    }
}

/// A key's servers in their order, by their places in the list.
pub(super) struct Walk<'a> {
    points: &'a [u32],
    at: usize,
    unseen: usize,
    seen: SmallVec<[u64; 2]>,
}

#[inline]
pub(super) fn hash_of_key(key: &[u8]) -> u64 {
    XxHash64::oneshot(0, key)
}

impl Ring {
    /// The ring of these servers.
    pub fn new(addresses: impl IntoIterator<Item: ToAddress>) -> Result<Self, Error> {
        let parsed = addresses.into_iter().map(|it| it.to_address());
        Ok(Self::of(parsed.collect::<Result<_, _>>()?))
    }

    fn of(mut servers: Vec<Address>) -> Self {
        servers.sort();
        servers.dedup();
        let points = OnceLock::new();
        Self(Arc::new(Inner { servers, points }))
    }

    /// The owner of `key`, and then every other server in the order of its replicas.
    pub fn replicas(&self, key: impl AsRef<[u8]>) -> impl Iterator<Item = &Address> {
        let walk = self.walk(hash_of_key(key.as_ref()));
        walk.map(|place| &self.0.servers[place])
    }

    /// The ring of a later list. If this one has been used, so will that be, and no call is left to make it.
    pub(super) fn renewed(self, servers: Vec<Address>) -> Self {
        if self.0.servers == servers {
            return self;
        }
        let new = Self::of(servers);
        self.0.points.get().inspect(|_| _ = new.points());
        new
    }

    /// The first of [`walk`](Self::walk).
    #[inline]
    pub(super) fn owner(&self, hash: u64) -> Option<usize> {
        let points = self.points();
        Some(points.servers[points.next_from(hash)?] as usize)
    }

    pub(super) fn walk(&self, hash: u64) -> Walk<'_> {
        let (points, count) = (self.points(), self.0.servers.len());
        Walk {
            points: &points.servers,
            at: points.next_from(hash).unwrap_or(0),
            unseen: count,
            seen: smallvec![0; count.div_ceil(64)],
        }
    }

    #[inline]
    fn points(&self) -> &Points {
        self.0.points.get_or_init(|| {
            let mut points = Vec::new();
            for (place, server) in (0..).zip(&self.0.servers) {
                let text = server.to_string();
                let point = |seed| (XxHash64::oneshot(seed, text.as_bytes()), place);
                points.extend((0..POINTS).map(point));
            }
            points.sort_unstable();
            let (hashes, servers) = points.into_iter().unzip();
            let mut points = Points {
                hashes,
                servers,
                starts: Vec::new(),
            };
            for (index, hash) in (0..).zip(&points.hashes) {
                points.starts.resize(points.part_of(*hash) + 1, index);
            }
            points
                .starts
                .resize(points.hashes.len(), points.hashes.len() as u32);
            points
        })
    }
}

impl Iterator for Walk<'_> {
    type Item = usize;

    #[inline]
    fn next(&mut self) -> Option<usize> {
        self.unseen = self.unseen.checked_sub(1)?;
        loop {
            if self.at == self.points.len() {
                self.at = 0;
            }
            let place = self.points[self.at] as usize;
            self.at += 1;
            let (word, bit) = (&mut self.seen[place / 64], 1 << (place % 64));
            if *word & bit == 0 {
                *word |= bit;
                return Some(place);
            }
        }
    }
}

impl fmt::Debug for Ring {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Ring").field(&self.0.servers).finish()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use super::*;

    fn ring(nodes: impl IntoIterator<Item = usize>) -> Ring {
        Ring::new(nodes.into_iter().map(|it| format!("rdma://node{it}:7471"))).unwrap()
    }

    fn hosts(ring: &Ring, key: impl AsRef<[u8]>) -> Vec<&str> {
        ring.replicas(key).map(Address::host).collect()
    }

    fn keys() -> impl Iterator<Item = String> {
        (0..100_000).map(|number| format!("key-{number}"))
    }

    /// Clients of two releases would otherwise disagree on where a key is. The answers are those of the
    /// description of [`Ring`], worked out with the reference implementation of XXH64.
    #[test]
    fn the_hash_never_changes() {
        let ring = ring(1..=5);
        let long = "a key that is longer than one stripe of thirty-two bytes";
        for (key, order) in [
            ("", "54231"),
            ("a", "51234"),
            ("user/17", "15243"),
            ("ключ", "41523"),
            (long, "25341"),
        ] {
            assert_eq!(hosts(&ring, key).concat().replace("node", ""), order);
        }
        let mut counts = BTreeMap::<_, usize>::new();
        keys().for_each(|key| *counts.entry(hosts(&ring, key)[0]).or_default() += 1);
        assert_eq!(
            Vec::from_iter(counts.into_values()),
            [19_022, 19_632, 20_841, 19_843, 20_662]
        );
    }

    #[test]
    fn a_tenth_server_takes_about_a_tenth_of_the_keys_and_no_other_moves() {
        let (nine, ten) = (ring(1..=9), ring(1..=10));
        let mut moved = 0;
        for key in keys() {
            let mut after = hosts(&ten, &key);
            moved += usize::from(after[0] == "node10");
            after.retain(|host| *host != "node10");
            assert_eq!(after, hosts(&nine, &key));
        }
        assert!((9_000..11_000).contains(&moved), "{moved}");
    }

    #[test]
    fn order_and_repeats_do_not_count_and_every_server_comes_once() {
        let (plain, untidy) = (ring(0..200), ring((0..200).rev().chain(0..9)));
        for key in keys().take(100) {
            let mut all = hosts(&plain, &key);
            assert_eq!(all, hosts(&untidy, &key));
            all.sort_unstable();
            all.dedup();
            assert_eq!(all.len(), 200);
        }
        assert!(hosts(&ring([]), "key").is_empty());
    }
}
