//! Further rails: which pairs of cards a client uses, and what a server tells it.

pub(super) mod client;
mod plan;
pub(super) mod server;

use std::{
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use futures::{StreamExt, stream::BoxStream};

use crate::{
    Address, Error, ErrorKind, check_range,
    fabric::{self, Card},
};

/// Between two looks at this host's cards. One that is new raises no event.
const LOOK_AGAIN: Duration = Duration::from_secs(2);

/// Which cards a connection spreads its large messages and attachments over.
///
/// Each pair of a card here and one on the server is a *rail*. A slow rail takes less. One that fails is left and
/// tried again later, and the others finish its transfers. Small messages stay on the connection's own card.
///
/// ```
/// # use rdma_transport::Rails;
/// let every_card = Rails::all();
/// let two_cards = Rails::on(["mlx5_0", "mlx5_1"]);
/// let a_bond = Rails::on(["mlx5_bond_0"]).queue_pairs(4);
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rails {
    /// `None` for all.
    names: Option<Vec<Arc<str>>>,
    queue_pairs: usize,
}

impl Rails {
    /// Every card of both hosts that can reach one of the other's.
    pub fn all() -> Self {
        Self {
            names: None,
            queue_pairs: 1,
        }
    }

    /// Only these cards of this host. The connection's own carries transfers if it is among them, or while none of
    /// them works.
    pub fn on(names: impl IntoIterator<Item: Into<Arc<str>>>) -> Self {
        Self {
            names: Some(names.into_iter().map(Into::into).collect()),
            ..Self::all()
        }
    }

    /// How many queue pairs each rail has: 1 to 16, default 1. A bond keeps a queue pair on one of its ports, so it
    /// takes several to fill them all. A connection has at most 32 in all.
    #[must_use]
    pub fn queue_pairs(mut self, count: usize) -> Self {
        self.queue_pairs = count;
        self
    }

    fn allows(&self, card: &str) -> bool {
        (self.names.as_ref()).is_none_or(|names| names.iter().any(|it| &**it == card))
    }

    pub(crate) fn validate(&self, has_tls: bool) -> Result<(), Error> {
        check_range("the queue_pairs of rails", self.queue_pairs, 1..=16)?;
        let text = match &self.names {
            _ if has_tls => {
                "rails cannot be used with TLS, which sends all data through the connection's own queue pair"
            }
            Some(names) if names.is_empty() || names.iter().any(|it| it.is_empty()) => {
                "rails needs the names of cards, such as mlx5_0"
            }
            _ => return Ok(()),
        };
        Err(Error::new(ErrorKind::InvalidInput, text))
    }
}

/// This host's cards on one fabric, as they come and go.
struct CardWatch {
    looks: BoxStream<'static, Vec<Card>>,
    /// `None` until the first look has ended.
    cards: Option<Vec<Card>>,
}

impl CardWatch {
    fn new(fabric: Address) -> Self {
        let look = |(fabric, has_looked)| async move {
            if has_looked {
                tokio::time::sleep(LOOK_AGAIN).await;
            }
            Some((fabric::cards(&fabric).await, (fabric, true)))
        };
        Self {
            looks: futures::stream::unfold((fabric, false), look).boxed(),
            cards: None,
        }
    }

    /// Returns whether it has looked again.
    fn refresh(&mut self, cx: &mut Context<'_>) -> bool {
        let mut has_looked = false;
        while let Poll::Ready(cards @ Some(_)) = self.looks.poll_next_unpin(cx) {
            (self.cards, has_looked) = (cards, true);
        }
        has_looked
    }
}
