//! One CM id and its queue pair.

use std::{
    any::Any,
    mem,
    net::SocketAddr,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use futures::{
    FutureExt,
    future::{BoxFuture, Fuse},
};
use rdma_core_rs::{self as rdma, ConnectParams, DeviceEvent, FailureEvent, RetryCount, Signal};

use super::{
    completions::VerbsCompletions,
    domain::{Domain, region},
    errors::{convert, failed_completion, failed_post},
    to_socket,
};
use crate::{
    Error, ErrorKind,
    fabric::{Completion, Depths, Endpoint, Event, Payload, Receive, Routed, SharedCompletions},
    memory::{Charge, Device, Key, Slot, footprint::Footprint, layout::Scatter},
};

/// Devices that allow less grant less.
const WANTED_INLINE: usize = 256;

pub(super) type QueuePair = rdma::QueuePair<Payload, Receive>;

enum Stage {
    Resolved(rdma::Route),
    Requested(rdma::Request),
    Connected(Box<rdma::Connection<Payload, Receive>>),
    /// Connecting or accepting has used the id up.
    Spent,
}

impl Stage {
    fn queue_pair<'a>(
        &'a mut self,
        unconnected: &'a mut Option<QueuePair>,
    ) -> Result<&'a mut QueuePair, Error> {
        match self {
            Self::Connected(connection) => Ok(connection.queue_pair()),
            _ => unconnected.as_mut().ok_or_else(out_of_order),
        }
    }
}

pub(super) struct VerbsEndpoint {
    stage: Stage,
    /// The queue pair, until a connection takes it over.
    unconnected: Option<QueuePair>,
    /// What its rings lock. They go a moment after this, on another thread.
    rings: Option<Charge>,
    /// Whether its completions come through a group.
    is_shared: bool,
    /// That of the first receives of a shared queue pair, which it keeps registered.
    own_region: Option<(Key, rdma::MemoryRegion)>,
    domain: Domain,
    peer: SocketAddr,
    local: SocketAddr,
    device_failure: Fuse<BoxFuture<'static, Error>>,
    path_loss: Option<Fuse<BoxFuture<'static, ()>>>,
}

impl VerbsEndpoint {
    pub(super) async fn active(route: rdma::Route) -> Result<Self, Error> {
        let domain = Domain::of(route.device()).await?;
        Ok(Self::new(
            domain,
            [route.peer_address(), route.local_address()],
            Stage::Resolved(route),
        ))
    }

    pub(super) async fn passive(request: rdma::Request) -> Result<Self, Error> {
        let domain = Domain::of(request.device()).await?;
        Ok(Self::new(
            domain,
            [request.peer_address(), request.local_address()],
            Stage::Requested(request),
        ))
    }

    fn new(domain: Domain, [peer, local]: [rdma::Address; 2], stage: Stage) -> Self {
        Self {
            stage,
            unconnected: None,
            rings: None,
            is_shared: false,
            own_region: None,
            path_loss: None,
            peer: to_socket(peer),
            local: to_socket(local),
            device_failure: device_failure(domain.protection.device()).boxed().fuse(),
            domain,
        }
    }

    fn queue_pair(&mut self) -> Result<&mut QueuePair, Error> {
        self.stage.queue_pair(&mut self.unconnected)
    }

    fn take_parts(&mut self) -> (Stage, Option<QueuePair>) {
        (
            mem::replace(&mut self.stage, Stage::Spent),
            self.unconnected.take(),
        )
    }
}

/// Credits rule out receiver-not-ready, and no peer may READ.
fn params() -> ConnectParams {
    ConnectParams::new()
        .rnr_retries(RetryCount::NONE)
        .max_reads(0)
}

/// A failed card need not complete anything, nor does the CM report it.
fn device_failure(device: &rdma::Device) -> impl Future<Output = Error> + use<> {
    let (name, mut events) = (device.name().to_owned(), device.fatal_events());
    async move {
        if events.next().await == DeviceEvent::Removed {
            return convert(rdma::Error::DeviceRemoved(name));
        }
        let text = format!("RDMA device {name} failed: check the kernel's log");
        Error::new(ErrorKind::DeviceRemoved, text)
    }
}

#[cold]
fn out_of_order() -> Error {
    Error::new(ErrorKind::Io, "the endpoint is not ready for this step")
}

fn signal_if(wanted: bool) -> Signal {
    if wanted { Signal::Yes } else { Signal::No }
}

impl Endpoint for VerbsEndpoint {
    fn device(&self) -> &Arc<Device> {
        &self.domain.device
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn shared_completions(&self) -> Result<Option<Arc<dyn SharedCompletions>>, Error> {
        let completions = VerbsCompletions::new(&self.domain)?;
        Ok(Some(Arc::new(completions)))
    }

    fn set_ack_timeout(&mut self, exponent: u8) -> Result<(), Error> {
        let Stage::Requested(request) = &mut self.stage else {
            return Err(out_of_order());
        };
        let timeout = rdma::AckTimeout::new(exponent);
        timeout
            .and_then(|it| request.set_ack_timeout(it))
            .map_err(convert)
    }

    fn create_queue_pair(
        &mut self,
        depths: Depths,
        shared: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error> {
        let config = rdma::QueueConfig::new()
            .send_depth(depths.send)
            .recv_depth(depths.receive);
        let config = match depths.segments {
            Some((send, receive)) => config.lists(send, receive).inline(0),
            None => config.inline(WANTED_INLINE),
        };
        let Domain { protection, device } = &self.domain;
        let shared = shared.and_then(|it| (it as &dyn Any).downcast_ref::<VerbsCompletions>());
        let create = || QueuePair::new(protection, &config).map_err(convert);
        let (queue_pair, charge) = match shared {
            Some(shared) => shared.create(&self.domain, &config)?,
            None => device.queues(config.locked_bytes(protection.device()), create)?,
        };
        (self.rings, self.is_shared) = (Some(charge), shared.is_some());
        Ok(self.unconnected.insert(queue_pair).max_inline())
    }

    fn connect(
        mut self: Box<Self>,
        private_data: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>> {
        Box::pin(async move {
            let (Stage::Resolved(route), Some(queue_pair)) = self.take_parts() else {
                return Err(out_of_order());
            };
            let connection = route.connect(queue_pair, &params(), &private_data).await;
            self.stage = Stage::Connected(Box::new(connection.map_err(convert)?));
            Ok(self as Box<dyn Endpoint>)
        })
    }

    fn accept(&mut self, private_data: &[u8]) -> Result<(), Error> {
        let (Stage::Requested(request), Some(queue_pair)) = self.take_parts() else {
            return Err(out_of_order());
        };
        let connection = request
            .accept(queue_pair, &params(), private_data)
            .map_err(|error| match error {
                // The CM drops a request's events, so this is how a peer that gave up shows.
                rdma::Error::Os {
                    errno: libc::EINVAL | libc::ECONNRESET,
                    ..
                } => {
                    let text = format!("the peer left before it was accepted: {error}");
                    Error::new(ErrorKind::Disconnected, text)
                }
                error => convert(error),
            })?;
        self.stage = Stage::Connected(Box::new(connection));
        Ok(())
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        if let Stage::Requested(request) = self.stage
            && let Err(error) = request.reject(private_data)
        {
            tracing::debug!(%error, "the peer was not told why it was rejected");
        }
    }

    fn notify_established(&mut self) {
        if let Stage::Connected(connection) = &mut self.stage {
            connection.notify_established();
        }
    }

    fn watch_path(&mut self) {
        if let Stage::Connected(connection) = &self.stage {
            self.path_loss = Some(connection.path_lost().boxed().fuse());
        }
    }

    fn poll_event(&mut self, cx: &mut Context<'_>) -> Poll<Event> {
        let Stage::Connected(connection) = &mut self.stage else {
            return Poll::Ready(Event::Failed(out_of_order()));
        };
        if let Poll::Ready(error) = self.device_failure.poll_unpin(cx) {
            return Poll::Ready(Event::Failed(error));
        }
        let path_is_gone = |why| {
            let text = format!(
                "the path through {} is gone: {why}",
                self.domain.device.name
            );
            Event::Failed(Error::new(ErrorKind::Unreachable, text))
        };
        if self
            .path_loss
            .as_mut()
            .is_some_and(|it| it.poll_unpin(cx).is_ready())
        {
            return Poll::Ready(path_is_gone("its port is down, or has lost the address"));
        }
        // `rdma-core-rs` has logged each event.
        loop {
            return Poll::Ready(match ready!(connection.poll_event(cx)) {
                Ok(rdma::Event::Established { private_data, .. }) => {
                    Event::Established { private_data }
                }
                Ok(rdma::Event::Disconnected) => Event::Disconnected,
                Ok(rdma::Event::Failed(failure)) if failure.event() == FailureEvent::Rejected => {
                    Event::Rejected {
                        private_data: failure.private_data().to_vec(),
                        error: convert(failure.into()),
                    }
                }
                Ok(rdma::Event::Failed(failure)) => Event::Failed(convert(failure.into())),
                Ok(rdma::Event::DeviceRemoved) => {
                    let name = connection.device().name().into();
                    Event::Failed(convert(rdma::Error::DeviceRemoved(name)))
                }
                Ok(rdma::Event::AddressChanged) if self.path_loss.is_some() => {
                    path_is_gone("a bond has failed over")
                }
                Ok(_) => continue,
                Err(error) => Event::Failed(convert(error)),
            });
        }
    }

    fn post_receives(&mut self, slots: &mut Vec<Slot>) -> Result<(), Error> {
        if self.is_shared
            && self.own_region.is_none()
            && let Some(Slot { key, .. }) = slots.first()
        {
            self.own_region = Some((key.clone(), region(key)?));
        }
        let queue_pair = self.stage.queue_pair(&mut self.unconnected)?;
        for slot in slots.drain(..) {
            let other;
            let region = match &self.own_region {
                Some((key, region)) if Arc::ptr_eq(key, &slot.key) => region,
                _ => {
                    other = region(&slot.key)?;
                    &other
                }
            };
            let pushed = queue_pair.push_recv(0, [(Receive::Slot(slot), region)]);
            pushed.map_err(convert)?;
        }
        queue_pair.post().map_err(failed_post)
    }

    fn post_pieces(&mut self, pieces: &mut Vec<Scatter>) -> Result<(), Error> {
        let pieces = pieces.drain(..).map(Receive::Piece);
        let queue_pair = self.queue_pair()?;
        for piece in pieces {
            queue_pair.push_recv_list(0, piece).map_err(convert)?;
        }
        queue_pair.post().map_err(failed_post)
    }

    fn post_sends(&mut self, payloads: &mut Vec<Payload>, signal: bool) -> Result<(), Error> {
        let mut payloads = payloads.drain(..);
        let queue_pair = self.queue_pair()?;
        while let Some(payload) = payloads.next() {
            let signal = signal_if(signal && payloads.len() == 0);
            let pushed = match &payload {
                Payload::Slot { slot, .. } => {
                    let region = region(&slot.key)?;
                    queue_pair.push_send(0, [(payload, &region)], signal)
                }
                Payload::Piece(_) => queue_pair.push_send_list(0, payload, signal),
            };
            pushed.map_err(convert)?;
        }
        queue_pair.post().map_err(failed_post)
    }

    fn post_inline(&mut self, bytes: &[u8], signal: bool) -> Result<(), Error> {
        let posted = self.queue_pair()?.post_inline(bytes, signal_if(signal));
        posted.map_err(failed_post)
    }

    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let queue_pair = self.queue_pair()?;
        // This ends, as nothing is posted meanwhile.
        while let Some(completion) = queue_pair.poll().map_err(convert)? {
            match completion {
                rdma::Completion::Sent(mut done) => {
                    done.result().map_err(failed_completion)?;
                    let inline = Completion::SentInline(done.id() as usize);
                    completions.push(done.next().map_or(inline, Completion::Sent));
                }
                rdma::Completion::Received(mut done) => {
                    let len = done.result().map_err(failed_completion)?;
                    completions.extend(done.next().map(|it| it.into_completion(len)));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn look_afresh(&mut self) {
        self.queue_pair().iter().for_each(|it| it.catch_up());
    }

    fn wait_for_sends(&mut self, limit: Duration) -> bool {
        self.queue_pair()
            .map_or(true, |it| it.wait_for_sends(limit))
    }

    fn trace(&mut self, footprint: &mut Footprint) {
        footprint.add(&self.stage);
        if let Ok(queue_pair) = self.queue_pair() {
            queue_pair.trace(|range| footprint.add_range(range));
        }
    }

    fn route_to(&mut self, owner: Option<u32>) {
        if let Ok(queue_pair) = self.queue_pair() {
            queue_pair.route_to(owner);
        }
    }

    fn read_in_place(
        &mut self,
        routed: &mut Routed,
        read: &mut dyn FnMut(&[u8]),
    ) -> Result<bool, Error> {
        let read = |receive: &Receive, len| {
            if let Receive::Slot(slot) = receive {
                read(&slot.buffer[..len]);
            }
        };
        self.queue_pair()?
            .read_and_repost(routed, read)
            .map_err(failed_post)
    }

    fn complete(&mut self, routed: &mut Routed) {
        if let Ok(queue_pair) = self.queue_pair() {
            queue_pair.complete(routed);
        }
    }

    fn posts_unattended(&self) -> bool {
        self.is_shared
    }

    fn is_quiet(&mut self, cx: &mut Context<'_>) -> bool {
        self.is_shared && (self.queue_pair()).is_ok_and(|it| it.poll_ready(cx).is_pending())
    }

    fn arm(&mut self) -> Result<(), Error> {
        self.queue_pair()?.arm().map(drop).map_err(convert)
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        self.queue_pair()?.poll_notified(cx).map_err(convert)
    }
}
