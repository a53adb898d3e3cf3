//! The handlers of `probe.v1.Probe`.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    time::Duration,
};

use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{
    Attached, Attachment, Code, Request, Response, Status, Streaming, memory::BufferPool,
};
use rdma_transport::testing::pattern;

use crate::pb::{Fate, Order, probe_server};

/// Carries out orders, and keeps a record. Clones share the record.
#[derive(Clone, Debug, Default)]
pub struct Probe(pub Arc<Record>);

/// What a [`Probe`]'s handlers have done.
#[derive(Debug, Default)]
pub struct Record {
    runs: Mutex<BTreeMap<u64, usize>>,
    running: AtomicUsize,
    peak: AtomicUsize,
    produced: AtomicUsize,
    uploads: Mutex<Vec<Result<(), Code>>>,
}

impl Record {
    /// How often the order with this id has run.
    pub fn runs(&self, id: u64) -> usize {
        self.runs.lock().unwrap().get(&id).copied().unwrap_or(0)
    }

    /// How many orders are being carried out.
    pub fn running(&self) -> usize {
        self.running.load(SeqCst)
    }

    /// The most that ever were at once.
    pub fn peak(&self) -> usize {
        self.peak.load(SeqCst)
    }

    /// How many items downloads have produced.
    pub fn produced(&self) -> usize {
        self.produced.load(SeqCst)
    }

    /// How each upload ended, as its reader saw it.
    pub fn uploads(&self) -> Vec<Result<(), Code>> {
        self.uploads.lock().unwrap().clone()
    }
}

struct Running<'a>(&'a Record);

impl Drop for Running<'_> {
    fn drop(&mut self) {
        self.0.running.fetch_sub(1, SeqCst);
    }
}

impl Probe {
    async fn carry_out(
        &self,
        order: Order,
        attachment: Option<Attachment>,
    ) -> Result<Attached<Order>, Status> {
        if order.id != 0 {
            *self.0.runs.lock().unwrap().entry(order.id).or_default() += 1;
        }
        self.0
            .peak
            .fetch_max(self.0.running.fetch_add(1, SeqCst) + 1, SeqCst);
        let _running = Running(&self.0);
        if order.delay_ms > 0 {
            tokio::time::sleep(Duration::from_millis(order.delay_ms.into())).await;
        }
        meet(order.fate()).await?;
        let mut reply = reply_to(order)?;
        if let Some(attachment) = attachment {
            reply.attachment = Some(attachment.receive().await?.into());
        }
        Ok(reply)
    }
}

async fn meet(fate: Fate) -> Result<(), Status> {
    match fate {
        Fate::Succeed => Ok(()),
        Fate::Fail => Err(Status::aborted("as ordered")),
        // Unlike `panic!`, this prints nothing.
        Fate::Panic => std::panic::resume_unwind(Box::new("as ordered")),
        Fate::Hang => std::future::pending().await,
    }
}

fn reply_to(mut order: Order) -> Result<Attached<Order>, Status> {
    if order.reply_size > 0 {
        order.data = pattern(order.id, order.reply_size as usize);
    }
    if order.attachment_size == 0 {
        return Ok(order.into());
    }
    let mut buffer = BufferPool::global().get(order.attachment_size as usize)?;
    buffer.copy_from_slice(&pattern(order.id, order.attachment_size as usize));
    Ok(Attached::new(order, buffer))
}

type Orders = BoxStream<'static, Result<Attached<Order>, Status>>;

impl probe_server::Probe for Probe {
    async fn run(&self, mut request: Request<Order>) -> Result<Response<Order>, Status> {
        let (attachment, headers) = (request.take_attachment(), request.metadata().clone());
        let reply = self.carry_out(request.into_inner(), attachment).await?;
        let mut response = Response::new(reply.message);
        if !headers.is_empty() {
            *response.metadata_mut() = headers.clone();
            *response.trailers_mut() = headers;
        }
        Ok(match reply.attachment {
            Some(attachment) => response.with_attachment(attachment),
            None => response,
        })
    }

    async fn run_again(&self, request: Request<Order>) -> Result<Response<Order>, Status> {
        self.run(request).await
    }

    async fn upload(&self, request: Request<Streaming<Order>>) -> Result<Response<Order>, Status> {
        let (probe, mut orders) = (self.clone(), request.into_inner());
        // A task of its own outlives the handler, and so sees how a cancelled upload ends.
        let read = async move {
            let mut last = Order::default();
            let outcome = async {
                while let Some(item) = orders.message_with_attachment().await? {
                    let count = last.count + 1;
                    last = probe
                        .carry_out(item.message, item.attachment)
                        .await?
                        .message;
                    last.count = count;
                }
                Ok::<_, Status>(())
            };
            let outcome = outcome.await;
            let end = outcome.as_ref().map_err(Status::code).copied();
            probe.0.uploads.lock().unwrap().push(end);
            outcome.map(|()| Response::new(last))
        };
        tokio::spawn(read).await.map_err(Status::from_error)?
    }

    type DownloadStream = Orders;

    async fn download(&self, request: Request<Order>) -> Result<Response<Orders>, Status> {
        let (headers, record) = (request.metadata().clone(), self.0.clone());
        let order = request.into_inner();
        let fate = order.fate();
        let items = stream::iter(0..order.count).map(move |index| {
            record.produced.fetch_add(1, SeqCst);
            let id = order.id + u64::from(index);
            reply_to(Order {
                id,
                ..order.clone()
            })
        });
        let end = stream::once(meet(fate)).filter_map(async |end| end.err().map(Err));
        let mut response = Response::new(items.chain(end).boxed());
        *response.metadata_mut() = headers.clone();
        *response.trailers_mut() = headers;
        Ok(response)
    }

    type ChatStream = Orders;

    async fn chat(&self, request: Request<Streaming<Order>>) -> Result<Response<Orders>, Status> {
        let next = async |(probe, mut orders): (Self, Streaming<Order>)| {
            let Some(item) = orders.message_with_attachment().await? else {
                return Ok(None);
            };
            let reply = probe.carry_out(item.message, item.attachment).await?;
            Ok(Some((reply, (probe, orders))))
        };
        let replies = stream::try_unfold((self.clone(), request.into_inner()), next);
        Ok(Response::new(replies.boxed()))
    }
}
