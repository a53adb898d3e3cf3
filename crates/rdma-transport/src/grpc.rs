//! The sockets of `grpc://`: TCP, with TLS if the settings have it, for an HTTP/2 server to run on.
//!
//! Many gRPC clients do no I/O while their program computes. So by default only their kernel has to answer,
//! through TCP's keepalive, and HTTP/2's pings are used only if [`Config::keepalive`] was set.

use std::{fmt, future::poll_fn, io::Cursor, sync::Arc, time::Duration};

use socket2::{SockRef, TcpKeepalive};
use tokio::{
    io::{self, AsyncRead, AsyncReadExt, AsyncWrite},
    net::{TcpListener, TcpStream},
    time::{Instant, sleep_until},
};

use crate::{
    Address, Config, Error, ErrorKind, Peer,
    fabric::{self, tcp},
    setup::{listen_on_all, poll_in_turn, within},
    wire::Side,
};

/// What every HTTP/2 client sends first, before a SETTINGS frame.
const PREFACE: &[u8; 24] = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n";
const SETTINGS: u8 = 4;
/// That of gRPC's own servers.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(120);
const TCP_KEEPALIVE: TcpKeepalive = TcpKeepalive::new()
    .with_time(Duration::from_secs(60))
    .with_interval(Duration::from_secs(10));

/// Listens on one address, or on those of one name. Dropping it frees them and leaves its connections open.
pub struct Listener {
    sockets: Vec<(Address, TcpListener)>,
    turn: usize,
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

/// A client that has begun HTTP/2.
#[derive(Debug)]
pub struct Accepted<S> {
    /// It starts at the client's first byte.
    pub stream: S,
    /// With its certificates.
    pub peer: Peer,
    /// The identifiers and values of its first SETTINGS frame.
    pub settings: Vec<(u16, u32)>,
}

trait Socket: AsyncRead + AsyncWrite + Send + Unpin {}

impl<T: AsyncRead + AsyncWrite + Send + Unpin> Socket for T {}

impl Listener {
    /// Like [`Listener::bind`](crate::Listener::bind). Of the settings, those of TLS, keepalive, the
    /// handshake timeout and the traffic class apply.
    pub async fn bind(address: &Address, mut config: Config) -> Result<Self, Error> {
        config.validate_for(Side::Passive)?;
        if !config.has_own_handshake_timeout {
            config.handshake_timeout = HANDSHAKE_TIMEOUT;
        }
        let listen = |address: Address| {
            std::future::ready(fabric::socket(&address).and_then(|it| tcp::bind(it, &config)))
        };
        Ok(Self {
            sockets: listen_on_all(address, &address.lookup().await?, listen).await?,
            turn: 0,
            config: Arc::new(config),
            paused_until: None,
        })
    }

    /// The same, with no TLS whatever the settings say.
    pub async fn bind_in_the_clear(address: &Address, mut config: Config) -> Result<Self, Error> {
        (config.tls_server, config.tls_client) = (None, None);
        Self::bind(address, config).await
    }

    /// The addresses listened on, with the port that was picked. There is at least one.
    pub fn local_addresses(&self) -> impl Iterator<Item = &Address> {
        self.sockets.iter().map(|(address, _)| address)
    }

    /// Waits for a client. Cancelling it loses none.
    pub async fn accept(&mut self) -> Incoming {
        loop {
            if let Some(time) = self.paused_until {
                sleep_until(time).await;
                self.paused_until = None;
            }
            let (sockets, turn) = (&mut self.sockets, &mut self.turn);
            match poll_fn(|cx| poll_in_turn(sockets, turn, |it| it.1.poll_accept(cx))).await {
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
        if self.config.keepalive.is_some() {
            SockRef::from(&socket).set_tcp_keepalive(&TCP_KEEPALIVE)?;
        }
        let [remote, local] = tcp::ends(&socket)?;
        let peer = Peer {
            address: self.sockets[0].0.at(remote),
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

    /// The interval and the timeout for HTTP/2's pings, if [`Config::keepalive`] was set.
    pub fn keepalive(&self) -> Option<(Duration, Duration)> {
        (self.config.keepalive).filter(|_| self.config.has_own_keepalive)
    }

    /// Waits, within the handshake timeout, for TLS and for the client to begin HTTP/2.
    pub async fn accept(
        self,
    ) -> Result<Accepted<impl AsyncRead + AsyncWrite + Send + Unpin>, Error> {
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
            let (start, settings) = read_start(&mut stream).await?;
            let (reader, writer) = io::split(stream);
            Ok(Accepted {
                stream: io::join(Cursor::new(start).chain(reader), writer),
                peer,
                settings,
            })
        };
        within(
            config.handshake_timeout,
            "the client did not finish the handshake",
            handshake,
        )
        .await
    }
}

/// The bytes of the preface and the first frame, and the settings in that. h2 does not tell of them.
async fn read_start(stream: &mut Box<dyn Socket>) -> Result<(Vec<u8>, Vec<(u16, u32)>), Error> {
    let mut read = async |len| {
        let mut bytes = vec![0; len];
        let read = stream.read_exact(&mut bytes).await;
        read.map_err(|error| Error::io("the client sent no HTTP/2 preface", &error))?;
        Ok::<_, Error>(bytes)
    };
    if read(PREFACE.len()).await? != PREFACE {
        let text =
            "the client speaks another protocol than HTTP/2, or wants TLS where there is none";
        return Err(Error::new(ErrorKind::Protocol, text));
    }
    let header = read(9).await?;
    let [0, high, low, SETTINGS, ..] = header[..] else {
        return Err(Error::protocol("HTTP/2 did not begin with its settings"));
    };
    let payload = read(u16::from_be_bytes([high, low]).into()).await?;
    let setting =
        |&[a, b, value @ ..]: &[u8; 6]| (u16::from_be_bytes([a, b]), u32::from_be_bytes(value));
    let settings = payload.as_chunks().0.iter().map(setting).collect();
    Ok(([&PREFACE[..], &header, &payload].concat(), settings))
}

impl fmt::Debug for Listener {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.local_addresses()).finish()
    }
}

impl fmt::Debug for Incoming {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Incoming").field(&self.peer).finish()
    }
}
