//! Receiving a message that is offered.
//!
//! Its record takes its place in the call's queue, and its bytes are fetched when there is room for them. A
//! message of up to half the window is fetched ahead of its reader, while all that is unread fits the window.
//! A larger one waits for the reader to *grant* it, which on a server takes memory from the budget. The call
//! may have left the wire by then, and still fails if the bytes never come.

use super::{Protocol, handles::give_back_window};
use crate::{
    Status,
    proto::{Ending, Key, Message, Retry, call_state::CallState, role::Role},
    wire::frame::ControlFrame,
};

impl Protocol {
    /// Returns whether the call's next message is now on its way, so that its reader can sleep on.
    pub(super) fn on_message_offered(&mut self, key: Key) -> bool {
        if self.calls.get(key).is_some_and(|it| it.recv.is_contested) {
            return false;
        }
        self.fetch_ahead(key);
        if matches!(&self.role, Role::Client(client) if !client.forwards)
            && self.calls.get(key).is_some_and(|it| it.recv.has_waiter())
        {
            self.widen_if_starved(key);
            self.grant(key);
        }
        self.calls.get(key).is_some_and(|call| {
            let is_moving =
                |id| call.recv.next_unfetched().is_none() && !self.incoming.has_landed(id);
            call.recv.next_offer().is_some_and(is_moving)
        })
    }

    /// A client's reader may have a server's budget to ask, so no message is granted on its behalf any more.
    pub(crate) fn leave_grants_to_readers(&mut self) {
        if let Role::Client(client) = &mut self.role {
            client.forwards = true;
        }
    }

    /// The same for one call, until its response begins, since it is being hedged.
    pub(crate) fn contest(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key) {
            call.recv.is_contested = true;
        }
    }

    /// The call's reader is waiting.
    pub(super) fn widen_if_starved(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && let (CallState::Open { id }, Some(_)) = (call.state, call.recv.next_offer())
            && call.recv.window.may_widen(&self.own)
        {
            call.recv.window.widen();
            self.output.send(ControlFrame::Widen { call: id });
            self.fetch_ahead(key);
        }
    }

    fn fetch_ahead(&mut self, key: Key) {
        while let Some(recv) = self.calls.get(key).map(|call| &mut call.recv)
            && let Some(offer) = recv.pop_unfetched_if_it_fits(&self.own)
        {
            self.fetch(key, offer.id(), false);
        }
    }

    /// Lets the next message come. Returns false if it does not wait for that.
    pub(crate) fn grant(&mut self, key: Key) -> bool {
        let recv = self.calls.get(key).map(|call| &mut call.recv);
        let recv = recv.filter(|recv| recv.next_unfetched().is_some());
        let offer = recv.and_then(|recv| recv.pop_unfetched(&self.own));
        if let Some(offer) = offer {
            self.fetch(key, offer.id(), true);
            self.fetch_ahead(key);
        }
        offer.is_some()
    }

    /// Whether the call's next message has been granted, and is on its way or unread.
    pub(crate) fn has_granted_message(&mut self, key: Key) -> bool {
        let next = self.calls.get(key).and_then(|call| call.recv.next_offer());
        next.is_some_and(|id| self.incoming.is_granted(id))
    }

    fn fetch(&mut self, key: Key, id: u32, is_granted: bool) {
        if let Err(error) = self
            .incoming
            .fetch_message(id, is_granted, &mut self.output)
        {
            self.abort(key, error.into());
        }
    }

    pub(super) fn on_message_landed(&mut self, key: Key, id: u32) {
        if let Some(call) = self
            .calls
            .get(key)
            .filter(|it| it.recv.next_offer() == Some(id))
        {
            call.recv.notify(key, &mut self.output);
        }
    }

    /// Takes a call's next message out, unless it has none or that has yet to land.
    pub(super) fn pop_message(&mut self, key: Key) -> Option<Message> {
        let call = self.calls.get(key)?;
        let landed = match call.recv.next_offer() {
            Some(id) => match self.incoming.read_within_batch(id) {
                // The last of a batch gives back the window of them all.
                Some(bytes) => return Some(Message::new(bytes, 1)),
                None => Some(self.incoming.take_message(id)?),
            },
            None => None,
        };
        let mut message = call.recv.pop()?;
        give_back_window(call, message.cost, &self.own, &mut self.output);
        if let Some((bytes, is_granted)) = landed {
            message.cost *= u32::from(!is_granted);
            (message.bytes, message.offer) = (bytes, 0);
            self.fetch_ahead(key);
        }
        Some(message)
    }

    /// An offer has been withdrawn, or has reached its deadline. A message takes its call with it.
    pub(super) fn on_offer_lapsed(&mut self, id: u32, why: Ending, status: Status) {
        let call = self.incoming.call_that_awaits(id);
        self.incoming
            .abandon(id, why, &mut self.timers, &mut self.output);
        call.into_iter()
            .for_each(|key| self.abort(key, status.clone()));
    }

    /// Ends what a call's reader gets with `status`, in place of the first message that has yet to land.
    pub(super) fn fail_landing_messages(&mut self, key: Key, status: &Status, retry: Retry) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let Some(lost) = call
            .recv
            .split_off_landing(|id| self.incoming.has_landed(id))
        else {
            return;
        };
        call.retry = retry;
        let earlier = call.recv.end.replace(Err(status.clone().ran(true)));
        self.output.discard(earlier);
        call.recv.notify(key, &mut self.output);
        for message in &lost {
            let why = Ending::of(status, Ending::Declined);
            (self.incoming).abandon(message.offer, why, &mut self.timers, &mut self.output);
            self.give_up_message(message);
        }
    }
}
