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

/// How long a thread waits for a card to send a last packet.
const LAST_WAIT: Duration = Duration::from_millis(50);

/// When that wait was last in vain. A process with a thousand links to a dead host must still end promptly.
static LAST_MISS: Mutex<Option<Instant>> = Mutex::new(None);

impl ActiveLink {
    /// Sends the last packet if there is room for it now. It needs no runtime. A card would drop the packet
    /// with its queue pair, so with `waits` this blocks until it has left.
    pub(in crate::link) fn hang_up(&mut self, reason: &str, waits: bool) -> Result<(), Error> {
        self.queue.endpoint.look_afresh();
        if !self.outbox.seal_close(reason) {
            return Ok(());
        }
        self.outbox.post(&mut *self.queue.endpoint)?;
        let (began, last_miss) = (Instant::now(), *lock(&LAST_MISS));
        let waits = waits && last_miss.is_none_or(|at| at.elapsed() > 20 * LAST_WAIT);
        while waits && !self.outbox.has_delivered_slots() {
            if began.elapsed() > LAST_WAIT {
                *lock(&LAST_MISS) = Some(Instant::now());
                break;
            }
            std::thread::yield_now();
            self.queue.reap()?;
            for completion in self.queue.completions.drain(..) {
                if let Completion::Sent(payload) = completion {
                    self.outbox.on_sent(payload);
                }
            }
        }
        Ok(())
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
