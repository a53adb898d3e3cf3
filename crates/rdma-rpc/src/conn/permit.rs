//! A connection's part in the server's memory budget, as its calls' requests use it.
//!
//! A call keeps the room of the last large thing that it took, and never while it waits for more, when it could
//! be waiting for itself. A message keeps it until the handler has answered, since a decoded copy may stand in
//! its place. An attachment keeps it until its buffer is dropped. Neither keeps it past the response's end, so
//! that a server can store what it receives, or while the response waits for its client, who would then hold it.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex},
};

use super::{Connection, shared::State};
use crate::{
    Status,
    admission::{Claim, Direction, Held, Holder, Need, Sample},
    memory::Buffer,
    proto::Key,
    sync::lock,
};

/// What one call holds. It is dropped when the call is finished.
#[derive(Default)]
pub(super) struct CallPermits {
    kept: Option<Kept>,
    waits: u32,
}

enum Kept {
    Message(Arc<Held>),
    Attachment { _room: SharedRoom },
}

/// The first of its clones to be dropped frees the room.
#[derive(Clone)]
struct SharedRoom(Arc<Mutex<Option<Held>>>);

impl Drop for SharedRoom {
    fn drop(&mut self) {
        let _held = lock(&self.0).take();
    }
}

/// Room for one large message or attachment of a request.
pub(crate) struct MemoryPermit {
    connection: Arc<Connection>,
    call: Key,
    room: Held,
}

struct Waiting<'a>(&'a Connection, Key);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0
            .with(|state| state.rare.permits.get_mut(&self.1).map(|it| it.waits -= 1));
    }
}

impl MemoryPermit {
    /// A client has no budget, and gets `None` at once.
    pub(super) async fn acquire(
        connection: Arc<Connection>,
        call: Key,
        len: usize,
    ) -> Result<Option<Self>, Status> {
        let Some(accounts) = &connection.memory else {
            return Ok(None);
        };
        let (method, earlier) = connection.with(|state| {
            let earlier = state.permits_of(call).and_then(|permits| {
                permits.waits += 1;
                permits.kept.take()
            });
            (state.method_of(call), earlier)
        });
        drop(earlier);
        let waiting = Waiting(&connection, call);
        let claim = Claim::new(call, method, len, Need::Fetch);
        let room = accounts.requests.claim(claim).granted().await?;
        drop(waiting);
        Ok(Some(Self {
            connection,
            call,
            room,
        }))
    }

    pub(crate) fn keep_with(self, buffer: &mut Buffer) {
        let room = SharedRoom(Arc::new(Mutex::new(Some(self.room))));
        buffer.keep_with(room.clone());
        let mut kept = Some(Kept::Attachment { _room: room });
        self.connection.with(|state| {
            if let Some(permits) = state.permits_of(self.call).filter(|it| it.waits == 0) {
                std::mem::swap(&mut permits.kept, &mut kept);
            }
        });
    }

    /// Lets the next message come, and keeps the room for it.
    pub(super) fn grant(self) {
        let mut kept = Some(Kept::Message(Arc::new(self.room)));
        self.connection.with(|state| {
            let is_granted = state.proto.grant(self.call);
            if let Some(permits) = state.permits_of(self.call).filter(|_| is_granted) {
                std::mem::swap(&mut permits.kept, &mut kept);
            }
        });
    }
}

impl State {
    fn permits_of(&mut self, call: Key) -> Option<&mut CallPermits> {
        let is_remembered = self.proto.watch(call);
        is_remembered.then(|| self.rare.permits.entry(call).or_default())
    }

    /// The room that the call's granted message came in.
    pub(super) fn room_of_message(&self, call: Key) -> Option<Arc<Held>> {
        match &self.rare.permits.get(&call)?.kept {
            Some(Kept::Message(room)) => Some(room.clone()),
            _ => None,
        }
    }

    /// A stream that waits for its next message is done with the last. A unary call, which waits
    /// for its end, still has the payload, and so shares the room.
    pub(super) fn on_reader_idle(&mut self, call: Key) {
        self.release_if(call, |kept| match kept {
            Kept::Message(room) => Arc::strong_count(room) == 1,
            Kept::Attachment { .. } => true,
        });
    }

    /// The call's handler has returned a stream, which may last long.
    pub(super) fn on_answered(&mut self, call: Key) {
        self.release_if(call, |kept| matches!(kept, Kept::Message(_)));
    }

    pub(super) fn on_response_held_up(&mut self, call: Key) {
        self.release_if(call, |_| true);
    }

    fn release_if(&mut self, call: Key, is_done: impl FnOnce(&mut Kept) -> bool) {
        let permits = self.rare.permits.get_mut(&call);
        // That of a message which has yet to be read is for that message.
        let permits = permits.filter(|_| !self.proto.has_granted_message(call));
        if let Some(kept) = permits.and_then(|it| it.kept.take_if(is_done)) {
            self.proto.discard(kept);
        }
    }
}

impl Holder for Connection {
    fn sample(&self, direction: Direction) -> Sample {
        let state = self.lock();
        let under_way = match (direction, &state.link) {
            (Direction::Requests, _) => state.proto.calls_fetching().collect(),
            (Direction::Replies, link) => (state.proto.counted_offers())
                .filter(|(id, _)| link.as_ref().is_some_and(|it| it.is_asked_for(*id)))
                .map(|(_, call)| call)
                .collect(),
        };
        drop(state);
        let counts = self.counters.snapshot();
        Sample {
            is_suspended: self.is_suspended(),
            bytes_moved: counts.copied_bytes + counts.direct_bytes,
            under_way,
        }
    }

    fn evict(&self, direction: Direction, calls: &BTreeSet<Key>, why: &Status) {
        let count = calls.len();
        tracing::warn!(parent: &self.span, ?direction, count, "evicting calls, since memory_budget is used up");
        self.with(|state| match direction {
            Direction::Requests => state.proto.evict_requests(calls, why),
            Direction::Replies => state.proto.evict_replies(calls, why),
        });
    }
}
