//! The frames of calls.
//!
//! Each begins with a kind, flags, a method number and an id. A *record* is one step of a call:
//! any of headers, a message, an attachment and the end. Its first frame gives the size of each
//! section, and MORE frames carry what did not fit.

use bytes::{Buf, BufMut, Bytes};
use rdma_transport::link::Offer;

use super::violation;
use crate::{Code, Error, method::is_valid_path};

pub(crate) const HEADER: usize = 8;
/// The most bytes of a record's first frame before its sections.
pub(crate) const MAX_PREFIX: usize = HEADER + 8 + 256 + 4 * 3 + 2 * Offer::SIZE;
/// In place of an attachment's size: its offer follows.
const IS_OFFERED: u32 = u32::MAX;
/// The method number of a call whose name is not to be remembered.
pub(crate) const UNNUMBERED: u16 = u16::MAX;
/// Fits the smallest frame.
const MAX_RESET_TEXT: usize = 480;
pub(crate) const MAX_CONTROL_FRAME: usize = HEADER + 1 + MAX_RESET_TEXT;

pub(crate) mod kind {
    pub(crate) const OPEN: u8 = 1;
    pub(crate) const DATA: u8 = 2;
    pub(crate) const MORE: u8 = 3;
    pub(super) const WINDOW: u8 = 4;
    pub(super) const DESTINATION: u8 = 5;
    pub(super) const CANCEL: u8 = 6;
    pub(super) const RESET: u8 = 7;
    pub(super) const REFUSED: u8 = 8;
    pub(super) const GOAWAY: u8 = 9;
    pub(super) const WIDEN: u8 = 10;
    pub(super) const PAUSED: u8 = 11;
    pub(super) const WANT: u8 = 12;
    /// Unknown kinds from here up are skipped.
    pub(super) const FIRST_OPTIONAL: u8 = 0x80;
}

pub(crate) mod flag {
    pub(crate) const MESSAGE: u8 = 1;
    pub(crate) const END: u8 = 2;
    pub(crate) const METADATA: u8 = 4;
    pub(crate) const STATUS: u8 = 8;
    pub(crate) const ATTACHMENT: u8 = 16;
    /// It has a message, which is offered as a transfer. This excludes MESSAGE.
    pub(crate) const OFFERED: u8 = 32;
    /// On OPEN.
    pub(crate) const TIMEOUT: u8 = 64;
    /// On DATA that has only OFFERED: the transfer is a batch of messages, each after its size.
    pub(crate) const BATCH: u8 = 64;
    pub(super) const NAME: u8 = 128;
    /// On REFUSED: the call should go to another server.
    pub(super) const DRAINING: u8 = 1;
}

/// What a record holds. A size is that of a section, and is zero if it has none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct RecordHeader {
    pub(crate) flags: u8,
    pub(crate) metadata: u32,
    pub(crate) message: u32,
    pub(crate) attachment: u32,
    pub(crate) status: u32,
    pub(crate) message_offer: Option<Offer>,
    pub(crate) attachment_offer: Option<Offer>,
}

/// What only the first record of a call has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Opening<Name> {
    pub(crate) method: u16,
    pub(crate) name: Option<Name>,
    pub(crate) timeout_micros: Option<u64>,
}

/// The end of a call that did not come to its own.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Reset {
    pub(crate) verdict: Verdict,
    pub(crate) code: Code,
    pub(crate) text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    MayHaveRun,
    Refused,
    Draining,
}

/// A small frame that is not held back by windows or by other calls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum ControlFrame {
    Window {
        call: u32,
        bytes: u32,
    },
    /// The call has the wide window from now on.
    Widen {
        call: u32,
    },
    /// The server holds the response's next message back, to save memory.
    Paused {
        call: u32,
    },
    /// The client's reader waits for that message.
    Want {
        call: u32,
    },
    /// The client has posted receives, under this tag, for the first attachment of the response.
    Destination {
        call: u32,
        tag: u32,
    },
    Cancel {
        call: u32,
    },
    Reset {
        call: u32,
        reset: Box<Reset>,
    },
    GoAway,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Frame {
    Open {
        call: u32,
        opening: Opening<Box<str>>,
        header: RecordHeader,
        data: Bytes,
    },
    Data {
        call: u32,
        header: RecordHeader,
        data: Bytes,
    },
    More {
        call: u32,
        data: Bytes,
    },
    Control(ControlFrame),
    Unknown,
}

pub(crate) fn frame_header(kind: u8, flags: u8, method: u16, id: u32) -> [u8; HEADER] {
    let fields = u64::from(kind) | u64::from(flags) << 8 | u64::from(method) << 16;
    (fields | u64::from(id) << 32).to_le_bytes()
}

/// Splits `len` bytes off the front of the space being written.
pub(crate) fn claim<'a>(space: &mut &'a mut [u8], len: usize) -> &'a mut [u8] {
    let (front, back) = std::mem::take(space).split_at_mut(len);
    *space = back;
    front
}

#[inline(always)]
fn put<const N: usize>(space: &mut &mut [u8], bytes: [u8; N]) {
    let Some((place, rest)) = std::mem::take(space).split_first_chunk_mut() else {
        unreachable!("a frame's space is sized first");
    };
    (*place, *space) = (bytes, rest);
}

pub(super) fn get<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    let (front, back) = bytes.split_first_chunk()?;
    *bytes = back;
    Some(*front)
}

impl RecordHeader {
    pub(crate) fn has(&self, flags: u8) -> bool {
        self.flags & flags != 0
    }

    /// The ids of its offers.
    pub(crate) fn offers(&self) -> impl Iterator<Item = u32> + use<> {
        let offers = [self.message_offer, self.attachment_offer];
        offers.into_iter().flatten().map(|offer| offer.id())
    }

    /// The bytes of all sections, which come in the order of the fields here.
    pub(crate) fn body_len(&self) -> u64 {
        u64::from(self.metadata)
            + u64::from(self.message)
            + u64::from(self.attachment)
            + u64::from(self.status)
    }

    /// The bytes of a record's first frame before its sections.
    #[inline(always)]
    pub(crate) fn prefix_len(&self, opening: Option<&Opening<&str>>) -> usize {
        let sized = flag::MESSAGE | flag::METADATA | flag::ATTACHMENT | flag::STATUS;
        let sizes = 4 * (self.flags & sized).count_ones() as usize;
        let opening = opening.map_or(0, |opening| {
            opening.timeout_micros.map_or(0, |_| 8) + opening.name.map_or(0, |name| 1 + name.len())
        });
        let offers = usize::from(self.message_offer.is_some())
            + usize::from(self.attachment_offer.is_some());
        HEADER + opening + sizes + offers * Offer::SIZE
    }

    #[inline(always)]
    pub(crate) fn encode(&self, call: u32, opening: Option<&Opening<&str>>, space: &mut &mut [u8]) {
        match opening {
            None => put(space, frame_header(kind::DATA, self.flags, 0, call)),
            Some(opening) => {
                let flags = self.flags
                    | opening.timeout_micros.map_or(0, |_| flag::TIMEOUT)
                    | opening.name.map_or(0, |_| flag::NAME);
                put(space, frame_header(kind::OPEN, flags, opening.method, call));
                if let Some(micros) = opening.timeout_micros {
                    put(space, micros.to_le_bytes());
                }
                if let Some(name) = opening.name {
                    put(space, [name.len() as u8]);
                    claim(space, name.len()).copy_from_slice(name.as_bytes());
                }
            }
        }
        if self.has(flag::METADATA) {
            put(space, self.metadata.to_le_bytes());
        }
        if self.has(flag::MESSAGE) {
            put(space, self.message.to_le_bytes());
        } else if let Some(offer) = &self.message_offer {
            put(space, offer.encode());
        }
        if let Some(offer) = &self.attachment_offer {
            put(space, IS_OFFERED.to_le_bytes());
            put(space, offer.encode());
        } else if self.has(flag::ATTACHMENT) {
            put(space, self.attachment.to_le_bytes());
        }
        if self.has(flag::STATUS) {
            put(space, self.status.to_le_bytes());
        }
    }

    #[inline(always)]
    pub(super) fn decode(flags: u8, bytes: &mut &[u8]) -> Option<Self> {
        let size = |wanted: u8, bytes: &mut &[u8]| match flags & wanted {
            0 => Some(0),
            _ => get(bytes).map(u32::from_le_bytes),
        };
        // The id 0 stands for no offer.
        let offer = |bytes: &mut &[u8]| Offer::decode(get(bytes)?).filter(|it| it.id() != 0);
        let mut header = Self {
            flags: flags & !(flag::TIMEOUT | flag::NAME),
            metadata: size(flag::METADATA, bytes)?,
            message: size(flag::MESSAGE, bytes)?,
            ..Self::default()
        };
        if header.has(flag::OFFERED) {
            header.message_offer = Some(offer(bytes)?);
        }
        match size(flag::ATTACHMENT, bytes)? {
            IS_OFFERED => header.attachment_offer = Some(offer(bytes)?),
            size => header.attachment = size,
        }
        header.status = size(flag::STATUS, bytes)?;
        let senseless = header.has(flag::OFFERED) && header.has(flag::MESSAGE)
            || header.has(flag::ATTACHMENT) && !header.has(flag::MESSAGE | flag::OFFERED)
            || header.has(flag::STATUS) && !header.has(flag::END)
            || bytes.len() as u64 > header.body_len();
        (!senseless).then_some(header)
    }
}

impl<Name> Opening<Name> {
    #[inline(always)]
    pub(super) fn unnamed(flags: u8, method: u16, bytes: &mut &[u8]) -> Option<Self> {
        let mut opening = Self {
            method,
            name: None,
            timeout_micros: None,
        };
        if flags & flag::TIMEOUT != 0 {
            opening.timeout_micros = Some(u64::from_le_bytes(get(bytes)?));
        }
        Some(opening)
    }
}

impl Opening<Box<str>> {
    fn decode(flags: u8, method: u16, bytes: &mut &[u8]) -> Option<Self> {
        let mut opening = Self::unnamed(flags, method, bytes)?;
        if flags & flag::NAME != 0 {
            let [len] = get(bytes)?;
            let name = bytes
                .split_off(..usize::from(len))
                .filter(|name| is_valid_path(name))?;
            opening.name = Some(str::from_utf8(name).ok()?.into());
        }
        Some(opening)
    }
}

impl Reset {
    pub(crate) fn new(verdict: Verdict, code: Code, text: &str) -> Box<Self> {
        let text = text[..text.floor_char_boundary(MAX_RESET_TEXT)].to_owned();
        Box::new(Self {
            verdict,
            code,
            text,
        })
    }
}

impl ControlFrame {
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Window { .. } | Self::Destination { .. } => HEADER + 4,
            Self::Reset { reset, .. } => HEADER + 1 + reset.text.len(),
            _ => HEADER,
        }
    }

    pub(crate) fn encode(&self, mut space: &mut [u8]) {
        let (kind, flags, id) = match *self {
            Self::Window { call, .. } => (kind::WINDOW, 0, call),
            Self::Destination { call, .. } => (kind::DESTINATION, 0, call),
            Self::Widen { call } => (kind::WIDEN, 0, call),
            Self::Paused { call } => (kind::PAUSED, 0, call),
            Self::Want { call } => (kind::WANT, 0, call),
            Self::Cancel { call } => (kind::CANCEL, 0, call),
            Self::Reset { call, ref reset } => match reset.verdict {
                Verdict::MayHaveRun => (kind::RESET, 0, call),
                Verdict::Refused => (kind::REFUSED, 0, call),
                Verdict::Draining => (kind::REFUSED, flag::DRAINING, call),
            },
            Self::GoAway => (kind::GOAWAY, 0, 0),
        };
        space.put_slice(&frame_header(kind, flags, 0, id));
        match self {
            Self::Window { bytes: field, .. } | Self::Destination { tag: field, .. } => {
                space.put_u32_le(*field)
            }
            Self::Reset { reset, .. } => {
                space.put_u8(reset.code as u8);
                space.put_slice(reset.text.as_bytes());
            }
            _ => {}
        }
    }

    /// Ignores what follows the known fields.
    fn decode(kind: u8, flags: u8, id: u32, mut bytes: &[u8]) -> Option<Self> {
        let mut count = || get(&mut bytes).map(u32::from_le_bytes);
        Some(match kind {
            kind::WINDOW => Self::Window {
                call: id,
                bytes: count()?,
            },
            kind::DESTINATION => Self::Destination {
                call: id,
                tag: count()?,
            },
            kind::WIDEN => Self::Widen { call: id },
            kind::PAUSED => Self::Paused { call: id },
            kind::WANT => Self::Want { call: id },
            kind::CANCEL => Self::Cancel { call: id },
            kind::RESET | kind::REFUSED => {
                let verdict = match (kind, flags & flag::DRAINING) {
                    (kind::RESET, _) => Verdict::MayHaveRun,
                    (_, 0) => Verdict::Refused,
                    _ => Verdict::Draining,
                };
                let (code, text) = bytes.split_first().filter(|(code, _)| **code != 0)?;
                let text = String::from_utf8_lossy(text);
                let reset = Reset::new(verdict, Code::from_i32((*code).into()), &text);
                Self::Reset { call: id, reset }
            }
            kind::GOAWAY => Self::GoAway,
            _ => return None,
        })
    }
}

impl Frame {
    pub(crate) fn decode(mut data: Bytes) -> Result<Self, Error> {
        let mut rest = &data[..];
        let Some([kind, flags, m0, m1, id @ ..]) = get::<HEADER>(&mut rest) else {
            return Err(violation(format_args!("a frame of only {} B", data.len())));
        };
        let id = u32::from_le_bytes(id);
        let malformed = || violation(format_args!("a malformed or unknown frame of kind {kind}"));
        match kind {
            kind::OPEN => {
                let method = u16::from_le_bytes([m0, m1]);
                let opening = Opening::decode(flags, method, &mut rest).ok_or_else(malformed)?;
                let header = RecordHeader::decode(flags, &mut rest).ok_or_else(malformed)?;
                data.advance(data.len() - rest.len());
                Ok(Self::Open {
                    call: id,
                    opening,
                    header,
                    data,
                })
            }
            kind::DATA => {
                let mut header = RecordHeader::decode(flags, &mut rest).ok_or_else(malformed)?;
                match flags & flag::BATCH {
                    0 => {}
                    _ if header.flags == flag::OFFERED => header.flags |= flag::BATCH,
                    _ => return Err(malformed()),
                }
                data.advance(data.len() - rest.len());
                Ok(Self::Data {
                    call: id,
                    header,
                    data,
                })
            }
            kind::MORE => Ok(Self::More {
                call: id,
                data: data.split_off(HEADER),
            }),
            kind::FIRST_OPTIONAL.. => Ok(Self::Unknown),
            _ => ControlFrame::decode(kind, flags, id, rest)
                .map(Self::Control)
                .ok_or_else(malformed),
        }
    }
}
