//! The records that most calls consist of, borrowed from where their bytes already lie.

use super::frame::{HEADER, Opening, RecordHeader, flag, get, kind};

/// The most bytes of its frame before its sections: a timeout and two sizes.
pub(crate) const MAX_BRIEF_PREFIX: usize = HEADER + 8 + 2 * 4;

/// A record that is whole in one frame, and has no more than headers, a message and the end. It can be
/// written or read in one step, so nothing of it has to be queued or remembered.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Brief<'a> {
    flags: u8,
    pub(crate) metadata: &'a [u8],
    pub(crate) message: &'a [u8],
}

impl<'a> Brief<'a> {
    #[inline(always)]
    pub(crate) fn new(metadata: &'a [u8], message: Option<&'a [u8]>, ends: bool) -> Self {
        let flag_if = |holds: bool, flag: u8| u8::from(holds) * flag;
        Self {
            flags: flag_if(!metadata.is_empty(), flag::METADATA)
                | flag_if(message.is_some(), flag::MESSAGE)
                | flag_if(ends, flag::END),
            metadata,
            message: message.unwrap_or_default(),
        }
    }

    #[inline(always)]
    pub(crate) fn header(&self) -> RecordHeader {
        RecordHeader {
            flags: self.flags & BRIEF_FLAGS,
            metadata: self.metadata.len() as u32,
            message: self.message.len() as u32,
            ..RecordHeader::default()
        }
    }

    /// The call's id, what opens the call, and the record. `None` for any other frame, sound or not,
    /// and for one that names its method.
    #[inline(always)]
    pub(crate) fn decode(mut frame: &'a [u8]) -> Option<(u32, Option<Opening<&'a str>>, Self)> {
        let [kind, flags, m0, m1, id @ ..] = get::<HEADER>(&mut frame)?;
        let opening = match (kind, flags & !BRIEF_FLAGS) {
            (kind::DATA, 0) => None,
            (kind::OPEN, 0 | flag::TIMEOUT) => Some(Opening::unnamed(
                flags,
                u16::from_le_bytes([m0, m1]),
                &mut frame,
            )?),
            _ => return None,
        };
        let header = RecordHeader::decode(flags & BRIEF_FLAGS, &mut frame)?;
        let (metadata, message) = frame.split_at_checked(header.metadata as usize)?;
        let brief = Self {
            flags: header.flags,
            metadata,
            message,
        };
        (message.len() == header.message as usize).then_some((
            u32::from_le_bytes(id),
            opening,
            brief,
        ))
    }
}

const BRIEF_FLAGS: u8 = flag::METADATA | flag::MESSAGE | flag::END;
