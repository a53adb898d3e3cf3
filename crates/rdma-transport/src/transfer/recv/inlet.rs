//! The receives that are posted on one rail.

use std::{collections::VecDeque, sync::Arc};

use tokio::time::Instant;

use super::{
    Name,
    pace::{Pace, Share},
};
use crate::{
    memory::{Target, layout::Scatter},
    transfer::{
        lane::{Loss, Open},
        recall::Recalls,
    },
};

#[derive(Default)]
pub(super) struct Inlet {
    /// In the order in which they will be filled.
    pub(super) posted: VecDeque<Posted>,
    /// Their sizes, without the early ones. Those wait for a peer's program, and must keep no other transfer out.
    pub(super) bytes: usize,
    pub(super) recalls: Recalls,
    pub(super) pace: Pace,
    /// Those of them that the card has yet to be given.
    batch: Vec<Scatter>,
}

pub(super) struct Posted {
    /// `None` once its transfer has been given up.
    pub(super) owner: Option<Name>,
    pub(super) offset: usize,
    pub(super) size: usize,
    pub(super) kind: Kind,
}

pub(super) enum Kind {
    Plain,
    Early,
    Padded,
    /// It lands in this host buffer, to be copied to device memory.
    Staged(Arc<Target>),
}

impl Posted {
    #[inline]
    fn cost(&self) -> usize {
        match self.kind {
            Kind::Early => 0,
            _ => self.size,
        }
    }
}

impl Inlet {
    /// Waiting for room for several pieces saves a READY for each.
    #[inline]
    pub(super) fn has_room(&self, open: &Open, share: Share) -> bool {
        let depth = open.depths.receive;
        self.posted.len() + depth.div_ceil(8) <= depth && self.bytes + share.quantum <= share.window
    }

    #[inline]
    pub(super) fn push(&mut self, piece: Scatter, posted: Posted) {
        self.batch.push(piece);
        self.bytes += posted.cost();
        self.posted.push_back(posted);
        self.recalls.issue();
    }

    #[inline]
    pub(super) fn pop(&mut self) -> Posted {
        let posted = self.posted.pop_front().expect("each receive is listed");
        self.bytes -= posted.cost();
        self.recalls.on_completed();
        posted
    }

    /// Keeps time for a piece that has been [popped](Self::pop). An early one has waited for its sender's program.
    pub(super) fn on_landed(&mut self, len: usize, is_early: bool, now: Instant) {
        if !is_early {
            self.pace.on_landed(len, now);
        }
        if self
            .posted
            .front()
            .is_none_or(|it| matches!(it.kind, Kind::Early))
        {
            self.pace.on_idle();
        }
    }

    #[inline]
    pub(super) fn post(&mut self, open: &mut Open) -> Result<(), Loss> {
        if self.batch.is_empty() {
            return Ok(());
        }
        open.on_traffic();
        (open.queue().endpoint.post_pieces(&mut self.batch)).map_err(Loss::fault)
    }

    /// With no `new` owner, the receives are recalled unless they are soon filled.
    pub(super) fn rename(&mut self, old: Name, new: Option<Name>) {
        let mut last = None;
        for (ahead, posted) in self.posted.iter_mut().enumerate() {
            if posted.owner == Some(old) {
                (posted.owner, last) = (new, Some(ahead));
            }
        }
        if let (Some(ahead), None) = (last, new) {
            self.recalls.on_ended(self.recalls.behind(ahead));
        }
    }

    /// Returns the receives that will now never be filled.
    pub(super) fn on_lane_lost(&mut self) -> VecDeque<Posted> {
        self.batch.clear();
        self.recalls.on_lane_lost();
        (self.bytes, self.pace) = (0, Pace::default());
        std::mem::take(&mut self.posted)
    }
}
