//! An offer, and the frames by which its transfer is asked for, moved and ended.

use bytes::{Buf, BufMut, TryGetError};

use super::{
    Token,
    session::{judge, read_token},
};
use crate::Error;

/// The largest piece.
pub(crate) const MAX_PIECE: usize = 1 << 20;
/// An offer allows pieces of at least this size, or none.
pub(crate) const MIN_PIECE_LIMIT: usize = 4096;
/// The most pieces that one frame lists.
pub(crate) const MAX_LISTED: usize = 64;

/// The sizes of the pieces that one frame lists.
pub(crate) type Sizes = smallvec::SmallVec<[u32; 4]>;

/// What a receiver needs to know to take a [transfer](crate::link#transfers). Carry it in a frame of
/// your own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offer {
    pub(crate) id: u32,
    pub(crate) len: u64,
    /// The sender can gather any range of up to this size in one SEND. With 0, it sends only frames.
    pub(crate) largest_piece: u32,
    /// The tag of the receiver's early receives, and how many of its first bytes go into those.
    pub(crate) early: (u32, u32),
}

impl Offer {
    /// The length of its encoding.
    pub const SIZE: usize = 24;

    /// The id that its sender chose.
    pub fn id(&self) -> u32 {
        self.id
    }

    /// The size of the transfer, in bytes.
    pub fn size(&self) -> usize {
        self.len.try_into().unwrap_or(usize::MAX)
    }

    /// The tag given to [`Link::expect`](crate::link::Link::expect), if the transfer has begun to fill
    /// that target.
    pub fn expected_as(&self) -> Option<u32> {
        (self.early.1 > 0).then_some(self.early.0)
    }

    /// Its bytes.
    pub fn encode(&self) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut space = &mut bytes[..];
        space.put_u32_le(self.id);
        space.put_u64_le(self.len);
        for field in [self.largest_piece, self.early.0, self.early.1] {
            space.put_u32_le(field);
        }
        bytes
    }

    /// `None` if no lawful peer could have sent it.
    pub fn decode(bytes: [u8; Self::SIZE]) -> Option<Self> {
        let mut bytes = &bytes[..];
        let offer = Self {
            id: bytes.get_u32_le(),
            len: bytes.get_u64_le(),
            largest_piece: bytes.get_u32_le(),
            early: (bytes.get_u32_le(), bytes.get_u32_le()),
        };
        let is_lawful = match offer.largest_piece as usize {
            0 => offer.early.1 == 0,
            MIN_PIECE_LIMIT..=MAX_PIECE => u64::from(offer.early.1) <= offer.len,
            _ => false,
        };
        is_lawful.then_some(offer)
    }
}

/// `lane` numbers a link's second queue pairs from 1.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TransferFrame {
    /// From the server: the token for the next lane.
    Invite {
        lane: u32,
        token: Token,
    },
    /// That lane is gone. With `rests`, neither side should use another for a while.
    Lost {
        lane: u32,
        rests: bool,
    },
    /// Receives of these sizes are posted, for a transfer's bytes from `offset` on.
    Ready {
        lane: u32,
        id: u32,
        offset: u64,
        sizes: Sizes,
    },
    /// Receives are posted for the start of a transfer that has yet to be offered.
    Early {
        lane: u32,
        tag: u32,
        sizes: Sizes,
    },
    /// None will be, so those should be used up.
    Forget {
        tag: u32,
    },
    /// Send these bytes in frames.
    Ask {
        id: u32,
        offset: u64,
        len: u32,
    },
    Done {
        id: u32,
    },
    Decline {
        id: u32,
    },
    Withdraw {
        id: u32,
        /// For the owner of the link.
        reason: u8,
    },
}

impl TransferFrame {
    pub(crate) fn kind(&self) -> u8 {
        match self {
            Self::Invite { .. } => 16,
            Self::Lost { .. } => 17,
            Self::Ready { .. } => 18,
            Self::Early { .. } => 19,
            Self::Forget { .. } => 20,
            Self::Ask { .. } => 21,
            Self::Done { .. } => 22,
            Self::Decline { .. } => 23,
            Self::Withdraw { .. } => 24,
        }
    }

    /// The length of its content.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Invite { .. } => 20,
            Self::Lost { .. } | Self::Withdraw { .. } => 5,
            Self::Ready { sizes, .. } => 16 + 4 * sizes.len(),
            Self::Early { sizes, .. } => 8 + 4 * sizes.len(),
            Self::Ask { .. } => 16,
            Self::Forget { .. } | Self::Done { .. } | Self::Decline { .. } => 4,
        }
    }

    pub(crate) fn encode(&self, mut space: &mut [u8]) {
        let mut put = |bytes: &[u8]| space.put_slice(bytes);
        match self {
            Self::Invite { lane, token } => {
                put(&lane.to_le_bytes());
                put(token);
            }
            Self::Lost { lane, rests } => {
                put(&lane.to_le_bytes());
                put(&[u8::from(*rests)]);
            }
            Self::Ready {
                lane,
                id,
                offset,
                sizes,
            } => {
                put(&lane.to_le_bytes());
                put(&id.to_le_bytes());
                put(&offset.to_le_bytes());
                sizes.iter().for_each(|size| put(&size.to_le_bytes()));
            }
            Self::Early { lane, tag, sizes } => {
                let fields = [lane, tag].into_iter().chain(sizes);
                fields.for_each(|field| put(&field.to_le_bytes()));
            }
            Self::Ask { id, offset, len } => {
                put(&id.to_le_bytes());
                put(&offset.to_le_bytes());
                put(&len.to_le_bytes());
            }
            Self::Withdraw { id, reason } => {
                put(&id.to_le_bytes());
                put(&[*reason]);
            }
            Self::Forget { tag: id } | Self::Done { id } | Self::Decline { id } => {
                put(&id.to_le_bytes());
            }
        }
    }

    /// Those that end in no list ignore what follows their fields.
    pub(crate) fn decode(kind: u8, content: &[u8]) -> Result<Self, Error> {
        judge(kind, Self::read(kind, content))
    }

    fn read(kind: u8, mut content: &[u8]) -> Result<Option<Self>, TryGetError> {
        let first = content.try_get_u32_le()?;
        Ok(match kind {
            16 => Some(Self::Invite {
                lane: first,
                token: read_token(&mut content)?,
            }),
            17 => Some(Self::Lost {
                lane: first,
                rests: content.try_get_u8()? != 0,
            }),
            18 => {
                let (lane, id, offset) =
                    (first, content.try_get_u32_le()?, content.try_get_u64_le()?);
                read_sizes(content).map(|sizes| Self::Ready {
                    lane,
                    id,
                    offset,
                    sizes,
                })
            }
            19 => {
                let (lane, tag) = (first, content.try_get_u32_le()?);
                read_sizes(content).map(|sizes| Self::Early { lane, tag, sizes })
            }
            20 => Some(Self::Forget { tag: first }),
            21 => Some(Self::Ask {
                id: first,
                offset: content.try_get_u64_le()?,
                len: content.try_get_u32_le()?,
            }),
            22 => Some(Self::Done { id: first }),
            23 => Some(Self::Decline { id: first }),
            24 => Some(Self::Withdraw {
                id: first,
                reason: content.try_get_u8()?,
            }),
            _ => None,
        })
    }
}

fn read_sizes(content: &[u8]) -> Option<Sizes> {
    let (sizes, rest) = content.as_chunks();
    if !rest.is_empty() || !(1..=MAX_LISTED).contains(&sizes.len()) {
        return None;
    }
    let sizes = Sizes::from_iter(sizes.iter().copied().map(u32::from_le_bytes));
    let is_lawful = |size: &u32| (1..=MAX_PIECE).contains(&(*size as usize));
    sizes.iter().all(is_lawful).then_some(sizes)
}

#[cfg(test)]
mod tests {
    use super::{TransferFrame::*, *};

    #[test]
    fn golden_bytes_and_every_cut() {
        let (lane, id, tag, offset) = (1, 2, 3, 0x0504);
        let golden: [(TransferFrame, u8, &[u8]); 9] = [
            (
                Invite {
                    lane,
                    token: *b"0123456789abcdef",
                },
                16,
                b"\x01\0\0\x000123456789abcdef",
            ),
            (Lost { lane, rests: true }, 17, b"\x01\0\0\0\x01"),
            (
                Ready {
                    lane,
                    id,
                    offset,
                    sizes: vec![0x1000].into(),
                },
                18,
                b"\x01\0\0\0\x02\0\0\0\x04\x05\0\0\0\0\0\0\0\x10\0\0",
            ),
            (
                Early {
                    lane,
                    tag,
                    sizes: vec![7].into(),
                },
                19,
                b"\x01\0\0\0\x03\0\0\0\x07\0\0\0",
            ),
            (Forget { tag }, 20, b"\x03\0\0\0"),
            (
                Ask { id, offset, len: 6 },
                21,
                b"\x02\0\0\0\x04\x05\0\0\0\0\0\0\x06\0\0\0",
            ),
            (Done { id }, 22, b"\x02\0\0\0"),
            (Decline { id }, 23, b"\x02\0\0\0"),
            (Withdraw { id, reason: 1 }, 24, b"\x02\0\0\0\x01"),
        ];
        for (frame, kind, bytes) in golden {
            let mut space = vec![0; frame.len()];
            frame.encode(&mut space);
            assert_eq!((frame.kind(), &space[..]), (kind, bytes));
            assert_eq!(TransferFrame::decode(kind, bytes).unwrap(), frame);
            for cut in 0..bytes.len() {
                assert!(TransferFrame::decode(kind, &bytes[..cut]).is_err());
            }
        }
    }

    #[test]
    fn an_offers_golden_bytes_and_limits() {
        let offer = |largest_piece, early| Offer {
            id: 1,
            len: 0x02_0000,
            largest_piece,
            early,
        };
        let bytes = *b"\x01\0\0\0\0\0\x02\0\0\0\0\0\0\x10\0\0\x03\0\0\0\x04\0\0\0";
        assert_eq!(offer(4096, (3, 4)).encode(), bytes);
        assert_eq!(Offer::decode(bytes), Some(offer(4096, (3, 4))));
        for unlawful in [
            offer(4095, (0, 0)),
            offer(0, (3, 4)),
            offer(4096, (3, 0x02_0001)),
        ] {
            assert_eq!(Offer::decode(unlawful.encode()), None);
        }
    }
}
