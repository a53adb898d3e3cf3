//! Memory that a request names for its response's attachment.

use std::{
    fmt,
    marker::PhantomData,
    mem,
    sync::{Arc, Mutex},
};

use crate::{
    Attachment, Status,
    attachment::as_given,
    conn::Expectation,
    memory::{Filled, Lent, Target},
    proto::INLINE_ATTACHMENT,
    sync::lock,
    user_code,
};

/// Where a response's attachment is to land, from [`Request::set_destination`](crate::Request::set_destination).
///
/// The client readies this memory as the request leaves, so the server can send without waiting to be asked.
/// That is done for over 16 KiB, on RDMA, while the connection is receiving no other transfer, which is when a round
/// trip counts.
/// Otherwise, [`receive`](Self::receive) is just like [`Attachment::receive_into`].
///
/// ```
/// # use bytes::Bytes;
/// # use rdma_rpc::{Request, Status, memory::Arena, raw};
/// # async fn fetch(client: raw::Client, arena: Arena) -> Result<(), Status> {
/// let mut request = Request::new(Bytes::from("block 7"));
/// let destination = request.set_destination(arena.pages_mut(4096, [3, 9, 4])?);
/// let mut response = client.unary("/cache.Cache/Get", request).await?;
/// let attachment = response.take_attachment().ok_or_else(|| Status::not_found("no pages"))?;
/// let pages = destination.receive(attachment).await?;
/// # Ok(()) }
/// ```
///
/// After a call that fails, it may hold any part of the attachment. Dropping this gives the memory up, within a second.
#[must_use = "the memory comes back only through this"]
pub struct Destination<M> {
    named: Named,
    capacity: usize,
    memory: PhantomData<fn() -> M>,
}

/// The request's side, among its extensions.
#[derive(Clone)]
pub(crate) struct Named(Arc<Mutex<Custody>>);

enum Custody {
    Here(Target),
    /// To the connection of the request's first attempt.
    Lent(Lent, Option<Expectation>),
    Gone,
}

impl Named {
    /// What fits a small one travels with its message, and receives for it would take a round trip to use up.
    pub(crate) fn lend(&self) -> Option<Target> {
        let mut custody = lock(&self.0);
        match mem::replace(&mut *custody, Custody::Gone) {
            Custody::Here(mut target) if target.capacity() > INLINE_ATTACHMENT => {
                *custody = Custody::Lent(target.lend(), None);
                Some(target)
            }
            other => {
                *custody = other;
                None
            }
        }
    }

    /// If the destination has been given up meanwhile, so is this, after the lock.
    pub(crate) fn on_lent(&self, expectation: Expectation) {
        if let Custody::Lent(_, place) = &mut *lock(&self.0) {
            *place = Some(expectation);
        }
    }

    fn take(&self) -> Custody {
        mem::replace(&mut *lock(&self.0), Custody::Gone)
    }
}

impl Custody {
    async fn reclaim(self) -> Target {
        let target = match self {
            Self::Here(target) => Some(target),
            Self::Lent(lent, expectation) => {
                drop(expectation);
                lent.await
            }
            Self::Gone => None,
        };
        target.expect("only its destination can have a target filled, or take it")
    }
}

impl<M: Into<Target> + TryFrom<Filled>> Destination<M> {
    pub(crate) fn new(memory: M) -> (Self, Named) {
        let target: Target = memory.into();
        let capacity = target.capacity();
        let named = Named(Arc::new(Mutex::new(Custody::Here(target))));
        let destination = Self {
            named: named.clone(),
            capacity,
            memory: PhantomData,
        };
        (destination, named)
    }

    /// Fills the memory with `attachment`, and returns it.
    pub async fn receive(self, attachment: Attachment) -> Result<M, Status> {
        attachment.check_room(self.capacity)?;
        as_given(match (self.named.take(), attachment.as_offer()) {
            (Custody::Lent(_, Some(expectation)), Some(offer)) if offer.meets(&expectation) => {
                attachment.fill_expected(expectation).await?
            }
            (custody, _) => attachment.fill(custody.reclaim().await).await?,
        })
    }

    /// Takes the memory back unfilled, as after a call that has failed. That takes at most a second.
    pub async fn into_inner(self) -> Result<M, Status> {
        as_given(self.named.take().reclaim().await.into_unfilled())
    }
}

impl<M> Drop for Destination<M> {
    fn drop(&mut self) {
        user_code::discard(self.named.take());
    }
}

impl<M> fmt::Debug for Destination<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Destination({} B)", self.capacity)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::BufferPool;

    #[test]
    fn only_memory_that_could_take_an_offer_is_readied_early() {
        for (len, is_lent) in [(INLINE_ATTACHMENT, false), (INLINE_ATTACHMENT + 1, true)] {
            let buffer = BufferPool::global().get(len).unwrap();
            let (_destination, named) = Destination::new(vec![buffer]);
            assert_eq!(named.lend().is_some(), is_lent);
        }
    }
}
