//! The shell round one connection's [state machine](crate::proto): its lock, its wakers, its clock
//! and the handles to its calls.
//!
//! The [`Driver`] is the connection's task, and the only one that touches the link. Callers,
//! handlers and streams reach the state machine through a [`RecvStream`], a [`SendStream`] or an
//! [`Offered`] attachment.

mod chores;
mod driver;
mod incoming;
mod offered;
mod permit;
mod recv_stream;
mod send_stream;
mod shared;
mod watchdog;

pub(crate) use driver::{Dispatch, Driver, is_single_threaded};
pub(crate) use offered::Offered;
pub(crate) use recv_stream::RecvStream;
pub(crate) use send_stream::SendStream;
pub(crate) use shared::Connection;
