//! What a link does differently when it has a [session](crate::session).

use std::{mem, task::Context};

use super::Link;
use crate::{
    Error, ErrorKind,
    session::{
        Session, Successor,
        resumable::{Order, Resumable},
    },
};

impl Link {
    /// Its session, if it was made with one.
    pub fn session(&self) -> Option<&Session> {
        self.session.as_ref().map(|it| &it.session)
    }

    /// How long its session has been without a working connection, in all. That includes a silence in which
    /// pings went unanswered, since an outage begins before it is noticed. Zero without a session.
    pub fn downtime(&self) -> std::time::Duration {
        let silence = self.active.as_ref().map(|it| it.suspect_silence());
        let past =
            |it: &Resumable| it.session.downtime() + it.unnoticed + silence.unwrap_or_default();
        self.session.as_deref().map(past).unwrap_or_default()
    }

    pub(crate) fn begin_session(&mut self, session: Resumable, max_frame: usize) {
        self.max_frame = max_frame;
        if let (Some(active), None) = (&mut self.active, &self.failure) {
            active.enter_session(&self.counters);
        }
        self.session = Some(Box::new(session));
        self.transfers.begin();
    }

    #[inline(never)]
    pub(super) fn flush_session(&mut self) {
        if let (Some(session), Some(active), None) =
            (&mut self.session, &mut self.active, &self.failure)
        {
            session.flush(&mut active.outbox, active.is_dozing);
        }
    }

    #[inline(never)]
    pub(super) fn take_orders(&mut self, cx: &Context<'_>) {
        if let (Some(session), None) = (&mut self.session, &self.failure)
            && let Some(order) = session.poll_order(cx, self.active.is_some())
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
                self.transfers.detach();
                self.fail(error);
            }
        }
    }

    /// The old connection goes first, so that nothing more can arrive once the counts are given.
    fn adopt(&mut self, mut successor: Successor) {
        let new: &mut Link = successor
            .link
            .downcast_mut()
            .expect("a successor is a link");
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
        self.active = Some(active);
        self.transfers.adopt(&mut new.transfers);
        let attached = session.attach(&self.peer, successor);
        let moved = self.membership.as_mut().map(|it| it.move_to(&self.reactor));
        if let Err(error) = attached.and(moved.unwrap_or(Ok(()))) {
            self.abort(error);
        }
    }
}
