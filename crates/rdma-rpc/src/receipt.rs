//! What became of an attachment, for its sender.

use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use tokio::sync::watch;

/// What became of an attachment that was sent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Delivery {
    /// The receiver asked for it, and all of it arrived.
    Taken,
    /// The receiver does not have it. It dropped the attachment, or the call failed on its side.
    Refused,
    /// No answer came: it was never sent, this side gave its call up or saw its deadline pass, or the
    /// connection ended. If the connection ended just as the last of it arrived, the receiver may have it all the same.
    Lost,
}

/// Resolves to an attachment's [`Delivery`]. See [`Attachment::receipt`](crate::Attachment::receipt).
#[must_use = "the outcome comes only through this future"]
pub struct Receipt(BoxFuture<'static, Delivery>);

/// The other end of a receipt.
///
/// A request may be sent more than once, and each attempt has a clone. So an outcome short of `Taken`
/// stands only once every clone is gone, and `Refused` only if no attempt was `Lost`.
#[derive(Clone, Default)]
pub(crate) struct Reporter(watch::Sender<Option<Delivery>>);

impl Reporter {
    pub(crate) fn receipt(&self) -> Receipt {
        let mut outcome = self.0.subscribe();
        Receipt(Box::pin(async move {
            let _ = outcome.wait_for(|it| *it == Some(Delivery::Taken)).await;
            outcome.borrow().unwrap_or(Delivery::Lost)
        }))
    }

    pub(crate) fn report(self, delivery: Delivery) {
        self.0.send_modify(|outcome| {
            if delivery == Delivery::Taken || matches!(outcome, None | Some(Delivery::Refused)) {
                *outcome = Some(delivery);
            }
        });
    }
}

impl Future for Receipt {
    type Output = Delivery;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Delivery> {
        self.0.as_mut().poll(cx)
    }
}

impl fmt::Debug for Receipt {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Receipt").finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;

    use super::{Delivery::*, *};

    #[test]
    fn several_attempts_give_the_outcome_that_claims_no_more_than_is_known() {
        for (attempts, expected) in [
            (&[][..], Lost),
            (&[Refused, Refused], Refused),
            (&[Refused, Lost], Lost),
            (&[Lost, Refused], Lost),
            (&[Lost, Taken, Refused, Lost], Taken),
        ] {
            let request = Reporter::default();
            let [early, late] = [(); 2].map(|()| request.receipt());
            attempts.iter().for_each(|it| request.clone().report(*it));
            assert_eq!(
                early.now_or_never(),
                Some(expected).filter(|it| *it == Taken)
            );
            drop(request);
            assert_eq!(late.now_or_never(), Some(expected));
        }
    }
}
