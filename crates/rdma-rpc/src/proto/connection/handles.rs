//! What callers, handlers and streams do with a call.
//!
//! Whatever finds that it has to wait marks the call, so that the next change gives an
//! [`Event`].

use std::{mem, time::Instant};

use bytes::Bytes;

use super::Protocol;
use crate::{
    Code, Method, Status,
    metadata::MetadataMap,
    method::Replies,
    proto::{
        Event, IncomingCall, Key, Message, Record, Retry,
        call_state::CallState,
        calls::{Awaits, Call, Entry},
        deadline_passed,
        flow::largest_in_record,
        output::Output,
        role::Role,
        timers::Timer,
    },
    wire::{
        frame::{ControlFrame, Verdict},
        limits::Limits,
    },
};

/// How a response begins.
pub(crate) enum Answer {
    /// One message, with any headers and trailers. The call is released.
    Whole(Message, Option<Box<(MetadataMap, MetadataMap)>>),
    /// The headers. The rest is to be [`read`](Protocol::read).
    Stream(MetadataMap),
    /// The call is released.
    Failed(Failure),
    /// Its message has this size, and waits for a [`grant`](Protocol::grant).
    Ungranted(usize),
}

pub(crate) struct Failure {
    pub(crate) status: Status,
    pub(crate) retry: Retry,
}

/// What a stream has next.
pub(crate) enum Read {
    Message(Message),
    End(Result<MetadataMap, Status>),
    /// A message of this size waits for a [`grant`](Protocol::grant).
    Ungranted(usize),
    /// A message is on its way.
    Arriving,
    Nothing,
}

/// The same, as far as [`read_plain`](Protocol::read_plain) tells.
pub(crate) enum Plain {
    /// A message that the window paid for, with no attachment.
    Message(Bytes),
    Nothing,
    Other,
}

/// What a sender waits for.
#[derive(Clone, Copy)]
pub(crate) enum Wanted {
    /// That the call has left, and so can no longer move to another connection.
    Opened,
    Room,
    /// That its reader has sent WANT.
    Asked,
    /// Nothing but the call's end.
    Nothing,
}

impl Protocol {
    /// Asks to be told of the response to a call that has just been started.
    #[inline(always)]
    pub(crate) fn wait_for_answer(&mut self, key: Key) {
        match self.calls.entry(key) {
            Some(Entry::Small(small)) => small.has_waiter = true,
            Some(Entry::Full(call)) => call.recv.wait(),
            _ => {}
        }
    }

    /// A short cut for [`answer`](Self::answer), if the call is small: its reply, unless that has yet to
    /// come.
    #[inline(always)]
    pub(crate) fn small_answer(&mut self, key: Key) -> Option<Option<Bytes>> {
        match self.calls.entry(key)? {
            Entry::Small(small) => {
                small.has_waiter = true;
                Some(None)
            }
            Entry::Answered(..) => match self.calls.take(key) {
                Some(Entry::Answered(reply, _)) => Some(Some(reply)),
                _ => None,
            },
            Entry::Full(_) => None,
        }
    }

    /// Whether the next message of a call comes as a transfer.
    pub(crate) fn has_offered_message(&mut self, key: Key) -> bool {
        matches!(self.calls.entry(key), Some(Entry::Full(call)) if call.recv.next_offer().is_some())
    }

    /// Takes a response's headers or all of it, as `replies` says.
    pub(crate) fn answer(&mut self, key: Key, replies: Replies) -> Option<Answer> {
        let call = self.calls.get(key).expect("a call is kept for its owner");
        let recv = &mut call.recv;
        let is_batch = recv
            .next_offer()
            .is_some_and(|id| self.incoming.is_batch(id));
        let unread = recv.unread() + usize::from(is_batch);
        let is_landing = recv
            .next_offer()
            .is_some_and(|id| !self.incoming.has_landed(id));
        let streaming = match replies {
            Replies::One => false,
            Replies::Stream => true,
            Replies::Unknown => !(unread == 1 && matches!(recv.end, Some(Ok(_)))),
        };
        // A response that is no single message could wait for window for ever, so it too is handed over.
        let may_stall = unread > 1 || unread == 1 && recv.window.may_block(&self.own);
        // A stream's reader looks for these in the body, however soon its end has come.
        let needs_body = replies == Replies::Stream && recv.has_extras();
        let answer = match &mut recv.end {
            None | Some(Ok(_)) if is_landing && !streaming => {
                recv.wait();
                return recv.next_unfetched().map(|it| Answer::Ungranted(it.size()));
            }
            Some(Ok(trailers)) if unread == 1 && !is_landing && !needs_body => {
                let headers = recv.headers.take().unwrap_or_default();
                let any = !headers.is_empty() || !trailers.is_empty();
                let metadata = any.then(|| Box::new((headers, mem::take(trailers))));
                Answer::Whole(self.pop_message(key)?, metadata)
            }
            Some(Err(status)) if !streaming || recv.headers.is_none() => {
                let (mut status, retry) = (status.clone(), call.retry);
                let headers = recv.headers.take().unwrap_or_default();
                status.metadata_mut().merge(headers);
                Answer::Failed(Failure { status, retry })
            }
            end if end.is_some() || streaming && recv.headers.is_some() || may_stall => {
                let headers = recv.headers.replace(MetadataMap::new());
                recv.is_contested = false;
                return Some(Answer::Stream(headers.unwrap_or_default()));
            }
            _ => {
                recv.wait();
                self.ask_if_paused(key);
                return None;
            }
        };
        self.release(key);
        Some(answer)
    }

    /// A short cut for [`read`](Self::read), which changes nothing if it finds [`Plain::Other`].
    #[inline(always)]
    pub(crate) fn read_plain(&mut self, key: Key) -> Plain {
        let Some(Entry::Full(call)) = self.calls.entry(key) else {
            return Plain::Other;
        };
        if let Some(message) = call.recv.pop_plain() {
            give_back_window(call, message.cost, &self.own, &mut self.output);
            Plain::Message(message.bytes)
        } else if call.recv.unread() == 0
            && call.recv.end.is_none()
            && call.recv.is_between_messages()
            && !call.recv.is_paused
        {
            call.recv.wait();
            Plain::Nothing
        } else {
            Plain::Other
        }
    }

    /// Another, for a message of a batch that is not its last.
    pub(crate) fn read_batched(&mut self, key: Key) -> Option<Bytes> {
        let id = self.calls.get(key)?.recv.next_offer()?;
        self.incoming.read_within_batch(id)
    }

    pub(crate) fn read(&mut self, key: Key) -> Read {
        if let Some(message) = self.pop_message(key) {
            return Read::Message(message);
        }
        self.widen_if_starved(key);
        let Some(recv) = self.calls.get(key).map(|call| &mut call.recv) else {
            let over = || Status::cancelled("the call is over, so its request cannot be read");
            return Read::End(Err(self.loss().unwrap_or_else(over)));
        };
        let is_landing = recv.unread() > 0;
        match &mut recv.end {
            Some(Ok(trailers)) if !is_landing => return Read::End(Ok(mem::take(trailers))),
            Some(Err(status)) if !is_landing => return Read::End(Err(status.clone())),
            _ => recv.wait(),
        }
        match recv.next_unfetched() {
            Some(offer) => Read::Ungranted(offer.size()),
            None if !is_landing && recv.is_between_messages() => {
                self.ask_if_paused(key);
                Read::Nothing
            }
            None => Read::Arriving,
        }
    }

    /// The call's reader waits, and nothing is on its way.
    fn ask_if_paused(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && let (CallState::Open { id }, true) =
                (call.state, mem::take(&mut call.recv.is_paused))
        {
            self.output.send(ControlFrame::Want { call: id });
        }
    }

    /// Has the client say when its reader waits, which is then [`Wanted::Asked`].
    pub(crate) fn pause(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && let CallState::Open { id } = call.state
        {
            call.send.take_wanted();
            self.output.send(ControlFrame::Paused { call: id });
        }
    }

    /// Queues a record of a stream. Returns whether there is room for another.
    pub(crate) fn send(&mut self, key: Key, record: Record) -> bool {
        let Some(call) = self.calls.live(key) else {
            self.output.discard(record);
            return false;
        };
        call.send.push(record);
        let has_room = call.send.has_room();
        self.schedule(key);
        self.output.want_driver();
        has_room
    }

    /// Takes back a stream's last record, if that is a batch with room for a message of `len`. Or else says how
    /// large a new batch may be.
    pub(crate) fn reopen_batch(&mut self, key: Key, len: usize) -> Result<Record, usize> {
        let call = self.calls.live(key).ok_or(0_usize)?;
        let most = largest_in_record(call.send.window.size(&self.peer));
        call.send.pop_last_if(|it| it.has_room_for(len)).ok_or(most)
    }

    /// Queues the last record of a response, and releases the call.
    pub(crate) fn respond(&mut self, key: Key, record: Record, code: Code) {
        let Some(call) = self.calls.live(key) else {
            self.output.discard(record);
            return self.release(key);
        };
        (call.has_owner, call.code) = (false, code);
        if mem::take(&mut call.is_watched) {
            self.output.event(Event::Finished(key));
        }
        call.send.push(record);
        if call.send.schedule() {
            self.scheduler.add_record(key);
        }
        self.output.want_driver();
    }

    /// Ends and releases a server's call that no service has seen.
    pub(crate) fn refuse(&mut self, call: IncomingCall, status: Status, verdict: Verdict) {
        let key = call.key;
        call.whole.inspect(|message| self.give_up_message(message));
        self.abort(key, status);
        if let Some(call) = self.calls.get(key) {
            call.has_owner = false;
        }
        self.reset_unless_owned(key, verdict);
        self.release(key);
    }

    /// True once `wanted` holds, false once the call is over, and until then `None`.
    pub(crate) fn check_send(&mut self, key: Key, wanted: Wanted) -> Option<bool> {
        if let (Some(Entry::Small(small)), Wanted::Nothing) = (self.calls.entry(key), wanted)
            && let Awaits::Handler { .. } = small.awaits
        {
            small.has_waiter = true;
            return None;
        }
        let Some(call) = self.calls.live(key) else {
            return Some(false);
        };
        let holds = match wanted {
            Wanted::Opened => call.state.is_known_to_peer(),
            Wanted::Room => call.send.has_room(),
            Wanted::Asked => call.send.take_wanted(),
            Wanted::Nothing => false,
        };
        if !holds {
            call.send.wait();
        }
        holds.then_some(true)
    }

    pub(crate) fn is_over(&self, key: Key) -> bool {
        !self.calls.is_live(key)
    }

    /// That of a server's call, unless it is over or the client has not numbered it.
    pub(crate) fn method(&mut self, key: Key) -> Option<&Method> {
        let (call, Role::Server(server)) = (self.calls.live(key)?, &self.role) else {
            return None;
        };
        server.methods.get(call.method_number)
    }

    /// Brings a call's deadline forward. A later one changes nothing.
    pub(crate) fn tighten_deadline(&mut self, key: Key, at: Instant, now: Instant) {
        let is_later = |call: &&mut Call| call.deadline.is_none_or(|old| old > at);
        if at <= now {
            self.abort(key, deadline_passed());
        } else if let Some(call) = self.calls.live(key).filter(is_later) {
            let timer = Timer::Deadline(key);
            self.timers.cancel(call.deadline.replace(at), timer);
            self.timers.set(Some(at), timer);
            self.output.want_driver();
        }
    }

    /// Asks for [`Event::Finished`]. Returns false if it is too late.
    pub(crate) fn watch(&mut self, key: Key) -> bool {
        let call = self.calls.get(key).filter(|call| call.has_owner);
        call.map(|call| call.is_watched = true).is_some()
    }
}

/// A message of this `cost` has been read.
#[inline(always)]
pub(super) fn give_back_window(call: &mut Call, cost: u32, own: &Limits, output: &mut Output) {
    if let Some(bytes) = call.recv.window.on_read(cost as usize, own)
        && let (CallState::Open { id }, None) = (call.state, &call.recv.end)
    {
        let bytes = bytes as u32;
        output.send(ControlFrame::Window { call: id, bytes });
    }
}
