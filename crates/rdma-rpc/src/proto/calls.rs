//! What a connection remembers of each call, and how it finds one by key or by id.
//!
//! A call begins [small](SmallCall) if its first record is all of its request, and most end so too.
//! Whatever needs a window, a queue or an offer asks for the whole [`Call`] with [`Calls::get`], and the
//! small one then grows into the call that it stands for. So there is one set of rules, and
//! `connection/brief.rs` only takes short cuts through them.
//!
//! A server's call has a small entry even if it is answered at once. Its id has to be marked as taken in any case,
//! and to make the entry only when a handler waits would cost streams more than it saves.

use std::{collections::VecDeque, time::Instant};

use bytes::Bytes;
use slotmap::SlotMap;

use rdma_transport::link::Footprint;

use super::{Message, call_state::CallState, recv::RecvHalf, send::SendHalf};
use crate::{Code, Method, metadata::MetadataMap};

slotmap::new_key_type! {
    /// Names a call in this process, and never a later one in the same place.
    pub(crate) struct Key;
}

impl Key {
    /// A small number that no other call has while this one is remembered.
    pub(crate) fn index(self) -> usize {
        self.0.as_ffi() as u32 as usize
    }
}

/// Whether a failed call may be sent again on another connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Retry {
    #[default]
    Never,
    IfIdempotent,
    Safe,
}

pub(super) struct Call {
    pub(super) state: CallState,
    /// A client's reader, or a server's handler, still exists.
    pub(super) has_owner: bool,
    /// The owner of the connection wants to know when the call is answered or forgotten.
    pub(super) is_watched: bool,
    /// Until the call is open.
    pub(super) method: Option<Method>,
    /// On a server, the number that the client gave the method.
    pub(super) method_number: u16,
    pub(super) deadline: Option<Instant>,
    /// The tag of the client's receives for the response's first attachment, until it has been passed on.
    pub(super) destination: Option<u32>,
    pub(super) retry: Retry,
    /// How it ended, for the metrics.
    pub(super) code: Code,
    pub(super) send: SendHalf,
    pub(super) recv: RecvHalf,
}

/// An open call that has its owner, and nothing queued in either direction.
#[derive(Clone, Copy)]
pub(super) struct SmallCall {
    pub(super) id: u32,
    pub(super) deadline: Option<Instant>,
    /// A client's reader, or a server's handler, is to be told of the next change.
    pub(super) has_waiter: bool,
    pub(super) awaits: Awaits,
}

#[derive(Clone, Copy)]
pub(super) enum Awaits {
    /// On a client, with what the request took from the window.
    Reply { cost: u32 },
    /// On a server, which has had all of the request.
    Handler { method_number: u16 },
}

pub(super) enum Entry {
    Small(SmallCall),
    /// A client's small call that has been closed by this reply, at this cost to its window.
    Answered(Bytes, u32),
    Full(Box<Call>),
}

#[derive(Default)]
pub(super) struct Calls {
    entries: SlotMap<Key, Entry>,
    /// Reused with their queues, so that a stream allocates nothing.
    #[expect(clippy::vec_box, reason = "the boxes move to entries")]
    spare: Vec<Box<Call>>,
    by_id: Vec<Option<Key>>,
    begun: u64,
    in_flight: usize,
}

impl Entry {
    fn state(&self) -> CallState {
        match self {
            Self::Small(SmallCall { id, .. }) => CallState::Open { id: *id },
            Self::Answered(..) => CallState::Closed,
            Self::Full(call) => call.state,
        }
    }

    #[inline(never)]
    fn grow(&mut self, mut call: Box<Call>) {
        (call.state, call.has_owner, call.method, call.deadline) = (self.state(), true, None, None);
        match self {
            Self::Small(small) => {
                call.deadline = small.deadline;
                match small.awaits {
                    Awaits::Reply { cost } => {
                        call.send.window.spend(cost as usize);
                        small.has_waiter.then(|| call.recv.wait());
                    }
                    Awaits::Handler { method_number } => {
                        (call.method_number, call.recv.end) =
                            (method_number, Some(Ok(MetadataMap::new())));
                        small.has_waiter.then(|| call.send.wait());
                    }
                }
            }
            Self::Answered(bytes, cost) => {
                call.recv.headers = Some(MetadataMap::new());
                call.recv.window.spend(*cost as usize);
                call.recv
                    .push(Message::new(std::mem::take(bytes), *cost as usize));
                call.recv.end = Some(Ok(MetadataMap::new()));
            }
            Self::Full(_) => return,
        }
        *self = Self::Full(call);
    }
}

impl Call {
    #[cold]
    fn new() -> Box<Self> {
        Box::new(Self {
            state: CallState::Closed,
            has_owner: false,
            is_watched: false,
            method: None,
            method_number: 0,
            deadline: None,
            destination: None,
            retry: Retry::Never,
            code: Code::Ok,
            send: SendHalf::new(),
            recv: RecvHalf::new(),
        })
    }
}

impl Calls {
    pub(super) fn trace(&self, footprint: &mut Footprint) {
        footprint.add_first(&self.by_id);
        self.entries
            .values()
            .next()
            .inspect(|it| footprint.add(*it));
    }

    /// How many are remembered.
    pub(super) fn len(&self) -> usize {
        self.entries.len()
    }

    /// How many are not closed.
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(super) fn begun(&self) -> u64 {
        self.begun
    }

    /// One more than the highest id that has been used.
    pub(super) fn ids_used(&self) -> usize {
        self.by_id.len()
    }

    /// Counts `id` as used, though its call may be refused.
    pub(super) fn note_id(&mut self, id: u32) {
        if id as usize >= self.by_id.len() {
            self.by_id.resize(id as usize + 1, None);
        }
    }

    #[inline(always)]
    pub(super) fn insert(&mut self, entry: Entry) -> Key {
        let id = entry.state().id();
        let key = self.entries.insert(entry);
        if let Some(id) = id {
            self.by_id[id as usize] = Some(key);
        }
        self.begun += 1;
        self.in_flight += 1;
        key
    }

    /// A call to fill in and [`insert`](Self::insert).
    pub(super) fn blank(&mut self) -> Box<Call> {
        self.spare.pop().unwrap_or_else(Call::new)
    }

    /// The call as it is.
    #[inline]
    pub(super) fn entry(&mut self, key: Key) -> Option<&mut Entry> {
        self.entries.get_mut(key)
    }

    /// The whole call, which grows if it was small.
    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let entry = self.entries.get_mut(key)?;
        if !matches!(entry, Entry::Full(_)) {
            entry.grow(self.spare.pop().unwrap_or_else(Call::new));
        }
        match entry {
            Entry::Full(call) => Some(call),
            _ => None,
        }
    }

    /// The same, unless it is over.
    pub(super) fn live(&mut self, key: Key) -> Option<&mut Call> {
        self.get(key).filter(|call| !call.state.is_over())
    }

    pub(super) fn is_live(&self, key: Key) -> bool {
        self.entries
            .get(key)
            .is_some_and(|it| !it.state().is_over())
    }

    pub(super) fn deadline(&self, key: Key) -> Option<Instant> {
        match self.entries.get(key)? {
            Entry::Small(small) => small.deadline,
            Entry::Answered(..) => None,
            Entry::Full(call) => call.deadline,
        }
    }

    pub(super) fn with_id(&self, id: u32) -> Option<Key> {
        self.by_id.get(id as usize).copied().flatten()
    }

    /// Returns false if the call no longer waits for an id.
    pub(super) fn assign_id(&mut self, key: Key, id: u32) -> bool {
        let assigned = self.get(key).is_some_and(|call| call.state.assign_id(id));
        if assigned {
            self.by_id[id as usize] = Some(key);
        }
        assigned
    }

    /// A call that had this id, or none, has been closed.
    pub(super) fn on_closed(&mut self, id: Option<u32>) {
        self.in_flight -= 1;
        if let Some(id) = id {
            self.by_id[id as usize] = None;
        }
    }

    /// Forgets a closed call whose queues are empty.
    pub(super) fn remove(&mut self, key: Key) {
        if let Some(Entry::Full(mut call)) = self.take(key) {
            debug_assert!(call.state == CallState::Closed);
            (call.is_watched, call.retry, call.code) = (false, Retry::Never, Code::Ok);
            call.destination = None;
            call.send.reset();
            call.recv.reset();
            self.spare.push(call);
        }
    }

    #[inline]
    pub(super) fn take(&mut self, key: Key) -> Option<Entry> {
        self.entries.remove(key)
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.entries.values()
    }

    pub(super) fn keys_where(&self, chosen: impl Fn(CallState) -> bool) -> Vec<Key> {
        let chosen = self.entries.iter().filter(|(_, it)| chosen(it.state()));
        chosen.map(|(key, _)| key).collect()
    }

    /// Calls that were given up stay in a queue until their turn, and must not pile up there.
    #[inline]
    pub(super) fn prune(&self, queue: &mut VecDeque<Key>) {
        if queue.len() > 2 * self.len() + 64 {
            queue.retain(|key| self.is_live(*key));
        }
    }
}
