//! Outgoing transfers: registering their segments, and cutting them into pieces.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll},
};

use bytes::Bytes;

use super::{
    BulkEvent, MAX_PIECE, all_keys, invalid,
    queue_pair::{BulkQueuePair, State},
};
use crate::{Error, memory::Key};

#[derive(Default)]
pub(super) struct Sends {
    transfers: BTreeMap<u64, Transfer>,
    /// Those whose segments are being registered.
    preparing: Vec<u64>,
}

/// The bytes not yet asked for and, once it is prepared, a key for each segment.
struct Transfer {
    segments: VecDeque<Bytes>,
    keys: VecDeque<Key>,
}

impl Sends {
    pub(super) fn is_preparing(&self) -> bool {
        !self.preparing.is_empty()
    }

    pub(super) fn prepare(&mut self, id: u64, segments: VecDeque<Bytes>) -> Result<(), Error> {
        if segments.is_empty() || segments.iter().any(Bytes::is_empty) {
            return Err(invalid(id, "has no segment, or an empty one"));
        } else if self.transfers.contains_key(&id) {
            return Err(invalid(id, "is already being sent"));
        }
        let keys = VecDeque::new();
        self.transfers.insert(id, Transfer { segments, keys });
        self.preparing.push(id);
        Ok(())
    }

    pub(super) fn advance(
        &mut self,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
        events: &mut VecDeque<BulkEvent>,
    ) {
        self.preparing.retain(|&id| {
            let Some(transfer) = self.transfers.get_mut(&id) else {
                return false;
            };
            let segments = transfer.segments.iter();
            let keys = match queue_pair.state() {
                State::Unavailable => Poll::Ready(None),
                _ => all_keys(segments.map(|segment| queue_pair.poll_key(cx, segment))),
            };
            let Poll::Ready(keys) = keys else {
                return true;
            };
            let in_place = keys.is_some();
            match keys {
                Some(keys) => {
                    transfer.keys = keys;
                    queue_pair.anticipate();
                }
                None => drop(self.transfers.remove(&id)),
            }
            events.push_back(BulkEvent::SendPrepared { id, in_place });
            false
        });
    }

    /// A piece never crosses from one segment into the next.
    pub(super) fn next_piece(&mut self, id: u64, len: usize) -> Result<(Bytes, Key), Error> {
        let unlawful = || {
            Error::protocol(format_args!(
                "it asked for {len} B that transfer {id} does not have"
            ))
        };
        let Transfer { segments, keys } = self.transfers.get_mut(&id).ok_or_else(unlawful)?;
        let (segment, key) = segments
            .front_mut()
            .zip(keys.front().cloned())
            .filter(|(segment, _)| (1..=MAX_PIECE.min(segment.len())).contains(&len))
            .ok_or_else(unlawful)?;
        let piece = segment.split_to(len);
        if segment.is_empty() {
            segments.pop_front();
            keys.pop_front();
        }
        if segments.is_empty() {
            self.transfers.remove(&id);
        }
        Ok((piece, key))
    }

    pub(super) fn cancel(&mut self, id: u64) {
        self.transfers.remove(&id);
        self.preparing.retain(|&other| other != id);
    }
}
