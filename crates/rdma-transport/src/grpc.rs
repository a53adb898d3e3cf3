//! The sockets of `grpc://`: TCP, with TLS if the settings have it, for an HTTP/2 server to run on.

use std::{fmt, sync::Arc, time::Duration};

use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep_until},
};

use crate::{
    Address, Config, Error, ErrorKind, Peer,
    fabric::{self, tcp},
    setup::{listen_on_first, within},
    wire::Side,
};

/// What every HTTP/2 client sends first.
const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";

/// Listens on one address. Dropping it frees the address and leaves its connections open.
pub struct Listener {
    socket: TcpListener,
    address: Address,
    config: Arc<Config>,
    paused_until: Option<Instant>,
}

/// A client that has connected, and has yet to be heard. Dropping it hangs up.
pub struct Incoming {
    /// Not yet tied to a runtime, since the one that serves it need not be the listener's.
    socket: std::net::TcpStream,
    peer: Peer,
    config: Arc<Config>,
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Listener {
    /// Like [`Listener::bind`](crate::Listener::bind). Of the settings, those of TLS, the handshake
    /// timeout and the traffic class apply.
    pub async fn bind(address: &Address, config: Config) -> Result<Self, Error> {
        config.validate_for(Side::Passive)?;
        let config = Arc::new(config);
        let listen = |address: Address| {
            let bound = fabric::socket(&address).and_then(|local| tcp::bind(local, &config));
            std::future::ready(bound.map(|(local, socket)| Self {
                socket,
                address: address.at(local),
                config: config.clone(),
                paused_until: None,
            }))
        };
        listen_on_first(address, listen).await
    }

    /// The address listened on, with the port that was picked.
    pub fn local_address(&self) -> &Address {
        &self.address
    }

    /// Waits for a client. Cancelling it loses none.
    pub async fn accept(&mut self) -> Incoming {
        loop {
            if let Some(time) = self.paused_until {
                sleep_until(time).await;
                self.paused_until = None;
            }
            match self.socket.accept().await {
                // It fails only if the client has already gone.
                Ok((socket, _)) => match self.examine(socket) {
                    Ok(incoming) => return incoming,
                    Err(error) => tracing::debug!(%error, "a client left at once"),
                },
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a TCP connection");
                    self.paused_until = Some(Instant::now() + tcp::ACCEPT_PAUSE);
                }
            }
        }
    }

    fn examine(&self, socket: TcpStream) -> io::Result<Incoming> {
        socket.set_nodelay(true)?;
        let [remote, local] = tcp::ends(&socket)?;
        let peer = Peer {
            address: self.address.at(remote),
            socket: remote,
            local,
            device: "tcp".into(),
            chain: None,
        };
        let (socket, config) = (socket.into_std()?, self.config.clone());
        Ok(Incoming {
            socket,
            peer,
            config,
        })
    }
}

impl Incoming {
    /// Who is asking.
    pub fn peer(&self) -> &Peer {
        &self.peer
    }

    /// The interval and the timeout of [`Config::keepalive`], for HTTP/2's own pings.
    pub fn keepalive(&self) -> Option<(Duration, Duration)> {
        self.config.keepalive
    }

    /// Waits, within the handshake timeout, for TLS and for the client to begin HTTP/2. The stream
    /// starts at the client's first byte, and the peer has its certificates.
    pub async fn accept(self) -> Result<(impl AsyncRead + AsyncWrite + Send + Unpin, Peer), Error> {
        let Self {
            socket,
            mut peer,
            config,
        } = self;
        let handshake = async {
            let socket = TcpStream::from_std(socket)
                .map_err(|error| Error::io("watch the socket", &error))?;
            let mut stream: Box<dyn Socket> = match &config.tls_server {
                None => Box::new(socket),
                Some(tls) => {
                    let (stream, chain) = tls.accept_http2(socket).await?;
                    peer.chain = Some(chain);
                    Box::new(stream)
                }
            };
            let mut first = [0; PREFACE.len()];
            let read = stream.read_exact(&mut first).await;
            read.map_err(|error| Error::io("the client sent no HTTP/2 preface", &error))?;
            if first != *PREFACE {
                let text = "the client speaks another protocol than HTTP/2, or wants TLS where there is none";
                return Err(Error::new(ErrorKind::Protocol, text));
            }
            let (reader, writer) = io::split(stream);
            Ok((io::join((&PREFACE[..]).chain(reader), writer), peer))
        };
        within(
            config.handshake_timeout,
            "the client did not finish the handshake",
            handshake,
        )
        .await
    }
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Listener").field(&self.address).finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.peer).finish()
    }
}
