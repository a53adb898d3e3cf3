//! A tonic client against `grpc://` or tonic's own server, all at their defaults. Prints JSON.

use std::{net::SocketAddr, sync::LazyLock, time::Duration};

use bytes::Bytes;
use clap::{Parser, ValueEnum};
use futures::{
    StreamExt, TryStreamExt,
    future::try_join_all,
    stream::{self, BoxStream},
};
use rdma_rpc::{Request, Response, Server, Status, Streaming};
use rdma_rpc_benches::{Error, runtime};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::mpsc,
    time::{Instant, sleep_until},
};
use tonic::transport::{Channel, Endpoint, server::TcpIncoming};

use self::{grpc::parity_client::ParityClient, native::Order};

#[allow(unreachable_pub)]
mod native {
    rdma_rpc::include_proto!("parity.v1");
}

#[allow(unreachable_pub)]
mod grpc {
    include!(concat!(env!("OUT_DIR"), "/tonic/parity.v1.rs"));
}

const LARGEST: usize = 16 << 20;

#[derive(Parser)]
struct Load {
    server: Kind,
    shape: Shape,
    /// Bytes in each message, up to 15 MiB
    size: u32,
    /// Items in each stream
    #[arg(long, default_value_t = 20_000)]
    items: u32,
    /// Callers, all on one connection
    #[arg(long, default_value_t = 1)]
    in_flight: usize,
    /// Milliseconds that a relay adds to a round trip
    #[arg(long, default_value_t = 0)]
    round_trip: u64,
    /// The threads of the runtime, which both ends share; 1 is the current-thread runtime
    #[arg(long, default_value_t = 2)]
    workers: usize,
    /// How long to measure, after a fifth as long to warm up
    #[arg(long, default_value_t = 1000)]
    millis: u64,
}

#[derive(Clone, Copy, ValueEnum)]
enum Kind {
    Tonic,
    Native,
    Bridge,
}

#[derive(Clone, Copy, ValueEnum)]
enum Shape {
    /// Unary, with the data in the reply
    Get,
    /// Unary, with the data in the request
    Put,
    Download,
    Upload,
}

fn item(size: u32) -> Order {
    static DATA: LazyLock<Bytes> = LazyLock::new(|| vec![7; LARGEST].into());
    let data = DATA.slice(..size as usize);
    Order {
        data,
        ..Order::default()
    }
}

fn items(order: &Order) -> stream::Iter<std::iter::RepeatN<Order>> {
    stream::iter(std::iter::repeat_n(item(order.size), order.count as usize))
}

async fn count<E>(items: impl TryStreamExt<Error = E>) -> Result<Order, E> {
    let count = items.try_fold(0, async |count, _| Ok(count + 1)).await?;
    Ok(Order {
        count,
        ..Order::default()
    })
}

struct Parity;

impl native::parity_server::Parity for Parity {
    async fn call(&self, request: Request<Order>) -> Result<Response<Order>, Status> {
        Ok(Response::new(item(request.get_ref().size)))
    }

    type DownloadStream = BoxStream<'static, Order>;

    async fn download(
        &self,
        request: Request<Order>,
    ) -> Result<Response<Self::DownloadStream>, Status> {
        Ok(Response::new(items(request.get_ref()).boxed()))
    }

    async fn upload(&self, request: Request<Streaming<Order>>) -> Result<Response<Order>, Status> {
        count(request.into_inner()).await.map(Response::new)
    }
}

#[tonic::async_trait]
impl grpc::parity_server::Parity for Parity {
    async fn call(&self, request: tonic::Request<Order>) -> tonic::Result<tonic::Response<Order>> {
        Ok(item(request.get_ref().size).into())
    }

    type DownloadStream = BoxStream<'static, tonic::Result<Order>>;

    async fn download(
        &self,
        request: tonic::Request<Order>,
    ) -> tonic::Result<tonic::Response<Self::DownloadStream>> {
        Ok(items(request.get_ref()).map(Ok).boxed().into())
    }

    async fn upload(
        &self,
        request: tonic::Request<tonic::Streaming<Order>>,
    ) -> tonic::Result<tonic::Response<Order>> {
        count(request.into_inner()).await.map(Into::into)
    }
}

async fn start(kind: Kind) -> Result<SocketAddr, Error> {
    let stubs = grpc::parity_server::ParityServer::new(Parity).max_decoding_message_size(LARGEST);
    let server = match kind {
        Kind::Native => {
            Server::builder().add_service(native::parity_server::ParityServer::new(Parity))
        }
        Kind::Bridge => Server::builder().add_service(rdma_rpc_tonic::service(stubs)),
        Kind::Tonic => {
            let incoming = TcpIncoming::bind("127.0.0.1:0".parse()?)?.with_nodelay(Some(true));
            let address = incoming.local_addr()?;
            tokio::spawn(tonic::transport::Server::builder().serve_with_incoming(stubs, incoming));
            return Ok(address);
        }
    };
    let server = server.bind("grpc://127.0.0.1:0").await?;
    let port = server.local_address().port();
    tokio::spawn(server.serve());
    Ok(([127, 0, 0, 1], port).into())
}

/// Passes one connection on, after `delay` each way.
async fn relay(server: SocketAddr, delay: Duration) -> Result<SocketAddr, Error> {
    let pump = move |mut from: OwnedReadHalf, mut to: OwnedWriteHalf| {
        let (sender, mut queue) = mpsc::unbounded_channel::<(Instant, Vec<u8>)>();
        tokio::spawn(async move {
            let mut buffer = vec![0; 256 << 10];
            while let Ok(len @ 1..) = from.read(&mut buffer).await
                && sender
                    .send((Instant::now() + delay, buffer[..len].into()))
                    .is_ok()
            {}
        });
        tokio::spawn(async move {
            while let Some((due, bytes)) = queue.recv().await {
                sleep_until(due).await;
                to.write_all(&bytes).await?;
            }
            Ok::<_, Error>(())
        });
    };
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let address = listener.local_addr()?;
    tokio::spawn(async move {
        let (near, far) = (
            listener.accept().await?.0,
            TcpStream::connect(server).await?,
        );
        near.set_nodelay(true).and(far.set_nodelay(true))?;
        let (near, far) = (near.into_split(), far.into_split());
        pump(near.0, far.1);
        pump(far.0, near.1);
        Ok::<_, Error>(())
    });
    Ok(address)
}

/// Returns how many messages of `order.size` it moved.
async fn call(
    client: &mut ParityClient<Channel>,
    shape: Shape,
    order: &Order,
) -> Result<u32, Error> {
    let (moved, wanted) = match shape {
        Shape::Get => {
            let reply = client.call(order.clone()).await?.into_inner();
            (u32::from(reply.data.len() == order.size as usize), 1)
        }
        Shape::Put => (client.call(item(order.size)).await.map(|_| 1)?, 1),
        Shape::Download => (
            count(client.download(order.clone()).await?.into_inner())
                .await?
                .count,
            order.count,
        ),
        Shape::Upload => (
            client.upload(items(order)).await?.get_ref().count,
            order.count,
        ),
    };
    (moved == wanted)
        .then_some(moved)
        .ok_or_else(|| "the reply is wrong".into())
}

impl Load {
    /// Messages a second.
    async fn rate(&self, client: &ParityClient<Channel>, millis: u64) -> Result<f64, Error> {
        let (shape, began) = (self.shape, Instant::now());
        let caller = |_| {
            let (count, size, mut client) = (self.items, self.size, client.clone());
            let order = Order {
                count,
                size,
                ..Order::default()
            };
            tokio::spawn(async move {
                let mut moved = 0.0;
                while began.elapsed() < Duration::from_millis(millis) {
                    moved += f64::from(call(&mut client, shape, &order).await?);
                }
                Ok::<_, Error>(moved)
            })
        };
        let moved = try_join_all((0..self.in_flight).map(caller)).await?;
        Ok(moved.into_iter().sum::<Result<f64, _>>()? / began.elapsed().as_secs_f64())
    }

    async fn run(&self) -> Result<f64, Error> {
        let mut address = start(self.server).await?;
        if self.round_trip > 0 {
            address = relay(address, Duration::from_millis(self.round_trip) / 2).await?;
        }
        let channel = Endpoint::from_shared(format!("http://{address}"))?
            .connect()
            .await?;
        let client = ParityClient::new(channel).max_decoding_message_size(LARGEST);
        self.rate(&client, self.millis / 5).await?;
        self.rate(&client, self.millis).await
    }
}

fn main() -> Result<(), Error> {
    let load = Load::parse();
    let rate = runtime(load.workers)?.block_on(load.run())?;
    println!("{{\"calls_per_sec\":{rate:.2}}}");
    Ok(())
}
