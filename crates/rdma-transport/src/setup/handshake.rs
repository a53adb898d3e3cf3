//! The steps that both sides take between having a CM id and having a link.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Poll, ready},
    time::Duration,
};

use tokio::time::sleep;

use crate::{
    Config, Error, ErrorKind,
    config::SLOTS,
    fabric::{Depths, Endpoint},
    link::{
        Established, Link,
        armed_queue::ArmedQueue,
        lifecycle::{self, Side},
    },
    memory::Slot,
    packet::send::{Bounds, OWN_SLOTS},
    wire::{greeting::Greeting, packet::kind, private_data::Receives},
};

/// siw answers a connect before it starts to read the socket, and overlooks a HELLO that arrives in
/// between until more data follows. So a client that has no answer after this long sends a ping.
const NUDGE: Duration = Duration::from_millis(500);

/// A queue pair with its receives posted, ready to connect or accept.
pub(super) struct Prepared {
    pub(super) receives: Receives,
    send_slots: Vec<Slot>,
    send_depth: usize,
    inline: usize,
}

impl Prepared {
    /// Sizes the queues to the device, reserves the slots and posts the receives. This blocks.
    pub(super) fn new(endpoint: &mut dyn Endpoint, config: &Config) -> Result<Self, Error> {
        let device = endpoint.device().clone();
        let limits = device.limits;
        let slots = config
            .slots
            .min(limits.max_queue_depth)
            .min(limits.max_completions / 2);
        if !SLOTS.contains(&slots) {
            let text = format!("the queues of {} hold only {slots} receives", device.name);
            return Err(Error::new(ErrorKind::NoDevice, text));
        }
        let slot_size = config.slot_size.unwrap_or(limits.default_slot_size);
        let depths = Depths {
            receive: slots,
            send: (2 * slots)
                .min(limits.max_queue_depth)
                .min(limits.max_completions - slots),
        };
        let mut receive_slots = device
            .slots(slots + OWN_SLOTS, slot_size)
            .map_err(|error| error.context("cannot register the connection's slots"))?;
        let send_slots = receive_slots.split_off(slots);
        let inline = endpoint.create_queue_pair(depths)?;
        endpoint.post_receives(&mut receive_slots)?;
        Ok(Self {
            receives: Receives { slots, slot_size },
            send_slots,
            send_depth: depths.send,
            inline,
        })
    }

    pub(super) fn establish(self, queue: ArmedQueue, peer: Receives) -> Established {
        Established {
            queue,
            send_slots: self.send_slots,
            own_receives: self.receives.slots,
            peer_receives: peer.slots,
            bounds: Bounds {
                depth: self.send_depth,
                inline: self.inline,
                packet: self.receives.slot_size.min(peer.slot_size),
            },
        }
    }
}

/// Waits for ESTABLISHED, and returns its private data. Early receives stay in the queue.
pub(crate) async fn established(
    endpoint: Box<dyn Endpoint>,
    side: Side,
) -> Result<(ArmedQueue, Vec<u8>), Error> {
    let mut queue = ArmedQueue::new(endpoint);
    let event = poll_fn(|cx| {
        loop {
            if let Poll::Ready(event) = queue.endpoint.poll_event(cx) {
                return Poll::Ready(Ok::<_, Error>(event));
            }
            if side == Side::Active || !queue.completions.is_empty() {
                return Poll::Pending;
            }
            ready!(queue.poll_completions(cx))?;
            tracing::debug!("data arrived ahead of ESTABLISHED");
            queue.endpoint.notify_established();
        }
    });
    let private_data = lifecycle::while_connecting(side, event.await?)?;
    tracing::debug!(?side, "established");
    Ok((queue, private_data))
}

/// Exchanges HELLO and SETTINGS. The active side speaks first, as iWARP requires.
pub(super) async fn greet(link: &mut Link, side: Side, own: &Greeting) -> Result<Greeting, Error> {
    let (own_kind, expected) = match side {
        Side::Active => (kind::HELLO, kind::SETTINGS),
        Side::Passive => (kind::SETTINGS, kind::HELLO),
    };
    let mut sent = false;
    let mut heard = None;
    let mut nudge = pin!(sleep(NUDGE));
    poll_fn(|cx| {
        loop {
            link.receive(cx);
            while side == Side::Active && nudge.as_mut().poll(cx).is_ready() {
                nudge.set(sleep(NUDGE));
                link.ping();
            }
            while heard.is_none()
                && let Some((kind, content)) = link.next_of_any_kind()?
            {
                if kind == expected {
                    heard = Some(Greeting::decode(&content)?);
                } else if kind < kind::FIRST_OPTIONAL {
                    return Poll::Ready(Err(Error::protocol("it did not begin with a greeting")));
                }
            }
            if side == Side::Active || heard.is_some() {
                sent = sent || link.write(own_kind, &own.encode());
                link.flush();
            }
            if sent && let Some(greeting) = heard.take() {
                link.greeting = greeting.application.clone();
                return Poll::Ready(Ok(greeting));
            }
            if heard.is_some()
                && let Some(error) = link.failure()
            {
                return Poll::Ready(Err(error.clone()));
            }
            ready!(link.poll_wait(cx));
        }
    })
    .await
}
