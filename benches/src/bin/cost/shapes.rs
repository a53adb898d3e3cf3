//! Calls other than a plain echo: handlers that wait or compute, and streams.

use std::time::{Duration, Instant};

use bytes::Bytes;
use clap::ValueEnum;
use futures::{StreamExt, TryStreamExt, channel::mpsc, stream, stream::BoxStream};
use rdma_rpc::{Channel, Request, Response, Status, Streaming};
use rdma_rpc_benches::Error;

use crate::stubs::{
    Sample,
    native::{
        shapes_client::ShapesClient,
        shapes_server::{Shapes, ShapesServer},
    },
};

const COMPUTING: Duration = Duration::from_micros(200);

/// What counts as one call.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Shape {
    /// An echo whose handler yields once
    Wait,
    /// An echo whose handler computes for 200 µs
    Compute,
    /// A server stream of one item
    OneItem,
    /// An item of a server stream
    Download,
    /// An item of a client stream
    Upload,
    /// An item and its answer, inside one stream
    PingPong,
}

pub(crate) struct Handlers;

pub(crate) fn service() -> ShapesServer<Handlers> {
    ShapesServer::new(Handlers)
}

fn samples(count: u64, data: Bytes) -> impl futures::Stream<Item = Sample> {
    stream::iter(0..count).map(move |number| Sample {
        number,
        data: data.clone(),
    })
}

/// Comparing all of a large item would take as long as sending it.
fn has_ends_of(reply: &[u8], data: &[u8]) -> bool {
    const END: usize = 64;
    match data.len().checked_sub(END).filter(|last| *last > END) {
        Some(last) => {
            reply.get(..END) == Some(&data[..END]) && reply.get(last..) == Some(&data[last..])
        }
        None => reply == data,
    }
}

impl Shapes for Handlers {
    type DownloadStream = BoxStream<'static, Sample>;
    type ChatStream = Streaming<Sample>;

    async fn wait(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        tokio::task::yield_now().await;
        Ok(Response::new(request.into_inner()))
    }

    async fn compute(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        let began = Instant::now();
        while began.elapsed() < COMPUTING {}
        Ok(Response::new(request.into_inner()))
    }

    async fn download(
        &self,
        request: Request<Sample>,
    ) -> Result<Response<Self::DownloadStream>, Status> {
        let Sample { number, data } = request.into_inner();
        Ok(Response::new(samples(number, data).boxed()))
    }

    async fn upload(
        &self,
        request: Request<Streaming<Sample>>,
    ) -> Result<Response<Sample>, Status> {
        let (mut items, mut last) = (request.into_inner(), Sample::default());
        while let Some(item) = items.message().await? {
            if item.number != last.number {
                return Err(Status::data_loss("an item is out of order"));
            }
            (last.number, last.data) = (item.number + 1, item.data);
        }
        Ok(Response::new(last))
    }

    async fn chat(
        &self,
        request: Request<Streaming<Sample>>,
    ) -> Result<Response<Self::ChatStream>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

impl Shape {
    /// Makes `calls` of them, and checks every reply.
    pub(crate) async fn call(self, channel: Channel, data: Bytes, calls: u64) -> Result<(), Error> {
        let client = ShapesClient::new(channel);
        let sample = |number| Sample {
            number,
            data: data.clone(),
        };
        let check = |reply: Option<Sample>, number| match reply {
            Some(reply) if reply.number == number && has_ends_of(&reply.data, &data) => Ok(()),
            _ => Err(Error::from("the reply differs from the request")),
        };
        let download = async |count| {
            let mut items = client.download(sample(count)).await?.into_inner();
            for number in 0..count {
                check(items.message().await?, number)?;
            }
            match items.try_next().await? {
                None => Ok(()),
                Some(_) => Err(Error::from("the stream has an item too many")),
            }
        };
        match self {
            Self::Wait | Self::Compute => {
                for number in 0..calls {
                    let reply = match self {
                        Self::Wait => client.wait(sample(number)).await?,
                        _ => client.compute(sample(number)).await?,
                    };
                    check(Some(reply.into_inner()), number)?;
                }
            }
            Self::OneItem => {
                for _ in 0..calls {
                    download(1).await?;
                }
            }
            Self::Download => download(calls).await?,
            Self::Upload if calls == 0 => {}
            Self::Upload => {
                let reply = client.upload(samples(calls, data.clone())).await?;
                check(Some(reply.into_inner()), calls)?;
            }
            Self::PingPong => {
                let (pings, source) = mpsc::unbounded();
                let mut pongs = client.chat(source).await?.into_inner();
                for number in 0..calls {
                    pings.unbounded_send(sample(number))?;
                    check(pongs.message().await?, number)?;
                }
            }
        }
        Ok(())
    }
}
