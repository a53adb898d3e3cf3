//! What the benchmarks measure: a unary echo, and the same round trip on bare verbs.

#[cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]
pub mod raw_verbs;

use bytes::Bytes;
use rdma_rpc::{
    Address, Channel, Request, Response, Server, Status, Streaming, server::ServerHandle,
};
use tokio::{
    runtime::{Builder, Runtime},
    task::JoinHandle,
};

use self::pb::{Payload, echo_client::EchoClient, echo_server::EchoServer};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("echo.v1");
}

/// Any error; a benchmark only prints it.
pub type Error = Box<dyn std::error::Error + Send + Sync>;

/// With one thread, the current-thread runtime.
pub fn runtime(threads: usize) -> std::io::Result<Runtime> {
    match threads {
        0 | 1 => Builder::new_current_thread().enable_all().build(),
        _ => Builder::new_multi_thread()
            .worker_threads(threads)
            .enable_all()
            .build(),
    }
}

/// One of this process's sizes, such as `VmRSS`.
pub fn status_kib(name: &str) -> Result<u64, Error> {
    let status = std::fs::read_to_string("/proc/self/status")?;
    let line = status.lines().find_map(|line| line.strip_prefix(name));
    let size = line.and_then(|line| line.split_whitespace().nth(1));
    Ok(size.ok_or("the kernel gives no such size")?.parse()?)
}

struct Echo;

impl pb::echo_server::Echo for Echo {
    async fn echo(&self, request: Request<Payload>) -> Result<Response<Payload>, Status> {
        Ok(Response::new(request.into_inner()))
    }

    type EchoEachStream = Streaming<Payload>;

    async fn echo_each(
        &self,
        request: Request<Streaming<Payload>>,
    ) -> Result<Response<Streaming<Payload>>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

/// A server with default settings, and the echo service.
pub fn echo_server() -> Server {
    Server::builder().add_service(EchoServer::new(Echo))
}

/// An echo server in a task of this process.
#[derive(Debug)]
pub struct EchoService {
    /// Where it listens.
    pub address: Address,
    /// Its statistics.
    pub handle: ServerHandle,
    task: JoinHandle<Result<(), rdma_rpc::Error>>,
}

impl EchoService {
    /// Starts one with default settings.
    pub async fn start(address: &Address) -> Result<Self, Error> {
        let server = echo_server().bind(address).await?;
        Ok(Self {
            address: server.local_address().clone(),
            handle: server.handle(),
            task: tokio::spawn(server.serve()),
        })
    }

    /// Cuts its connections, as the death of its process would.
    pub async fn kill(self) {
        self.task.abort();
        let _ = self.task.await;
    }
}

/// Makes `each` calls from each of `in_flight` tasks, and checks every reply.
pub async fn echo(
    channel: &Channel,
    size: usize,
    in_flight: usize,
    each: u64,
) -> Result<(), Error> {
    let caller = |number: usize| {
        let client = EchoClient::new(channel.clone());
        let data = Bytes::from(vec![number as u8; size]);
        tokio::spawn(async move {
            for _ in 0..each {
                let reply = client.echo(Payload { data: data.clone() }).await?;
                if reply.get_ref().data != data {
                    return Err(Status::data_loss("the reply differs from the request"));
                }
            }
            Ok(())
        })
    };
    for caller in Vec::from_iter((0..in_flight).map(caller)) {
        caller.await??;
    }
    Ok(())
}

/// Sends `count` messages of 1 KiB on one stream, and checks every reply.
pub async fn echo_stream(channel: Channel, count: usize) -> Result<(), Error> {
    let payload = Payload {
        data: vec![7; 1024].into(),
    };
    let payloads = futures::stream::iter(std::iter::repeat_n(payload.clone(), count));
    let mut replies = EchoClient::new(channel)
        .echo_each(payloads)
        .await?
        .into_inner();
    for expected in std::iter::repeat_n(Some(&payload), count).chain([None]) {
        if replies.message().await?.as_ref() != expected {
            return Err("the reply differs from the request".into());
        }
    }
    Ok(())
}

/// The authority, the server's certificate and its key, from `scripts/lib/make-certificates`.
pub fn read_certificates(folder: &std::path::Path) -> Result<[Vec<u8>; 3], Error> {
    let read = |file| std::fs::read(folder.join(file));
    Ok([read("ca.pem")?, read("server.pem")?, read("server.key")?])
}
