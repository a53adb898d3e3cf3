//! The layout of a target.

use std::{
    ops::Range,
    sync::Arc,
    task::{Poll, Waker, ready},
};

use super::{
    Card, Few, Keyring, Layout, Padding, Scatter, Span,
    piece::{Notice, Piece},
};
use crate::memory::{Device, Target, copy_reason::CopyReason};

/// It is cut from front to back, so no two of its pieces overlap.
pub(crate) struct TargetLayout(Layout);

impl TargetLayout {
    /// The layout of the first `range.end` bytes of `target`, to be cut from `range.start` on.
    ///
    /// # Panics
    /// If the target has another layout, or a piece of one.
    pub(crate) fn poll(
        target: &mut Arc<Target>,
        range: Range<usize>,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<Self, CopyReason>> {
        assert!(Arc::get_mut(target).is_some() && range.end <= target.capacity());
        let mut keyring = Keyring::new(device, waker);
        let (mut spans, mut page_size) = (Few::new(), None);
        if let Some(slice) = target.as_device() {
            spans = keyring.device_spans(slice.place(), range.end)?;
            page_size = slice.place().page_size();
        } else if let Some(pages) = target.as_pages() {
            let (key, count) = (
                keyring.key_for(pages.raw(0).as_ptr())?,
                range.end.div_ceil(pages.page_size()),
            );
            page_size = Some(pages.page_size());
            let pages = pages.raw_iter().take(count);
            spans = Vec::from_iter(pages.map(|it| Span::of(it.as_ptr(), key))).into();
        } else {
            let mut len = 0;
            spans.reserve_exact(target.count());
            for segment in (0..target.count()).map(|index| target.raw_segment(index).as_ptr()) {
                if len < range.end && !segment.is_empty() {
                    spans.push(Span::of(segment, keyring.key_for(segment)?));
                    len += segment.len();
                }
            }
        }
        let is_on_device = target.as_device().is_some();
        let mut layout = ready!(keyring.finish((spans, page_size), target.clone(), is_on_device));
        layout.seek(range.start);
        Poll::Ready(Ok(Self(layout)))
    }

    /// Ready once pieces can be cut for `device`, which may be another than the first.
    #[inline]
    pub(crate) fn poll_card(
        &mut self,
        device: &Arc<Device>,
        waker: &Waker,
    ) -> Poll<Result<Card, CopyReason>> {
        self.0.poll_card(device, waker)
    }

    /// The next piece: `most` bytes, which it still has, or as many as `segments` segments hold beside the padding.
    ///
    /// # Panics
    /// If device memory has no padding.
    pub(crate) fn cut(
        &mut self,
        (card, segments): (Card, usize),
        most: usize,
        padding: Option<&Padding>,
        notice: Notice,
    ) -> Scatter {
        assert!(padding.is_some() || !self.0.hold.is_on_device);
        let segments = segments - usize::from(padding.is_some());
        let run = self.0.next_run(card, most, segments);
        Scatter::new(Piece::InPlace(run), padding, notice)
    }

    /// Leaves the next `len` bytes to be filled in another way.
    pub(crate) fn skip(&mut self, len: usize) {
        self.0.seek(self.0.cursor.position + len);
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;

    use tokio::sync::oneshot;

    use super::*;
    use crate::{
        memory::{Buffer, Unregistered, device::tests::device},
        wire::transfer::FILLER,
    };

    #[tokio::test]
    async fn a_filler_leaves_no_trace_in_its_destination_and_data_does() {
        let device = device(&Arc::default(), 4096, Unregistered);
        let filler = [9; FILLER];
        // A receive can also be flushed after the filler has been written.
        for (sent, lands, left) in [
            (&filler[..], true, [7, 7, 7]),
            (&filler, false, [7, 7, 7]),
            (&[1, 2], true, [1, 2, 7]),
        ] {
            let mut buffer = Buffer::register([7; 3]);
            let back = buffer.on_return();
            let mut target = Arc::new(Target::from(vec![buffer]));
            let mut layout =
                poll_fn(|cx| TargetLayout::poll(&mut target, 0..3, &device, cx.waker()))
                    .await
                    .unwrap();
            let notice = Arc::new(oneshot::channel().0);
            let mut piece = layout.cut((Card(None), 1), 3, None, notice);
            piece.undo_filler();
            piece.fill([sent].iter());
            match lands {
                true => piece.on_landed(sent.len()),
                false => drop(piece),
            }
            drop((layout, target));
            assert_eq!(*back.await, left);
        }
    }
}
