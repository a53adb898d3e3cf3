//! What a test can make go wrong.

use std::time::Duration;

use crate::{Error, ErrorKind, wire::Side};

/// The faults in force on a simulated network. None by default.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Faults {
    /// CM packets are lost, and SENDs wait until it is over.
    pub partition: bool,
    /// No connection can begin from a `source` address, as if its card were gone.
    pub has_lost_source: bool,
    /// Each SEND takes this long to arrive.
    pub delay: Option<Duration>,
    /// SENDs arrive, but their completions are held back.
    pub hold_send_completions: bool,
    /// The pieces of transfers, on the second queue pair, do not arrive.
    pub hold_pieces: bool,
    /// A HELLO is overlooked until another SEND follows it, as can happen on siw.
    pub overlook_hello: bool,
    /// SENDs towards this side do not arrive.
    pub hold_towards: Option<Side>,
    /// Ends `hold_towards` after that side has polled, armed or slept this many more times.
    pub release_after: Option<usize>,
    /// Who learns of a new connection first.
    pub order: Order,
    /// This step fails the next so many times.
    pub fail: Option<(Step, usize)>,
    /// Connection requests get no answer.
    pub ignore_requests: bool,
    /// A connection request that went unheard is sent again once it can arrive, as a CM's retries would bring about.
    pub resend_requests: bool,
    /// The next so many connection requests are rejected with this status.
    pub reject: Option<(i32, usize)>,
    /// The next so many queue pairs of this side that reach their SEND of this number, from 0, fail at it.
    pub cut: Option<(Side, usize, usize)>,
    /// Longer SENDs from this side are lost, as between unequal MTUs.
    pub mtu: Option<(Side, usize)>,
    /// The same on this card, in both directions.
    pub card_mtu: Option<(usize, usize)>,
    /// A `partition` of this card alone.
    pub silent_card: Option<usize>,
    /// A `delay` on this card alone.
    pub slow_card: Option<(usize, Duration)>,
    /// Private data arrives at its exact length, as on iWARP, and not padded.
    pub exact_private_data: bool,
    /// Draws the order of events, and the size of each batch of completions.
    pub shuffle: Option<fastrand::Rng>,
}

/// The order of events on a new connection.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[allow(clippy::enum_variant_names)]
pub enum Order {
    /// The connector sees ESTABLISHED first.
    #[default]
    ActiveFirst,
    /// The listener does.
    PassiveFirst,
    /// The last handshake packet is lost: the listener sees data, and ESTABLISHED only if it
    /// then notifies the CM.
    DataFirst,
}

/// A call that can fail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs)]
pub enum Step {
    ResolveAddress,
    ResolveRoute,
    ProtectionDomain,
    Register,
    CompletionQueue,
    QueuePair,
    PostReceive,
    Connect,
    Accept,
    /// Fails after queuing the request, which still arrives.
    PostSend,
}

impl Step {
    /// Every step of making a connection.
    pub const SETUP: [Self; 9] = [
        Self::ResolveAddress,
        Self::ResolveRoute,
        Self::ProtectionDomain,
        Self::Register,
        Self::CompletionQueue,
        Self::QueuePair,
        Self::PostReceive,
        Self::Connect,
        Self::Accept,
    ];
}

/// Something that happens to a live connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Incident {
    /// A completion with the status RETRY_EXC_ERR.
    FailedCompletion,
    /// DISCONNECTED.
    Disconnected,
    /// UNREACHABLE.
    Unreachable,
    /// REJECTED, with this status.
    Rejected(i32),
    /// The host stops dead: its side fails, and the other hears nothing.
    Crash,
}

/// The simulated cards, and the limits of each.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Hardware {
    /// Work requests in one queue.
    pub max_queue_depth: usize,
    /// Entries in one completion queue.
    pub max_completions: usize,
    /// Bytes that can be sent inline.
    pub inline: usize,
    /// Whether a connection can have a second queue pair.
    pub bulk: bool,
    /// Segments in one SEND, and in one receive.
    pub segments: (usize, usize),
    /// How many cards there are. They are named `sim`, `sim1` and so on, and the nth has the address 127.n.0.1.
    pub cards: usize,
    /// Each card's NUMA node.
    pub node_of: Option<fn(usize) -> u32>,
    /// A bit for each card that takes a dma-buf.
    pub dma_buf: u32,
}

impl Default for Hardware {
    fn default() -> Self {
        Self {
            max_queue_depth: 1 << 14,
            max_completions: 1 << 15,
            inline: 256,
            bulk: true,
            segments: (30, 30),
            cards: 1,
            node_of: None,
            dma_buf: 0,
        }
    }
}

impl Faults {
    pub(super) fn pass(&mut self, step: Step) -> Result<(), Error> {
        match &mut self.fail {
            Some((failing, times)) if *failing == step && *times > 0 => {
                *times -= 1;
                let kind = match step {
                    Step::ResolveAddress | Step::ResolveRoute => ErrorKind::Unreachable,
                    Step::Register => ErrorKind::OutOfMemory,
                    _ => ErrorKind::Io,
                };
                Err(Error::new(kind, format!("{step:?} failed (simulated)")))
            }
            _ => Ok(()),
        }
    }

    pub(super) fn silences(&self, card: usize) -> bool {
        self.partition || self.silent_card == Some(card)
    }

    pub(super) fn delay_on(&self, card: usize) -> Option<Duration> {
        let slow = self.slow_card.filter(|it| it.0 == card);
        slow.map(|it| it.1).or(self.delay)
    }

    /// Whether `side`'s SEND of this number and length fails its queue pair.
    pub(super) fn breaks(
        &mut self,
        (side, card): (Side, usize),
        number: usize,
        len: usize,
    ) -> bool {
        if let Some((whose, at, times)) = &mut self.cut
            && (*whose, *at) == (side, number)
            && *times > 0
        {
            *times -= 1;
            return true;
        }
        self.mtu
            .is_some_and(|(whose, most)| whose == side && len > most)
            || self
                .card_mtu
                .is_some_and(|(own, most)| own == card && len > most)
    }

    pub(super) fn draw_order(&mut self) -> Order {
        let orders = [Order::ActiveFirst, Order::PassiveFirst, Order::DataFirst];
        let drawn = self.shuffle.as_mut().and_then(|rng| rng.choice(orders));
        drawn.unwrap_or(self.order)
    }

    pub(super) fn draw_batch(&mut self) -> usize {
        const BATCH: usize = 16;
        self.shuffle
            .as_mut()
            .map_or(BATCH, |rng| rng.usize(1..=BATCH))
    }

    pub(super) fn padded(&self, private_data: &[u8], len: usize) -> Vec<u8> {
        let mut bytes = private_data.to_vec();
        if !self.exact_private_data {
            bytes.resize(len, 0);
        }
        bytes
    }
}
