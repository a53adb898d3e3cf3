//! What a connection remembers of each call, and how it finds one by key or by id.

use std::time::Instant;

use super::{call_state::CallState, recv::RecvHalf, send::SendHalf};
use crate::{Code, Method};

/// Names a call in this process, and never a later one in the same place.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Key {
    index: u32,
    serial: u32,
}

impl Key {
    /// A small number that no other call has while this one is remembered.
    #[inline]
    pub(crate) fn index(self) -> usize {
        self.index as usize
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
    /// The owner of the connection wants to know when the call is forgotten.
    pub(super) is_watched: bool,
    /// Until the call is open.
    pub(super) method: Option<Method>,
    /// On a server, the number that the client gave the method.
    pub(super) method_number: u16,
    pub(super) deadline: Option<Instant>,
    pub(super) retry: Retry,
    /// How it ended, for the metrics.
    pub(super) code: Code,
    pub(super) send: SendHalf,
    pub(super) recv: RecvHalf,
}

/// The calls of a connection. A place is reused with its queues, so that a call allocates nothing.
#[derive(Default)]
pub(super) struct Calls {
    /// The serial is odd while the place is taken.
    places: Vec<(u32, Call)>,
    free: Vec<u32>,
    by_id: Vec<Option<Key>>,
    begun: u64,
    in_flight: usize,
}

impl Calls {
    /// How many are remembered.
    pub(super) fn len(&self) -> usize {
        self.places.len() - self.free.len()
    }

    /// How many are not closed.
    #[inline]
    pub(super) fn in_flight(&self) -> usize {
        self.in_flight
    }

    pub(super) fn begun(&self) -> u64 {
        self.begun
    }

    /// One more than the highest id that has been used.
    #[inline]
    pub(super) fn ids_used(&self) -> usize {
        self.by_id.len()
    }

    /// Counts `id` as used, though its call may be refused.
    #[inline]
    pub(super) fn note_id(&mut self, id: u32) {
        if id as usize >= self.by_id.len() {
            self.by_id.resize(id as usize + 1, None);
        }
    }

    #[inline]
    pub(super) fn insert(&mut self, state: CallState) -> (Key, &mut Call) {
        let index = self.free.pop().unwrap_or_else(|| self.add_place());
        let (serial, call) = &mut self.places[index as usize];
        *serial = serial.wrapping_add(1);
        let serial = *serial;
        let key = Key { index, serial };
        call.state = state;
        if let Some(id) = state.id() {
            self.by_id[id as usize] = Some(key);
        }
        self.begun += 1;
        self.in_flight += 1;
        (key, call)
    }

    #[cold]
    fn add_place(&mut self) -> u32 {
        let call = Call {
            state: CallState::Closed,
            has_owner: false,
            is_watched: false,
            method: None,
            method_number: 0,
            deadline: None,
            retry: Retry::Never,
            code: Code::Ok,
            send: SendHalf::new(),
            recv: RecvHalf::new(),
        };
        self.places.push((0, call));
        self.places.len() as u32 - 1
    }

    #[inline]
    pub(super) fn get(&mut self, key: Key) -> Option<&mut Call> {
        let (serial, call) = self.places.get_mut(key.index())?;
        (*serial == key.serial).then_some(call)
    }

    /// The call, unless it is over.
    #[inline]
    pub(super) fn live(&mut self, key: Key) -> Option<&mut Call> {
        self.get(key).filter(|call| !call.state.is_over())
    }

    #[inline]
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
    #[inline]
    pub(super) fn on_closed(&mut self, id: Option<u32>) {
        self.in_flight -= 1;
        if let Some(id) = id {
            self.by_id[id as usize] = None;
        }
    }

    /// Frees the place of a closed call whose queues are empty. Field by field, that is a fraction
    /// of the cost of assigning a new call.
    #[inline]
    pub(super) fn remove(&mut self, key: Key) {
        let (serial, call) = &mut self.places[key.index()];
        debug_assert!(*serial == key.serial && call.state == CallState::Closed);
        *serial = serial.wrapping_add(1);
        (call.is_watched, call.retry, call.code) = (false, Retry::Never, Code::Ok);
        call.send.reset();
        call.recv.reset();
        self.free.push(key.index);
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (Key, &Call)> {
        let places = (0..).zip(&self.places);
        let taken = places.filter(|(_, (serial, _))| serial % 2 == 1);
        taken.map(|(index, &(serial, ref call))| (Key { index, serial }, call))
    }

    pub(super) fn keys_where(&self, chosen: impl Fn(CallState) -> bool) -> Vec<Key> {
        let chosen = self.iter().filter(|(_, call)| chosen(call.state));
        chosen.map(|(key, _)| key).collect()
    }

    /// Calls that were given up stay in a queue until their turn, and must not pile up there.
    pub(super) fn prune(&mut self, queue: &mut std::collections::VecDeque<Key>) {
        if queue.len() > 2 * self.len() + 64 {
            queue.retain(|key| self.live(*key).is_some());
        }
    }
}
