//! A server's sessions: finding one by its secret, and the limits on those that are suspended.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{Session, Successor, handshake};
use crate::{
    Error, ErrorKind, Incoming,
    link::Link,
    setup::exchange,
    sync::lock,
    wire::{
        Token,
        session::{SessionFrame, Terms, out_of_turn},
    },
};

/// The sessions of a server, over all its listeners. Clones share them.
#[derive(Clone)]
pub struct Sessions(Arc<Registry>);

struct Registry {
    max_time: Duration,
    max_suspended: usize,
    max_bytes: usize,
    books: Mutex<Books>,
}

#[derive(Default)]
struct Books {
    by_secret: HashMap<Token, Session>,
    suspended: usize,
    bytes: usize,
}

/// A session's place in the registry, until it is dropped.
pub(super) struct Entry {
    registry: Arc<Registry>,
    secret: Token,
    /// What it counts for while it is suspended.
    bytes: Option<usize>,
}

impl Sessions {
    /// A suspended session is held for up to `max_time`; zero allows no sessions. One that would
    /// make more than `max_suspended`, or their [kept bytes](Session::kept_bytes) more than
    /// `max_bytes`, ends instead.
    pub fn new(max_time: Duration, max_suspended: usize, max_bytes: usize) -> Self {
        Self(Arc::new(Registry {
            max_time,
            max_suspended,
            max_bytes,
            books: Mutex::default(),
        }))
    }

    /// Like [`Incoming::accept`], but the link has a session if the client asks for one.
    ///
    /// It gives `None` if the client has resumed an earlier session, whose link has taken the
    /// connection over.
    pub async fn accept(&self, incoming: Incoming) -> Result<Option<Link>, Error> {
        let (is_resuming, config) = (incoming.is_resuming(), incoming.config().clone());
        let allows = !self.0.max_time.is_zero();
        let then = async |mut link: Link, wants_session: bool| {
            let frame = match (wants_session, is_resuming) {
                (false, false) => return Ok(Some(link)),
                (false, true) => return Err(turn_away(link).await),
                (true, _) => handshake::hear(&mut link).await?,
            };
            match frame {
                SessionFrame::Begin(asked) if !is_resuming => {
                    let terms = Terms {
                        max_frame: handshake::agree_on_frames(asked, &link, &config)?,
                        hold: asked.hold.min(self.0.max_time),
                    };
                    let (session, entry) = self.register(&link)?;
                    handshake::say(&mut link, SessionFrame::Begun(terms, entry.secret)).await?;
                    handshake::begin(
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
                            handshake::say(&mut link, SessionFrame::Unknown).await?;
                            Err(turn_away(*link).await)
                        }
                    }
                }
                _ => Err(out_of_turn(frame.kind())),
            }
        };
        incoming.accept_then(allows, then).await
    }

    fn register(&self, link: &Link) -> Result<(Session, Entry), Error> {
        let mut secret = Token::default();
        getrandom::fill(&mut secret)
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot draw a secret: {error}")))?;
        let session = Session::new(secret, link);
        lock(&self.0.books)
            .by_secret
            .insert(secret, session.clone());
        let (registry, bytes) = (self.0.clone(), None);
        Ok((
            session,
            Entry {
                registry,
                secret,
                bytes,
            },
        ))
    }

    /// Gives the link back, with the session untouched, unless the secret and the attempt are good,
    /// and the client is who the link's owner takes it for.
    fn join(&self, link: Link, attempt: u64, secret: &Token) -> Result<(), Box<Link>> {
        let Some(session) = lock(&self.0.books).by_secret.get(secret).cloned() else {
            return Err(Box::new(link));
        };
        if session.peer().chain != link.peer().chain {
            tracing::warn!(parent: link.span(), "a client knew a session's secret, but showed another certificate");
            return Err(Box::new(link));
        }
        let (counts, outcome) = (None, None);
        let successor = Successor {
            link,
            attempt,
            counts,
            outcome,
        };
        session
            .hand_over(Box::new(successor))
            .map_err(|refused| Box::new(refused.link))
    }
}

/// Waits for the client to have heard what it was told.
async fn turn_away(mut link: Link) -> Error {
    let _ = link.close("", exchange::FAREWELL).await;
    let text = "the client asked to resume a session that this server does not have";
    Error::new(ErrorKind::SessionUnknown, text)
}

impl Entry {
    /// An error says which limit stands in the way.
    pub(super) fn suspend(&mut self, bytes: usize) -> Result<(), String> {
        // It is counted already if the connection that was to resume it has failed too.
        self.resume();
        let Registry {
            max_suspended,
            max_bytes,
            ..
        } = *self.registry;
        let mut books = lock(&self.registry.books);
        if books.suspended >= max_suspended {
            return Err(format!(
                "the server holds no more than {max_suspended} suspended sessions"
            ));
        } else if books.bytes + bytes > max_bytes {
            return Err(format!(
                "the server holds no more than {max_bytes} B for suspended sessions"
            ));
        }
        (books.suspended, books.bytes) = (books.suspended + 1, books.bytes + bytes);
        self.bytes = Some(bytes);
        Ok(())
    }

    pub(super) fn resume(&mut self) {
        if let Some(bytes) = self.bytes.take() {
            let mut books = lock(&self.registry.books);
            (books.suspended, books.bytes) = (books.suspended - 1, books.bytes - bytes);
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        self.resume();
        lock(&self.registry.books).by_secret.remove(&self.secret);
    }
}

impl fmt::Debug for Sessions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sessions").finish_non_exhaustive()
    }
}
