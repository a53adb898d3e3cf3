//! `probe serve`: the probe service, with a journal of what it runs.

use std::{path::PathBuf, pin::pin};

use bytes::Bytes;
use rdma_rpc::{Request, Response, Server, Status, Streaming, raw};
use rdma_rpc_tests::{
    Probe,
    pb::{
        Order,
        probe_server::{self, ProbeServer},
    },
};

use crate::{Options, Outcome, journal::Journal, report};

/// The header with the id of a call that streams its requests, and so may run without any.
pub(crate) const ID_HEADER: &str = "call-id";

pub(crate) async fn run(mut options: Options) -> Outcome {
    let addresses = options.addresses()?;
    let runs = options.optional::<PathBuf>("--runs")?;
    let mut server = options.secure_server(Server::builder())?;
    if let Some(time) = options.millis("--keepalive-ms")? {
        server = server.keepalive(time, time);
    }
    options.finish()?;

    let service = Journalled(runs.as_deref().map(Journal::open).transpose()?);
    let server = server.add_service(ProbeServer::new(service));
    let server = server.add_named_service(
        "rdma_rpc.echo.v1.Echo",
        raw::Unary::new(tower::service_fn(echo)),
    );
    let server = server.bind_all(addresses).await?;
    let (port, handle) = (server.local_address().port(), server.handle());
    let (mut serving, mut schedule) = (pin!(server.serve()), report::schedule());
    loop {
        tokio::select! {
            ended = &mut serving => return Ok(ended?),
            _ = schedule.tick() => {
                report::print(report::of(&handle.stats()).into_iter().chain([("port", port.into())]));
            }
        }
    }
}

/// What `rdma-rpc perf` calls.
async fn echo(mut request: Request<Bytes>) -> Result<Response<Bytes>, Status> {
    let attachment = request.take_attachment().into_iter();
    Ok(attachment.fold(
        Response::new(request.into_inner()),
        Response::with_attachment,
    ))
}

/// Gives each call a new [`Probe`], since the record of a shared one would look like a leak.
struct Journalled(Option<Journal>);

impl Journalled {
    fn begin(&self, id: u64) -> Probe {
        if let Some(journal) = &self.0 {
            journal.append(id);
        }
        Probe::default()
    }

    fn begin_stream(&self, request: &Request<Streaming<Order>>) -> Result<Probe, Status> {
        let header = request.metadata().get(ID_HEADER);
        let id = header.and_then(|id| str::from_utf8(id.as_bytes()).ok()?.parse().ok());
        let id = id.ok_or_else(|| Status::invalid_argument("the call has no id"))?;
        Ok(self.begin(id))
    }
}

type Orders = <Probe as probe_server::Probe>::ChatStream;

impl probe_server::Probe for Journalled {
    async fn run(&self, request: Request<Order>) -> Result<Response<Order>, Status> {
        self.begin(request.get_ref().id).run(request).await
    }

    async fn run_again(&self, request: Request<Order>) -> Result<Response<Order>, Status> {
        Probe::default().run_again(request).await
    }

    async fn upload(&self, request: Request<Streaming<Order>>) -> Result<Response<Order>, Status> {
        self.begin_stream(&request)?.upload(request).await
    }

    type DownloadStream = Orders;

    async fn download(&self, request: Request<Order>) -> Result<Response<Orders>, Status> {
        self.begin(request.get_ref().id).download(request).await
    }

    type ChatStream = Orders;

    async fn chat(&self, request: Request<Streaming<Order>>) -> Result<Response<Orders>, Status> {
        self.begin_stream(&request)?.chat(request).await
    }
}
