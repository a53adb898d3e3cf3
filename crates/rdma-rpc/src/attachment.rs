//! Bulk data that travels beside a message, aligned and uncopied.

use std::fmt;

use bytes::Bytes;

use crate::{
    Delivery, Receipt, Status,
    body::Payload,
    conn::{Expectation, Offered},
    memory::{
        Buffer, BufferPool, DeviceSlice, DeviceSliceMut, Filled, Pages, PagesMut, Source, Target,
    },
    proto::{Record, Terms},
    receipt::Reporter,
};

/// Bulk data beside a message.
///
/// **To send**, make one from a [`Buffer`], from `Bytes`, from a list of either, or from an arena's
/// [`Pages`], or from a [`DeviceSlice`]. Memory that came from a `Buffer` or an arena, in any slice, moves without a copy; other memory
/// is copied on the way.
/// [`Buffer::on_return`] gives a buffer back when the connection has finished with it.
///
/// **On receipt**, only the length of a large one has arrived. Call [`receive`](Self::receive) or
/// [`receive_into`](Self::receive_into) to move the data, or drop it to refuse it. One that is
/// kept and not taken lapses at its call's deadline, at its sender's `offer_timeout`, or when the
/// connection ends.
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
pub struct Attachment(Box<Inner>);

struct Inner {
    place: Place,
    reporter: Option<Reporter>,
}

enum Place {
    Here(Source),
    WithSender(Offered),
}

impl Attachment {
    fn at(place: Place) -> Self {
        let reporter = None;
        Self(Box::new(Inner { place, reporter }))
    }

    pub(crate) fn offered(offer: Offered) -> Self {
        Self::at(Place::WithSender(offer))
    }

    /// The size in bytes.
    pub fn len(&self) -> usize {
        match &self.0.place {
            Place::Here(source) => source.len(),
            Place::WithSender(offer) => offer.len(),
        }
    }

    /// Whether the size is zero.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Asks to be told whether the receiver takes this attachment. Call it before sending.
    ///
    /// A call can succeed although its attachment was never received, and a handler never sees
    /// what its caller does with a reply. The receipt says which it was, as soon as the data has all
    /// arrived, or else once no attempt can still bring it. So await the call too.
    ///
    /// It speaks for one hop: a proxy takes the data in order to pass it on.
    ///
    /// With a receipt, even a small attachment waits at its sender until it is received or dropped.
    ///
    /// ```
    /// # use rdma_rpc::{Attachment, Delivery, Response};
    /// # #[tokio::main] async fn main() { let block = bytes::Bytes::new();
    /// let mut attachment = Attachment::from(block);
    /// let receipt = attachment.receipt();
    /// tokio::spawn(async move {
    ///     if receipt.await == Delivery::Taken { /* the block can be evicted */ }
    /// });
    /// let reply = Response::new(()).with_attachment(attachment);
    /// # }
    /// ```
    pub fn receipt(&mut self) -> Receipt {
        self.0.reporter.get_or_insert_default().receipt()
    }

    /// Receives the data into a 4 KiB-aligned buffer from the global pool.
    ///
    /// On a server it first waits for room in the memory budget. Cancelling it refuses the rest.
    pub async fn receive(self) -> Result<Buffer, Status> {
        let permit = match &self.0.place {
            Place::WithSender(offer) => offer.reserve().await?,
            Place::Here(_) => None,
        };
        let mut buffer = self.receive_uncounted().await?;
        permit.into_iter().for_each(|it| it.keep_with(&mut buffer));
        Ok(buffer)
    }

    async fn receive_uncounted(self) -> Result<Buffer, Status> {
        let writer = BufferPool::global().writer(self.len())?;
        as_given(self.fill(writer.into()).await?)
    }

    /// Fills `segments` in order, and returns them.
    ///
    /// A pool's buffers are zeroed past the attachment's end, and wholly if the transfer fails, so that one which
    /// is used for caller after caller keeps nothing of the last. Your own memory and an arena's are
    /// not zeroed.
    ///
    /// After an error or a cancellation the card may still be writing, so the segments are
    /// dropped only when it has finished, which is within a second. Ask for them back with [`Buffer::on_return`].
    pub async fn receive_into(
        self,
        segments: impl IntoIterator<Item = Buffer>,
    ) -> Result<Vec<Buffer>, Status> {
        let segments = Vec::from_iter(segments);
        self.check_room(segments.iter().map(|buffer| buffer.len()).sum())?;
        as_given(self.fill(segments.into()).await?)
    }

    /// The same for a list of an arena's pages. After an error or a cancellation,
    /// [`Arena::write_pages`](crate::memory::Arena::write_pages) waits for them.
    pub async fn receive_into_pages(self, pages: PagesMut) -> Result<PagesMut, Status> {
        self.check_room(pages.len())?;
        as_given(self.fill(pages.into()).await?)
    }

    /// The same for device memory. When it returns, the device's kernels can see the data.
    pub async fn receive_into_device(
        self,
        memory: DeviceSliceMut,
    ) -> Result<DeviceSliceMut, Status> {
        self.check_room(memory.len())?;
        as_given(self.fill(memory.into()).await?)
    }

    pub(crate) fn check_room(&self, room: usize) -> Result<(), Status> {
        match self.len() {
            len if len > room => Err(Status::invalid_argument(format!(
                "an attachment of {len} B does not fit segments of {room} B"
            ))),
            _ => Ok(()),
        }
    }

    /// `target` has room.
    pub(crate) async fn fill(self, target: Target) -> Result<Filled, Status> {
        let filled = match &self.0.place {
            Place::WithSender(offer) => offer.fetch(target).await?,
            Place::Here(source) => {
                let copied = target.copy_from(source).await;
                copied.map_err(|error| Status::internal(error.to_string()))?
            }
        };
        self.report_taken();
        Ok(filled)
    }

    /// Its offer [meets](Offered::meets) `expectation`.
    pub(crate) async fn fill_expected(self, expectation: Expectation) -> Result<Filled, Status> {
        let offer = self.as_offer().expect("the attachment is an offer");
        let filled = offer.fetch_expected(expectation).await?;
        self.report_taken();
        Ok(filled)
    }

    fn report_taken(self) {
        (self.0.reporter.into_iter()).for_each(|it| it.report(Delivery::Taken));
    }

    pub(crate) fn as_offer(&self) -> Option<&Offered> {
        match &self.0.place {
            Place::Here(_) => None,
            Place::WithSender(offer) => Some(offer),
        }
    }

    /// The data, unless it is still with its sender.
    fn source(&self) -> Option<&Source> {
        match &self.0.place {
            Place::Here(source) => Some(source),
            Place::WithSender(_) => None,
        }
    }

    /// The record of a message, and of an attachment that was [brought here](Self::bring_here).
    pub(crate) fn record(
        terms: &Terms,
        payload: Payload,
        attachment: &Option<Self>,
    ) -> Result<Record, Status> {
        let attachment = attachment.as_ref().map(|it| {
            let source = it.source().expect("the attachment was brought here");
            (source, it.0.reporter.as_ref())
        });
        Record::message(terms, payload, attachment)
    }

    pub(crate) fn try_clone(&self) -> Option<Self> {
        let mut clone = Self::at(Place::Here(self.source()?.clone()));
        clone.0.reporter = self.0.reporter.clone();
        Some(clone)
    }

    /// A message has one attachment, and to drop either of two would lose data in silence.
    pub(crate) fn either(
        first: Option<Self>,
        second: Option<Self>,
    ) -> Result<Option<Self>, Status> {
        match (first, second) {
            (Some(_), Some(_)) => Err(Status::invalid_argument(
                "a message was given two attachments: one of its own, and one by its request or response",
            )),
            (first, second) => Ok(first.or(second)),
        }
    }

    /// Whether `attachment` must be received before it can be sent on.
    pub(crate) fn is_away(attachment: &Option<Self>) -> bool {
        attachment
            .as_ref()
            .is_some_and(|attachment| attachment.source().is_none())
    }

    /// Makes `attachment` ready to be sent on. If a budget `has_room` for it already, it asks for no more.
    pub(crate) async fn bring_here(
        attachment: &mut Option<Self>,
        has_room: bool,
    ) -> Result<(), Status> {
        if Self::is_away(attachment)
            && let Some(mut away) = attachment.take()
        {
            // Its receipt is for the next receiver, and not for us.
            let reporter = away.0.reporter.take();
            let data = match has_room {
                true => Box::pin(away.receive_uncounted()).await?,
                false => Box::pin(away.receive()).await?,
            };
            attachment.insert(data.into()).0.reporter = reporter;
        }
        Ok(())
    }
}

/// Memory that has been filled, as the type that it was given as.
pub(crate) fn as_given<M: TryFrom<Filled>>(filled: Filled) -> Result<M, Status> {
    M::try_from(filled)
        .map_err(|_| Status::internal("an attachment's memory came back as another kind"))
}

impl From<Vec<Bytes>> for Attachment {
    fn from(segments: Vec<Bytes>) -> Self {
        Self::at(Place::Here(segments.into()))
    }
}

impl From<Pages> for Attachment {
    fn from(pages: Pages) -> Self {
        Self::at(Place::Here(pages.into()))
    }
}

impl From<PagesMut> for Attachment {
    fn from(pages: PagesMut) -> Self {
        pages.freeze().into()
    }
}

impl From<DeviceSlice> for Attachment {
    fn from(slice: DeviceSlice) -> Self {
        Self::at(Place::Here(slice.into()))
    }
}

impl From<DeviceSliceMut> for Attachment {
    fn from(slice: DeviceSliceMut) -> Self {
        slice.freeze().into()
    }
}

impl From<Vec<Buffer>> for Attachment {
    fn from(segments: Vec<Buffer>) -> Self {
        Vec::from_iter(segments.into_iter().map(Buffer::freeze)).into()
    }
}

impl From<Bytes> for Attachment {
    fn from(bytes: Bytes) -> Self {
        Self::at(Place::Here(bytes.into()))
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
