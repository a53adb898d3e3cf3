//! The handle through which a response, or the rest of a request, is sent.

mod respond;

use std::{
    future::poll_fn,
    mem,
    ops::Deref,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use super::{Connection, shared::State};
use crate::{
    Attachment, Body, Status,
    admission::{MethodTag, Need, ReplyStream},
    body::{Part, Payload, Poured},
    metadata::MetadataMap,
    proto::{Key, Record, Side, Wanted},
    user_code,
    wire::brief::Brief,
};

/// Small messages that count as one against the task's budget.
const POUR: usize = 16;

/// Dropping it before it has finished fails the call, so a panic never looks like a clean end.
pub(crate) struct SendStream<C: Deref<Target = Connection> = Arc<Connection>> {
    connection: C,
    pub(super) key: Key,
    finished: bool,
    /// Whether its response should not wait for others to share a SEND with.
    pub(super) posts_at_once: bool,
}

impl SendStream {
    pub(super) fn connection(&self) -> &Arc<Connection> {
        &self.connection
    }
}

impl SendStream<&Connection> {
    /// For a call that has to outlive its dispatcher.
    pub(super) fn with_owner(mut self, connection: &Arc<Connection>) -> SendStream {
        self.finished = true;
        SendStream::new(connection.clone(), self.key)
    }
}

impl<C: Deref<Target = Connection>> SendStream<C> {
    pub(super) fn new(connection: C, key: Key) -> Self {
        Self {
            connection,
            key,
            finished: false,
            posts_at_once: false,
        }
    }

    /// Ready with false if the call is over, and with true if `wanted` holds.
    fn poll_until(&self, cx: &Context<'_>, wanted: Wanted) -> Poll<bool> {
        self.connection.with(|state| {
            let outcome = state.proto.check_send(self.key, wanted);
            if outcome.is_none() {
                state.wait_to_write(self.key, cx);
                if let Wanted::Room | Wanted::Asked = wanted {
                    state.on_response_held_up(self.key);
                }
            }
            outcome.map_or(Poll::Pending, Poll::Ready)
        })
    }

    /// Ready when the call is over, so that whatever works for it should be dropped.
    pub(crate) fn poll_over(&self, cx: &Context<'_>) -> Poll<()> {
        self.poll_until(cx, Wanted::Nothing).map(drop)
    }

    /// Runs `work` until it ends or the call is over. Work that is done at once takes no lock.
    async fn unless_over<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        let mut work = pin!(work);
        poll_fn(|cx| match work.as_mut().poll(cx) {
            Poll::Ready(output) => Poll::Ready(Some(output)),
            Poll::Pending => self.poll_over(cx).map(|()| None),
        })
        .await
    }

    /// Queues a record. Returns whether there is room for another.
    fn push(&self, record: Record) -> bool {
        self.connection
            .with(|state| state.proto.send(self.key, record))
    }

    /// The same, but it is written now if it can be. It is posted at once if nothing is likely to
    /// join it, which may be so if it `is_first` after a wait, or else if it has filled a packet.
    #[inline(always)]
    fn push_brief(&self, brief: Brief<'_>, is_first: bool) -> bool {
        let mut state = self.connection.lock();
        let State {
            link: Some(link),
            proto,
            ..
        } = &mut *state
        else {
            return false;
        };
        let (is_written, has_room) = proto.send_brief(self.key, brief, link);
        if is_written {
            let is_due = is_first && proto.in_flight() == 1 || link.has_full_packet();
            state.on_written(is_due);
        }
        self.connection.unlock(state);
        has_room
    }

    #[inline(never)]
    fn push_message(&self, message: &[u8], is_first: bool) -> bool {
        self.push_brief(Brief::new(&[], Some(message), false), is_first)
    }

    #[inline(never)]
    fn push_bare(&self, metadata: &[u8], ends: bool) -> bool {
        self.push_brief(Brief::new(metadata, None, ends), false)
    }

    /// Queues a message with a large size or an attachment. Returns whether there is room for another.
    async fn push_bulky(
        &self,
        payload: Payload,
        mut attachment: Option<Attachment>,
        account: &mut ReplyStream<'_, impl Fn() -> MethodTag>,
    ) -> Result<bool, Status> {
        let (payload, room) = match (account.is_on_server(), payload.room()) {
            // A request that is passed on gives up its room before asking for more.
            (false, Some(_)) if Attachment::is_away(&attachment) => {
                (payload.into_bytes().into(), None)
            }
            (_, room) => (payload, room),
        };
        let away = attachment
            .as_ref()
            .and_then(Attachment::as_offer)
            .map(|it| it.len());
        let unencoded = payload.needs_room().then(|| payload.len());
        let mut more = None;
        if let Some(need) = away
            .and(Some(Need::Fetch))
            .or(unencoded.and(Some(Need::Encode)))
        {
            if self.connection.replies().is_some_and(|it| it.may_be_full()) {
                (self.connection).with(|state| state.on_response_held_up(self.key));
            }
            // With room for its message, it could otherwise wait for itself.
            account.is_asked |= room.is_some();
            more = account
                .make_room(away.unwrap_or(0) + unencoded.unwrap_or(0), need)
                .await?;
        }
        Attachment::bring_here(&mut attachment, account.is_on_server()).await?;
        let mut record = Attachment::record(&self.connection.terms, payload, &attachment)?;
        if account.is_on_server() {
            record.count(|len, address| account.keep(len, address));
        }
        drop((attachment, room, more));
        Ok(self.push(record))
    }

    /// The same for a message that joins a batch. That is out of the queue while the message is encoded.
    #[inline(never)]
    fn push_in_batch(
        &self,
        payload: Payload,
        account: &mut ReplyStream<'_, impl Fn() -> MethodTag>,
    ) -> Result<bool, Status> {
        let reopened =
            (self.connection).with(|state| state.proto.reopen_batch(self.key, payload.len()));
        match reopened {
            Ok(mut record) => {
                let appended = record.append(payload);
                let has_room = self.push(record);
                appended.map(|()| has_room)
            }
            Err(most) => {
                let mut record = Record::batch(payload, most)?;
                record.count(|len, address| account.keep(len, address));
                Ok(self.push(record))
            }
        }
    }

    /// Sends every message of `body`, and returns its trailers.
    async fn pump(&self, mut body: Body) -> Result<MetadataMap, Status> {
        let method = || self.connection.method_of(self.key);
        let mut account = ReplyStream::new(self.connection.replies(), self.key, method);
        let mut trailers = MetadataMap::new();
        let (limit, mut is_first) = (self.connection.largest_brief, false);
        let (mut has_begun, mut is_new) = (false, true);
        loop {
            let (mut has_room, mut left, mut is_paused) = (true, POUR, false);
            let poured = poll_fn(|cx| {
                // What a handler has ready as it returns may be in memory already.
                if !mem::take(&mut is_new) && account.must_pause(cx) {
                    if !mem::replace(&mut is_paused, true) {
                        self.connection.with(|state| state.proto.pause(self.key));
                    }
                    if !ready!(self.poll_until(cx, Wanted::Asked)) {
                        return Poll::Ready(Err(Status::cancelled("the call is over")));
                    }
                    account.is_asked = true;
                }
                let mut outlet = |message: &[u8]| {
                    (has_room, left) = (
                        self.push_message(message, mem::take(&mut is_first)),
                        left - 1,
                    );
                    has_room && left > 0
                };
                let poured = body.pour(cx, limit, &mut outlet);
                if poured.is_pending() {
                    (is_first, left) = (true, POUR);
                }
                poured.map(Ok)
            });
            match poured.await? {
                Poured::Enough => {}
                Poured::Other(part) => match part.transpose()? {
                    None => return Ok(trailers),
                    Some(Part::Trailers(more)) => trailers.merge(more),
                    Some(Part::Message(payload, None)) if payload.len() <= limit => {
                        let push = |it: Option<&[u8]>| {
                            self.push_message(it.unwrap_or_default(), mem::take(&mut is_first))
                        };
                        let pushed = Payload::with_encoded(Some(&payload), push);
                        user_code::discard(payload);
                        has_room = pushed?;
                    }
                    Some(Part::Message(payload, None))
                        if has_begun
                            && !is_first
                            && self.connection.terms.batches(payload.len()) =>
                    {
                        has_room = self.push_in_batch(payload, &mut account)?;
                    }
                    Some(Part::Message(payload, attachment)) => {
                        (has_begun, is_first) = (true, false);
                        has_room =
                            Box::pin(self.push_bulky(payload, attachment, &mut account)).await?;
                    }
                },
            }
            account.is_asked = false;
            if !has_room && !poll_fn(|cx| self.poll_until(cx, Wanted::Room)).await {
                return Err(Status::cancelled("the call is over"));
            }
            tokio::task::coop::consume_budget().await;
        }
    }

    /// Sends a client's stream, which `take` gives up only once the call has left. Until then
    /// the call can move to another connection.
    pub(crate) async fn upload(mut self, take: impl FnOnce() -> Option<Body>) {
        let opened = poll_fn(|cx| self.poll_until(cx, Wanted::Opened)).await;
        let outcome = match opened.then(take).flatten() {
            Some(body) => self.unless_over(self.pump(body)).await,
            None => None,
        };
        self.finished = true;
        match outcome {
            Some(Ok(_)) => _ = self.push_bare(&[], true),
            Some(Err(status)) => self.abort(status),
            None => {}
        }
    }

    fn abort(&self, status: Status) {
        (self.connection).with(|state| state.proto.abort_if_live(self.key, status));
    }

    #[cold]
    fn fail_unfinished(&mut self) {
        let cut_short = |who| Status::internal(format!("{who} panicked or was stopped"));
        match self.connection.side() {
            Side::Server => self.fail(cut_short("the handler")),
            Side::Client => self.abort(cut_short("the request stream")),
        }
    }
}

impl<C: Deref<Target = Connection>> Drop for SendStream<C> {
    #[inline]
    fn drop(&mut self) {
        if !self.finished {
            self.fail_unfinished();
        }
    }
}
