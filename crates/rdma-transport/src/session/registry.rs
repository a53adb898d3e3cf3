//! A server's sessions: finding one by its secret, and the limits on those that are suspended.

use std::{
    collections::HashMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::Session;
use crate::{Error, ErrorKind, Peer, sync::lock, wire::Token};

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
pub(crate) struct Entry {
    registry: Arc<Registry>,
    secret: Token,
    /// What it counts for while it is suspended.
    bytes: Option<usize>,
}

impl Sessions {
    /// A suspended session is held for up to `max_time`; zero allows no sessions. One that would
    /// make more than `max_suspended`, or their [kept bytes](Session::kept_bytes) more than
    /// `max_bytes`, ends instead. The parts of transfers do not count towards that.
    pub fn new(max_time: Duration, max_suspended: usize, max_bytes: usize) -> Self {
        Self(Arc::new(Registry {
            max_time,
            max_suspended,
            max_bytes,
            books: Mutex::default(),
        }))
    }

    /// How long it holds a suspended session.
    pub(crate) fn max_time(&self) -> Duration {
        self.0.max_time
    }

    pub(crate) fn register(&self, peer: &Peer) -> Result<(Session, Entry), Error> {
        let mut secret = Token::default();
        getrandom::fill(&mut secret)
            .map_err(|error| Error::new(ErrorKind::Io, format!("cannot draw a secret: {error}")))?;
        let session = Session::new(secret, peer);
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

    pub(crate) fn find(&self, secret: &Token) -> Option<Session> {
        lock(&self.0.books).by_secret.get(secret).cloned()
    }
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
