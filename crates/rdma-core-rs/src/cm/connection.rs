//! A CM id and its queue pair, from the handshake to the end.

use std::fmt;
use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use super::event::RawEvent;
use super::follow;
use super::id::{Ends, Id, ends_accessors};
use super::{Address, ConnectParams, Failure, FailureEvent};
use crate::blocking::{BlockingPool, Deferred};
use crate::error::{check, in_range};
use crate::queue::State;
use crate::sys::{self, ibv_qp_state::*, rdma_cm_event_type::*};
use crate::{DeviceEvent, Error, Fabric, QueuePair, RecvBuffer, Result, SendBuffer};

/// What happened to a [`Connection`].
///
/// Any of the last three can come without `Established`, or after another of them. By then the
/// queue pair has been stopped; messages that it had received can still be polled.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Event {
    /// The handshake is done, and this side may send. On iWARP the connecting side sends first.
    #[non_exhaustive]
    Established {
        /// On the connecting side, what the peer accepted with. InfiniBand and RoCE pad it with
        /// zeros.
        private_data: Vec<u8>,
    },
    /// The interface's address moved, as in a bond's failover. The connection may still work.
    AddressChanged,
    /// One side disconnected.
    Disconnected,
    /// The handshake failed, or the connection broke.
    Failed(Failure),
    /// The device is being removed, which waits until the connection is dropped.
    DeviceRemoved,
}

/// The id goes first: on iWARP it holds the queue pair, whose destruction would wait for it.
struct Parts<S: SendBuffer, R: RecvBuffer> {
    id: Id,
    queue_pair: QueuePair<S, R>,
}

/// A connection, whether or not its handshake has finished.
///
/// Keep polling its events: they drive the handshake and answer the peer's disconnect. A peer whose
/// host dies causes no event.
///
/// Dropping it tells the peer and destroys the queue pair, on one of this crate's threads.
pub struct Connection<S: SendBuffer, R: RecvBuffer> {
    parts: Deferred<Parts<S, R>>,
    ends: Ends,
    active: bool,
    /// The traffic class of an accepted connection, which would otherwise have the request's.
    tos: Option<u8>,
    ended: bool,
    /// Depending on the order in which its modules were loaded, the kernel sends DEVICE_REMOVAL
    /// only after every queue pair is gone, so the device is watched too. `None` once reported.
    removal: Option<Pin<Box<dyn Future<Output = ()> + Send + Sync>>>,
}

impl<S: SendBuffer, R: RecvBuffer> Connection<S, R> {
    pub(super) fn new(
        id: Id,
        ends: Ends,
        mut queue_pair: QueuePair<S, R>,
        params: &ConnectParams,
        tos: Option<u8>,
    ) -> Result<Self> {
        ends.device.present()?;
        if *queue_pair.domain().device() != ends.device {
            return Err(Error::Invalid(
                "the queue pair is not on the connection's device",
            ));
        }
        if queue_pair.control().state != State::New {
            return Err(Error::Invalid("a queue pair serves one connection only"));
        }
        in_range(
            "max_reads",
            params.max_reads.into(),
            0..=ends.device.limits().max_reads.into(),
        )?;
        let parts = Deferred::new(Parts { id, queue_pair }, Some(BlockingPool::Destroy));
        let mut events = ends.device.fatal_events();
        let removal = async move { while events.next().await != DeviceEvent::Removed {} };
        let mut connection = Self {
            removal: Some(Box::pin(removal)),
            parts,
            ends,
            active: false,
            tos,
            ended: false,
        };
        connection.advance(IBV_QPS_INIT)?;
        let control = connection.queue_pair().control();
        control.state = State::Connecting;
        control.max_reads = params.max_reads;
        control.post()?;
        Ok(connection)
    }

    pub(super) fn connect(mut self, params: &ConnectParams, private_data: &[u8]) -> Result<Self> {
        self.active = true;
        let mut c = params.to_c(self.queue_pair().number(), private_data);
        // SAFETY: the id is live and has a device, and `c` borrows `private_data`.
        if unsafe { sys::rdma_connect(self.parts.id.raw(), &mut c) } != 0 {
            let errno = sys::errno();
            let event = match errno {
                libc::ECONNREFUSED | libc::ECONNRESET => FailureEvent::Rejected,
                libc::ETIMEDOUT | libc::EHOSTUNREACH | libc::ENETUNREACH => {
                    FailureEvent::Unreachable
                }
                _ => return Err(Error::os("rdma_connect", errno)),
            };
            return Err(Failure::new(event, -errno, Some(self.ends.fabric), Vec::new()).into());
        }
        if let (Fabric::Iwarp, Address::Ip(peer)) = (self.ends.fabric, self.ends.peer) {
            self.parts.pool = Some(BlockingPool::Abandon(peer));
        }
        Ok(self)
    }

    pub(super) fn accept(&mut self, params: &ConnectParams, private_data: &[u8]) -> Result<()> {
        self.make_ready(params.max_reads)?;
        let mut c = params.to_c(self.queue_pair().number(), private_data);
        // SAFETY: the id is live and has a device, and `c` borrows `private_data`.
        check("rdma_accept", unsafe {
            sys::rdma_accept(self.parts.id.raw(), &mut c)
        })
    }

    ends_accessors!();

    /// The queue pair. It refuses to send until [`Event::Established`] has been polled.
    ///
    /// Do not swap it for another: the connection stops and destroys whichever it holds.
    pub fn queue_pair(&mut self) -> &mut QueuePair<S, R> {
        &mut self.parts.queue_pair
    }

    /// Ends when this side's port goes down, or, on the connecting side, when the local address
    /// leaves the device. The connection itself would fail only once a send had run out of retries.
    pub fn path_lost(&self) -> impl Future<Output = ()> + Send + use<S, R> {
        follow::until_path_is_lost(self.ends.clone(), self.active)
    }

    /// Polls for the next event.
    pub fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Result<Event>> {
        if let Some(removal) = &mut self.removal
            && removal.as_mut().poll(cx).is_ready()
        {
            self.removal = None;
            self.disconnect();
            return Poll::Ready(Ok(Event::DeviceRemoved));
        }
        loop {
            let event = ready!(self.parts.id.poll_event(cx))?;
            if let Some(event) = self.handle(event) {
                // The peer's last messages came first, and may say why it left.
                if matches!(event, Event::Disconnected) {
                    self.parts.queue_pair.catch_up();
                }
                return Poll::Ready(Ok(event));
            }
        }
    }

    /// Waits for the next event. Cancelling loses nothing.
    pub async fn event(&mut self) -> Result<Event> {
        poll_fn(|cx| self.poll_event(cx)).await
    }

    /// Waits for the handshake, and returns the private data of [`Event::Established`], which is
    /// empty if that event has been taken already. Cancelling loses nothing.
    pub async fn established(&mut self) -> Result<Vec<u8>> {
        loop {
            match self.queue_pair().control().state {
                State::Established => return Ok(Vec::new()),
                State::New | State::Closed => return Err(Error::Closed),
                State::Connecting => {}
            }
            match self.event().await? {
                Event::Established { private_data } => return Ok(private_data),
                Event::Failed(failure) => return Err(failure.into()),
                Event::DeviceRemoved => return Err(self.ends.device.removed()),
                Event::Disconnected | Event::AddressChanged => {}
            }
        }
    }

    /// Tells the kernel that a message arrived ahead of [`Event::Established`], so that the event
    /// comes now even if the handshake's last packet was lost.
    ///
    /// Returns `false` if that was not possible, as on iWARP, which has no need of it.
    pub fn notify_established(&mut self) -> bool {
        if self.ends.fabric == Fabric::Iwarp {
            return false;
        }
        let event = sys::ibv_event_type::IBV_EVENT_COMM_EST;
        // SAFETY: the id is live.
        let result = unsafe { sys::rdma_notify(self.parts.id.raw(), event) };
        result == 0 || sys::errno() == libc::EISCONN
    }

    /// Stops the queue pair and tells the peer, without blocking. Posted requests complete as
    /// flushed, so wait for the last send's completion first if it matters.
    ///
    /// Before the handshake has finished, the peer may hear only when the connection is dropped,
    /// and on iWARP the flush comes only once the handshake's outcome has been polled.
    pub fn disconnect(&mut self) {
        if std::mem::replace(&mut self.ended, true) {
            return;
        }
        let pending = matches!(self.parts.pool, Some(BlockingPool::Abandon(_)));
        let Parts { id, queue_pair } = &mut *self.parts;
        queue_pair.control().state = State::Closed;
        // iWARP closes in order and then flushes by itself. Stopping it first would reset the
        // stream and lose data that is on its way.
        let iwarp = self.ends.fabric == Fabric::Iwarp;
        if !iwarp {
            queue_pair.control().flush();
        }
        // While an iWARP connect is pending, this call would wait for it. Otherwise a failure means
        // that there is nothing left to disconnect.
        // SAFETY: the id is live and has a device.
        let told = !pending && unsafe { sys::rdma_disconnect(id.raw()) } == 0;
        if iwarp && !told && !pending {
            queue_pair.control().flush();
        }
    }

    /// Like dropping the connection, but waits until the queue pair is destroyed and its buffers
    /// are dropped. If cancelled, that still happens.
    pub async fn close(self) {
        self.parts.destroy().await;
    }

    fn handle(&mut self, event: RawEvent) -> Option<Event> {
        let fabric = Some(self.ends.fabric);
        let event = match event.kind {
            RDMA_CM_EVENT_ADDR_CHANGE => return Some(Event::AddressChanged),
            RDMA_CM_EVENT_CONNECT_RESPONSE | RDMA_CM_EVENT_ESTABLISHED if self.ended => {
                // `disconnect` could do nothing while an iWARP connect was pending.
                if let Some(BlockingPool::Abandon(_)) =
                    self.parts.pool.replace(BlockingPool::Destroy)
                {
                    self.ended = false;
                    self.disconnect();
                }
                return None;
            }
            // With a queue pair of our own, the handshake's last step is ours too.
            RDMA_CM_EVENT_CONNECT_RESPONSE => match self.confirm(event.max_reads) {
                Ok(()) => Event::Established {
                    private_data: event.private_data,
                },
                Err(error) => {
                    tracing::debug!(%error, "could not finish the handshake");
                    let status = if let Error::Os { errno, .. } = error {
                        -errno
                    } else {
                        -1
                    };
                    Event::Failed(Failure::new(
                        FailureEvent::ConnectError,
                        status,
                        fabric,
                        Vec::new(),
                    ))
                }
            },
            RDMA_CM_EVENT_ESTABLISHED if self.active => {
                let control = self.queue_pair().control();
                control.max_reads = control.max_reads.min(event.max_reads);
                Event::Established {
                    private_data: event.private_data,
                }
            }
            RDMA_CM_EVENT_ESTABLISHED => Event::Established {
                private_data: Vec::new(),
            },
            RDMA_CM_EVENT_DISCONNECTED => Event::Disconnected,
            RDMA_CM_EVENT_DEVICE_REMOVAL => self.removal.take().map(|_| Event::DeviceRemoved)?,
            _ => Event::Failed(event.into_failure(fabric)?),
        };
        self.parts.pool = Some(BlockingPool::Destroy);
        let control = self.queue_pair().control();
        match event {
            Event::Established { .. } if control.state == State::Connecting => {
                control.state = State::Established
            }
            Event::Established { .. } => {}
            _ => self.disconnect(),
        }
        Some(event)
    }

    fn confirm(&mut self, peer_reads: u8) -> Result<()> {
        self.make_ready(peer_reads)?;
        // SAFETY: the id is live.
        check("rdma_establish", unsafe {
            sys::rdma_establish(self.parts.id.raw())
        })
    }

    fn make_ready(&mut self, max_reads: u8) -> Result<()> {
        let control = self.queue_pair().control();
        control.max_reads = control.max_reads.min(max_reads);
        // INIT again, as the access rights are known only now.
        [IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]
            .into_iter()
            .try_for_each(|state| self.advance(state))
    }

    fn advance(&mut self, state: sys::ibv_qp_state::Type) -> Result<()> {
        let (mut attr, mask) = self.parts.id.attributes(state)?;
        let control = self.parts.queue_pair.control();
        // The kernel's figures on the accepting side are the peer's wishes, not what was agreed.
        if !self.active {
            attr.max_dest_rd_atomic = control.max_reads;
            attr.max_rd_atomic = control.max_reads;
        }
        if let (IBV_QPS_RTR, Fabric::Roce, Some(tos)) = (state, self.ends.fabric, self.tos) {
            attr.ah_attr.grh.traffic_class = tos;
        }
        control.modify(&mut attr, mask)
    }
}

impl<S: SendBuffer, R: RecvBuffer> fmt::Debug for Connection<S, R> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("local", &self.ends.local)
            .field("peer", &self.ends.peer)
            .field("queue_pair", &self.parts.queue_pair)
            .finish()
    }
}
