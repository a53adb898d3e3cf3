//! The messages of a request on HTTP/2, within `max_message` and the memory budget.

use std::{
    future::poll_fn,
    mem,
    pin::Pin,
    sync::{
        Arc, Mutex,
        atomic::{
            AtomicBool,
            Ordering::{Relaxed, SeqCst},
        },
    },
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::{FutureExt, future::BoxFuture, task::AtomicWaker};
use h2::RecvStream;

use super::{Caller, response::abandoned};
use crate::{
    Body, Status,
    admission::{Claim, Direction, Held, Need},
    body::{Part, Payload, Source},
    http_mapping::{Deframer, Encoding, Framed},
    sync::lock,
};

/// A compressed message first gets room for this many times its size, which is enough for most.
const LIKELY_RATIO: usize = 8;

/// What a request's body shares with its call.
#[derive(Default)]
struct Shared {
    /// The room in the budget for the last large message.
    kept: Mutex<Option<Arc<Held>>>,
    /// Whether there is any, so that small messages take no lock.
    has_kept: AtomicBool,
    is_over: AtomicBool,
    reader: AtomicWaker,
}

/// Dropping it frees the request's room in the budget, and fails the request if that has not ended.
/// A task that a handler gave it to would otherwise take half an upload for a whole one.
pub(super) struct Reading(Arc<Shared>);

impl Reading {
    /// Frees the room of the last message, as [a native call](crate::conn) does once it has answered that.
    pub(super) fn release(&self) {
        if self.0.has_kept.load(SeqCst) {
            self.0.change_kept(Option::take);
        }
    }
}

impl Drop for Reading {
    fn drop(&mut self) {
        self.0.is_over.store(true, SeqCst);
        self.release();
        self.0.reader.wake();
    }
}

impl Shared {
    fn change_kept<T>(&self, change: impl FnOnce(&mut Option<Arc<Held>>) -> T) {
        let mut kept = lock(&self.kept);
        let old = change(&mut kept);
        self.has_kept.store(kept.is_some(), SeqCst);
        drop(kept);
        drop(old);
    }
}

pub(super) fn body(caller: Arc<Caller>, body: RecvStream, encoding: Encoding) -> (Body, Reading) {
    let shared = Arc::<Shared>::default();
    let reader = Box::new(Reader {
        caller,
        body,
        encoding,
        deframer: Deframer::default(),
        shared: shared.clone(),
        has_kept: false,
    });
    let messages = Messages {
        state: State::Between(reader),
        shared: shared.clone(),
    };
    (Body::from_source(messages), Reading(shared))
}

struct Messages {
    state: State,
    shared: Arc<Shared>,
}

type Next = Result<Option<Payload>, Status>;

enum State {
    Between(Box<Reader>),
    /// On a message that is large or compressed, or has not all arrived.
    Reading(BoxFuture<'static, (Box<Reader>, Next)>),
    Over,
}

impl Source for Messages {
    fn poll_part(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Part, Status>>> {
        let mut next = loop {
            if let Some(message) = ready!(self.as_mut().poll_plain(cx)) {
                return Poll::Ready(Some(Ok(Part::Message(message.into(), None))));
            }
            self.shared.reader.register(cx.waker());
            if self.shared.is_over.load(SeqCst) {
                return Poll::Ready(Some(Err(Status::cancelled("the call is over"))));
            } else if let State::Between(reader) = &mut self.state
                && !reader.has_kept
                && reader.deframer.is_empty()
            {
                match ready!(reader.poll_more(cx))? {
                    true => continue,
                    false => return Poll::Ready(None),
                }
            }
            match mem::replace(&mut self.state, State::Over) {
                State::Between(mut reader) => {
                    break async {
                        let next = reader.next().await;
                        (reader, next)
                    }
                    .boxed();
                }
                State::Reading(next) => break next,
                State::Over => return Poll::Ready(None),
            }
        };
        let Poll::Ready((reader, payload)) = next.poll_unpin(cx) else {
            self.state = State::Reading(next);
            return Poll::Pending;
        };
        self.state = State::Between(reader);
        Poll::Ready(
            payload
                .transpose()
                .map(|it| it.map(|it| Part::Message(it, None))),
        )
    }

    fn poll_plain(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Bytes>> {
        Poll::Ready(match &mut self.state {
            State::Between(reader) if !reader.has_kept => {
                let most = reader.max_message();
                reader.deframer.next_small(most)
            }
            _ => None,
        })
    }
}

struct Reader {
    caller: Arc<Caller>,
    body: RecvStream,
    encoding: Encoding,
    deframer: Deframer,
    shared: Arc<Shared>,
    /// The last message was counted.
    has_kept: bool,
}

impl Reader {
    async fn next(&mut self) -> Next {
        if mem::take(&mut self.has_kept) {
            // A unary call, which waits for its end, still has the payload and so shares the room.
            (self.shared).change_kept(|kept| kept.take_if(|it| Arc::strong_count(it) == 1));
        }
        let mut room = None;
        let framed = self.next_framed(&mut room).await;
        self.caller.is_fetching.store(false, Relaxed);
        let message = match framed? {
            None => return Ok(None),
            Some(Framed::Plain(message)) => self.check_size(message.len()).map(|()| message)?,
            Some(Framed::Compressed(message)) => self.decompress(&message, &mut room).await?,
        };
        let Some(room) = room.map(Arc::new) else {
            return Ok(Some(message.into()));
        };
        self.has_kept = true;
        (self.shared).change_kept(|kept| kept.replace(room.clone()));
        Ok(Some(Payload::from(message).counted(room)))
    }

    async fn next_framed(&mut self, room: &mut Option<Held>) -> Result<Option<Framed>, Status> {
        loop {
            if let Some(framed) = self.deframer.next_message()? {
                return Ok(Some(framed));
            }
            if let (Some(len), None) = (self.deframer.awaited_len(), &room) {
                self.check_size(len)?;
                if len > self.largest_uncounted() {
                    let len = if self.deframer.awaits_compressed() {
                        self.likely_size(len)
                    } else {
                        len
                    };
                    *room = Some(self.reserve(self.caller.claim(len, Need::Fetch)).await?);
                    self.caller.is_fetching.store(true, Relaxed);
                }
                self.deframer.make_room();
            }
            if !poll_fn(|cx| self.poll_more(cx)).await? {
                return self.deframer.finish().map(|()| None);
            }
        }
    }

    /// Gives the deframer the next data. False at the end.
    fn poll_more(&mut self, cx: &mut Context<'_>) -> Poll<Result<bool, Status>> {
        let Some(data) = ready!(self.body.poll_data(cx))
            .transpose()
            .map_err(abandoned)?
        else {
            return Poll::Ready(Ok(false));
        };
        (self.body.flow_control().release_capacity(data.len())).map_err(abandoned)?;
        self.caller.on_moved(Direction::Requests, data.len());
        self.deframer.push(data);
        Poll::Ready(Ok(true))
    }

    /// What it comes to is not known beforehand. If that is over the room that it has, the first pass only
    /// measures it, and the second has room for just that.
    async fn decompress(
        &mut self,
        packed: &[u8],
        room: &mut Option<Held>,
    ) -> Result<Bytes, Status> {
        let (most, uncounted) = (self.max_message(), self.largest_uncounted());
        let kept = match room {
            Some(_) => self.likely_size(packed.len()),
            None => uncounted.min(most),
        };
        let size = match self.encoding.decompress(packed, kept, most)? {
            Ok(plain) => {
                room.iter_mut().for_each(|it| it.shrink_to(plain.len()));
                return Ok(plain);
            }
            Err(size) if size <= most => size,
            Err(_) => {
                return Err(Status::resource_exhausted(format!(
                    "a compressed message comes to more than the receiver's max_message limit of {most} B"
                )));
            }
        };
        let claim = match room {
            Some(room) => {
                room.shrink_to(packed.len());
                self.caller.claim_to_unpack(size)
            }
            None => self.caller.claim(size, Need::Fetch),
        };
        *room = Some(self.reserve(claim).await?);
        let plain = self.encoding.decompress(packed, size, size)?;
        plain.map_err(|_| Status::internal("a compressed message changed its size"))
    }

    fn likely_size(&self, packed: usize) -> usize {
        packed.saturating_mul(LIKELY_RATIO).min(self.max_message())
    }

    fn reserve(&self, claim: Claim) -> impl Future<Output = Result<Held, Status>> + use<> {
        self.shared.change_kept(Option::take);
        self.caller
            .connection
            .memory
            .requests
            .claim(claim)
            .granted()
    }

    fn check_size(&self, len: usize) -> Result<(), Status> {
        match self.max_message() {
            limit if len > limit => Err(Status::over_limit("a message", len, "max_message", limit)),
            _ => Ok(()),
        }
    }

    fn max_message(&self) -> usize {
        self.caller.connection.limits.max_message
    }

    /// As on a native connection.
    fn largest_uncounted(&self) -> usize {
        self.caller.connection.limits.window / 2
    }
}
