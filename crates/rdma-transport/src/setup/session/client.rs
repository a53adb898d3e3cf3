//! A client's part: asking for a session, and bringing it new connections.

use std::time::Duration;

use tokio::sync::oneshot;

use super::{agree_on_frames, begin, hear, largest_frame, say};
use crate::{
    Address, Connector, Error, ErrorKind,
    config::{TIMES, check_range},
    link::Link,
    session::{Session, Successor},
    setup::{connector::Purpose, within},
    wire::{
        packet::out_of_turn,
        session::{SessionFrame, Terms},
    },
};

impl Session {
    /// Like [`Connector::connect_resolved`], and asks for a session that may be suspended for up to
    /// `keep` at a time: 10 ms to 24 h. If the server allows none, the link is an ordinary one.
    pub async fn connect(
        connector: &Connector,
        lookup: impl Future<Output = Result<Vec<Address>, Error>> + Send + 'static,
        keep: Duration,
    ) -> Result<Link, Error> {
        check_range("the time to resume in", keep, TIMES)?;
        let config = connector.config();
        let (mut link, is_allowed) = connector.dial(lookup, Purpose::Begin).await?;
        if !is_allowed {
            tracing::warn!(parent: link.span(), "the server allows no resumption");
            return Ok(link);
        }
        // The server may learn of a loss sooner than this side does.
        let notice = config
            .keepalive
            .map(|(interval, timeout)| interval + timeout);
        let asked = Terms {
            max_frame: largest_frame(&link, config),
            hold: keep + notice.unwrap_or_default(),
        };
        let (terms, secret) = match ask(&mut link, SessionFrame::Begin(asked), connector).await? {
            SessionFrame::Begun(terms, secret) => (terms, secret),
            other => return Err(out_of_turn(other.kind())),
        };
        if terms.hold.as_millis() < keep.as_millis() {
            tracing::warn!(parent: link.span(), "the server holds a suspended session for only {:?}", terms.hold);
        }
        let max_frame = agree_on_frames(terms, &link, config)?;
        let session = Self::new(secret, link.peer());
        begin(&mut link, session, max_frame, keep, None, config);
        Ok(link)
    }

    /// On a client: connects to a numeric `address`, proves the path, and moves the session there.
    /// It returns when the session is active on the new connection.
    ///
    /// A session that is active can be moved too. Attempts may run side by side, and be dropped. One
    /// fails with [`SessionUnknown`](ErrorKind::SessionUnknown) if that server does not have the
    /// session. `connector` must have the slot size that the session began with.
    ///
    /// With TLS, the server must prove the name that it proved at first, whatever `address` is, and
    /// this side's certificate must have the subject and the names that it had then.
    pub async fn resume(&self, connector: &Connector, address: &Address) -> Result<(), Error> {
        let outcome = self.try_to_resume(connector, address).await;
        outcome.inspect_err(|error| self.on_failed_attempt(error))
    }

    async fn try_to_resume(&self, connector: &Connector, address: &Address) -> Result<(), Error> {
        let unknown = || {
            let mut text = format!(
                "{address} does not have the session: it has restarted, has given the session up, or is another server"
            );
            if connector.config().has_tls() {
                text += "; or this side's certificate has another subject or other names";
            }
            Error::new(ErrorKind::SessionUnknown, text)
        };
        let known = self.peer();
        if known.is_encrypted() != connector.config().has_tls() {
            let text = "a session cannot move between TLS and clear text";
            return Err(Error::new(ErrorKind::InvalidInput, text));
        }
        let named = address.clone().found_for(&known.address);
        let lookup = std::future::ready(Ok(vec![named]));
        let (mut link, true) = connector.dial(lookup, Purpose::Join).await? else {
            return Err(unknown());
        };
        let join = self.begin_join().await;
        let (attempt, secret) = (*join.attempt, self.secret());
        let count = match ask(&mut link, SessionFrame::Join { attempt, secret }, connector).await? {
            SessionFrame::Resume(count) => Some(count),
            SessionFrame::Unknown => return Err(unknown()),
            other => return Err(out_of_turn(other.kind())),
        };
        let (sender, outcome) = oneshot::channel();
        let successor = Successor {
            link: Box::new(link),
            attempt,
            count,
            outcome: Some(sender),
        };
        drop(self.hand_over(Box::new(successor)));
        let ended = |_| Error::new(ErrorKind::Closed, "the session has ended");
        outcome.await.map_err(ended)?
    }
}

async fn ask(
    link: &mut Link,
    question: SessionFrame,
    connector: &Connector,
) -> Result<SessionFrame, Error> {
    let exchange = async {
        say(link, question).await?;
        hear(link).await
    };
    let complaint = "the server did not answer about the session";
    within(connector.config().handshake_timeout, complaint, exchange).await
}
