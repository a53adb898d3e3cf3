//! The handle through which a call's messages are read.

use std::{
    ops::Deref,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use bytes::Bytes;
use futures::future::BoxFuture;
use rdma_transport::link::CallerSpin;

use super::{
    Connection, Expectation, SendStream, offered,
    permit::MemoryPermit,
    shared::{State, now},
};
use crate::{
    Attachment, Body, Request, Response, Status,
    admission::{Account, Claim, Held, Need},
    body::{Part, Payload, Source},
    destination::Named,
    method::Replies,
    origin::Origin,
    proto::{Answer, Failure, Key, Plain, Read, Record, Retry},
    remote::Stopwatch,
    request::Head,
    wire::brief::Brief,
};

/// So a task reads at most about 2,000 small messages before it lets others run.
const READS_PER_BUDGET: u8 = 16;

/// Reads a response on a client, where dropping it cancels the call, or a request on a server.
pub(crate) struct RecvStream {
    connection: UntilAnswered,
    key: Key,
    /// Whether dropping it has to release the call.
    owns_call: bool,
    reads: u8,
    /// Runs until the response begins, if the channel ejects servers.
    pub(crate) stopwatch: Stopwatch,
    /// Few calls need it, and the others stay cheap to move.
    waits: Option<Box<Waits>>,
}

/// A reader's connection, until the response [takes it](RecvStream::take_connection).
struct UntilAnswered(Option<Arc<Connection>>);

impl Deref for UntilAnswered {
    type Target = Arc<Connection>;

    #[inline(always)]
    fn deref(&self) -> &Arc<Connection> {
        self.0
            .as_ref()
            .expect("a reader is not used after its response")
    }
}

#[derive(Default)]
struct Waits {
    permit: Option<BoxFuture<'static, Result<Option<MemoryPermit>, Status>>>,
    forwarded: Option<Forwarded>,
    /// Set from the first poll of a wait until its end.
    spin: Option<Spin>,
}

/// A response to a request that a server has passed on. Its large messages count as replies of that server's.
struct Forwarded {
    account: Arc<Account>,
    claim: Claim,
    /// For the next message.
    room: Option<Held>,
}

enum Spin {
    Running(CallerSpin),
    Over,
}

impl RecvStream {
    /// Begins a client's call, unless the connection takes no more. A request that is not a single
    /// message goes on through the [`sender`](Self::sender).
    #[inline]
    pub(crate) fn start(
        connection: Arc<Connection>,
        Request { message, head }: &Request<Body>,
    ) -> Result<Result<Self, Arc<Connection>>, Status> {
        if head.origin.is_served() {
            connection.lock().proto.leave_grants_to_readers();
        }
        let (terms, payload) = (&connection.terms, message.as_single());
        let metadata = head.metadata.encoded(terms.limits.max_metadata)?;
        let len = metadata.len() + payload.map_or(0, Payload::len);
        let key = if len <= connection.largest_brief && !head.has_bulk() {
            let start = |message: Option<&[u8]>| {
                let brief = Brief::new(metadata, message, message.is_some());
                connection.with(|state| start_brief(state, head, brief))
            };
            Payload::with_encoded(payload, start)?
        } else {
            start_in_record(&connection, payload, head)?
        };
        Ok(match key {
            Some(key) => Ok(Self::new(connection, key, true)),
            None => Err(connection),
        })
    }

    /// The same for a brief request, and its first poll too. `None` if it has to be tried that way.
    #[inline(always)]
    pub(crate) fn start_and_wait(
        connection: Arc<Connection>,
        head: &Head,
        message: &[u8],
        stopwatch: Stopwatch,
        cx: &mut Context<'_>,
    ) -> Option<Self> {
        let metadata = head
            .metadata
            .encoded(connection.terms.limits.max_metadata)
            .ok()?;
        if metadata.len() + message.len() > connection.largest_brief {
            return None;
        }
        let mut waits = None;
        let key = connection.with(|state| {
            let key = start_brief(state, head, Brief::new(metadata, Some(message), true))?;
            state.proto.wait_for_answer(key);
            wait(state, key, cx, &mut waits);
            Some(key)
        })?;
        spin(&mut waits, cx);
        // It is made in one step, since a move just after a write to one field stalls.
        Some(Self {
            connection: UntilAnswered(Some(connection)),
            key,
            owns_call: true,
            reads: 0,
            stopwatch,
            waits,
        })
    }

    pub(super) fn new(connection: Arc<Connection>, key: Key, owns_call: bool) -> Self {
        Self {
            connection: UntilAnswered(Some(connection)),
            key,
            owns_call,
            reads: 0,
            stopwatch: Stopwatch::default(),
            waits: None,
        }
    }

    pub(crate) fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Once the response has come, after which this can only be dropped.
    #[inline(always)]
    pub(crate) fn take_connection(&mut self) -> Option<Arc<Connection>> {
        debug_assert!(!self.owns_call);
        self.connection.0.take()
    }

    /// Has a large message of the response wait until this is polled.
    pub(crate) fn contest(&self) {
        self.connection.lock().proto.contest(self.key);
    }

    /// Whether a large message of the response has been offered, or is on its way.
    pub(crate) fn is_answering(&self) -> bool {
        self.connection.lock().proto.has_offered_message(self.key)
    }

    /// The handle for sending the rest of a client's request.
    pub(crate) fn sender(&self) -> SendStream {
        SendStream::new(self.connection.clone(), self.key)
    }

    /// The reply to a small call, or `None` if the call has grown.
    #[inline]
    pub(crate) fn poll_small_reply(&mut self, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let mut state = self.connection.lock();
        match state.proto.small_answer(self.key) {
            Some(None) => {
                wait(&mut state, self.key, cx, &mut self.waits);
                self.connection.unlock(state);
                self.wait(cx)
            }
            other => {
                self.owns_call = other.is_none();
                Poll::Ready(other.flatten())
            }
        }
    }

    /// Waits for a response's headers or for all of it, as `replies` says.
    /// A response that is still arriving takes over the call.
    #[inline(never)]
    pub(crate) fn poll_full_response(
        &mut self,
        cx: &mut Context<'_>,
        replies: Replies,
        origin: &Origin,
    ) -> Poll<Result<Response<Body>, Failure>> {
        let key = self.key;
        let answer = self.connection.with(|state| {
            let answer = match state.proto.answer(key, replies) {
                Some(Answer::Ungranted(_)) if !origin.is_served() => {
                    state.proto.grant(key);
                    state.proto.answer(key, replies)
                }
                answer => answer,
            };
            if matches!(answer, None | Some(Answer::Ungranted(_))) {
                wait(state, key, cx, &mut self.waits);
            }
            answer
        });
        let Some(answer) = answer else {
            return self.wait(cx);
        };
        if let Answer::Ungranted(_) | Answer::Stream(_) = answer
            && origin.is_served()
        {
            self.count_against(origin);
        }
        if let Answer::Ungranted(len) = answer {
            if let Poll::Ready(Err(status)) = self.poll_grant(cx, len) {
                let (status, retry) = (status.ran(true), Retry::Never);
                return Poll::Ready(Err(Failure { status, retry }));
            }
            return self.wait(cx);
        }
        self.owns_call = false;
        Poll::Ready(match answer {
            Answer::Whole(message, metadata) => {
                let (payload, attachment) = offered::open(message, &self.connection, key);
                let payload = self.take_room().into_iter().fold(payload, Payload::counted);
                let response = Response::new(payload.into());
                let mut response = attachment
                    .into_iter()
                    .fold(response, Response::with_attachment);
                if let Some(metadata) = metadata {
                    let extras = response.extras_mut();
                    (extras.metadata, extras.trailers) = *metadata;
                }
                Ok(response)
            }
            Answer::Stream(headers) => {
                let mut rest = Self::new(self.connection.clone(), key, true);
                self.end_wait();
                rest.waits = self.waits.take();
                let mut response = Response::new(Body::from_source(rest));
                *response.metadata_mut() = headers;
                Ok(response)
            }
            Answer::Failed(failure) => Err(failure),
            Answer::Ungranted(_) => unreachable!("it has been seen to"),
        })
    }

    #[inline(never)]
    fn give_up(&mut self) {
        self.connection.with(|state| state.proto.release(self.key));
        if let (true, Some(remote)) = (self.stopwatch.is_running(), &self.connection.remote) {
            remote.on_given_up(self.stopwatch);
        }
    }

    fn count_against(&mut self, origin: &Origin) {
        let forwarded = &mut self.waits.get_or_insert_default().forwarded;
        if let (None, Some((account, call, method))) = (&forwarded, origin.reply_account()) {
            let (claim, room) = (Claim::new(call, method, 0, Need::Fetch), None);
            *forwarded = Some(Forwarded {
                account,
                claim,
                room,
            });
        }
    }

    /// The room that a forwarded message has landed in.
    fn take_room(&mut self) -> Option<Arc<Held>> {
        let forwarded = self.waits.as_mut()?.forwarded.as_mut()?;
        let room = forwarded.room.take()?;
        // The server's own stream is polled again only as its reader allows.
        forwarded.claim.is_awaited = true;
        Some(Arc::new(room))
    }

    /// The task has been registered as the call's reader, so any news wakes it.
    fn wait<T>(&mut self, cx: &mut Context<'_>) -> Poll<T> {
        spin(&mut self.waits, cx);
        Poll::Pending
    }

    fn end_wait(&mut self) {
        if let Some(waits) = &mut self.waits {
            waits.spin = None;
        }
    }

    /// Grants a large message, on a server once the budget has room for it.
    fn poll_grant(&mut self, cx: &mut Context<'_>, len: usize) -> Poll<Result<(), Status>> {
        let (connection, key) = (&self.connection, self.key);
        let waits = self.waits.get_or_insert_default();
        if let Some(Forwarded {
            account,
            claim,
            room,
        }) = &mut waits.forwarded
        {
            let room = room.get_or_insert_with(|| account.claim(Claim { len, ..*claim }));
            ready!(room.poll_granted(cx))?;
        }
        let waiting = &mut waits.permit;
        let acquire = || Box::pin(MemoryPermit::acquire(Arc::clone(connection), key, len)) as _;
        let permit = ready!(waiting.get_or_insert_with(acquire).as_mut().poll(cx));
        *waiting = None;
        match permit? {
            Some(permit) => permit.grant(),
            None => _ = connection.with(|state| state.proto.grant(key)),
        }
        Poll::Ready(Ok(()))
    }
}

#[inline(always)]
fn start_brief(state: &mut State, head: &Head, brief: Brief<'_>) -> Option<Key> {
    let (method, deadline) = (&head.method, head.deadline.map(Into::into));
    if let Some(link) = &mut state.link
        && link.is_confirmed()
        && let Some(key) = state
            .proto
            .start_at_once(method, deadline, brief, link, now)
    {
        state.on_written(state.proto.in_flight() == 1);
        return Some(key);
    }
    state.proto.start(method, deadline, brief.into(), now)
}

#[inline(never)]
fn start_in_record(
    connection: &Arc<Connection>,
    payload: Option<&Payload>,
    head: &Head,
) -> Result<Option<Key>, Status> {
    let (terms, mut record) = (&connection.terms, Record::default());
    if let Some(payload) = payload {
        record = Attachment::record(terms, payload.clone(), head.attachment())?;
        record.set_end();
    }
    record.set_headers(terms, &head.metadata)?;
    let deadline = head.deadline.map(Into::into);
    let named = head.extensions.get::<Named>().filter(|_| terms.in_place);
    let target = named.and_then(Named::lend);
    let (key, tag) = connection.with(|state| {
        let key = state.proto.start(&head.method, deadline, record, now);
        (key, target.map(|target| state.proto.expect(key, target)))
    });
    if let (Some(named), Some(_)) = (named, tag) {
        let connection = connection.clone();
        named.on_lent(Expectation { connection, tag });
    }
    Ok(key)
}

/// Registers the call's reader, and has it spin if it waits alone on a thread of its own.
#[inline(always)]
fn wait(state: &mut State, key: Key, cx: &Context<'_>, waits: &mut Option<Box<Waits>>) {
    state.wait_to_read(key, cx);
    if state.proto.in_flight() == 1
        && waits.as_ref().is_none_or(|it| it.spin.is_none())
        && let Some(spin) = state.link.as_ref().and_then(|link| link.caller_spin())
    {
        waits.get_or_insert_default().spin = Some(Spin::Running(spin));
    }
}

#[inline]
fn spin(waits: &mut Option<Box<Waits>>, cx: &Context<'_>) {
    if let Some(Waits {
        spin: Some(spin), ..
    }) = waits.as_deref_mut()
        && let Spin::Running(running) = spin
    {
        match running.spin() {
            // Between these polls, whatever else its thread is waiting for gets its turn.
            true => cx.waker().wake_by_ref(),
            false => *spin = Spin::Over,
        }
    }
}

impl Source for RecvStream {
    fn poll_plain(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Bytes>> {
        let this = self.get_mut();
        // Now and then the long way counts a message against the task's budget.
        this.reads = this.reads.wrapping_add(1);
        if !this.reads.is_multiple_of(READS_PER_BUDGET) {
            let mut state = this.connection.lock();
            match state.proto.read_plain(this.key) {
                Plain::Message(bytes) => {
                    this.connection.unlock(state);
                    this.end_wait();
                    return Poll::Ready(Some(bytes));
                }
                Plain::Nothing if state.rare.permits.is_empty() => {
                    wait(&mut state, this.key, cx, &mut this.waits);
                    this.connection.unlock(state);
                    return this.wait(cx);
                }
                // The call now counts as waited for, and some readers do not go on to `poll_part`.
                Plain::Nothing => {
                    state.wait_to_read(this.key, cx);
                    this.connection.unlock(state);
                }
                Plain::Other => return Poll::Ready(state.proto.read_batched(this.key)),
            }
        }
        Poll::Ready(None)
    }

    fn poll_part(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Option<Result<Part, Status>>> {
        let this = self.get_mut();
        let key = this.key;
        // A peer that keeps the inbox full must not keep other tasks from running.
        let turn = ready!(tokio::task::coop::poll_proceed(cx));
        let item = loop {
            let (mut room, mut was_granted) = (None, false);
            let read = this.connection.with(|state| {
                let read = state.proto.read(key);
                match &read {
                    Read::Message(message) if message.was_granted() => {
                        (room, was_granted) = (state.room_of_message(key), true);
                    }
                    Read::Message(_) | Read::End(_) => {}
                    Read::Ungranted(_) | Read::Arriving => state.wait_to_read(key, cx),
                    Read::Nothing => {
                        wait(state, key, cx, &mut this.waits);
                        state.on_reader_idle(key);
                    }
                }
                read
            });
            match read {
                Read::Message(message) => {
                    let (payload, attachment) = offered::open(message, &this.connection, key);
                    let room = room.or_else(|| was_granted.then(|| this.take_room())?);
                    let payload = room.into_iter().fold(payload, Payload::counted);
                    break Some(Ok(Part::Message(payload, attachment)));
                }
                Read::End(Ok(trailers)) if trailers.is_empty() => break None,
                Read::End(Ok(trailers)) => break Some(Ok(Part::Trailers(trailers))),
                Read::End(Err(status)) => {
                    (this.connection.remote.iter()).for_each(|it| it.on_broken_stream(&status));
                    break Some(Err(status.at_server(this.connection.server())));
                }
                Read::Ungranted(len) => match this.poll_grant(cx, len) {
                    Poll::Ready(Ok(())) => {}
                    Poll::Ready(Err(status)) => break Some(Err(status)),
                    Poll::Pending => return this.wait(cx),
                },
                Read::Arriving | Read::Nothing => return this.wait(cx),
            }
        };
        turn.made_progress();
        this.end_wait();
        Poll::Ready(item)
    }
}

impl Drop for RecvStream {
    #[inline]
    fn drop(&mut self) {
        if self.owns_call {
            self.give_up();
        }
    }
}
