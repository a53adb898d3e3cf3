//! Where a small message is encoded before a connection's lock is taken.

use std::{cell::Cell, mem};

use super::{payload::Encode, unencodable};
use crate::{Status, user_code};

/// A message of up to this size may wait in its space, so it gets none that is larger.
pub(super) const SMALL: usize = 512;

thread_local!(static SPACES: [Cell<Option<Box<[u8]>>>; 2] = const { [const { Cell::new(None) }; 2] });

/// One of this thread's two spaces, each of which grows to its largest message. It is taken out while it
/// is used, since an encoder may make a call of its own. The thread then starts another.
pub(crate) struct Scratch {
    space: Box<[u8]>,
    len: u32,
    /// Which of the two it goes back to.
    is_large: bool,
}

impl Scratch {
    #[inline(always)]
    pub(crate) fn take(len: usize) -> Self {
        let is_large = len > SMALL;
        let space = SPACES.try_with(|it| it[usize::from(is_large)].take());
        let space = space.ok().flatten().unwrap_or_default();
        Self {
            space,
            len: 0,
            is_large,
        }
    }

    #[inline(always)]
    pub(crate) fn encode(
        &mut self,
        message: &(impl Encode + ?Sized),
        len: usize,
    ) -> Result<&[u8], Status> {
        if self.space.len() < len {
            self.space = vec![0; len.next_power_of_two()].into();
        }
        self.len = len as u32;
        let target = &mut self.space[..len];
        // One that falls short would send what is left of another's.
        match user_code::run("a message's encoder", || message.encode(target)) {
            Ok(0) => Ok(target),
            _ => Err(unencodable()),
        }
    }

    /// The last message that was encoded.
    #[inline(always)]
    pub(super) fn encoded(&self) -> &[u8] {
        &self.space[..self.len as usize]
    }
}

impl Clone for Scratch {
    fn clone(&self) -> Self {
        let space = self.encoded().into();
        Self { space, ..*self }
    }
}

impl Drop for Scratch {
    #[inline(always)]
    fn drop(&mut self) {
        let space = mem::take(&mut self.space);
        let _ = SPACES.try_with(|it| it[usize::from(self.is_large)].set(Some(space)));
    }
}
