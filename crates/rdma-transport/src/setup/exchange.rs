//! Single frames that pass between the greetings and a link's first use.

use std::{
    future::poll_fn,
    task::{Poll, ready},
    time::Duration,
};

use bytes::Bytes;

use super::within;
use crate::{
    Error, ErrorKind,
    link::Link,
    wire::{packet::kind, session::out_of_turn},
};

/// How long a peer that is turned away gets to hear of it.
pub(crate) const FAREWELL: Duration = Duration::from_secs(1);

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
    drive(link, |link| {
        loop {
            match link.next_of_any_kind()? {
                Some((kind, _)) if !wanted(kind) && kind < kind::FIRST_OPTIONAL => {
                    return Err(out_of_turn(kind));
                }
                Some((kind, _)) if !wanted(kind) => {}
                found => return Ok(found),
            }
        }
    })
    .await
}

pub(super) async fn send_probe(link: &mut Link) -> Result<(), Error> {
    let filler = vec![0; link.max_frame_size()];
    send(link, kind::PROBE, &filler).await
}

/// Sends a full-size packet, and waits for the server's if it has promised one.
///
/// The CM's packets and the greetings are small, so they pass a path that loses all others. The
/// card's acknowledgement proves ours, which therefore works with any server.
pub(super) async fn prove_path(
    link: &mut Link,
    is_answered: bool,
    limit: Duration,
) -> Result<(), Error> {
    let size = link.max_frame_size();
    let proof = async {
        if is_answered {
            receive(link, |kind| kind == kind::PROBE).await?;
        }
        send_probe(link).await?;
        drive(link, |link| Ok(link.has_delivered_slots().then_some(()))).await
    };
    let outcome = within(limit, "it never arrived", proof).await;
    outcome.map_err(|error| match error.kind() {
        ErrorKind::TimedOut | ErrorKind::PeerDead | ErrorKind::Disconnected => {
            let text = format!(
                "small packets get through, but one of {size} B did not; most likely the MTUs of \
                 the two hosts, or of a switch between them, differ ({error})"
            );
            Error::new(ErrorKind::LargePacketsLost, text)
        }
        _ => error,
    })
}
