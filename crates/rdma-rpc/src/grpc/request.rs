//! The messages of a request on HTTP/2, within `max_message` and the memory budget.

use std::{
    future::poll_fn,
    pin::Pin,
    sync::{Arc, Mutex, Weak, atomic::Ordering::Relaxed},
};

use bytes::Bytes;
use futures::stream;
use http_body::Body as _;
use hyper::body::Incoming;
use tokio::sync::oneshot;

use super::Caller;
use crate::{
    Body, Status,
    admission::{Direction, Held, Need},
    body::{Part, Payload},
    http_mapping::{Deframer, Encoding, Framed},
    sync::lock,
};

/// The room in the budget for the last large message.
type Kept = Mutex<Option<Arc<Held>>>;

/// Dropping it frees the request's room in the budget, and fails the request if that has not ended.
/// A task that a handler gave it to would otherwise take half an upload for a whole one.
pub(super) struct Reading {
    kept: Arc<Kept>,
    _running: oneshot::Sender<()>,
}

impl Reading {
    /// Frees the room of the last message, as [a native call](crate::conn) does once it has answered that.
    pub(super) fn release(&self) {
        let _room = lock(&self.kept).take();
    }
}

struct Reader {
    caller: Arc<Caller>,
    body: Incoming,
    encoding: Encoding,
    deframer: Deframer,
    kept: Weak<Kept>,
    /// That of the message which is being read.
    reservation: Option<Held>,
}

pub(super) fn body(caller: Arc<Caller>, body: Incoming, encoding: Encoding) -> (Body, Reading) {
    let (kept, (running, over)) = (Arc::default(), oneshot::channel());
    let reader = Reader {
        caller,
        body,
        encoding,
        deframer: Deframer::default(),
        kept: Arc::downgrade(&kept),
        reservation: None,
    };
    let next = async |(mut reader, mut over): (Reader, oneshot::Receiver<()>)| {
        let payload = tokio::select! {
            biased;
            _ = &mut over => Err(Status::cancelled("the call is over")),
            payload = reader.next() => payload,
        };
        Ok(payload?.map(|payload| (Part::Message(payload, None), (reader, over))))
    };
    let reading = Reading {
        kept,
        _running: running,
    };
    (
        Body::from_stream(stream::try_unfold((reader, over), next)),
        reading,
    )
}

impl Reader {
    async fn next(&mut self) -> Result<Option<Payload>, Status> {
        // A unary call, which waits for its end, still has the payload and so shares the reservation.
        self.change_kept(|kept| kept.take_if(|it| Arc::strong_count(it) == 1));
        let framed = self.next_framed().await;
        self.caller.is_fetching.store(false, Relaxed);
        let message = match framed? {
            None => return Ok(None),
            Some(Framed::Plain(message)) => self.check_size(message.len()).map(|()| message)?,
            Some(Framed::Compressed(message)) => self.decompress(&message).await?,
        };
        Ok(Some(match self.reservation.take().map(Arc::new) {
            Some(reservation) => {
                self.change_kept(|kept| kept.replace(reservation.clone()));
                Payload::from(message).counted(reservation)
            }
            None => message.into(),
        }))
    }

    async fn next_framed(&mut self) -> Result<Option<Framed>, Status> {
        loop {
            if let Some(framed) = self.deframer.next_message()? {
                return Ok(Some(framed));
            }
            if let (Some(len), None) = (self.deframer.awaited_len(), &self.reservation) {
                self.check_size(len)?;
                if len > self.largest_uncounted() {
                    // A compressed one gets room for all that it may come to, since waiting for more
                    // while it holds some could be waiting for itself.
                    let most = if self.deframer.awaits_compressed() {
                        self.max_message()
                    } else {
                        len
                    };
                    self.reservation = Some(self.reserve(most).await?);
                    self.caller.is_fetching.store(true, Relaxed);
                }
                self.deframer.make_room();
            }
            match poll_fn(|cx| Pin::new(&mut self.body).poll_frame(cx)).await {
                Some(Ok(frame)) => {
                    let data = frame.into_data().unwrap_or_default();
                    self.caller.on_moved(Direction::Requests, data.len());
                    self.deframer.push(data);
                }
                Some(Err(_)) => {
                    return Err(Status::cancelled("the client gave the call up, or is gone"));
                }
                None => return self.deframer.finish().map(|()| None),
            }
        }
    }

    async fn decompress(&mut self, message: &[u8]) -> Result<Bytes, Status> {
        let limit = self.max_message();
        let small = self.largest_uncounted().min(limit);
        if self.reservation.is_none()
            && let Some(small) = self.encoding.decompress(message, small)?
        {
            return Ok(small);
        }
        let mut room = match self.reservation.take() {
            Some(reservation) => reservation,
            None => self.reserve(limit).await?,
        };
        let plain = self.encoding.decompress(message, limit)?.ok_or_else(|| {
            Status::resource_exhausted(format!(
                "a compressed message comes to more than the receiver's max_message limit of {limit} B"
            ))
        })?;
        room.shrink_to(plain.len());
        self.reservation = Some(room);
        Ok(plain)
    }

    async fn reserve(&mut self, len: usize) -> Result<Held, Status> {
        self.change_kept(Option::take);
        let claim = self.caller.claim(len, Need::Fetch);
        (self
            .caller
            .connection
            .memory
            .requests
            .claim(claim)
            .granted())
        .await
    }

    fn change_kept<T>(&self, change: impl FnOnce(&mut Option<Arc<Held>>) -> T) {
        drop(self.kept.upgrade().map(|kept| change(&mut lock(&kept))));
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
