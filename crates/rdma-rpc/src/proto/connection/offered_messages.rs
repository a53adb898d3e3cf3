//! Receiving a message that is offered like an attachment.
//!
//! Its announcement carries the offer, and its record, which has no bytes of its own, follows once
//! the sender has been asked for all of them. That record and the bytes come on different queue
//! pairs, in either order, so the record may wait in its call's queue as *landing*. The call can have
//! left the wire by then, and still fails if the bytes never come.

use bytes::Bytes;

use super::Protocol;
use crate::{
    Status,
    proto::{Key, Message, Retry},
};

impl Protocol {
    /// One that the window has paid for does not wait for its reader.
    pub(super) fn on_message_offered(&mut self, key: Key, offer: u32, cost: usize) {
        if let Some(call) = self.calls.get(key) {
            call.recv.offered = Some(Box::new(Message {
                bytes: Bytes::new(),
                attachment: None,
                cost: cost as u32,
                landing: offer,
            }));
        }
        if cost > 0 {
            self.grant(key);
        }
    }

    pub(super) fn fetch_message(&mut self, key: Key, offer: u32) {
        if let Err(error) = self.incoming.fetch_message(offer, &mut self.output) {
            self.abort(key, error.into());
        }
    }

    /// Hands the bytes to their call, if the offer is of a message and they are all here.
    pub(super) fn land_message(&mut self, offer: u32) {
        if let Some((key, bytes)) = self.incoming.take_message(offer, &mut self.timers)
            && let Some(call) = self.calls.get(key)
        {
            call.recv.on_landed(offer, bytes);
            if call.recv.unread() > 0 {
                call.recv.notify(key, &mut self.output);
            }
        }
    }

    /// An offer has been withdrawn, or has reached its deadline. A message takes its call with it.
    pub(super) fn on_offer_lapsed(&mut self, offer: u32, status: Status) {
        if let Some(key) = self.incoming.call_of_message(offer) {
            self.abort(key, status);
        }
        self.incoming
            .abandon(offer, &mut self.timers, &mut self.output);
    }

    /// Ends what a call's reader gets with `status`, in place of the first message still landing.
    pub(super) fn fail_landing_messages(&mut self, key: Key, status: &Status, retry: Retry) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let Some(lost) = call.recv.split_off_landing() else {
            return;
        };
        call.retry = retry;
        let earlier = call.recv.end.replace(Err(status.clone().ran(true)));
        self.output.discard(earlier);
        call.recv.notify(key, &mut self.output);
        lost.iter()
            .for_each(|message| self.give_up_message(message));
    }
}
