//! One message, encoded or not yet.

use std::{fmt, panic::resume_unwind, sync::Arc};

use bytes::{BufMut, Bytes};

use super::scratch::{SMALL, Scratch};
use crate::{
    Status,
    admission::{COUNTED_MESSAGE, Held},
    memory::{BufferPool, BufferWriter},
    user_code,
};

/// One message: bytes, or a protobuf message. A large one is encoded only when it is sent, and its
/// clones share it.
#[derive(Clone)]
pub struct Payload(Content);

#[derive(Clone)]
enum Content {
    Bytes(Bytes),
    /// Encoded at once, which mostly saves an allocation.
    Small(Scratch),
    Shared(Arc<dyn Encode>, usize),
    /// A large message from a peer, which keeps its room in the server's budget until it is taken out.
    Counted(Box<(Bytes, Arc<Held>)>),
}

pub(crate) trait Encode: Send + Sync {
    /// Returns how many bytes of `target` are left unwritten.
    fn encode(&self, target: &mut [u8]) -> usize;

    fn append_to(&self, writer: &mut BufferWriter);

    /// Into room that need not be zeroed first.
    fn push_to(&self, bytes: &mut Vec<u8>);
}

impl<M: prost::Message> Encode for M {
    fn encode(&self, mut target: &mut [u8]) -> usize {
        self.encode_raw(&mut target);
        target.len()
    }

    fn append_to(&self, writer: &mut BufferWriter) {
        self.encode_raw(writer);
    }

    fn push_to(&self, bytes: &mut Vec<u8>) {
        self.encode_raw(bytes);
    }
}

impl Content {
    /// The message and its size, or else its bytes.
    #[inline(always)]
    fn encoded(&self) -> Result<&[u8], (&dyn Encode, usize)> {
        match self {
            Self::Bytes(bytes) => Ok(bytes),
            Self::Counted(counted) => Ok(&counted.0),
            Self::Small(scratch) => Ok(scratch.encoded()),
            Self::Shared(message, len) => Err((&**message, *len)),
        }
    }

    #[inline(never)]
    fn into_bytes(self) -> Bytes {
        match self {
            Self::Bytes(bytes) => bytes,
            Self::Counted(counted) => counted.0,
            Self::Small(scratch) => Bytes::copy_from_slice(scratch.encoded()),
            Self::Shared(message, len) => {
                let mut bytes = Vec::with_capacity(len);
                message.push_to(&mut bytes);
                bytes.into()
            }
        }
    }
}

/// Stands for a message whose encoder has failed, and fails the call that sends it.
struct Unencodable;

impl Encode for Unencodable {
    fn encode(&self, _: &mut [u8]) -> usize {
        resume_unwind(Box::new(unencodable().message().to_owned()))
    }

    fn append_to(&self, _: &mut BufferWriter) {}

    fn push_to(&self, _: &mut Vec<u8>) {
        self.encode(&mut []);
    }
}

impl Payload {
    /// A protobuf message.
    #[inline]
    pub fn from_message(message: impl prost::Message + 'static) -> Self {
        let len = message.encoded_len();
        Self::with_len(message, len)
    }

    #[inline(always)]
    pub(super) fn with_len(message: impl prost::Message + 'static, len: usize) -> Self {
        if len > SMALL {
            return Self(Content::Shared(Arc::new(message), len));
        }
        let mut scratch = Scratch::take(len);
        let is_encoded = scratch.encode(&message, len).is_ok();
        user_code::discard(message);
        Self(match is_encoded {
            true => Content::Small(scratch),
            false => Content::Shared(Arc::new(Unencodable), len),
        })
    }

    /// The size when encoded.
    #[inline]
    pub fn len(&self) -> usize {
        self.0.encoded().map_or_else(|(_, len)| len, <[u8]>::len)
    }

    /// Whether it encodes to nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The encoded message. For one that was received, this costs nothing.
    #[inline(always)]
    pub fn into_bytes(self) -> Bytes {
        match self.0 {
            Content::Bytes(bytes) => bytes,
            other => other.into_bytes(),
        }
    }

    /// Adds its bytes to `writer`, which has room. After an error that may have any part of them.
    pub(crate) fn append_to(self, writer: &mut BufferWriter) -> Result<(), Status> {
        let end = writer.len() + self.len();
        let append = || match self.0.encoded() {
            Ok(bytes) => writer.put_slice(bytes),
            Err((message, _)) => message.append_to(writer),
        };
        let is_whole = user_code::run("a message's encoder", append).is_ok() && writer.len() == end;
        user_code::discard(self);
        is_whole.then_some(()).ok_or_else(unencodable)
    }

    /// Its bytes, or an error if its encoder fails. One that `is_large` goes into the pool's memory, which a card
    /// can send from, and which need not be faulted in or zeroed.
    pub(crate) fn encode(self, is_large: bool) -> Result<Bytes, Status> {
        let len = self.len();
        if is_large && !self.is_encoded() {
            let mut writer = BufferPool::global().writer(len)?;
            self.append_to(&mut writer)?;
            return Ok(writer.finish().freeze());
        }
        let encoded = user_code::run("a message's encoder", || self.into_bytes()).ok();
        encoded.filter(|it| it.len() == len).ok_or_else(unencodable)
    }

    fn is_encoded(&self) -> bool {
        self.0.encoded().is_ok()
    }

    /// Whether its bytes may belong to a user's code, which dropping them would run.
    pub(crate) fn is_foreign(&self) -> bool {
        matches!(self.0, Content::Bytes(_) | Content::Counted(_))
    }

    /// Whether a server should have room for a copy of it, before it makes one.
    pub(crate) fn needs_room(&self) -> bool {
        self.0
            .encoded()
            .is_err_and(|(_, len)| len > COUNTED_MESSAGE)
    }

    /// Its room in a server's budget, if it has any.
    pub(crate) fn room(&self) -> Option<Arc<Held>> {
        match &self.0 {
            Content::Counted(counted) => Some(counted.1.clone()),
            _ => None,
        }
    }

    /// Lends its bytes, if there is one, to `read`. It is for those that fit a frame.
    #[inline]
    pub(crate) fn with_encoded<T>(
        payload: Option<&Self>,
        read: impl FnOnce(Option<&[u8]>) -> T,
    ) -> Result<T, Status> {
        let mut scratch;
        let bytes = match payload.map(|it| it.0.encoded()).transpose() {
            Ok(bytes) => bytes,
            Err((message, len)) => {
                scratch = Scratch::take(len);
                Some(scratch.encode(message, len)?)
            }
        };
        Ok(read(bytes))
    }

    pub(crate) fn counted(self, room: Arc<Held>) -> Self {
        Self(Content::Counted(Box::new((self.into_bytes(), room))))
    }
}

#[cold]
pub(crate) fn unencodable() -> Status {
    Status::internal("a message panicked while it was encoded, or did not have its encoded_len")
}

impl From<Bytes> for Payload {
    fn from(bytes: Bytes) -> Self {
        Self(Content::Bytes(bytes))
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} B)", self.len())
    }
}
