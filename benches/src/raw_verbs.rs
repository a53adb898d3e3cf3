//! The floor: SEND and RECV between two tasks, with no framing, credits or calls.

use std::{
    future::poll_fn,
    net::{IpAddr, SocketAddr},
    time::{Duration, Instant},
};

use rdma_core_rs::{
    Chunk, Completion, ConnectParams, Connection, Device, ListenOptions, Listener, MemoryRegion,
    ProtectionDomain, QueueConfig, QueuePair, ResolveOptions, Route, Signal,
};
use rdma_rpc::Wait;

use crate::Error;

const SIZE: usize = 64;
const DEPTH: usize = 32;

/// The client's end. The server's is a task that returns each message.
#[derive(Debug)]
pub struct PingPong(End);

#[derive(Debug)]
struct End {
    connection: Connection<Chunk, Chunk>,
    region: MemoryRegion,
    spin: Duration,
    sent: usize,
}

fn prepare(device: &Device) -> Result<(QueuePair<Chunk, Chunk>, MemoryRegion), Error> {
    let domain = ProtectionDomain::new(device)?;
    let (region, chunks) = domain.allocate(DEPTH, SIZE)?;
    let config = QueueConfig::new()
        .send_depth(DEPTH)
        .recv_depth(DEPTH)
        .inline(SIZE);
    let mut queue = QueuePair::new(&domain, &config)?;
    for chunk in chunks {
        queue.push_recv(0, [(chunk, &region)])?;
    }
    queue.post()?;
    Ok((queue, region))
}

/// The buffer of a receive, or nothing for a send.
fn received(completion: Completion<'_, Chunk, Chunk>) -> Result<Option<Chunk>, Error> {
    Ok(match completion {
        Completion::Received(mut done) => done.result().map(|_| done.next())?,
        Completion::Sent(done) => done.result().map(|_| None)?,
        _ => None,
    })
}

impl End {
    async fn new(
        mut connection: Connection<Chunk, Chunk>,
        region: MemoryRegion,
        wait: Wait,
    ) -> Result<Self, Error> {
        connection.established().await?;
        // The same limits as the transport's.
        let spin = match wait {
            Wait::Sleep => Duration::ZERO,
            Wait::Spin => Duration::MAX,
            _ if connection.device().is_software() => Duration::from_millis(1),
            _ => Duration::from_micros(50),
        };
        Ok(Self {
            connection,
            region,
            spin,
            sent: 0,
        })
    }

    fn send(&mut self, message: &[u8; SIZE]) -> Result<(), Error> {
        self.sent += 1;
        let signal = if self.sent.is_multiple_of(DEPTH / 2) {
            Signal::Yes
        } else {
            Signal::No
        };
        let queue = self.connection.queue_pair();
        queue.push_inline(0, message, signal)?;
        Ok(queue.post()?)
    }

    /// The receive is posted again with the next send.
    async fn receive(&mut self) -> Result<[u8; SIZE], Error> {
        let queue = self.connection.queue_pair();
        let mut since = None;
        loop {
            let polled = queue.poll()?.map(received).transpose()?;
            let Some(chunk) = polled else {
                if !self.spin.is_zero()
                    && since.get_or_insert_with(Instant::now).elapsed() < self.spin
                {
                    std::thread::yield_now();
                    tokio::task::yield_now().await;
                } else {
                    poll_fn(|cx| queue.poll_ready(cx)).await?;
                }
                continue;
            };
            if let Some(chunk) = chunk {
                let message = chunk[..SIZE].try_into()?;
                queue.push_recv(0, [(chunk, &self.region)])?;
                return Ok(message);
            }
        }
    }
}

impl PingPong {
    /// Connects two queue pairs on the device that has `host`.
    pub async fn start(host: IpAddr, wait: Wait) -> Result<Self, Error> {
        let mut listener = Listener::bind(SocketAddr::new(host, 0), &ListenOptions::new())?;
        let route = Route::resolve(listener.local_address(), &ResolveOptions::new()).await?;
        tokio::spawn(async move {
            let request = listener.request().await?;
            let (queue, region) = prepare(request.device())?;
            let connection = request.accept(queue, &ConnectParams::new(), &[])?;
            let mut end = End::new(connection, region, wait).await?;
            loop {
                let message = end.receive().await?;
                if message[0] == LAST {
                    return Ok::<_, Error>(());
                }
                end.send(&message)?;
            }
        });
        let (queue, region) = prepare(route.device())?;
        let connection = route.connect(queue, &ConnectParams::new(), &[]).await?;
        Ok(Self(End::new(connection, region, wait).await?))
    }

    /// One round trip of 64 B, with the reply checked.
    pub async fn round_trip(&mut self) -> Result<(), Error> {
        let message = [self.0.sent as u8 % LAST; SIZE];
        self.0.send(&message)?;
        match self.0.receive().await? == message {
            true => Ok(()),
            false => Err("the reply differs from the request".into()),
        }
    }
}

/// Ends the server's task, which would otherwise spin on.
const LAST: u8 = u8::MAX;

impl Drop for PingPong {
    fn drop(&mut self) {
        let _ = self.0.send(&[LAST; SIZE]);
    }
}
