//! What ties a server's request to its call, so that a layer can shorten the call's deadline.
//!
//! Setting a deadline cannot act on the call by itself: a handler may set one to send the request
//! on, and must not cut itself off. So it only leaves a mark. Routing and interceptors enforce a
//! marked deadline, and the tie is cut where the handler takes over.

use std::{fmt, mem, sync::Arc};

use tokio::time::Instant;

use crate::{
    Peer,
    admission::{Account, MethodTag},
    conn::Connection,
    proto::Key,
};

/// The marks are in each variant, where they take no space beside the tag.
#[derive(Clone)]
pub(crate) enum Origin {
    Local(Marks),
    Native(Marks, Arc<Connection>, Key),
    #[cfg(feature = "grpc")]
    Grpc(Marks, Arc<crate::grpc::Caller>),
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Marks {
    deadline_was_set: bool,
    is_detached: bool,
}

impl Origin {
    pub(crate) fn served(connection: Arc<Connection>, call: Key) -> Self {
        Self::Native(Marks::default(), connection, call)
    }

    fn marks(&mut self) -> &mut Marks {
        match self {
            Self::Local(marks) | Self::Native(marks, ..) => marks,
            #[cfg(feature = "grpc")]
            Self::Grpc(marks, _) => marks,
        }
    }

    pub(crate) fn peer(&self) -> Option<&Peer> {
        match self {
            Self::Local(_) => None,
            Self::Native(_, connection, _) => Some(&connection.peer),
            #[cfg(feature = "grpc")]
            Self::Grpc(_, caller) => Some(caller.peer()),
        }
    }

    pub(crate) fn is_served(&self) -> bool {
        !matches!(self, Self::Local(_))
    }

    /// The account that a reply to its call counts against, and how that call is known there.
    pub(crate) fn reply_account(&self) -> Option<(Arc<Account>, Key, MethodTag)> {
        match self {
            Self::Local(_) => None,
            Self::Native(_, connection, call) => Some((
                connection.replies()?.clone(),
                *call,
                connection.method_of(*call),
            )),
            #[cfg(feature = "grpc")]
            Self::Grpc(_, caller) => Some(caller.reply_account()),
        }
    }

    pub(crate) fn mark_deadline(&mut self) {
        self.marks().deadline_was_set = true;
    }

    #[inline]
    pub(crate) fn enforce(&mut self, deadline: Option<Instant>) {
        let marks = self.marks();
        if mem::take(&mut marks.deadline_was_set)
            && !marks.is_detached
            && let Some(deadline) = deadline
        {
            match self {
                Self::Local(_) => {}
                Self::Native(_, connection, call) => {
                    connection.tighten_deadline(*call, deadline.into_std())
                }
                #[cfg(feature = "grpc")]
                Self::Grpc(_, caller) => caller.tighten_deadline(deadline),
            }
        }
    }

    /// Restores the tie of a request that an interceptor may have made anew.
    pub(crate) fn restore(&mut self, mut earlier: Self) {
        earlier.marks().deadline_was_set |= self.marks().deadline_was_set;
        *self = earlier;
    }

    /// No later deadline of this request concerns the call that it came with.
    pub(crate) fn detach(&mut self) {
        self.marks().is_detached = true;
    }
}

impl Default for Origin {
    fn default() -> Self {
        Self::Local(Marks::default())
    }
}

impl fmt::Debug for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.peer().fmt(f)
    }
}
