//! One call of each shape, with a check of every byte that comes back.

use std::time::Duration;

use bytes::Bytes;
use futures::stream;
use rdma_rpc::{Attached, Attachment, Request, Status, Streaming, memory::BufferPool};
use rdma_rpc_tests::{Client, order, pb::Order};
use rdma_transport::testing::pattern;

use crate::serve::ID_HEADER;

/// The messages in each stream. They take the ids from their call's up.
pub(crate) const ITEMS: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Shape {
    Unary,
    Idempotent,
    Attachment,
    Upload,
    Download,
    Chat,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Call {
    pub(crate) shape: Shape,
    pub(crate) id: u64,
    /// Of each message, or of the attachment.
    pub(crate) size: usize,
    /// How long the handler takes over each request message.
    pub(crate) delay_ms: u32,
    pub(crate) timeout: Duration,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Fault {
    #[error(transparent)]
    Failed(#[from] Status),
    #[error("the wrong {0} came back")]
    Wrong(&'static str),
}

impl Call {
    /// A call with time to spare on the slowest machine, whose handler answers at once.
    pub(crate) fn patient(shape: Shape, id: u64, size: usize) -> Self {
        Self {
            shape,
            id,
            size,
            delay_ms: 0,
            timeout: Duration::from_secs(120),
        }
    }

    pub(crate) async fn make(self, client: &Client) -> Result<(), Fault> {
        match self.shape {
            Shape::Unary => {
                let sent = self.order(0);
                let reply = client.run(self.request(sent.clone())).await?;
                same(reply.into_inner() == sent, "message")
            }
            Shape::Idempotent => {
                let sent = self.order(0);
                let reply = client.run_again(self.request(sent.clone())).await?;
                same(reply.into_inner() == sent, "message")
            }
            Shape::Attachment => self.attach(client).await,
            Shape::Upload => self.upload(client).await,
            Shape::Download => self.download(client).await,
            Shape::Chat => self.chat(client).await,
        }
    }

    async fn attach(self, client: &Client) -> Result<(), Fault> {
        let (sent, data) = (Self { size: 8, ..self }.order(0), self.data(0));
        let request = self.request(sent.clone()).with_attachment(pooled(&data)?);
        let mut reply = client.run(request).await?;
        same(*reply.get_ref() == sent, "message")?;
        same_attachment(reply.take_attachment(), Some(data)).await
    }

    async fn upload(self, client: &Client) -> Result<(), Fault> {
        let orders = (0..ITEMS).map(move |index| self.order(index));
        let reply = client.upload(self.streamed(stream::iter(orders))).await?;
        let last = Order {
            count: ITEMS,
            ..self.order(ITEMS - 1)
        };
        same(reply.into_inner() == last, "summary")
    }

    async fn download(self, client: &Client) -> Result<(), Fault> {
        let asked = Order {
            id: self.id,
            count: ITEMS,
            reply_size: self.size as u32,
            ..Order::default()
        };
        let items = client.download(self.request(asked.clone())).await?;
        let expected = |index| {
            let Order { id, data, .. } = self.order(index);
            let message = Order {
                id,
                data,
                ..asked.clone()
            };
            (message, None)
        };
        same_stream(items.into_inner(), expected).await
    }

    /// Every other item has an attachment, which is ordinary memory and so goes in chunks.
    async fn chat(self, client: &Client) -> Result<(), Fault> {
        let item = move |index| {
            (
                self.order(index),
                (index % 2 == 1).then(|| self.data(index)),
            )
        };
        let items = (0..ITEMS).map(item).map(|item| match item {
            (message, Some(data)) => Attached::new(message, data),
            (message, None) => message.into(),
        });
        let replies = client.chat(self.streamed(stream::iter(items))).await?;
        same_stream(replies.into_inner(), item).await
    }

    fn order(self, index: u32) -> Order {
        Order {
            delay_ms: self.delay_ms,
            ..order(self.id + u64::from(index), self.size)
        }
    }

    /// An attachment's bytes, which differ from those of every message.
    fn data(self, index: u32) -> Bytes {
        pattern(!(self.id + u64::from(index)), self.size.max(1))
    }

    fn request<T>(self, message: T) -> Request<T> {
        Request::new(message).with_timeout(self.timeout)
    }

    fn streamed<T>(self, messages: T) -> Request<T> {
        let mut request = self.request(messages);
        request
            .metadata_mut()
            .insert(ID_HEADER, self.id.to_string().into());
        request
    }
}

fn pooled(data: &[u8]) -> Result<Attachment, Status> {
    let mut buffer = BufferPool::global().get(data.len())?;
    buffer.copy_from_slice(data);
    Ok(buffer.into())
}

fn same(holds: bool, what: &'static str) -> Result<(), Fault> {
    holds.then_some(()).ok_or(Fault::Wrong(what))
}

async fn same_attachment(got: Option<Attachment>, wanted: Option<Bytes>) -> Result<(), Fault> {
    let got = match got {
        Some(attachment) => Some(attachment.receive().await?),
        None => None,
    };
    same(got.as_deref() == wanted.as_deref(), "attachment")
}

async fn same_stream(
    mut items: Streaming<Order>,
    expected: impl Fn(u32) -> (Order, Option<Bytes>),
) -> Result<(), Fault> {
    for (message, data) in (0..ITEMS).map(expected) {
        let item = items.message_with_attachment().await?;
        let item = item.ok_or(Fault::Wrong("number of items"))?;
        same(item.message == message, "item")?;
        same_attachment(item.attachment, data).await?;
    }
    same(items.message().await?.is_none(), "number of items")
}
