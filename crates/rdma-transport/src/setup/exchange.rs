//! The greetings, and other single frames that pass before a link's first use.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use tokio::time::sleep;

use super::within;
use crate::{
    Error, ErrorKind,
    link::Link,
    wire::{
        Side,
        greeting::Greeting,
        packet::{kind, out_of_turn},
    },
};

/// How long a peer that is turned away gets to hear of it.
pub(crate) const FAREWELL: Duration = Duration::from_secs(1);

/// siw answers a connect before it starts to read the socket, and overlooks a HELLO that arrives in
/// between until more data follows. So a client that has no answer after this long sends a ping.
pub(crate) const NUDGE: Duration = Duration::from_millis(500);

/// Exchanges HELLO and SETTINGS. The active side speaks first, as iWARP requires. The passive side
/// allows a session in its `own` only if one was asked for.
pub(super) async fn greet(
    link: &mut Link,
    side: Side,
    own: &mut Greeting,
) -> Result<Greeting, Error> {
    let (own_kind, expected) = match side {
        Side::Active => (kind::HELLO, kind::SETTINGS),
        Side::Passive => (kind::SETTINGS, kind::HELLO),
    };
    let mut sent = false;
    let mut heard = None;
    let mut nudge = pin!(sleep(NUDGE));
    poll_fn(|cx| {
        loop {
            link.receive(cx);
            while side == Side::Active && nudge.as_mut().poll(cx).is_ready() {
                nudge.set(sleep(NUDGE));
                link.ping();
            }
            while heard.is_none()
                && let Some((kind, content)) = link.next_of_any_kind()?
            {
                if kind == expected {
                    let theirs = heard.insert(Greeting::decode(&content)?);
                    if side == Side::Passive {
                        own.resume &= theirs.resume;
                    }
                } else if kind < kind::FIRST_OPTIONAL {
                    return Poll::Ready(Err(Error::protocol("it did not begin with a greeting")));
                }
            }
            if side == Side::Active || heard.is_some() {
                sent = sent || link.write(own_kind, &own.encode());
            }
            // A client that has spent its credits on nudges during a TLS handshake needs them back.
            if side == Side::Active || heard.is_some() || link.peer().is_encrypted() {
                link.flush();
            }
            if sent && let Some(greeting) = heard.take() {
                link.greeting = greeting.application.clone();
                return Poll::Ready(Ok(greeting));
            }
            if heard.is_some()
                && let Some(error) = link.failure()
            {
                return Poll::Ready(Err(error.clone()));
            }
            ready!(link.poll_wait(cx));
        }
    })
    .await
}

/// Drives `link` until `step` gives something.
async fn drive<T>(
    link: &mut Link,
    mut step: impl FnMut(&mut Link) -> Result<Option<T>, Error>,
) -> Result<T, Error> {
    poll_fn(|cx| {
        loop {
            link.receive(cx);
            // Looked at first, so that `step` has seen every frame that came before the failure.
            let failure = link.failure().cloned();
            let found = step(link)?;
            link.flush();
            if let Some(outcome) = found.map(Ok).or(failure.map(Err)) {
                return Poll::Ready(outcome);
            }
            ready!(link.poll_wait(cx));
        }
    })
    .await
}

pub(crate) async fn send(link: &mut Link, kind: u8, content: &[u8]) -> Result<(), Error> {
    drive(link, |link| Ok(link.write(kind, content).then_some(()))).await
}

/// The next frame of a `wanted` kind. Only optional ones may come before it.
pub(crate) async fn receive(link: &mut Link, wanted: fn(u8) -> bool) -> Result<(u8, Bytes), Error> {
    drive(link, |link| next_wanted(link, wanted)).await
}

/// The same for a passive side that has yet to hear anything, and so may not send even a ping.
#[cfg(feature = "tls")]
pub(crate) async fn receive_first(link: &mut Link, wanted: fn(u8) -> bool) -> Result<Bytes, Error> {
    poll_fn(|cx| {
        loop {
            link.receive(cx);
            if let Some((_, content)) = next_wanted(link, wanted)? {
                return Poll::Ready(Ok(content));
            }
            ready!(link.poll_wait(cx));
        }
    })
    .await
}

fn next_wanted(link: &mut Link, wanted: fn(u8) -> bool) -> Result<Option<(u8, Bytes)>, Error> {
    loop {
        match link.next_of_any_kind()? {
            Some((kind, _)) if !wanted(kind) && kind < kind::FIRST_OPTIONAL => {
                return Err(out_of_turn(kind));
            }
            Some((kind, _)) if !wanted(kind) => {}
            found => return Ok(found),
        }
    }
}

pub(super) async fn send_probe(link: &mut Link) -> Result<(), Error> {
    let filler = vec![0; link.max_frame_size()];
    send(link, kind::PROBE, &filler).await
}

/// Waits for the full-size packet that HELLO asked for, and sends one.
///
/// The CM's packets and the greetings are small, so they pass a path that loses all others. The
/// card's acknowledgement proves ours, so the server does not answer it.
pub(super) async fn prove_path(link: &mut Link, limit: Duration) -> Result<(), Error> {
    let size = link.max_frame_size();
    let proof = async {
        receive(link, |kind| kind == kind::PROBE).await?;
        send_probe(link).await?;
        drive(link, |link| Ok(link.has_delivered_slots().then_some(()))).await
    };
    let outcome = within(limit, "it never arrived", proof).await;
    outcome.map_err(|error| blame_mtu(error, size))
}

/// Explains the end of a new connection's first SEND of full `size`.
pub(super) fn blame_mtu(error: Error, size: usize) -> Error {
    match error.kind() {
        ErrorKind::TimedOut | ErrorKind::PeerDead | ErrorKind::Disconnected => {
            let text = format!(
                "small packets get through, but one of {size} B did not; most likely the MTUs of \
                 the two hosts, or of a switch between them, differ ({error})"
            );
            Error::new(ErrorKind::LargePacketsLost, text)
        }
        _ => error,
    }
}
