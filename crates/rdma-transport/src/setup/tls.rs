//! The TLS handshake, in frames on a new link, ahead of the greetings.
//!
//! A client's part of TLS 1.3 is over before the server has seen its certificate. So the server ends
//! with an empty frame, or else with an alert, and a refusal reaches the client with its reason.

use bytes::Bytes;
use rustls::{ClientConnection, Connection, ServerConnection};
use tokio::time::timeout;

use super::exchange::{self, NUDGE};
use crate::{
    Error,
    link::Link,
    tls::{
        Client, Records, Server,
        errors::{failed, refused},
        sides::{check_version, process, server_name},
        workers::{Stage, Workers},
    },
    wire::packet::kind,
};

/// Packets of this much pass a path that loses large ones, so that the proof of the path names that fault.
const LARGEST_FRAME: usize = 960;

impl Client {
    pub(crate) async fn handshake(&self, link: &mut Link) -> Result<(), Error> {
        let (config, address) = (self.config.clone(), link.peer().address());
        let name = self
            .name
            .clone()
            .map_or_else(|| server_name(address.name()), Ok)?;
        let begin = self.workers.run(address.scheme(), Stage::New, || {
            ClientConnection::new(config, name)
        });
        let mut connection = Connection::from(begin.await?.map_err(failed)?);
        loop {
            send(link, &mut connection).await;
            let bytes = loop {
                match timeout(NUDGE, receive(link)).await {
                    Ok(bytes) => break bytes?,
                    Err(_) => link.ping(),
                }
            };
            if bytes.is_empty() && !connection.is_handshaking() {
                check_version(&connection)?;
                return link.begin_tls(Records::new(connection));
            }
            connection = take_in(link, connection, bytes, &self.workers, Stage::Begun).await?;
        }
    }
}

impl Server {
    pub(crate) async fn handshake(&self, link: &mut Link) -> Result<(), Error> {
        let mut connection =
            Connection::from(ServerConnection::new(self.config.clone()).map_err(failed)?);
        let mut bytes = exchange::receive_first(link, |kind| kind == kind::TLS).await?;
        let mut stage = Stage::New;
        loop {
            connection = take_in(link, connection, bytes, &self.workers, stage).await?;
            if connection.wants_write() {
                stage = Stage::Begun;
            }
            send(link, &mut connection).await;
            if !connection.is_handshaking() {
                break;
            }
            bytes = receive(link).await?;
        }
        check_version(&connection)?;
        exchange::send(link, kind::TLS, &[]).await?;
        link.begin_tls(Records::new(connection))
    }
}

async fn receive(link: &mut Link) -> Result<Bytes, Error> {
    Ok(exchange::receive(link, |kind| kind == kind::TLS).await?.1)
}

/// A failure is left for the next `receive`, which first gives any alert that explains it.
async fn send(link: &mut Link, connection: &mut Connection) {
    let mut bytes = Vec::new();
    while connection.wants_write() && connection.write_tls(&mut bytes).is_ok() {}
    for frame in bytes.chunks(LARGEST_FRAME.min(link.max_frame_size())) {
        let _ = exchange::send(link, kind::TLS, frame).await;
    }
}

/// On an error, it tells the peer before it returns.
async fn take_in(
    link: &mut Link,
    mut connection: Connection,
    bytes: Bytes,
    workers: &Workers,
    stage: Stage,
) -> Result<Connection, Error> {
    let step = move || {
        let outcome = process(&mut connection, &bytes);
        (connection, outcome)
    };
    let (mut connection, outcome) = workers
        .run(link.peer().address().scheme(), stage, step)
        .await?;
    let Err(error) = outcome else {
        return Ok(connection);
    };
    if connection.wants_write() {
        let farewell = async {
            send(link, &mut connection).await;
            link.close("", exchange::FAREWELL).await
        };
        let _ = timeout(exchange::FAREWELL, farewell).await;
    }
    Err(match connection {
        Connection::Client(_) => refused("the server", &error),
        Connection::Server(_) => refused("the client", &error),
    })
}
