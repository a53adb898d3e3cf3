//! The shell round one connection's [state machine](crate::proto): its lock, its link, its wakers, its
//! clock and the handles to its calls.
//!
//! Callers, handlers and streams take the lock through a [`RecvStream`], a [`SendStream`] or an
//! [`Offered`] attachment, and write their own frames if they can. All else is done in the
//! [turns](driver) that the link's reactor gives it. A server's calls then go to its service, in
//! [`dispatch`].

mod dispatch;
mod driver;
mod effects;
mod handler;
mod lifetime;
mod offered;
mod pace;
mod permit;
mod queue;
mod recv_stream;
mod send_stream;
mod shared;
#[cfg(test)]
mod tests;

pub(crate) use lifetime::Lifetime;
pub(crate) use offered::{Expectation, Offered};
pub(crate) use recv_stream::RecvStream;
pub(crate) use send_stream::SendStream;
pub(crate) use shared::{Connection, Party};
