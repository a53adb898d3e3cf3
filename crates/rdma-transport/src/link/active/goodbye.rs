//! Closing a connection so that the peer learns why.

use std::{
    sync::Mutex,
    task::Poll,
    time::{Duration, Instant},
};

use super::ActiveLink;
use crate::{
    Error, ErrorKind,
    fabric::Completion,
    packet::recv::Inbox,
    sync::lock,
    wire::packet::{self, Header},
};

/// How long a thread waits for a card to send a last packet. It leaves time to send a lost one again.
const LAST_WAIT: Duration = Duration::from_millis(250);

/// When that wait was last in vain. A process with a thousand links to a dead host must still end promptly.
static LAST_MISS: Mutex<Option<Instant>> = Mutex::new(None);

impl ActiveLink {
    /// Sends the last packet if there is room for it now. It needs no runtime.
    pub(in crate::link) fn hang_up(&mut self, reason: &str) -> Result<(), Error> {
        self.queue.endpoint.look_afresh();
        match self.outbox.seal_close(reason) {
            true => self.outbox.post(&mut *self.queue.endpoint),
            false => Ok(()),
        }
    }

    /// Blocks until the last packet has left, since a card would drop it with its queue pair.
    pub(in crate::link) fn linger(&mut self) {
        let last_miss = *lock(&LAST_MISS);
        if last_miss.is_none_or(|at| at.elapsed() > 4 * LAST_WAIT)
            && !self.queue.endpoint.wait_for_sends(LAST_WAIT)
        {
            *lock(&LAST_MISS) = Some(Instant::now());
        }
    }

    /// Sends the last packet, and waits for the peer to hang up, which shows that it arrived.
    pub(in crate::link) async fn say_goodbye(&mut self, reason: &str) -> Result<(), Error> {
        self.keepalive = None;
        let mut unread = Inbox::default();
        let mut said = false;
        let error = std::future::poll_fn(|cx| -> Poll<Result<(), Error>> {
            loop {
                // The goodbye goes first: a peer that broke the protocol may do so again.
                if !said {
                    said = self.outbox.seal_close(reason);
                    match said {
                        true => self.outbox.post(&mut *self.queue.endpoint)?,
                        false => self.outbox.flush(&mut *self.queue.endpoint)?,
                    }
                    if self.outbox.poll_slot(cx).is_ready() {
                        continue;
                    }
                }
                if let Poll::Ready(error) = self.queue.poll_ended(cx) {
                    return Poll::Ready(Err(error));
                }
                std::task::ready!(self.queue.poll_completions(cx))?;
                // A record cannot be judged by its first bytes, and none may be left out.
                if said && self.outbox.tls.is_none() {
                    self.queue.completions.retain(is_close);
                }
                self.handle_completions(&mut unread)?;
                self.post_receives()?;
                for _ in unread.runs.drain(..).filter(|run| run.has_credit) {
                    self.outbox.credits.release();
                }
            }
        })
        .await;
        if said && self.reactor.has_stopped() {
            self.linger();
        }
        error.or_else(|error| match error.kind() {
            ErrorKind::Closed => Ok(()),
            ErrorKind::Disconnected if said => Ok(()),
            _ => Err(error),
        })
    }
}

fn is_close(completion: &Completion) -> bool {
    let Completion::Received { slot, len } = completion else {
        return false;
    };
    Header::decode(&slot.buffer[..*len]).is_ok_and(|(header, _)| header.flags & packet::CLOSE != 0)
}
