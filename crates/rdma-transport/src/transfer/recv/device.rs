//! Taking what has arrived on the host on to device memory.

use std::{mem, task::Poll};

use bytes::BufMut;

use super::{Incoming, Name, Receives};
use crate::{
    Error,
    memory::{
        Buffer,
        copier::{Copying, chunk_for},
    },
    transfer::{TransferEvent, event::Output, lanes::Lanes},
};

/// A copy or a flush that a transfer waits for.
pub(super) struct Copy {
    pub(super) id: u32,
    /// What it counts for among its transfer's uncopied bytes.
    pub(super) len: usize,
    pub(super) copying: Copying<()>,
}

impl Receives {
    /// `buffer` has the bytes from `offset` on, which already count as uncopied.
    pub(super) fn begin_copy(&mut self, id: u32, offset: usize, buffer: Buffer) {
        if let Some(transfer) = self.transfers.get(&Name::Id(id))
            && let Some(slice) = transfer.target.as_device()
        {
            let len = buffer.len();
            let copying = slice.place().write(offset, buffer, transfer.target.clone());
            self.copies.push(Copy { id, len, copying });
        }
    }

    /// `data` is the next that a transfer has asked for in frames.
    pub(super) fn gather(&mut self, id: u32, mut data: &[u8]) -> Result<(), Error> {
        while let Some(transfer) = self
            .transfers
            .get_mut(&Name::Id(id))
            .filter(|_| !data.is_empty())
        {
            let len = (transfer.asked - transfer.landed).min(chunk_for(transfer.len));
            let mut writer = match transfer.gathering.take() {
                Some(writer) => writer,
                None => transfer.host_buffer(len)?,
            };
            let front;
            (front, data) = data.split_at(data.len().min(writer.remaining_mut()));
            writer.put_slice(front);
            transfer.landed += front.len();
            transfer.uncopied += front.len();
            let offset = transfer.landed - writer.len();
            match writer.has_remaining_mut() {
                true => transfer.gathering = Some(writer),
                false => self.begin_copy(id, offset, writer.finish()),
            }
        }
        Ok(())
    }

    pub(super) fn bytes_being_copied(&self) -> usize {
        self.copies.iter().map(|it| it.len).sum()
    }

    /// Moves on the transfers whose copies have ended, and has the others wake the link.
    #[inline(never)]
    pub(super) fn poll_copies(&mut self, lanes: &mut Lanes, out: &mut Output) {
        loop {
            let mut ended = Vec::new();
            self.copies
                .retain_mut(|copy| match copy.copying.poll_with(lanes.waker()) {
                    Poll::Ready(outcome) => {
                        ended.push((copy.id, copy.len, outcome));
                        false
                    }
                    Poll::Pending => true,
                });
            if ended.is_empty() {
                return;
            }
            for (id, len, outcome) in ended {
                match (self.transfers.get_mut(&Name::Id(id)), outcome) {
                    (Some(transfer), Ok(())) => transfer.uncopied -= len,
                    (Some(_), Err(error)) => self.fail(id, error, out),
                    (None, _) => {}
                }
                self.step(id, lanes, out);
            }
        }
    }

    #[cold]
    pub(super) fn fail(&mut self, id: u32, error: Error, out: &mut Output) {
        self.remove(Name::Id(id));
        out.event(TransferEvent::TargetFailed { id, error });
    }
}

impl Incoming {
    /// It has all landed. If a card's writes are not yet visible, this makes them so.
    #[inline]
    pub(super) fn begin_flush(&mut self, id: u32) -> Option<Copy> {
        let slice = mem::take(&mut self.needs_flush).then(|| self.target.as_device())??;
        let (len, copying) = (1, slice.place().copier().flush()?);
        self.uncopied += len;
        Some(Copy { id, len, copying })
    }
}
