//! Where a small message is encoded before a connection's lock is taken.

use std::{cell::Cell, mem};

use super::{payload::Encode, unencodable};
use crate::{Status, user_code};

thread_local!(static SPACE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) });

/// This thread's space, which grows to the largest message. It is taken out while it is used, since
/// an encoder may make a call of its own.
pub(crate) struct Scratch(Vec<u8>);

impl Scratch {
    #[inline(always)]
    pub(crate) fn take() -> Self {
        Self(SPACE.try_with(Cell::take).unwrap_or_default())
    }

    #[inline(always)]
    pub(crate) fn encode(
        &mut self,
        message: &(impl Encode + ?Sized),
        len: usize,
    ) -> Result<&[u8], Status> {
        if self.0.len() < len {
            self.0.resize(len, 0);
        }
        let target = &mut self.0[..len];
        // One that falls short would send what is left of another's.
        match user_code::run("a message's encoder", || message.encode(target)) {
            Ok(0) => Ok(target),
            _ => Err(unencodable()),
        }
    }
}

impl Drop for Scratch {
    #[inline(always)]
    fn drop(&mut self) {
        let _ = SPACE.try_with(|space| space.set(mem::take(&mut self.0)));
    }
}
