//! What only a client, or only a server, has to remember.

use std::collections::VecDeque;

use super::{
    Key,
    calls::Calls,
    methods::{ClientMethods, ServerMethods},
};
use crate::{Error, admission::CallQuota, wire::violation};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Side {
    Client,
    Server,
}

impl Side {
    /// In logs and labels.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Client => "client",
            Self::Server => "server",
        }
    }
}

pub(super) enum Role {
    Client(Client),
    Server(Server),
}

impl Role {
    pub(super) fn side(&self) -> Side {
        match self {
            Self::Client(_) => Side::Client,
            Self::Server(_) => Side::Server,
        }
    }
}

#[derive(Default)]
pub(super) struct Client {
    pub(super) methods: ClientMethods,
    pub(super) ids: IdPool,
    /// Whether the server has seen a call through.
    pub(super) answered: bool,
    /// Whether it has carried a call that a server passed on.
    pub(super) forwards: bool,
}

/// Hands out ids below the server's `max_calls`, first come first served.
#[derive(Default)]
pub(super) struct IdPool {
    /// Empty whenever a call waits.
    free: Vec<u32>,
    waiting: VecDeque<Key>,
    /// While the timer for stalls is set: whether a call that waited has had an id since.
    pub(super) has_moved: Option<bool>,
}

impl IdPool {
    pub(super) fn free(&self) -> &[u32] {
        &self.free
    }

    #[inline]
    pub(super) fn take(&mut self, calls: &mut Calls, max_calls: usize) -> Option<u32> {
        self.free.pop().or_else(|| {
            let id = Some(calls.ids_used()).filter(|id| *id < max_calls)? as u32;
            calls.note_id(id);
            Some(id)
        })
    }

    /// The id that the next call gets, if it has been used before.
    pub(super) fn next_free(&self) -> Option<u32> {
        self.free.last().copied()
    }

    pub(super) fn wait(&mut self, key: Key, calls: &Calls) {
        calls.prune(&mut self.waiting);
        self.waiting.push_back(key);
    }

    /// Returns the call that has waited longest, which now has the id.
    #[inline(always)]
    pub(super) fn give_back(&mut self, id: u32, calls: &mut Calls) -> Option<Key> {
        if self.waiting.is_empty() {
            self.free.push(id);
            return None;
        }
        self.pass_on(id, calls)
    }

    #[cold]
    fn pass_on(&mut self, id: u32, calls: &mut Calls) -> Option<Key> {
        while let Some(key) = self.waiting.pop_front() {
            if calls.assign_id(key, id) {
                self.has_moved = self.has_moved.and(Some(true));
                return Some(key);
            }
        }
        self.free.push(id);
        None
    }
}

pub(super) struct Server {
    pub(super) methods: ServerMethods,
    pub(super) quota: CallQuota,
    cancels: u64,
    opens: u64,
    /// Whether the timer for stalled calls is set.
    pub(super) checks_for_stalls: bool,
}

impl Server {
    pub(super) fn new(quota: CallQuota) -> Self {
        Self {
            methods: ServerMethods::default(),
            quota,
            cancels: 0,
            opens: 0,
            checks_for_stalls: false,
        }
    }

    pub(super) fn on_open(&mut self) {
        self.opens += 1;
    }

    /// Each OPEN entitles the client to one CANCEL, so that it cannot flood the server with them.
    pub(super) fn on_cancel(&mut self) -> Result<(), Error> {
        self.cancels += 1;
        match self.cancels <= self.opens {
            true => Ok(()),
            false => Err(violation("more cancels than calls")),
        }
    }
}
