//! The parts of the state machine, tied together. This file has a call's life from its beginning to
//! being forgotten.

mod brief;
mod ending;
mod eviction;
mod handles;
mod offered_messages;
mod offers;
mod receive;
mod timeouts;
mod transmit;

use std::time::{Duration, Instant};

pub(crate) use self::{
    handles::{Answer, Failure, Plain, Read, Wanted},
    receive::IncomingCall,
    transmit::FrameSink,
};
use rdma_transport::link::Footprint;

use super::{
    Ending, Event, Key, Message, ReceivedAttachment, Record, Report, Retry, Side, Terms,
    TransferCommand,
    call_state::CallState,
    calls::{Call, Calls, Entry},
    offers::{IncomingOffers, OutgoingOffers},
    output::Output,
    role::{Client, Role, Server},
    scheduler::Scheduler,
    timers::{Timer, Timers},
};
use crate::{
    Code, Method, Status,
    admission::CallQuota,
    wire::{
        frame::{ControlFrame, Reset, Verdict},
        limits::Limits,
    },
};

enum Phase {
    Open,
    /// It takes no more calls, and goes on with those that it has.
    Draining,
    /// With what its calls failed with.
    Closed(Status),
}

/// This side's settings.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Options {
    pub(crate) limits: Limits,
    /// Whether the window was set. `grpc://` has another default for it.
    pub(crate) has_own_window: bool,
    pub(crate) require_zero_copy: bool,
    /// A client's, which only the shell acts on.
    pub(crate) silent_in_standstill: bool,
    pub(crate) offer_timeout: Duration,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            limits: Limits::default(),
            has_own_window: false,
            require_zero_copy: false,
            silent_in_standstill: false,
            offer_timeout: Duration::from_secs(15 * 60),
        }
    }
}

/// One side of one connection.
pub(crate) struct Protocol {
    role: Role,
    phase: Phase,
    own: Limits,
    peer: Limits,
    require_zero_copy: bool,
    offer_timeout: Duration,
    /// Whether the timers for stalled offers and for old ones are set.
    checks_offers: bool,
    watches_ages: bool,
    last_tag: u32,
    calls: Calls,
    scheduler: Scheduler,
    outgoing: OutgoingOffers,
    incoming: IncomingOffers,
    timers: Timers,
    output: Output,
    failures: u64,
}

/// What a connection has done and holds.
#[derive(Debug, Default, PartialEq, Eq)]
pub(crate) struct Counts {
    pub(crate) calls_begun: u64,
    pub(crate) calls: usize,
    pub(crate) attachments: usize,
    pub(crate) unread_bytes: usize,
}

impl Protocol {
    /// A server's side if it has a `quota`, and otherwise a client's.
    pub(crate) fn new(own: Options, peer: &Terms, quota: Option<CallQuota>, reports: bool) -> Self {
        Self {
            role: match quota {
                Some(quota) => Role::Server(Server::new(quota)),
                None => Role::Client(Client::default()),
            },
            phase: Phase::Open,
            own: own.limits,
            peer: peer.limits,
            require_zero_copy: own.require_zero_copy,
            offer_timeout: own.offer_timeout,
            checks_offers: false,
            watches_ages: false,
            last_tag: 0,
            calls: Calls::default(),
            scheduler: Scheduler::default(),
            outgoing: OutgoingOffers::default(),
            incoming: IncomingOffers::new(own.require_zero_copy),
            timers: Timers::default(),
            output: Output::new(reports),
            failures: 0,
        }
    }

    pub(crate) fn has_events(&self) -> bool {
        self.output.has_events()
    }

    pub(crate) fn next_event(&mut self) -> Option<Event> {
        self.output.next_event()
    }

    pub(crate) fn take_transfer_commands(&mut self, into: &mut Vec<TransferCommand>) {
        self.output.take_commands(into);
    }

    pub(crate) fn take_readable(&mut self, each: impl FnMut(Key)) {
        self.output.take_readable(each);
    }

    pub(crate) fn trace(&self, footprint: &mut Footprint) {
        self.calls.trace(footprint);
        self.output.trace(footprint);
        match &self.role {
            Role::Client(client) => {
                footprint.add_first(client.methods.by_number());
                footprint.add_first(client.ids.free());
            }
            Role::Server(server) => _ = server.methods.get(0).inspect(|it| footprint.add(*it)),
        }
    }

    pub(crate) fn has_transfer_commands(&self) -> bool {
        self.output.backlog().1 > 0
    }

    /// Whether it has a call or an attachment that somebody may be waiting for.
    pub(crate) fn is_in_use(&self) -> bool {
        self.calls.in_flight() + self.outgoing.len() + self.incoming.len() > 0
    }

    /// Whether, since this was last asked, there may be a frame to write, a command to run, an
    /// earlier timeout or a failed call.
    pub(crate) fn take_wants_driver(&mut self) -> bool {
        self.output.take_wants_driver()
    }

    /// Has `value` come back as an [`Event::Discard`].
    pub(crate) fn discard(&mut self, value: impl Send + 'static) {
        self.output.discard(value);
    }

    /// The calls that the peer has, or has yet to be given.
    pub(crate) fn in_flight(&self) -> usize {
        self.calls.in_flight()
    }

    /// Whether a record, perhaps the first of a call, waits to be written.
    pub(crate) fn has_unsent_records(&self) -> bool {
        self.scheduler.has_records()
    }

    /// Grows with each call that fails on this side.
    pub(crate) fn failures(&self) -> u64 {
        self.failures
    }

    /// Brings the server's count of all calls up to date: see [`CallQuota`].
    pub(crate) fn publish_quota(&mut self) {
        if let Role::Server(server) = &mut self.role {
            server.quota.publish();
        }
    }

    pub(crate) fn counts(&self) -> Counts {
        let unread = self.calls.entries().map(|entry| match entry {
            Entry::Small(_) => 0,
            Entry::Answered(reply, _) => reply.len(),
            Entry::Full(call) => call.recv.unread_bytes(),
        });
        Counts {
            calls_begun: self.calls.begun(),
            calls: self.calls.len(),
            attachments: self.outgoing.len() + self.incoming.len(),
            unread_bytes: unread.sum::<usize>() + self.incoming.unread_bytes(),
        }
    }

    /// A whole call, to fill in further and then [`begin`](Self::begin).
    fn blank(&mut self, state: CallState, method: &Method, deadline: Option<Instant>) -> Box<Call> {
        let mut call = self.calls.blank();
        (call.state, call.method, call.deadline) = (state, Some(method.clone()), deadline);
        call
    }

    #[inline(always)]
    fn begin(&mut self, entry: Entry, method: &Method, deadline: Option<Instant>) -> Key {
        let key = self.calls.insert(entry);
        self.output.report(|| Report::Began(key, method.clone()));
        if deadline.is_some_and(|at| self.timers.list(at, key, &self.calls)) {
            self.output.want_driver();
        }
        key
    }

    /// Begins a client's call with its first record, unless the connection takes no more.
    #[inline(never)]
    pub(crate) fn start(
        &mut self,
        method: &Method,
        deadline: Option<Instant>,
        record: Record,
        now: impl Fn() -> Instant,
    ) -> Option<Key> {
        let (Role::Client(client), Phase::Open) = (&mut self.role, &self.phase) else {
            self.output.discard(record);
            return None;
        };
        let id = client.ids.take(&mut self.calls, self.peer.max_calls);
        let state = id.map_or(CallState::Waiting, |id| CallState::Queued { id });
        let mut call = self.blank(state, method, deadline);
        call.has_owner = true;
        call.send.push(record);
        let key = self.begin(Entry::Full(call), method, deadline);
        match (id, &mut self.role) {
            (None, Role::Client(client)) => {
                client.ids.wait(key, &self.calls);
                self.check_ids(now);
            }
            _ => self.schedule(key),
        }
        self.output.want_driver();
        Some(key)
    }

    /// Puts a call in line to write its next record, if it has one and is not in line.
    fn schedule(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && call.state.id().is_some()
            && call.send.schedule()
        {
            self.scheduler.add_record(key);
        }
    }

    /// Fails a call on this side, and tells the peer if it knows of it.
    #[cold]
    pub(crate) fn abort(&mut self, key: Key, status: Status) {
        self.abort_as(key, status, Verdict::MayHaveRun);
    }

    /// The same for a failure in sending. A response that has ended stands, although its large messages may have yet to land.
    pub(crate) fn abort_if_live(&mut self, key: Key, status: Status) {
        match self.is_over(key) {
            true => self.output.discard(status),
            false => self.abort(key, status),
        }
    }

    /// `verdict` is what a server tells the client, if the call has no handler to wait for.
    fn abort_as(&mut self, key: Key, status: Status, verdict: Verdict) {
        self.fail_landing_messages(key, &status, Retry::Never);
        let Some(call) = self.calls.live(key) else {
            return self.output.discard(status);
        };
        self.output.want_driver();
        call.code = status.code();
        let why = Ending::of(&status, Ending::Withdrawn);
        call.recv.end = Some(Err(status.ran(call.state.is_known_to_peer())));
        let Some(id) = call.state.fail() else {
            return self.close_call(key);
        };
        self.failures += 1;
        self.stop_transfers(key);
        match self.role.side() {
            Side::Client => {
                // A server's offers stand, since the client may have their messages.
                self.withdraw_offers_of(key, why);
                self.output.send(ControlFrame::Cancel { call: id });
            }
            Side::Server => self.reset_unless_owned(key, verdict),
        }
    }

    /// Sends the last frame of a server's failed call, once its handler is gone.
    fn reset_unless_owned(&mut self, key: Key, verdict: Verdict) {
        if let Some(call) = self.calls.get(key).filter(|call| !call.has_owner)
            && let (CallState::Failed { id }, Some(Err(status))) = (call.state, &call.recv.end)
        {
            let reset = Reset::new(verdict, status.code(), status.message());
            self.output.send(ControlFrame::Reset { call: id, reset });
            self.close_call(key);
        }
    }

    /// Gives up what a call had to send, and the record that it was receiving.
    #[inline(never)]
    fn stop_transfers(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        call.send.stop(key, &mut self.output);
        call.recv.notify(key, &mut self.output);
        let (unoffered, unseen) = (call.send.take_unoffered(), call.recv.stop());
        for id in unoffered {
            self.output.command(TransferCommand::Discard(id));
            self.remove_outgoing(id, Ending::Withdrawn);
        }
        unseen.inspect(|header| self.decline_unseen(header));
    }

    /// Ends a call's time on the wire. What it has received stays, until its owner lets go.
    fn close_call(&mut self, key: Key) {
        let call = self.calls.get(key);
        let Some(call) = call.filter(|call| call.state != CallState::Closed) else {
            return;
        };
        let (has_owner, id) = (call.has_owner, call.state.close());
        let (code, deadline) = (call.code, call.deadline);
        if !call.send.is_stopped() || !call.recv.is_stopped() {
            self.stop_transfers(key);
        }
        self.on_closed(key, id, code, deadline);
        if !has_owner {
            self.forget(key);
        }
    }

    /// Frees what a call had while it was on the wire.
    #[inline(always)]
    fn on_closed(&mut self, key: Key, id: Option<u32>, code: Code, deadline: Option<Instant>) {
        self.output.report(|| Report::Ended(key, code));
        self.timers.cancel(deadline, Timer::Deadline(key));
        self.calls.on_closed(id);
        match (id, &mut self.role) {
            (Some(id), Role::Client(client)) => {
                if let Some(next) = client.ids.give_back(id, &mut self.calls) {
                    self.schedule(next);
                    self.output.want_driver();
                }
            }
            (Some(_), Role::Server(server)) => server.quota.end_call(),
            (None, _) => {}
        }
    }

    /// The reader of a client's call, or the handler of a server's, is gone.
    pub(crate) fn release(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        call.has_owner = false;
        match (call.state, self.role.side()) {
            (CallState::Closed, _) => self.forget(key),
            (_, Side::Server) => self.reset_unless_owned(key, Verdict::MayHaveRun),
            (_, Side::Client) => {
                self.discard_messages(key);
                self.abort(key, Status::cancelled("the caller gave the call up"));
            }
        }
    }

    #[inline]
    fn forget(&mut self, key: Key) {
        let is_plain = |call: &mut Call| {
            call.recv.unread() == 0 && !matches!(call.recv.end, Some(Err(_))) && !call.is_watched
        };
        if !self.calls.get(key).is_some_and(is_plain) {
            self.clear_leftovers(key);
        }
        self.calls.remove(key);
    }

    #[inline(never)]
    fn clear_leftovers(&mut self, key: Key) {
        self.discard_messages(key);
        if let Some(call) = self.calls.get(key) {
            // A failure may be the user's, from a request stream.
            self.output.discard(call.recv.end.take());
            if call.is_watched {
                self.output.event(Event::Finished(key));
            }
        }
    }

    fn discard_messages(&mut self, key: Key) {
        while let Some(message) = self.calls.get(key).and_then(|call| call.recv.pop()) {
            self.give_up_message(&message);
        }
    }

    /// Refuses whatever of a message, and of its attachment, has not arrived.
    fn give_up_message(&mut self, message: &Message) {
        (self.incoming).remove(
            message.offer,
            Ending::Declined,
            &mut self.timers,
            &mut self.output,
        );
        if let Some(ReceivedAttachment::Offer { ticket, .. }) = message.attachment.as_deref() {
            self.release_attachment(*ticket);
        }
    }
}
