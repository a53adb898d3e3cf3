//! How a link ends: by a failure, which its session may survive, or by a close.

use std::time::Duration;

use super::Link;
use crate::{Error, ErrorKind, packet::recv::Inbox};

/// No orderly close, since neither side may take what has arrived for all that was committed.
const CUT_SHORT: &str = "it was closed before its session had been resumed in full";

impl Link {
    /// Fails the link and discards what is unread, which can no longer be trusted.
    #[cold]
    pub(super) fn abort(&mut self, error: Error) {
        self.inbox = Inbox::default();
        self.failure = Some(error);
    }

    #[cold]
    pub(super) fn fail(&mut self, error: Error) {
        self.lose_connection(error, false);
    }

    /// Suspends the link if its session allows that, and otherwise fails it.
    #[cold]
    pub(super) fn lose_connection(&mut self, mut error: Error, has_successor: bool) {
        if let Some(mut active) = self.active.take() {
            if !matches!(error.kind(), ErrorKind::Protocol | ErrorKind::Closed) {
                error = active.salvage(&mut self.inbox).err().unwrap_or(error);
            }
            self.transfers.detach();
            if let Some(session) = self
                .session
                .as_mut()
                .filter(|_| !active.inbound.heard_close)
            {
                session.unnoticed += active.suspect_silence();
                match session.suspend(error, has_successor, self.transfers.pieces()) {
                    // These would follow a RESUME that is now never read.
                    Ok(()) if session.stream.awaits_resume() => {
                        return self.inbox = Inbox::default();
                    }
                    Ok(()) => return,
                    Err(lasting) => error = lasting,
                }
            }
            // A peer at fault is still there, and can be told why.
            self.active = (error.kind() == ErrorKind::Protocol).then_some(active);
        }
        tracing::debug!(parent: &self.span, %error, "the connection ended");
        self.failure = Some(error);
        self.session.iter_mut().for_each(|session| session.end());
    }

    /// Tells the peer why the connection ends, after the committed frames, and waits for up to
    /// `limit` for it to have heard. An empty `reason` makes it an orderly close.
    pub async fn close(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        if !reason.is_empty() || !self.session.as_ref().is_some_and(|it| it.is_interrupted()) {
            return self.close_connection(reason, limit).await;
        }
        Box::pin(self.close_connection(CUT_SHORT, limit)).await?;
        Err(Error::new(ErrorKind::Disconnected, CUT_SHORT))
    }

    /// Closes where nothing can be awaited, as when the runtime is ending, or finishes a [`close`](Self::close) that was
    /// cancelled. The peer may not hear of it, and then takes it for a broken connection. On a card this blocks for up to 250 ms.
    pub fn hang_up(mut self) {
        self.detach();
        let is_interrupted = self.session.as_ref().is_some_and(|it| it.is_interrupted());
        if let Some(active) = self.working() {
            let _ = active.hang_up(if is_interrupted { CUT_SHORT } else { "" });
        }
        self.active.iter_mut().for_each(|it| it.linger());
    }

    async fn close_connection(&mut self, reason: &str, limit: Duration) -> Result<(), Error> {
        let closed = || Error::new(ErrorKind::Closed, "the connection was closed on this side");
        let failure = self.failure.get_or_insert_with(closed);
        self.transfers.stir().clear();
        self.session.iter_mut().for_each(|session| session.end());
        let Some(active) = &mut self.active else {
            return match failure.kind() {
                ErrorKind::Closed => Ok(()),
                _ => Err(failure.clone()),
            };
        };
        let outcome = tokio::time::timeout(limit, active.say_goodbye(reason)).await;
        self.active = None;
        outcome.unwrap_or_else(|_| {
            let text = format!("the peer did not confirm the close within {limit:?}");
            Err(Error::new(ErrorKind::TimedOut, text))
        })
    }
}
