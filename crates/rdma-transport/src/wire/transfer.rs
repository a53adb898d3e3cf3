//! An offer, and the frames by which its transfer is asked for, moved and ended.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use bytes::{Buf, BufMut, TryGetError};

use super::{
    Token,
    packet::{judge, kind},
    session::read_token,
};
use crate::Error;

/// The largest piece.
pub(crate) const MAX_PIECE: usize = 1 << 20;
/// An offer allows pieces of at least this size, or none.
pub(crate) const MIN_PIECE_LIMIT: usize = 4096;
/// The most pieces that one frame lists.
pub(crate) const MAX_LISTED: usize = 64;

/// The zeros that go ahead of a piece for device memory.
pub(crate) const PADDING: usize = 64;
/// A connection has lanes in this many places, of which the first is beside its own queue pair. Each has a bit in a `u32`.
pub(crate) const MAX_RAILS: usize = 32;
/// The length of a piece that only uses up an early receive. Data in one is always longer.
pub(crate) const FILLER: usize = 1;
/// The most addresses that a server announces. They fit the smallest frame.
pub(crate) const MAX_PORTS: usize = 24;

/// One of the queue pairs that a connection has had in one place.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct LaneId {
    pub(crate) rail: u8,
    /// From 1.
    pub(crate) number: u32,
}

/// Where a server can be reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Port {
    pub(crate) socket: SocketAddr,
    /// Those of one card have the same number.
    pub(crate) card: u8,
}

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
    /// `largest_piece` for pieces with padding, which takes a segment.
    pub(crate) largest_padded: u32,
    /// A bit for each rail that the sender would rather not use.
    pub(crate) far: u32,
}

impl Offer {
    /// The length of its encoding.
    pub const SIZE: usize = 32;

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
        let (tag, early_len) = self.early;
        for field in [
            self.largest_piece,
            tag,
            early_len,
            self.largest_padded,
            self.far,
        ] {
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
            largest_padded: bytes.get_u32_le(),
            far: bytes.get_u32_le(),
        };
        let padded = MIN_PIECE_LIMIT as u32..=offer.largest_piece;
        let is_lawful = match offer.largest_piece as usize {
            0 => offer.early.1 == 0,
            MIN_PIECE_LIMIT..=MAX_PIECE => u64::from(offer.early.1) <= offer.len,
            _ => false,
        };
        (is_lawful && (offer.largest_padded == 0 || padded.contains(&offer.largest_padded)))
            .then_some(offer)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum TransferFrame {
    /// From the client: how many rails it wants invitations for, beside the first.
    Rails {
        count: u32,
    },
    /// From the server: where rails can reach it, in place of any earlier list.
    Addresses(Vec<Port>),
    /// From the server: the token for a rail's next lane.
    Invite {
        lane: LaneId,
        token: Token,
    },
    /// That lane is gone. With `rests`, neither side should use another for a while.
    Lost {
        lane: LaneId,
        rests: bool,
    },
    /// Receives of these sizes are posted, for a transfer's bytes from `offset` on.
    Ready {
        lane: LaneId,
        id: u32,
        offset: u64,
        /// Each receive has room for [`PADDING`] ahead of its size.
        is_padded: bool,
        sizes: Sizes,
    },
    /// Receives are posted on the first rail, for the start of a transfer that has yet to be offered.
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
            Self::Rails { .. } => kind::RAILS,
            Self::Addresses(_) => kind::ADDRESSES,
            Self::Invite { .. } => kind::INVITE,
            Self::Lost { .. } => kind::LOST,
            Self::Ready { .. } => kind::READY,
            Self::Early { .. } => kind::EARLY,
            Self::Forget { .. } => kind::FORGET,
            Self::Ask { .. } => kind::ASK,
            Self::Done { .. } => kind::DONE,
            Self::Decline { .. } => kind::DECLINE,
            Self::Withdraw { .. } => kind::WITHDRAW,
        }
    }

    /// The length of its content.
    pub(crate) fn len(&self) -> usize {
        match self {
            Self::Addresses(ports) => 4 + 19 * ports.len(),
            Self::Invite { .. } => 21,
            Self::Lost { .. } => 6,
            Self::Withdraw { .. } => 5,
            Self::Ready { sizes, .. } => 18 + 4 * sizes.len(),
            Self::Early { sizes, .. } => 8 + 4 * sizes.len(),
            Self::Ask { .. } => 16,
            Self::Rails { .. } | Self::Forget { .. } | Self::Done { .. } | Self::Decline { .. } => {
                4
            }
        }
    }

    pub(crate) fn encode(&self, mut space: &mut [u8]) {
        let mut put = |bytes: &[u8]| space.put_slice(bytes);
        match self {
            Self::Addresses(ports) => {
                put(&(ports.len() as u32).to_le_bytes());
                for Port { socket, card } in ports {
                    put(&mapped(socket.ip()).octets());
                    put(&socket.port().to_le_bytes());
                    put(&[*card]);
                }
            }
            Self::Invite { lane, token } => {
                put(&lane.number.to_le_bytes());
                put(token);
                put(&[lane.rail]);
            }
            Self::Lost { lane, rests } => {
                put(&lane.number.to_le_bytes());
                put(&[u8::from(*rests), lane.rail]);
            }
            Self::Ready {
                lane,
                id,
                offset,
                is_padded,
                sizes,
            } => {
                put(&lane.number.to_le_bytes());
                put(&id.to_le_bytes());
                put(&offset.to_le_bytes());
                put(&[lane.rail, u8::from(*is_padded)]);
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
            Self::Rails { count: id }
            | Self::Forget { tag: id }
            | Self::Done { id }
            | Self::Decline { id } => {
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
        let lane = |rail| LaneId {
            rail,
            number: first,
        };
        Ok(match kind {
            kind::RAILS => (first < MAX_RAILS as u32).then_some(Self::Rails { count: first }),
            kind::ADDRESSES if first as usize <= MAX_PORTS => {
                let ports = (0..first).map(|_| read_port(&mut content));
                Some(Self::Addresses(ports.collect::<Result<_, _>>()?))
            }
            kind::INVITE => Some(Self::Invite {
                token: read_token(&mut content)?,
                lane: lane(content.try_get_u8()?),
            }),
            kind::LOST => Some(Self::Lost {
                rests: content.try_get_u8()? != 0,
                lane: lane(content.try_get_u8()?),
            }),
            kind::READY => {
                let (id, offset) = (content.try_get_u32_le()?, content.try_get_u64_le()?);
                let (lane, is_padded) = (lane(content.try_get_u8()?), content.try_get_u8()? != 0);
                read_sizes(content).map(|sizes| Self::Ready {
                    lane,
                    id,
                    offset,
                    is_padded,
                    sizes,
                })
            }
            kind::EARLY => {
                let (lane, tag) = (first, content.try_get_u32_le()?);
                read_sizes(content).map(|sizes| Self::Early { lane, tag, sizes })
            }
            kind::FORGET => Some(Self::Forget { tag: first }),
            kind::ASK => Some(Self::Ask {
                id: first,
                offset: content.try_get_u64_le()?,
                len: content.try_get_u32_le()?,
            }),
            kind::DONE => Some(Self::Done { id: first }),
            kind::DECLINE => Some(Self::Decline { id: first }),
            kind::WITHDRAW => Some(Self::Withdraw {
                id: first,
                reason: content.try_get_u8()?,
            }),
            _ => None,
        })
    }
}

/// An address of either family as 16 bytes.
pub(crate) fn mapped(ip: IpAddr) -> Ipv6Addr {
    match ip {
        IpAddr::V4(ip) => ip.to_ipv6_mapped(),
        IpAddr::V6(ip) => ip,
    }
}

fn read_port(content: &mut &[u8]) -> Result<Port, TryGetError> {
    let ip = Ipv6Addr::from_bits(content.try_get_u128()?).to_canonical();
    Ok(Port {
        socket: SocketAddr::new(ip, content.try_get_u16_le()?),
        card: content.try_get_u8()?,
    })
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
        let (lane, id, tag, offset) = (LaneId { rail: 9, number: 1 }, 2, 3, 0x0504);
        let (socket, card) = ("192.0.2.1:258".parse().unwrap(), 7);
        let golden: [(TransferFrame, u8, &[u8]); 11] = [
            (Rails { count: 3 }, 14, b"\x03\0\0\0"),
            (
                Addresses(vec![Port { socket, card }]),
                15,
                b"\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\xff\xff\xc0\0\x02\x01\x02\x01\x07",
            ),
            (
                Invite {
                    lane,
                    token: *b"0123456789abcdef",
                },
                16,
                b"\x01\0\0\x000123456789abcdef\x09",
            ),
            (Lost { lane, rests: true }, 17, b"\x01\0\0\0\x01\x09"),
            (
                Ready {
                    lane,
                    id,
                    offset,
                    is_padded: true,
                    sizes: vec![0x1000].into(),
                },
                18,
                b"\x01\0\0\0\x02\0\0\0\x04\x05\0\0\0\0\0\0\x09\x01\0\x10\0\0",
            ),
            (
                Early {
                    lane: 1,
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
            largest_padded: largest_piece,
            far: 5,
        };
        let bytes =
            *b"\x01\0\0\0\0\0\x02\0\0\0\0\0\0\x10\0\0\x03\0\0\0\x04\0\0\0\0\x10\0\0\x05\0\0\0";
        assert_eq!(offer(4096, (3, 4)).encode(), bytes);
        assert_eq!(Offer::decode(bytes), Some(offer(4096, (3, 4))));
        for unlawful in [
            offer(4095, (0, 0)),
            offer(0, (3, 4)),
            Offer {
                largest_padded: 4097,
                ..offer(4096, (0, 0))
            },
            Offer {
                largest_padded: 1,
                ..offer(4096, (0, 0))
            },
            offer(4096, (3, 0x02_0001)),
        ] {
            assert_eq!(Offer::decode(unlawful.encode()), None);
        }
    }
}
