//! A server's part: beginning a session for a client that asks, and joining its new links to it.

use super::{agree_on_frames, begin, hear, say};
use crate::{
    Error, ErrorKind, Incoming,
    link::Link,
    session::{Sessions, Successor},
    setup::exchange,
    tls::is_same_holder,
    wire::{
        Token,
        packet::out_of_turn,
        session::{SessionFrame, Terms},
    },
};

impl Sessions {
    /// Like [`Incoming::accept`], but the link has a session if the client asks for one.
    ///
    /// It gives `None` if the client has resumed an earlier session, whose link has taken the
    /// connection over.
    pub async fn accept(&self, incoming: Incoming) -> Result<Option<Link>, Error> {
        let (is_resuming, config) = (incoming.is_resuming(), incoming.config().clone());
        let allows = !self.max_time().is_zero();
        let then = async |mut link: Link, wants_session: bool| {
            let frame = match (wants_session, is_resuming) {
                (false, false) => return Ok(Some(link)),
                (false, true) => return Err(turn_away(link).await),
                (true, _) => hear(&mut link).await?,
            };
            match frame {
                SessionFrame::Begin(asked) if !is_resuming => {
                    let terms = Terms {
                        max_frame: agree_on_frames(asked, &link, &config)?,
                        hold: asked.hold.min(self.max_time()),
                    };
                    let (session, entry) = self.register(link.peer())?;
                    say(&mut link, SessionFrame::Begun(terms, session.secret())).await?;
                    begin(
                        &mut link,
                        session,
                        terms.max_frame,
                        terms.hold,
                        Some(entry),
                        &config,
                    );
                    Ok(Some(link))
                }
                SessionFrame::Join { attempt, secret } if is_resuming => {
                    match self.join(link, attempt, &secret) {
                        Ok(()) => Ok(None),
                        Err(mut link) => {
                            say(&mut link, SessionFrame::Unknown).await?;
                            Err(turn_away(*link).await)
                        }
                    }
                }
                _ => Err(out_of_turn(frame.kind())),
            }
        };
        incoming.accept_then(allows, then).await
    }

    /// Gives the link back, with the session untouched, unless the secret and the attempt are good,
    /// and the client is who the link's owner takes it for.
    fn join(&self, link: Link, attempt: u64, secret: &Token) -> Result<(), Box<Link>> {
        let Some(session) = self.find(secret) else {
            return Err(Box::new(link));
        };
        let is_its_client = match (&session.peer().chain, &link.peer().chain) {
            (Some(old), Some(new)) => is_same_holder(old, new),
            (old, new) => old == new,
        };
        if !is_its_client {
            tracing::warn!(parent: link.span(), "a client knew a session's secret, but showed a certificate with another subject or other names");
            return Err(Box::new(link));
        }
        let (count, outcome) = (None, None);
        let successor = Successor {
            link: Box::new(link),
            attempt,
            count,
            outcome,
        };
        session.hand_over(Box::new(successor)).map_err(|refused| {
            refused
                .link
                .downcast()
                .expect("it is the link that was given")
        })
    }
}

/// Waits for the client to have heard what it was told.
async fn turn_away(mut link: Link) -> Error {
    let _ = link.close("", exchange::FAREWELL).await;
    let text = "the client asked to resume a session that this server does not have";
    Error::new(ErrorKind::SessionUnknown, text)
}
