//! A client that keeps no rule of the protocol, on any fabric.

use std::{collections::VecDeque, fmt, future::poll_fn, task::Poll};

use crate::{
    Address, Config, Error,
    fabric::{self, Completion, Depths, Payload, armed_queue::ArmedQueue},
    setup::established,
    wire::Side,
};

const SLOTS: usize = 16;
const SLOT_SIZE: usize = 8192;

/// A queue pair with 16 receives of 8 KiB, whose every byte a test chooses.
pub struct RawPeer {
    queue: ArmedQueue,
    packets: VecDeque<Vec<u8>>,
    unsent: usize,
}

impl RawPeer {
    /// The private data of a lawful client with these receives. Each side starts with three credits.
    pub const HANDSHAKE: [u8; 32] =
        *b"\0\0RRPC\x02\x02\x01\0\x10\0\0\x20\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0";

    /// Connects to a numeric address, and waits for ESTABLISHED.
    pub async fn connect(address: &Address, private_data: &[u8]) -> Result<Self, Error> {
        Self::connect_with(address, &Config::new(), private_data).await
    }

    /// The same, from the source address in `config`.
    pub async fn connect_with(
        address: &Address,
        config: &Config,
        private_data: &[u8],
    ) -> Result<Self, Error> {
        let mut endpoint = fabric::resolve(address, config).await?;
        let mut slots = endpoint.device().slots(SLOTS, SLOT_SIZE)?;
        endpoint.create_queue_pair(
            Depths {
                segments: None,
                send: 1,
                receive: SLOTS,
            },
            None,
        )?;
        endpoint.post_receives(&mut slots)?;
        let endpoint = endpoint.connect(private_data.to_vec()).await?;
        Ok(Self {
            queue: established(endpoint, Side::Active).await?.0,
            packets: VecDeque::new(),
            unsent: 0,
        })
    }

    /// Posts one SEND, and waits for it to complete.
    pub async fn send(&mut self, packet: &[u8]) -> Result<(), Error> {
        let (device, len) = (self.queue.endpoint.device(), packet.len());
        let mut slot = device.slots(1, len)?.remove(0);
        slot.buffer.copy_from_slice(packet);
        let payloads = &mut vec![Payload::Slot { slot, len }];
        self.queue.endpoint.post_sends(payloads, true)?;
        self.unsent += 1;
        self.until(|peer| peer.unsent == 0).await
    }

    /// The next packet, header and all.
    pub async fn receive(&mut self) -> Result<Vec<u8>, Error> {
        self.until(|peer| !peer.packets.is_empty()).await?;
        Ok(self.packets.pop_front().unwrap_or_default())
    }

    async fn until(&mut self, done: fn(&Self) -> bool) -> Result<(), Error> {
        poll_fn(|cx| {
            while !done(self) {
                let polled = self.queue.poll_completions(cx);
                let mut reposts = Vec::new();
                for completion in self.queue.completions.drain(..) {
                    match completion {
                        Completion::Landed(_) => unreachable!("it posts only slots"),
                        Completion::Sent(_) => self.unsent -= 1,
                        Completion::SentInline(count) => self.unsent -= count,
                        Completion::Received { slot, len } => {
                            self.packets.push_back(slot.buffer[..len].to_vec());
                            reposts.push(slot);
                        }
                    }
                }
                match polled {
                    Poll::Ready(Ok(())) => self.queue.endpoint.post_receives(&mut reposts)?,
                    Poll::Ready(Err(error)) if !done(self) => return Poll::Ready(Err(error)),
                    Poll::Ready(Err(_)) => {}
                    Poll::Pending => return self.queue.poll_ended(cx).map(Err),
                }
            }
            Poll::Ready(Ok(()))
        })
        .await
    }
}

impl fmt::Debug for RawPeer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RawPeer").finish_non_exhaustive()
    }
}
