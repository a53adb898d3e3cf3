//! The steps that both sides take between having a CM id and having a link.

use std::{
    future::poll_fn,
    task::{Poll, ready},
};

use crate::{
    Config, Error, ErrorKind,
    config::SLOTS,
    fabric::{Depths, Endpoint, armed_queue::ArmedQueue, lifecycle},
    link::Established,
    memory::Key,
    packet::{credits::MIN_RECEIVES, send::Bounds},
    reactor::ReactorHandle,
    wire::{Side, packet::TLS_EXPANSION, private_data::Receives},
};

/// A queue pair with its receives posted, ready to connect or accept.
pub(super) struct Prepared {
    pub(super) receives: Receives,
    reactor: ReactorHandle,
    own_key: Key,
    send_depth: usize,
    inline: usize,
}

impl Prepared {
    /// Sizes the queues to the device, reserves the slots and posts the first receives. This blocks.
    pub(super) fn new(
        endpoint: &mut dyn Endpoint,
        reactor: ReactorHandle,
        config: &Config,
    ) -> Result<Self, Error> {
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
        let (packet, slot_size) = config.packet_and_slot(limits.default_slot_size);
        let depths = Depths {
            segments: None,
            receive: slots,
            send: (2 * slots)
                .min(limits.max_queue_depth)
                .min(limits.max_completions - slots),
        };
        reactor.slots().fill_reserve().map_err(no_slots)?;
        let mut own = device.slots(MIN_RECEIVES, slot_size).map_err(no_slots)?;
        let own_key = own[0].key.clone();
        let inline = endpoint.create_queue_pair(depths, reactor.completions().map(|it| &**it))?;
        endpoint.post_receives(&mut own)?;
        Ok(Self {
            receives: Receives {
                slots,
                slot_size: packet,
                tls: config.has_tls(),
                ack_exponent: config.ack_exponent(),
            },
            reactor,
            own_key,
            send_depth: depths.send,
            inline: inline.saturating_sub(usize::from(config.has_tls()) * TLS_EXPANSION),
        })
    }

    pub(super) fn establish(self, queue: ArmedQueue, peer: Receives) -> Established {
        Established {
            queue,
            reactor: self.reactor,
            own_key: self.own_key,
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

fn no_slots(error: Error) -> Error {
    error.context("cannot register the connection's slots")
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
