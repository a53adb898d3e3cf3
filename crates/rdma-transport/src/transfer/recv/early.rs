//! Receives that were posted before their transfer was offered, to save a round trip.
//!
//! The receiver guessed at their sizes, and cannot take them back. So the sender uses each up: the first
//! with as much of the transfer as it can put in them, and the rest with a *filler* of one byte, which the
//! receiver undoes. Its offer says how much that was. The pieces may land before the offer is read, so
//! their lengths are kept, and count for nothing until then.

use crate::{Error, transfer::wrong_size, wire::transfer::FILLER};

pub(super) struct Early {
    /// The size of each receive, and once it has completed, the length of what it got.
    pieces: Vec<(usize, Option<usize>)>,
    /// How many of the transfer's bytes they take, once the offer has said so.
    len: Option<usize>,
}

impl Early {
    pub(super) fn new(sizes: &[u32]) -> Self {
        Self {
            pieces: sizes.iter().map(|size| (*size as usize, None)).collect(),
            len: None,
        }
    }

    pub(super) fn bind(&mut self, len: usize) {
        self.len = Some(len);
    }

    pub(super) fn on_arrived(&mut self, len: usize) {
        if let Some((_, arrived)) = self.pieces.iter_mut().find(|it| it.1.is_none()) {
            *arrived = Some(len);
        }
    }

    /// Fails if a piece that has landed is not as long as the offer says.
    pub(super) fn check(&self) -> Result<(), Error> {
        let mut landed = 0;
        for (size, arrived) in &self.pieces {
            let Some((total, arrived)) = self.len.zip(*arrived) else {
                break;
            };
            let due = (total - landed).min(*size);
            if due == FILLER {
                return Err(Error::protocol(
                    "it put a single byte of data in an early receive",
                ));
            } else if arrived != due.max(FILLER) {
                return Err(wrong_size(arrived, due.max(FILLER)));
            }
            landed += due;
        }
        Ok(())
    }
}
