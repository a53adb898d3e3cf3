//! The life of a session's calls: beginning, failing and ending.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap, VecDeque},
    sync::Arc,
    task::Waker,
};

use tokio::{sync::oneshot, time::Instant};

use super::{
    Role,
    call::{Call, Calls, Key, Received},
    intake::{Intake, Ticket},
    offer::Offer,
    reader::Retry,
    record::{Record, window_cost},
};
use crate::{
    Code, Error, ErrorKind, Method, RejectReason, Status,
    server::budget::Share,
    wire::{
        frame::{Reset, Signal, Verdict},
        limits::Limits,
    },
};

/// Why a client's session takes no more calls.
pub(crate) struct Unusable {
    pub(crate) cause: Error,
    /// Whether the server ever saw a call through on it.
    pub(crate) answered: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Timer {
    Call(Key),
    Offer(u32),
    Intake(u32),
}

/// The numbers that stand for methods on this connection.
#[derive(Default)]
pub(super) struct Methods {
    pub(super) by_number: Vec<Method>,
    pub(super) by_path: HashMap<Box<str>, u16>,
    pub(super) last_used: u16,
}

pub(super) struct State {
    pub(super) role: Role,
    pub(super) own: Limits,
    pub(super) peer: Limits,
    pub(super) share: Option<Arc<Share>>,
    pub(super) calls: Calls,
    pub(super) calls_begun: u64,
    /// The call that has each id.
    pub(super) ids: Vec<Option<Key>>,
    free_ids: Vec<u32>,
    pub(super) methods: Methods,

    /// Written before anything else. That keeps one for an old call ahead of its id's next OPEN.
    pub(super) signals: VecDeque<Signal>,
    /// Calls with a record to begin.
    pub(super) ready: VecDeque<Key>,
    /// Calls and attachments with chunks to write, which take turns.
    pub(super) bulk: VecDeque<Bulk>,
    pub(super) records_since_chunk: u8,
    /// A client's calls beyond the server's `max_calls`.
    waiting: VecDeque<Key>,
    /// Calls whose attachment waits for a registration, or for other offers to be taken.
    pub(super) parked: Vec<Key>,

    pub(super) offers: BTreeMap<u32, Offer>,
    pub(super) last_offer: u32,
    pub(super) intakes: BTreeMap<u32, Intake>,
    pub(super) intakes_begun: u64,
    pub(super) untaken_intakes: usize,
    /// Intakes that have a destination and are not yet fully asked for.
    pub(super) fetching: VecDeque<Ticket>,
    /// The receives that are posted on the lane, with their sizes.
    pub(super) posted_pieces: VecDeque<(Ticket, usize)>,

    pub(super) timers: BTreeSet<(Instant, Timer)>,
    /// Each OPEN entitles the client to one CANCEL.
    pub(super) cancels_allowed: u64,
    /// Grows with each failed call, so that the dispatcher knows when to look at its queue.
    pub(super) aborts: u64,
    pub(super) answered: bool,
    pub(super) draining: bool,
    /// Set from outside, for the driver to act on.
    pub(super) ending: Option<Error>,
    pub(super) closed: Option<Status>,
    pub(super) on_unusable: Option<oneshot::Sender<Unusable>>,

    pub(super) driver: Option<Waker>,
    pub(super) needs_driver: bool,
    /// For the driver to wake, outside the lock.
    pub(super) wakers: Vec<Waker>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Bulk {
    Record(Key),
    Attachment(u32),
}

impl State {
    pub(super) fn new(own: Limits, peer: Limits, share: Option<Arc<Share>>) -> Self {
        Self {
            role: share.as_ref().map_or(Role::Client, |_| Role::Server),
            own,
            peer,
            share,
            calls: Calls::default(),
            calls_begun: 0,
            ids: Vec::new(),
            free_ids: Vec::new(),
            methods: Methods::default(),
            signals: VecDeque::new(),
            ready: VecDeque::new(),
            bulk: VecDeque::new(),
            records_since_chunk: 0,
            waiting: VecDeque::new(),
            parked: Vec::new(),
            offers: BTreeMap::new(),
            last_offer: 0,
            intakes: BTreeMap::new(),
            intakes_begun: 0,
            untaken_intakes: 0,
            fetching: VecDeque::new(),
            posted_pieces: VecDeque::new(),
            timers: BTreeSet::new(),
            cancels_allowed: 0,
            aborts: 0,
            answered: false,
            draining: false,
            ending: None,
            closed: None,
            on_unusable: None,
            driver: None,
            needs_driver: false,
            wakers: Vec::new(),
        }
    }

    pub(super) fn signal(&mut self, signal: Signal) {
        if self.closed.is_none() {
            self.signals.push_back(signal);
            self.needs_driver = true;
        }
    }

    #[inline]
    pub(super) fn begin(&mut self, method: Method, deadline: Option<Instant>) -> (Key, &mut Call) {
        self.calls_begun += 1;
        let (key, call) = self.calls.insert();
        call.meter.start(&method);
        (call.method, call.deadline) = (Some(method), deadline);
        call.send_window = self.peer.window;
        if let Some(deadline) = deadline {
            self.timers.insert((deadline, Timer::Call(key)));
        }
        (key, call)
    }

    /// Begins a client's call, unless the session takes no more.
    #[inline]
    pub(super) fn start(
        &mut self,
        method: Method,
        deadline: Option<Instant>,
        record: Record,
    ) -> Option<Key> {
        if self.draining || self.closed.is_some() {
            return None;
        }
        let id = self.waiting.is_empty().then(|| self.take_id()).flatten();
        let (key, call) = self.begin(method, deadline);
        (call.held, call.id) = (true, id);
        match id {
            Some(id) => self.ids[id as usize] = Some(key),
            None => self.join_waiting(key),
        }
        self.enqueue(key, record);
        Some(key)
    }

    #[inline]
    fn take_id(&mut self) -> Option<u32> {
        self.free_ids.pop().or_else(|| {
            let id = self.ids.len();
            (id < self.peer.max_calls).then(|| self.ids.push(None))?;
            Some(id as u32)
        })
    }

    fn join_waiting(&mut self, key: Key) {
        // Calls that were given up stay in the queue, and must not pile up there.
        if self.waiting.len() > 2 * self.calls.len() + 64 {
            self.waiting.retain(|key| self.calls.get(*key).is_some());
        }
        self.waiting.push_back(key);
    }

    /// Gives a freed id to the call that has waited longest.
    #[inline]
    fn pass_on_id(&mut self, id: u32) {
        while let Some(key) = self.waiting.pop_front() {
            if let Some(call) = self.calls.get(key).filter(|call| !call.aborted) {
                call.id = Some(id);
                self.ids[id as usize] = Some(key);
                return self.schedule(key);
            }
        }
        self.free_ids.push(id);
    }

    #[inline]
    pub(super) fn enqueue(&mut self, key: Key, mut record: Record) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        let shape = record.shape();
        // Up to half the window always comes free, since reading half of it gives it back.
        if window_cost(&shape) > self.peer.window / 2 {
            call.outbox.push_back(record.announcement());
        }
        call.outbox_bytes += backlog_cost(&record);
        call.outbox.push_back(record);
        self.needs_driver = true;
        self.schedule(key);
    }

    /// Puts a call in line to write its next record, if it has one and is not in line.
    #[inline]
    pub(super) fn schedule(&mut self, key: Key) {
        if let Some(call) = self.calls.get(key)
            && call.id.is_some()
            && !call.scheduled
            && !call.outbox.is_empty()
        {
            call.scheduled = true;
            self.ready.push_back(key);
        }
    }

    /// Fails a call on this side, and tells the peer if it knows of it.
    #[cold]
    pub(super) fn abort(&mut self, key: Key, status: Status) {
        let Some(call) = self.calls.get(key).filter(|call| !call.is_over()) else {
            return;
        };
        let (id, started) = (call.id, call.started);
        call.aborted = true;
        call.code = Some(status.code());
        call.end = Some(Err(status.ran(started)));
        self.aborts += 1;
        self.needs_driver = true;
        self.stop_transfers(key);
        self.withdraw_offers_of(key);
        match (self.role, id) {
            (Role::Client, Some(call)) if started => self.signal(Signal::Cancel { call }),
            (Role::Client, _) => self.finish(key),
            (Role::Server, _) => self.reset_unless_held(key, Verdict::MayHaveRun),
        }
    }

    /// Sends the last frame of a server's failed call, once its handler has ended.
    pub(super) fn reset_unless_held(&mut self, key: Key, verdict: Verdict) {
        if let Some(Call {
            held: false,
            id: Some(call),
            end: Some(Err(status)),
            ..
        }) = self.calls.get(key)
        {
            let (call, reset) = (*call, Reset::new(verdict, status.code(), status.message()));
            self.signal(Signal::Reset { call, reset });
            self.finish(key);
        }
    }

    /// Drops what a call had to send, and the record that it was receiving.
    #[inline]
    fn stop_transfers(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        if !call.outbox.is_empty() {
            call.outbox.clear();
        }
        (call.unsent, call.outbox_bytes) = (None, 0);
        self.wakers.extend(call.reader.take());
        self.wakers.extend(call.writer.take());
        if let Some(assembly) = &mut call.assembly
            && assembly.bytes.take().is_some()
        {
            let offer = assembly.shape.offer;
            self.decline_unseen(offer);
        }
    }

    /// Ends a call's time on the wire. What it has received stays, until its holder lets go.
    #[inline]
    pub(super) fn finish(&mut self, key: Key) {
        self.stop_transfers(key);
        let Some(call) = self.calls.get(key) else {
            return;
        };
        call.meter.finish(self.role, call.code.unwrap_or(Code::Ok));
        if let Some(deadline) = call.deadline {
            self.timers.remove(&(deadline, Timer::Call(key)));
        }
        let (id, held) = (call.id.take(), call.held);
        if let Some(id) = id {
            self.ids[id as usize] = None;
            match &self.share {
                Some(share) => share.end_call(),
                None => self.pass_on_id(id),
            }
        }
        if !held {
            self.forget(key);
        }
    }

    /// The reader of a client's call, or the handler of a server's, is gone.
    #[inline]
    pub(super) fn release(&mut self, key: Key) {
        let Some(call) = self.calls.get(key) else {
            return;
        };
        call.held = false;
        match (call.id, call.is_over(), self.role) {
            (None, true, _) => self.forget(key),
            (_, true, Role::Server) => self.reset_unless_held(key, Verdict::MayHaveRun),
            (_, false, Role::Server) => {}
            (_, _, Role::Client) => {
                self.discard_inbox(key);
                self.abort(key, Status::cancelled("the caller gave the call up"));
            }
        }
    }

    #[inline]
    fn forget(&mut self, key: Key) {
        self.discard_inbox(key);
        self.calls.remove(key);
    }

    #[inline]
    fn discard_inbox(&mut self, key: Key) {
        while let Some(message) = self.calls.get(key).and_then(|call| call.inbox.pop_front()) {
            if let Some(Received::Offer { ticket, .. }) = message.attachment.as_deref() {
                self.release_intake(*ticket);
            }
        }
    }

    /// Acts on every deadline up to `now`.
    pub(super) fn expire(&mut self, now: Instant) {
        while self.timers.first().is_some_and(|(at, _)| *at <= now)
            && let Some((_, timer)) = self.timers.pop_first()
        {
            match timer {
                Timer::Call(key) => self.abort(key, deadline_passed()),
                Timer::Offer(id) => self.withdraw(id),
                Timer::Intake(id) => self.abandon_intake(id),
            }
        }
    }

    pub(super) fn drain(&mut self) {
        if !std::mem::replace(&mut self.draining, true) && self.role == Role::Server {
            self.signal(Signal::GoAway);
        }
        self.needs_driver = true;
    }

    /// The server is shutting down. Calls that have not left go to the next one.
    pub(super) fn on_go_away(&mut self) {
        let kind = ErrorKind::Rejected(RejectReason::Draining);
        let cause = Error::new(kind, "the server is shutting down");
        self.draining = true;
        self.fail_calls(&Status::from(cause.clone()), |call| !call.started);
        self.report_unusable(cause);
    }

    fn fail_calls(&mut self, status: &Status, chosen: fn(&Call) -> bool) {
        self.waiting.clear();
        let live = |call: &Call| chosen(call) && (call.id.is_some() || !call.is_over());
        let keys: Vec<_> = self
            .calls
            .iter()
            .filter(|(_, call)| live(call))
            .map(|(key, _)| key)
            .collect();
        for key in keys {
            if let Some(call) = self.calls.get(key).filter(|call| !call.aborted) {
                call.aborted = true;
                call.code = Some(status.code());
                call.end = Some(Err(status.clone().ran(call.started)));
                call.retry = if call.started {
                    Retry::IfIdempotent
                } else {
                    Retry::Safe
                };
            }
            self.finish(key);
        }
    }

    fn report_unusable(&mut self, cause: Error) {
        if let Some(keeper) = self.on_unusable.take() {
            let answered = self.answered;
            let _ = keeper.send(Unusable { cause, answered });
        }
    }

    /// Whether a client that takes no more calls has nothing left to do. A server waits for the
    /// client to close, since a call may be crossing its GOAWAY.
    #[inline]
    pub(super) fn has_drained(&self) -> bool {
        self.draining
            && self.role == Role::Client
            && self.free_ids.len() == self.ids.len()
            && self.offers.is_empty()
            && self.intakes.values().all(Intake::is_complete)
            && self.signals.is_empty()
    }

    /// The connection is gone.
    pub(super) fn close(&mut self, cause: &Error) {
        if self.closed.is_some() {
            return;
        }
        let status = Status::unavailable(format!("the connection was lost: {cause}"));
        let status = status.caused_by(cause.clone());
        self.closed = Some(status.clone());
        self.fail_calls(&status, |_| true);
        self.drop_attachments();
        self.signals.clear();
        self.timers.clear();
        self.report_unusable(cause.clone());
    }
}

/// What a record counts towards the backlog at which a stream's sender is held up.
#[inline]
pub(super) fn backlog_cost(record: &Record) -> usize {
    let attachment = record
        .sections
        .as_ref()
        .map_or(0, |sections| sections.attachment_len);
    match record.payload {
        Some(_) => size_of::<Record>() + record.len as usize + attachment,
        None => 0,
    }
}

pub(super) fn deadline_passed() -> Status {
    Status::deadline_exceeded("the deadline passed")
}
