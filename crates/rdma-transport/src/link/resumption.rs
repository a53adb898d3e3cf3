//! What a link does differently when it has a [session](crate::session).

use std::{mem, task::Context};

use super::Link;
use crate::{
    Error, ErrorKind,
    fabric::Routed,
    session::{
        Session, Successor,
        resumable::{Order, Resumable},
    },
    wire::packet::kind,
};

impl Link {
    /// Its session, if it was made with one.
    #[doc(hidden)]
    pub fn session(&self) -> Option<&Session> {
        self.session.as_ref().map(|it| &it.session)
    }

    pub(crate) fn begin_session(&mut self, session: Resumable, max_frame: usize) {
        self.max_frame = max_frame;
        if let (Some(active), None) = (&mut self.active, &self.failure) {
            active.enter_session(&self.counters);
            active.bulk.transfers.begin_session();
        }
        self.session = Some(Box::new(session));
    }

    #[inline(never)]
    pub(super) fn receive_in_session(&mut self, cx: &Context<'_>, routed: &mut [Routed]) {
        self.take_orders(cx);
        self.receive_on_connection(cx, routed);
        if let (Some(session), Some(active), None) =
            (&mut self.session, &mut self.active, &self.failure)
        {
            let (outbox, transfers) = (&mut active.outbox, &mut active.bulk.transfers);
            session
                .stream
                .on_received(outbox, transfers, &mut self.bulk_events);
        }
    }

    #[inline(never)]
    pub(super) fn flush_session(&mut self) {
        if let (Some(session), Some(active), None) =
            (&mut self.session, &mut self.active, &self.failure)
        {
            session.flush(active, &mut self.bulk_events);
        }
    }

    fn take_orders(&mut self, cx: &Context<'_>) {
        if let (Some(session), None) = (&mut self.session, &self.failure)
            && let Some(order) = session.poll_order(cx, self.active.as_deref_mut())
        {
            self.obey(order);
        }
    }

    #[cold]
    fn obey(&mut self, order: Order) {
        match order {
            Order::Adopt(successor) => self.adopt(*successor),
            Order::End(error) => {
                self.active = None;
                self.fail(error);
            }
        }
    }

    /// The old connection goes first, so that nothing more can arrive once the counts are given.
    fn adopt(&mut self, mut successor: Successor) {
        let new = &mut successor.link;
        let mut active = match (new.active.take(), new.failure.take()) {
            (Some(active), None) if new.max_frame >= self.max_frame => active,
            (_, failure) => {
                let text = "the slots of a new connection are too small for its session";
                let error = failure.unwrap_or_else(|| Error::new(ErrorKind::InvalidInput, text));
                tracing::info!(parent: &self.span, %error, "the session cannot use a new connection");
                return successor.refuse(error);
            }
        };
        if self.active.is_some() {
            let text = "the session is moving to another connection";
            self.lose_connection(Error::new(ErrorKind::Disconnected, text), true);
        }
        let (Some(session), None) = (&mut self.session, &self.failure) else {
            return;
        };
        (self.inbox, self.peer) = (mem::take(&mut new.inbox), new.peer.clone());
        active.peer_always_reads = self.peer_always_reads;
        active.enter_session(&self.counters);
        self.reactor = new.reactor.clone();
        let attached = session.attach(self.active.insert(active), successor);
        let moved = self.membership.as_mut().map(|it| it.move_to(&self.reactor));
        if let Err(error) = attached.and(moved.unwrap_or(Ok(()))) {
            self.abort(error);
        }
    }

    #[inline(never)]
    pub(super) fn on_session_frame(&mut self, kind: u8, content: &[u8]) {
        let Some(Resumable { stream, parked, .. }) = self.session.as_deref_mut() else {
            return;
        };
        let outcome = match (&mut self.active, parked) {
            (Some(active), _) => stream.on_frame(kind, content, &mut active.bulk),
            (None, Some(transfers)) => stream.on_leftover(kind, content, transfers),
            (None, None) => Ok(()),
        };
        if let Err(error) = outcome {
            self.abort(error);
        }
    }

    #[inline(never)]
    pub(super) fn reserve_in_session(&mut self, min: usize) -> Option<&mut [u8]> {
        let (Some(session), Some(active), None) =
            (&mut self.session, &mut self.active, &self.failure)
        else {
            return None;
        };
        if !session
            .stream
            .make_way(&mut active.outbox, &mut active.bulk.transfers)
        {
            return None;
        }
        let space = active.outbox.reserve_frame(min)?;
        let len = space.len().min(self.max_frame);
        Some(&mut space[..len])
    }

    #[inline(never)]
    pub(super) fn commit_in_session(&mut self, len: usize) {
        let (Some(session), Some(active), None) =
            (&mut self.session, &mut self.active, &self.failure)
        else {
            return;
        };
        let was_reserved = len <= self.max_frame && !session.stream.is_behind();
        match was_reserved && active.outbox.commit_frame(kind::DATA, len) {
            true => session.stream.on_committed(len, &mut active.outbox),
            false => self.fail_overcommitted(len),
        }
    }
}
