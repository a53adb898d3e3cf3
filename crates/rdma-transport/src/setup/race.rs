//! Trying a server's addresses side by side.

use std::{pin::pin, time::Duration};

use futures::{
    StreamExt,
    future::{Either, select},
    stream::FuturesUnordered,
};
use tokio::time::sleep;

use crate::{Address, Error, ErrorKind, RejectReason};

/// Makes an `attempt` on each address, and gives the outcome of the first that succeeds.
///
/// The next attempt begins when one fails, or when the last has had its `head_start`, so one that hangs holds up
/// no other. If all fail, the error has the text of each.
pub async fn first_to_connect<T, F: Future<Output = Result<T, Error>>>(
    addresses: Vec<Address>,
    head_start: Duration,
    attempt: impl FnMut(Address) -> F,
) -> Result<T, Error> {
    let (mut waiting, mut running) = (addresses.into_iter().map(attempt), FuturesUnordered::new());
    let mut failure = None;
    loop {
        running.extend(waiting.next());
        let ended = match waiting.len() {
            0 => running.next().await,
            _ => match select(running.next(), pin!(sleep(head_start))).await {
                Either::Left((ended, _)) => ended,
                Either::Right(_) => continue,
            },
        };
        match ended {
            Some(Ok(outcome)) => return Ok(outcome),
            Some(Err(error)) => failure = Some(both(failure, error)),
            None => {
                let none = || Error::new(ErrorKind::Unreachable, "the name has no address");
                return Err(failure.unwrap_or_else(none));
            }
        }
    }
}

fn both(earlier: Option<Error>, error: Error) -> Error {
    let Some(earlier) = earlier else {
        return error;
    };
    // An address that refuses TLS says more than one where nothing listens.
    let kind = match error.kind() {
        telling @ (ErrorKind::Tls | ErrorKind::Rejected(RejectReason::TlsRequired)) => telling,
        _ => earlier.kind(),
    };
    Error::new(kind, format!("{earlier}; {error}"))
}
