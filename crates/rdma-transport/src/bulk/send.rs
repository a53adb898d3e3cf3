//! Outgoing transfers: choosing a path for each segment, and cutting them into pieces.
//!
//! The peer is told the sizes of *runs*, which no piece crosses. A run is one registered segment,
//! which is sent as it is, or up to a staging slot's worth of neighbours that have to be copied.

use std::{
    collections::{BTreeMap, VecDeque},
    task::{Context, Poll, ready},
};

use bytes::Bytes;

use super::{
    BulkEvent, CopyReason, MAX_PIECE, invalid,
    queue_pair::{BulkQueuePair, Piece, State},
    staging::SLOT_SIZE,
};
use crate::{Error, memory::Key};

/// Copying a segment below this size costs less than a work request on each side.
const SMALL_SEGMENT: usize = 4096;

#[derive(Default)]
pub(crate) struct Sends {
    transfers: BTreeMap<u64, Transfer>,
    /// Those whose segments are being registered.
    preparing: Vec<u64>,
    /// How many transfers have staged runs.
    staged: usize,
}

struct Transfer {
    /// The bytes not yet asked for.
    segments: VecDeque<Bytes>,
    /// Empty until it is prepared.
    runs: VecDeque<Run>,
    is_staged: bool,
}

struct Run {
    len: usize,
    path: Path,
}

enum Path {
    InPlace(Key),
    Staged,
    /// It was in place on a link that is lost, and can only go in frames until it has a new key.
    Unkeyed,
}

#[derive(Default)]
struct Plan {
    runs: VecDeque<Run>,
    staged_bytes: usize,
    /// Why most of those are staged.
    reason: Option<CopyReason>,
}

impl Plan {
    fn stage(&mut self, mut len: usize) {
        self.staged_bytes += len;
        while len > 0 {
            let open = |run: &&mut Run| matches!(run.path, Path::Staged) && run.len < SLOT_SIZE;
            match self.runs.back_mut().filter(open) {
                Some(run) => {
                    let more = len.min(SLOT_SIZE - run.len);
                    run.len += more;
                    len -= more;
                }
                None => self.runs.push_back(Run {
                    len: 0,
                    path: Path::Staged,
                }),
            }
        }
    }

    /// Starts every registration that is needed. An error means that no piece can be sent.
    fn poll(
        segments: &VecDeque<Bytes>,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
    ) -> Poll<Result<Self, CopyReason>> {
        if queue_pair.state() == State::Unavailable {
            return Poll::Ready(Err(CopyReason::NoQueuePair));
        }
        let is_small = |index| {
            segments
                .get(index)
                .is_some_and(|it| it.len() < SMALL_SEGMENT)
        };
        let (mut plan, mut pending) = (Self::default(), false);
        let mut bytes_by_reason = BTreeMap::new();
        for (index, segment) in segments.iter().enumerate() {
            let len = segment.len();
            // A small one between two large ones would be a piece of its own anyway.
            let key =
                match is_small(index) && (is_small(index.wrapping_sub(1)) || is_small(index + 1)) {
                    true => Poll::Ready(Err(CopyReason::SmallSegments)),
                    false => queue_pair.poll_key(cx, segment),
                };
            match key {
                Poll::Ready(Ok(key)) => plan.runs.push_back(Run {
                    len,
                    path: Path::InPlace(key),
                }),
                Poll::Ready(Err(reason)) => {
                    bytes_by_reason.entry(reason as u8).or_insert((reason, 0)).1 += len;
                    plan.stage(len);
                }
                Poll::Pending => pending = true,
            }
        }
        if pending {
            return Poll::Pending;
        } else if plan.staged_bytes > 0 {
            ready!(queue_pair.poll_staging(cx))?;
        }
        let most = bytes_by_reason
            .into_values()
            .max_by_key(|(_, bytes)| *bytes);
        plan.reason = most.map(|(reason, _)| reason);
        Poll::Ready(Ok(plan))
    }
}

impl Transfer {
    /// Up to `most` bytes of the first segment.
    fn take(&mut self, most: usize) -> Bytes {
        match self.segments.front_mut() {
            Some(segment) if segment.len() > most => segment.split_to(most),
            _ => self.segments.pop_front().unwrap_or_default(),
        }
    }

    /// Starts every registration that its unkeyed runs need.
    fn poll_keys(
        &mut self,
        cx: &Context<'_>,
        queue_pair: &BulkQueuePair,
    ) -> Poll<Result<(), CopyReason>> {
        let (mut segments, mut outcome) = (self.segments.iter(), Poll::Ready(Ok(())));
        // A staged run may end inside a segment. Any other is the whole of one.
        let mut left_of_segment = 0;
        for run in &mut self.runs {
            while left_of_segment < run.len
                && let Some(segment) = segments.next()
            {
                left_of_segment += segment.len();
                if let Path::Unkeyed = run.path {
                    match queue_pair.poll_key(cx, segment)? {
                        Poll::Ready(key) => run.path = Path::InPlace(key),
                        Poll::Pending => outcome = Poll::Pending,
                    }
                }
            }
            left_of_segment -= run.len;
        }
        outcome
    }
}

impl Sends {
    pub(super) fn is_preparing(&self) -> bool {
        !self.preparing.is_empty()
    }

    pub(super) fn may_need_staging(&self) -> bool {
        self.staged > 0 || self.is_preparing()
    }

    pub(crate) fn prepare(&mut self, id: u64, segments: VecDeque<Bytes>) -> Result<(), Error> {
        if segments.is_empty() || segments.iter().any(Bytes::is_empty) {
            return Err(invalid(id, "has no segment, or an empty one"));
        } else if self.transfers.contains_key(&id) {
            return Err(invalid(id, "is already being sent"));
        }
        let transfer = Transfer {
            segments,
            runs: VecDeque::new(),
            is_staged: false,
        };
        self.transfers.insert(id, transfer);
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
            let Poll::Ready(plan) = Plan::poll(&transfer.segments, cx, queue_pair) else {
                return true;
            };
            let plan = plan.unwrap_or_else(|reason| Plan {
                runs: VecDeque::new(),
                staged_bytes: transfer.segments.iter().map(Bytes::len).sum(),
                reason: Some(reason),
            });
            events.push_back(BulkEvent::SendPrepared {
                id,
                sizes: plan.runs.iter().map(|run| run.len).collect(),
                copied: plan.reason.map(|reason| (plan.staged_bytes, reason)),
            });
            if plan.runs.is_empty() {
                self.transfers.remove(&id);
            } else {
                (transfer.runs, transfer.is_staged) = (plan.runs, plan.staged_bytes > 0);
                self.staged += usize::from(transfer.is_staged);
                queue_pair.anticipate();
            }
            false
        });
    }

    /// Lets go of all that belongs to a link that is lost.
    pub(super) fn detach(&mut self) {
        let runs = self.transfers.values_mut().flat_map(|it| &mut it.runs);
        runs.filter(|run| matches!(run.path, Path::InPlace(_)))
            .for_each(|run| run.path = Path::Unkeyed);
    }

    /// Makes the transfers that were prepared on an earlier link fit to go on this one.
    pub(super) fn poll_attach(
        &mut self,
        cx: &Context<'_>,
        queue_pair: &mut BulkQueuePair,
    ) -> Poll<Result<(), CopyReason>> {
        if queue_pair.state() == State::Unavailable {
            return Poll::Ready(Err(CopyReason::NoQueuePair));
        }
        let mut is_pending = self.staged > 0 && queue_pair.poll_staging(cx)?.is_pending();
        for transfer in self.transfers.values_mut() {
            queue_pair.anticipate();
            is_pending |= transfer.poll_keys(cx, queue_pair)?.is_pending();
        }
        if is_pending {
            Poll::Pending
        } else {
            Poll::Ready(Ok(()))
        }
    }

    /// Also returns whether it is the last.
    pub(super) fn next_piece(&mut self, id: u64, len: usize) -> Result<(Piece, bool), Error> {
        let unlawful = || {
            Error::protocol(format_args!(
                "it asked for {len} B that transfer {id} does not have"
            ))
        };
        let transfer = self.transfers.get_mut(&id).ok_or_else(unlawful)?;
        let run = transfer.runs.front_mut();
        let run = run.filter(|run| (1..=MAX_PIECE.min(run.len)).contains(&len));
        let run = run.ok_or_else(unlawful)?;
        run.len -= len;
        let piece = match &run.path {
            Path::InPlace(key) => {
                let key = key.clone();
                Piece::InPlace(transfer.take(len), key)
            }
            Path::Staged | Path::Unkeyed => {
                let (mut parts, mut missing) = (Vec::new(), len);
                while missing > 0 {
                    let part = transfer.take(missing);
                    missing -= part.len();
                    parts.push(part);
                }
                Piece::Staged(parts, len)
            }
        };
        transfer.runs.pop_front_if(|run| run.len == 0);
        let is_last = transfer.runs.is_empty();
        if is_last {
            self.remove(id);
        }
        Ok((piece, is_last))
    }

    fn remove(&mut self, id: u64) {
        let is_staged = self.transfers.remove(&id).is_some_and(|it| it.is_staged);
        self.staged -= usize::from(is_staged);
    }

    pub(crate) fn cancel(&mut self, id: u64) {
        self.remove(id);
        self.preparing.retain(|&other| other != id);
    }
}
