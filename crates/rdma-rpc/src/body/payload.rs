//! One message, encoded or not yet.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use crate::{admission::Reservation, memory::BufferWriter};

/// One message: bytes, or a protobuf message that will be encoded straight into a send slot.
/// Clones share it.
#[derive(Clone)]
pub struct Payload(Content);

#[derive(Clone)]
enum Content {
    Bytes(Bytes),
    Message(Arc<dyn Encode>, usize),
    /// A large request, which keeps its room in the server's budget until it is taken out.
    Counted(Box<(Bytes, Arc<Reservation>)>),
}

trait Encode: Send + Sync {
    /// Returns how many bytes of `target` are left unwritten.
    fn encode(&self, target: &mut [u8]) -> usize;

    fn append_to(&self, writer: &mut BufferWriter);
}

impl<M: prost::Message> Encode for M {
    fn encode(&self, mut target: &mut [u8]) -> usize {
        self.encode_raw(&mut target);
        target.len()
    }

    fn append_to(&self, writer: &mut BufferWriter) {
        self.encode_raw(writer);
    }
}

impl Payload {
    /// A protobuf message, not yet encoded.
    #[inline]
    pub fn from_message(message: impl prost::Message + 'static) -> Self {
        let len = message.encoded_len();
        Self(Content::Message(Arc::new(message), len))
    }

    /// The size when encoded.
    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            Content::Bytes(bytes) => bytes.len(),
            Content::Message(_, len) => *len,
            Content::Counted(counted) => counted.0.len(),
        }
    }

    /// Whether it encodes to nothing.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The encoded message. For one that was received, this costs nothing.
    #[inline]
    pub fn into_bytes(self) -> Bytes {
        match self.0 {
            Content::Bytes(bytes) => bytes,
            Content::Counted(counted) => counted.0,
            Content::Message(message, len) => {
                let mut bytes = vec![0; len];
                let unwritten = message.encode(&mut bytes);
                bytes.truncate(len - unwritten);
                bytes.into()
            }
        }
    }

    /// The same, but a message that has yet to be encoded goes into `writer`.
    pub(crate) fn encode_with(self, mut writer: BufferWriter) -> Bytes {
        let Content::Message(message, _) = &self.0 else {
            return self.into_bytes();
        };
        message.append_to(&mut writer);
        writer.finish().freeze()
    }

    pub(crate) fn is_encoded(&self) -> bool {
        !matches!(self.0, Content::Message(..))
    }

    /// Fills `target`, which has the length of this payload. Returns false if a message falls short
    /// of the length that it gave.
    #[inline]
    pub(crate) fn write(&self, target: &mut [u8]) -> bool {
        match &self.0 {
            Content::Bytes(bytes) => target.copy_from_slice(bytes),
            Content::Message(message, _) => return message.encode(target) == 0,
            Content::Counted(counted) => target.copy_from_slice(&counted.0),
        }
        true
    }

    pub(crate) fn counted(self, reservation: Arc<Reservation>) -> Self {
        Self(Content::Counted(Box::new((self.into_bytes(), reservation))))
    }
}

impl From<Bytes> for Payload {
    #[inline]
    fn from(bytes: Bytes) -> Self {
        Self(Content::Bytes(bytes))
    }
}

impl fmt::Debug for Payload {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Payload({} B)", self.len())
    }
}
