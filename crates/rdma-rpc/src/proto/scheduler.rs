//! Whose turn it is to write.
//!
//! The first frames of records go ahead of chunks, so that small calls overtake large ones, and
//! chunks take turns among themselves.

use std::collections::VecDeque;

use super::{Key, calls::Calls};

/// Records overtake chunks, but only so many in a row.
const RECORDS_PER_CHUNK: u8 = 64;

pub(super) enum Turn {
    /// The first frame of this call's next record.
    Record(Key),
    /// The next frame of the record that it has begun.
    Chunk(Key),
}

/// A queue may name what has since been given up, which is passed over when its turn comes.
#[derive(Default)]
pub(super) struct Scheduler {
    records: VecDeque<Key>,
    chunks: VecDeque<Key>,
    records_since_chunk: u8,
    /// Calls whose attachment waits because the connection has too many on offer.
    parked: VecDeque<Key>,
}

impl Scheduler {
    pub(super) fn add_record(&mut self, key: Key) {
        self.records.push_back(key);
    }

    pub(super) fn has_records(&self) -> bool {
        !self.records.is_empty()
    }

    pub(super) fn is_idle(&self) -> bool {
        self.records.is_empty() && self.chunks.is_empty()
    }

    pub(super) fn add_chunked(&mut self, key: Key) {
        self.chunks.push_back(key);
    }

    pub(super) fn park(&mut self, key: Key, calls: &Calls) {
        calls.prune(&mut self.parked);
        self.parked.push_back(key);
    }

    pub(super) fn parked(&self) -> Vec<Key> {
        self.parked.iter().copied().collect()
    }

    /// There is room for one more offer.
    pub(super) fn unpark(&mut self, calls: &Calls) {
        let mut parked = std::iter::from_fn(|| self.parked.pop_front());
        self.records.extend(parked.find(|key| calls.is_live(*key)));
    }

    /// It stays the next turn until it is ended, so that nothing is lost when the link is full.
    pub(super) fn next_turn(&self) -> Option<Turn> {
        match (self.records.front(), self.chunks.front()) {
            (Some(&key), None) => Some(Turn::Record(key)),
            (Some(&key), _) if self.records_since_chunk < RECORDS_PER_CHUNK => {
                Some(Turn::Record(key))
            }
            (_, chunked) => chunked.copied().map(Turn::Chunk),
        }
    }

    pub(super) fn end_record_turn(&mut self) {
        self.records_since_chunk = self.records_since_chunk.saturating_add(1);
        self.records.pop_front();
    }

    pub(super) fn end_chunk_turn(&mut self, has_more: bool) {
        self.records_since_chunk = 0;
        let chunked = self.chunks.pop_front();
        self.chunks.extend(chunked.filter(|_| has_more));
    }
}
