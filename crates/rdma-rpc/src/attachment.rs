//! Bulk data that travels beside a message, aligned and uncopied.

use std::fmt;

use bytes::Bytes;

use crate::{
    Status,
    conn::Offered,
    memory::{Buffer, BufferPool},
    proto::Destination,
};

/// Bulk data beside a message.
///
/// **To send**, make one from a [`Buffer`], from `Bytes`, or from a list of either. Memory that
/// came from a `Buffer`, in any slice, moves without a copy; other memory is copied in chunks.
/// [`Buffer::on_return`] gives a buffer back when the connection has finished with it.
///
/// **On receipt**, only the length of a large one has arrived. Call [`receive`](Self::receive) or
/// [`receive_into`](Self::receive_into) to move the data, or drop it to refuse it. One that is
/// kept and not taken lapses at its call's deadline, or when the connection ends.
///
/// ```
/// use rdma_rpc::{Request, Status, memory::BufferPool};
///
/// # #[tokio::main] async fn main() -> Result<(), Status> {
/// let mut block = BufferPool::global().get(1 << 20)?;
/// block.fill(7);
/// let mut request = Request::new(()).with_attachment(block);
///
/// // In the handler:
/// let data = request.take_attachment().unwrap().receive().await?;
/// assert_eq!((data.len(), data.as_ptr().addr() % 4096), (1 << 20, 0));
/// # Ok(()) }
/// ```
pub struct Attachment(Box<Place>);

enum Place {
    Here(Vec<Bytes>),
    WithSender(Offered),
}

impl Attachment {
    pub(crate) fn offered(offer: Offered) -> Self {
        Self(Box::new(Place::WithSender(offer)))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        match &*self.0 {
            Place::Here(segments) => segments.iter().map(Bytes::len).sum(),
            Place::WithSender(offer) => offer.len(),
        }
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Receives the data into a 4 KiB-aligned buffer from the global pool.
    ///
    /// On a server it first waits for room in the memory budget. Cancelling it refuses the rest.
    pub async fn receive(self) -> Result<Buffer, Status> {
        let permit = match &*self.0 {
            Place::WithSender(offer) => offer.reserve().await?,
            Place::Here(_) => None,
        };
        let buffer = BufferPool::global().get(self.len())?;
        let mut filled = self.receive_into([buffer]).await?;
        permit.into_iter().for_each(|permit| permit.keep());
        Ok(filled.swap_remove(0))
    }

    /// Fills `segments` in order, and returns them. Bytes past the attachment's end are untouched.
    ///
    /// After an error or a cancellation the card may still be writing, so the segments are
    /// dropped only when it has finished; ask for them back with [`Buffer::on_return`].
    pub async fn receive_into(
        self,
        segments: impl IntoIterator<Item = Buffer>,
    ) -> Result<Vec<Buffer>, Status> {
        let mut segments: Vec<_> = segments.into_iter().collect();
        let (len, room) = (self.len(), segments.iter().map(|buffer| buffer.len()).sum());
        if len > room {
            let text = format!("an attachment of {len} B does not fit segments of {room} B");
            return Err(Status::invalid_argument(text));
        }
        let returns: Vec<_> = segments.iter_mut().map(Buffer::on_return).collect();
        match *self.0 {
            Place::Here(parts) => {
                let mut destination = Destination::new(segments);
                parts.iter().for_each(|part| destination.fill(part));
            }
            Place::WithSender(offer) => offer.fetch(segments).await?,
        }
        let mut filled = Vec::with_capacity(returns.len());
        for returned in returns {
            filled.push(returned.await);
        }
        Ok(filled)
    }

    /// The data, unless it is still with its sender.
    fn segments(&self) -> Option<&[Bytes]> {
        match &*self.0 {
            Place::Here(segments) => Some(segments),
            Place::WithSender(_) => None,
        }
    }

    /// The data of an attachment that was [brought here](Self::bring_here).
    #[inline]
    pub(crate) fn segments_to_send(attachment: &Option<Self>) -> Option<&[Bytes]> {
        let segments = attachment.as_ref()?.segments();
        Some(segments.expect("the attachment was brought here"))
    }

    pub(crate) fn try_clone(&self) -> Option<Self> {
        Some(self.segments()?.to_vec().into())
    }

    /// Whether `attachment` must be received before it can be sent on.
    #[inline]
    pub(crate) fn is_away(attachment: &Option<Self>) -> bool {
        attachment
            .as_ref()
            .is_some_and(|attachment| attachment.segments().is_none())
    }

    /// Makes `attachment` ready to be sent on.
    pub(crate) async fn bring_here(attachment: &mut Option<Self>) -> Result<(), Status> {
        if Self::is_away(attachment)
            && let Some(away) = attachment.take()
        {
            *attachment = Some(Box::pin(away.receive()).await?.into());
        }
        Ok(())
    }
}

impl From<Vec<Bytes>> for Attachment {
    fn from(mut segments: Vec<Bytes>) -> Self {
        segments.retain(|segment| !segment.is_empty());
        Self(Box::new(Place::Here(segments)))
    }
}

impl From<Vec<Buffer>> for Attachment {
    fn from(segments: Vec<Buffer>) -> Self {
        Vec::from_iter(segments.into_iter().map(Buffer::freeze)).into()
    }
}

impl From<Bytes> for Attachment {
    fn from(bytes: Bytes) -> Self {
        vec![bytes].into()
    }
}

impl From<Buffer> for Attachment {
    fn from(buffer: Buffer) -> Self {
        buffer.freeze().into()
    }
}

impl fmt::Debug for Attachment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Attachment({} B)", self.len())
    }
}

/// An item of a stream, with its attachment if it has one.
#[derive(Debug)]
#[non_exhaustive]
pub struct Attached<T> {
    /// The message.
    pub message: T,
    /// The bulk data beside it.
    pub attachment: Option<Attachment>,
}

impl<T> Attached<T> {
    /// A message with an attachment.
    pub fn new(message: T, attachment: impl Into<Attachment>) -> Self {
        Self {
            message,
            attachment: Some(attachment.into()),
        }
    }
}

impl<T> From<T> for Attached<T> {
    fn from(message: T) -> Self {
        Self {
            message,
            attachment: None,
        }
    }
}
