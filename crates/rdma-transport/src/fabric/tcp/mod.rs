//! The fabric of `tcp://`: each SEND is a record, preceded by its length.
//!
//! The first record each way stands in for the CM's handshake: a verdict byte, then the private
//! data. It is not RDMA, so there is nothing to register and no second queue pair.

mod endpoint;
mod output;

use std::{
    io,
    net::SocketAddr,
    pin::Pin,
    sync::{Arc, LazyLock},
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{StreamExt, future::BoxFuture, stream::FuturesUnordered};
use socket2::SockRef;
use tokio::{
    io::AsyncReadExt,
    net::{TcpListener, TcpSocket, TcpStream},
    time::{Sleep, sleep, timeout},
};

use self::endpoint::TcpEndpoint;
use super::{Acceptor, Endpoint, Request};
use crate::{
    Config, Error, ErrorKind, RejectReason,
    memory::{Device, Limits, Unregistered},
    wire::private_data::PrivateData,
};

const PROCEED: u8 = 0;
const REFUSE: u8 = 1;
const MAX_FIRST_RECORD: usize = 256;
const BACKLOG: usize = 1024;
/// Out of descriptors, accepting again at once would only spin.
pub(crate) const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

static DEVICE: LazyLock<Arc<Device>> = LazyLock::new(|| {
    let limits = Limits {
        max_queue_depth: 1 << 16,
        max_completions: 1 << 17,
        default_slot_size: 64 << 10,
        segments: None,
        page_size: 1,
        numa_node: None,
    };
    Device::new("tcp", limits, Arc::default(), Arc::new(Unregistered))
});

fn socket(address: SocketAddr, config: &Config) -> io::Result<TcpSocket> {
    let socket = match address {
        SocketAddr::V4(_) => TcpSocket::new_v4()?,
        SocketAddr::V6(_) => TcpSocket::new_v6()?,
    };
    match (config.traffic_class, address) {
        (Some(class), SocketAddr::V4(_)) => SockRef::from(&socket).set_tos_v4(class.into())?,
        #[cfg(any(target_os = "linux", target_os = "macos"))]
        (Some(class), SocketAddr::V6(_)) => SockRef::from(&socket).set_tclass_v6(class.into())?,
        _ => {}
    }
    Ok(socket)
}

pub(super) async fn resolve(peer: SocketAddr, config: &Config) -> Result<Box<dyn Endpoint>, Error> {
    let connect = async {
        let socket = socket(peer, config)?;
        if let Some(source) = config.source_for(peer) {
            socket.bind(source)?;
        }
        TcpEndpoint::new(socket.connect(peer).await?)
    };
    match connect.await {
        Ok(endpoint) => Ok(Box::new(endpoint)),
        Err(error) => Err(Error::io("connect", &error)),
    }
}

/// Also gives the address, with the port that was picked.
pub(crate) fn bind(local: SocketAddr, config: &Config) -> Result<(SocketAddr, TcpListener), Error> {
    let bind = || {
        let socket = socket(local, config)?;
        socket.set_reuseaddr(cfg!(unix))?;
        socket.bind(local)?;
        let listener = socket.listen(BACKLOG as u32)?;
        Ok((listener.local_addr()?, listener))
    };
    bind().map_err(|error: io::Error| Error::io("bind", &error))
}

/// The peer's address and this side's. An IPv4 peer of an IPv6 socket reads as IPv4.
pub(crate) fn ends(stream: &TcpStream) -> io::Result<[SocketAddr; 2]> {
    let ends = [stream.peer_addr()?, stream.local_addr()?];
    Ok(ends.map(|end| SocketAddr::new(end.ip().to_canonical(), end.port())))
}

pub(super) fn listen(local: SocketAddr, config: &Config) -> Result<Box<dyn Acceptor>, Error> {
    let (local, listener) = bind(local, config)?;
    Ok(Box::new(TcpAcceptor {
        listener,
        local,
        patience: config.handshake_timeout,
        introductions: FuturesUnordered::new(),
        pause: None,
    }))
}

/// Reads the verdict byte and the private data, and not a byte more.
async fn read_first_record(stream: &mut TcpStream) -> Result<(u8, Vec<u8>), Error> {
    let failed = |error: io::Error| {
        let step = "the peer hung up during the handshake (is it an rdma-rpc peer?)";
        Error::io(step, &error)
    };
    let len = stream.read_u32_le().await.map_err(failed)? as usize;
    if !(1..=MAX_FIRST_RECORD).contains(&len) {
        let start = (len as u32).to_le_bytes();
        let text = format!(
            "the peer speaks another protocol: it began with \"{}\"",
            start.escape_ascii()
        );
        return Err(Error::new(ErrorKind::Protocol, text));
    }
    let mut record = vec![0; len];
    stream.read_exact(&mut record).await.map_err(failed)?;
    Ok((record.remove(0), record))
}

struct TcpAcceptor {
    listener: TcpListener,
    local: SocketAddr,
    patience: Duration,
    /// Sockets whose first record has not arrived.
    introductions: FuturesUnordered<BoxFuture<'static, Option<Request>>>,
    pause: Option<Pin<Box<Sleep>>>,
}

async fn introduce(stream: TcpStream, patience: Duration) -> Option<Request> {
    let mut endpoint = Box::new(TcpEndpoint::new(stream).ok()?);
    match timeout(patience, read_first_record(endpoint.unshared_stream()))
        .await
        .ok()?
    {
        Ok((_, private_data)) => Some(Request {
            endpoint,
            private_data,
        }),
        Err(error) => {
            tracing::info!(peer = %endpoint.peer_addr(), %error, "rejected a connection");
            endpoint.reject(&PrivateData::Reject(RejectReason::Version).encode());
            None
        }
    }
}

impl Acceptor for TcpAcceptor {
    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn poll_request(&mut self, cx: &mut Context<'_>) -> Poll<Result<Request, Error>> {
        loop {
            while let Poll::Ready(Some(introduced)) = self.introductions.poll_next_unpin(cx) {
                if let Some(request) = introduced {
                    return Poll::Ready(Ok(request));
                }
            }
            if self.introductions.len() >= BACKLOG {
                return Poll::Pending;
            }
            if let Some(pause) = &mut self.pause {
                ready!(pause.as_mut().poll(cx));
                self.pause = None;
            }
            match ready!(self.listener.poll_accept(cx)) {
                Ok((stream, _)) => {
                    let introduction = introduce(stream, self.patience);
                    self.introductions.push(Box::pin(introduction));
                }
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a TCP connection");
                    self.pause = Some(Box::pin(sleep(ACCEPT_PAUSE)));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_socket_gets_the_traffic_class() {
        let socket = socket(
            ([127, 0, 0, 1], 0).into(),
            &Config::new().traffic_class(104),
        );
        assert_eq!(SockRef::from(&socket.unwrap()).tos_v4().unwrap(), 104);
    }
}
