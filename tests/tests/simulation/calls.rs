//! The calls of one seed, and what may become of each.

use std::{panic::AssertUnwindSafe, time::Duration};

use bytes::Bytes;
use fastrand::Rng;
use futures::{FutureExt, Stream, stream};
use rdma_rpc::{Attached, Attachment, Body, Code, Request, Status, Streaming};
use rdma_rpc_tests::{
    Client, Record, order,
    pb::{Fate, Order},
};
use rdma_transport::testing::pattern;

use crate::{
    chaos::pause,
    memory::{Memory, front},
    world::pick,
};

pub(crate) const LARGEST: usize = 90_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Shape {
    Unary,
    Idempotent,
    Upload,
    Download,
    Chat,
}

/// Where a user's code panics, other than in a handler.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Panic {
    Nowhere,
    InLayer,
    AtEndOfRequests,
    AsAttachmentIsDropped,
}

/// Unlike `panic!`, this prints nothing, and does not fail the seed.
fn panic_as_planned() -> ! {
    std::panic::resume_unwind(Box::new(Planned))
}

struct Planned;

/// The server's layer.
pub(crate) fn panic_if_asked(request: Request<Body>) -> Request<Body> {
    if request.metadata().contains_key("panic") {
        panic_as_planned();
    }
    request
}

struct PanicsOnDrop(Bytes);

impl AsRef<[u8]> for PanicsOnDrop {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for PanicsOnDrop {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            panic_as_planned();
        }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    /// Its messages have the ids from here up.
    id: u64,
    shape: Shape,
    count: u64,
    len: usize,
    attachment: usize,
    delay_ms: u32,
    fate: Fate,
    panic: Panic,
    timeout: Option<Duration>,
    gives_up: bool,
    /// False if frames are tampered with, when any reply at all may come.
    trusts_peer: bool,
    rng: Rng,
}

/// `Ok(false)` means that the caller gave up.
pub(crate) type Outcome = Result<bool, Status>;

impl Plan {
    pub(crate) fn draw(rng: &mut Rng, id: u64) -> Self {
        use Shape::*;
        let shape = pick(rng, [Unary, Unary, Idempotent, Upload, Download, Chat]);
        // An upload's orders run in a task that outlives the call, where one would hang for ever.
        let hang = if shape == Upload { 0 } else { 3 };
        let fate = pick(rng, [0, 0, 0, 0, 0, 0, 1, 2, hang])
            .try_into()
            .unwrap();
        let timeout =
            (fate == Fate::Hang || rng.u8(..4) == 0).then(|| Duration::from_millis(rng.u64(..60)));
        let size = |rng: &mut Rng, ceilings| {
            let ceiling: usize = pick(rng, ceilings);
            rng.usize(ceiling / 2..=ceiling)
        };
        Self {
            id,
            shape,
            count: if let Unary | Idempotent = shape {
                1
            } else {
                rng.u64(1..=5)
            },
            len: size(rng, [0, 100, 600, 9000, 30_000, LARGEST]),
            attachment: size(rng, [0, 0, 0, 0, 2000, 40_000]) & pick(rng, [!0, !0, !4095]),
            delay_ms: pick(rng, [0, 0, 1, 20]),
            fate,
            panic: match rng.u8(..20) {
                0 => Panic::InLayer,
                1 | 2 if matches!(shape, Upload | Chat) => Panic::AtEndOfRequests,
                3 | 4 if shape != Download => Panic::AsAttachmentIsDropped,
                _ => Panic::Nowhere,
            },
            timeout,
            gives_up: rng.u8(..5) == 0,
            trusts_peer: true,
            rng: rng.fork(),
        }
    }

    pub(crate) fn has_large_attachment(&self) -> bool {
        self.attachment > 16 << 10
    }

    /// A lost frame is a peer that never answers, so only a deadline can end the call.
    pub(crate) fn distrusting(mut self) -> Self {
        // An order may be replayed into an upload, where it must not hang for ever.
        if self.fate == Fate::Hang {
            (self.fate, self.delay_ms) = (Fate::Succeed, 300);
        }
        Self {
            timeout: self.timeout.or(Some(Duration::from_millis(200))),
            trusts_peer: false,
            ..self
        }
    }

    #[track_caller]
    fn expect(&self, holds: bool, otherwise: &str) {
        assert!(holds || !self.trusts_peer, "{otherwise} in {self:?}");
    }

    fn ids(&self) -> std::ops::Range<u64> {
        self.id..self.id + self.count
    }

    /// The last message meets the fate.
    fn item(&self, id: u64, memory: &Memory) -> Attached<Order> {
        let is_last = id + 1 == self.ids().end;
        let fate = if is_last { self.fate } else { Fate::Succeed };
        let mut item = Attached::from(Order {
            fate: fate.into(),
            delay_ms: self.delay_ms,
            ..order(id, self.len)
        });
        // A large request is held up with its reply, whose record could then never come first.
        if self.len % 2 == 1 {
            item.message.data = Default::default();
            item.message.reply_size = self.len as u32;
        }
        if self.attachment > 0 {
            let mut segments = memory.filled(id, self.attachment);
            if is_last && self.panic == Panic::AsAttachmentIsDropped {
                segments[0] = Bytes::from_owner(PanicsOnDrop(segments[0].clone()));
            }
            item.attachment = Some(segments.into());
        }
        if self.attachment.is_multiple_of(4096)
            && self.panic != Panic::AsAttachmentIsDropped
            && let Some(mut pages) = memory.list(id, self.attachment).filter(|it| !it.is_empty())
        {
            let data = pattern(id, self.attachment);
            (pages.iter_mut().zip(data.chunks(4096)))
                .for_each(|(page, data)| page.copy_from_slice(data));
            item.attachment = Some(pages.into());
        }
        if self.panic != Panic::AsAttachmentIsDropped {
            item.attachment = memory
                .filled_on_gpu(id, self.attachment)
                .or(item.attachment);
        }
        item
    }

    fn request<T>(&self, message: T) -> Request<T> {
        let mut request = Request::new(message);
        if self.panic == Panic::InLayer {
            request
                .metadata_mut()
                .insert("panic", "yes".parse().unwrap());
        }
        request.with_timeout(self.timeout.unwrap_or(Duration::MAX))
    }

    fn requests(
        &self,
        items: Vec<Attached<Order>>,
    ) -> Request<impl Stream<Item = Attached<Order>> + use<>> {
        let panics = self.panic == Panic::AtEndOfRequests;
        let end = std::iter::from_fn(move || panics.then(|| panic_as_planned()));
        self.request(stream::iter(items.into_iter().chain(end)))
    }

    async fn check(
        &self,
        id: u64,
        reply: Order,
        attachment: Option<Attachment>,
        memory: &Memory,
    ) -> Result<(), Status> {
        let as_sent = reply.id == id && reply.data == pattern(id, self.len);
        self.expect(as_sent, "a wrong reply");
        let data = match attachment {
            Some(attachment) => memory.receive(id, attachment).await?,
            None => Vec::new(),
        };
        self.expect(data == pattern(id, self.attachment), "a wrong attachment");
        Ok(())
    }

    async fn check_stream(
        &self,
        mut replies: Streaming<Order>,
        memory: &Memory,
    ) -> Result<(), Status> {
        let mut ids = self.ids();
        while let Some(item) = replies.message_with_attachment().await? {
            self.expect(!ids.is_empty(), "a reply too many");
            let id = ids.next().unwrap_or_default();
            self.check(id, item.message, item.attachment, memory)
                .await?;
        }
        self.expect(ids.is_empty(), "a clean end too soon");
        Ok(())
    }

    async fn call(&self, client: Client, memory: &Memory) -> Result<(), Status> {
        let mut items: Vec<_> = self.ids().map(|id| self.item(id, memory)).collect();
        match self.shape {
            Shape::Unary | Shape::Idempotent => {
                let item = items.remove(0);
                let mut request = item
                    .attachment
                    .into_iter()
                    .fold(self.request(item.message), Request::with_attachment);
                let room = self.attachment + self.len % 9000;
                let pages = memory.list(!self.id, room);
                let slice = memory.on_gpu(!self.id, room).filter(|_| pages.is_none());
                let on_gpu = slice.map(|slice| request.set_destination(slice));
                let destination = pages.map(|pages| request.set_destination(pages));
                let mut response = match self.shape {
                    Shape::Unary => client.run(request).await?,
                    _ => client.run_again(request).await?,
                };
                let mut attachment = response.take_attachment();
                if let Some(destination) = destination.filter(|_| self.trusts_peer)
                    && let Some(offered) = attachment.take()
                {
                    let data = front(&destination.receive(offered).await?, self.attachment);
                    attachment = Some(Bytes::from(data).into());
                }
                if let Some(destination) = on_gpu.filter(|_| self.trusts_peer)
                    && let Some(offered) = attachment.take()
                {
                    let data =
                        memory.front_on_gpu(&destination.receive(offered).await?, self.attachment);
                    attachment = Some(Bytes::from(data).into());
                }
                self.check(self.id, response.into_inner(), attachment, memory)
                    .await
            }
            Shape::Upload => {
                let last = client.upload(self.requests(items)).await?.into_inner();
                self.expect(
                    u64::from(last.count) == self.count && last.data == pattern(last.id, self.len),
                    "a wrong summary",
                );
                Ok(())
            }
            Shape::Download => {
                let order = Order {
                    count: self.count as u32,
                    reply_size: self.len as u32,
                    attachment_size: self.attachment as u32,
                    fate: self.fate.into(),
                    ..order(self.id, 0)
                };
                self.check_stream(
                    client.download(self.request(order)).await?.into_inner(),
                    memory,
                )
                .await
            }
            Shape::Chat => {
                let replies = client.chat(self.requests(items)).await?;
                self.check_stream(replies.into_inner(), memory).await
            }
        }
    }

    pub(crate) async fn carry_out(&self, client: Client, memory: Memory) -> Outcome {
        let rng = &mut self.rng.clone();
        pause(rng, 60).await;
        let call = async {
            tokio::select! {
                biased;
                outcome = self.call(client, &memory) => outcome.map(|()| true),
                () = pause(rng, 10), if self.gives_up => Ok(false),
            }
        };
        // The caller may be the last to hold its attachment.
        let outcome = AssertUnwindSafe(call).catch_unwind().await;
        if !matches!(outcome, Ok(Ok(true))) {
            memory.watch_free_pages().await;
        }
        outcome.unwrap_or_else(|panic| {
            assert!(panic.is::<Planned>() && self.panic == Panic::AsAttachmentIsDropped);
            Ok(false)
        })
    }

    /// `calm` means that no connection may have been lost, and `may_pay` that its own may have stood still while
    /// the server was out of memory. `has_stalled` means that the network held data back for 30 s or more.
    pub(crate) fn judge(
        &self,
        outcome: &Outcome,
        record: &Record,
        calm: bool,
        may_pay: bool,
        has_stalled: bool,
    ) {
        let completed = matches!(outcome, Ok(true));
        let may_have_run = outcome.as_ref().err().is_none_or(Status::may_have_run);
        let most = match self.shape {
            _ if !may_have_run || self.panic == Panic::InLayer => 0,
            Shape::Download => 0,
            Shape::Idempotent if !calm => 4,
            _ => 1,
        };
        let least = usize::from(completed).min(most);
        for id in self.ids() {
            let runs = record.runs(id);
            assert!(
                (least..=most).contains(&runs),
                "{runs} runs of {self:?}, ending in {outcome:?}"
            );
        }
        let is_doomed = self.fate != Fate::Succeed
            || matches!(self.panic, Panic::InLayer | Panic::AtEndOfRequests);
        assert!(!(completed && is_doomed), "{self:?} should have failed");
        let Err(status) = outcome else { return };
        let explained = match status.code() {
            Code::Aborted => self.fate == Fate::Fail,
            Code::Internal | Code::Unknown if self.fate == Fate::Panic => true,
            Code::Internal => self.panic != Panic::Nowhere,
            Code::DeadlineExceeded => self.timeout.is_some(),
            Code::Unavailable => !calm,
            Code::ResourceExhausted if has_stalled && status.message().contains(" for 30s") => true,
            Code::ResourceExhausted => may_pay && status.message().contains("so it dropped this"),
            _ => false,
        };
        assert!(explained, "{self:?} ended in {status:?}");
    }
}
