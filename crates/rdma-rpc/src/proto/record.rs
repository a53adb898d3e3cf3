//! One step of a call, checked against the peer's limits and ready to be written.
//!
//! A record is made and encoded outside the connection's lock. Most steps never become one, since
//! they are [brief](Brief) and are written at once.

use bytes::Bytes;
use rdma_transport::link::Offer;

use super::{
    batch::{self, Batch},
    flow::largest_in_record,
    parts::Parts,
};
use crate::{
    Code, Status,
    admission::{COUNTED_MESSAGE, Guarded, Held},
    body::Payload,
    memory::Source,
    metadata::MetadataMap,
    receipt::Reporter,
    wire::{
        brief::{Brief, MAX_BRIEF_PREFIX},
        frame::{RecordHeader, flag},
        limits::Limits,
        sections::encode_status,
    },
};

/// An attachment of up to this size travels with its message.
pub(crate) const INLINE_ATTACHMENT: usize = 16 << 10;
/// A message from this size up is offered under any window, unless it fits a frame.
const LARGE_MESSAGE: usize = (64 << 10) - 63;
/// Nothing of up to this size is offered as a message or a batch, which bounds how many a window holds.
pub(super) const NEVER_OFFERED: usize = 4 << 10;

/// What the peer will take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) limits: Limits,
    pub(crate) max_frame: usize,
    /// Whether transfers can move in place at all.
    pub(crate) in_place: bool,
}

impl Terms {
    /// The most bytes of headers and message that a [`Brief`] may have.
    pub(crate) fn largest_brief(&self) -> usize {
        let limits = [
            self.max_frame - MAX_BRIEF_PREFIX,
            self.limits.max_message,
            largest_in_record(self.limits.window),
            COUNTED_MESSAGE,
        ];
        limits.into_iter().fold(usize::MAX, usize::min)
    }

    /// Whether a message is offered, with `beside` bytes of an attachment in its record.
    fn offers(&self, len: usize, beside: usize) -> bool {
        len + beside > largest_in_record(self.limits.window)
            || len >= LARGE_MESSAGE && len > self.max_frame
    }

    /// Whether a message that comes close behind another should join a [batch](super::batch).
    pub(crate) fn batches(&self, len: usize) -> bool {
        let most = (LARGE_MESSAGE - 1).min(self.limits.max_message);
        self.in_place
            && len > self.largest_brief().max(NEVER_OFFERED)
            && len <= most.min(largest_in_record(self.limits.window) - batch::PREFIX)
    }
}

#[derive(Default)]
pub(crate) struct Record {
    flags: u8,
    message: Option<Bytes>,
    /// Whether dropping it may run a user's code.
    is_foreign: bool,
    sections: Option<Box<Sections>>,
}

#[derive(Default)]
struct Sections {
    metadata: Bytes,
    attachment: Parts,
    status: Bytes,
    /// By their [`Purpose`].
    offered: [Option<Offered>; 2],
}

/// What a transfer is to its record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Purpose {
    Message,
    Attachment,
}

struct Offered {
    len: usize,
    /// Until the link is given it.
    load: Option<Load>,
    reporter: Option<Reporter>,
    guard: Option<Held>,
    /// Once the link has prepared it.
    offer: Option<Offer>,
}

enum Load {
    Whole(Source),
    Batch(Batch),
}

/// A transfer's bytes, and what has to last as long as they are on offer.
pub(super) struct Cargo {
    pub(super) source: Source,
    pub(super) reporter: Option<Reporter>,
    pub(super) guard: Option<Held>,
}

impl Record {
    /// A record of one message, with its attachment. One with a receipt, or in device memory, is offered whatever its size.
    pub(crate) fn message(
        terms: &Terms,
        payload: Payload,
        attachment: Option<(&Source, Option<&Reporter>)>,
    ) -> Result<Self, Status> {
        let (len, limit) = (payload.len(), terms.limits.max_message);
        if len > limit {
            return Err(Status::over_limit("a message", len, "max_message", limit));
        }
        let mut record = Self::default();
        let beside = attachment.map_or(Ok(0), |(source, reporter)| {
            record.attach(terms, source, reporter)
        })?;
        let is_offered = terms.offers(len, beside);
        record.is_foreign |= payload.is_foreign() && !is_offered;
        let message = payload.encode(is_offered)?;
        match is_offered {
            true => record.offer(Purpose::Message, Load::Whole(message.into()), None),
            false => (record.flags, record.message) = (record.flags | flag::MESSAGE, Some(message)),
        }
        Ok(record)
    }

    /// A batch with one message, and room for up to `most` bytes in all.
    pub(crate) fn batch(first: Payload, most: usize) -> Result<Self, Status> {
        let (mut record, mut batch) = (Self::default(), Batch::new(first.len(), most)?);
        batch.append(first)?;
        record.flags = flag::BATCH;
        record.offer(Purpose::Message, Load::Batch(batch), None);
        Ok(record)
    }

    fn open_batch(&mut self) -> Option<&mut Batch> {
        match &mut self.sections.as_mut()?.offered[Purpose::Message as usize]
            .as_mut()?
            .load
        {
            Some(Load::Batch(batch)) => Some(batch),
            _ => None,
        }
    }

    pub(super) fn has_room_for(&mut self, len: usize) -> bool {
        self.open_batch().is_some_and(|it| it.has_room_for(len))
    }

    /// Adds a message to a batch that has room for it. After an error it is as it was.
    pub(crate) fn append(&mut self, payload: Payload) -> Result<(), Status> {
        let batch = self.open_batch().expect("the record is a batch");
        batch.append(payload)
    }

    /// Returns how many of its bytes travel in the record.
    fn attach(
        &mut self,
        terms: &Terms,
        source: &Source,
        reporter: Option<&Reporter>,
    ) -> Result<usize, Status> {
        let (len, limit) = (source.len(), terms.limits.max_attachment);
        if len > limit {
            let what = "an attachment";
            return Err(Status::over_limit(what, len, "max_attachment", limit));
        }
        let is_inline = len <= INLINE_ATTACHMENT && reporter.is_none();
        let Some(segments) = is_inline.then(|| source.to_segments()).flatten() else {
            self.offer(
                Purpose::Attachment,
                Load::Whole(source.clone()),
                reporter.cloned(),
            );
            return Ok(0);
        };
        self.sections.get_or_insert_default().attachment = Parts::new(segments);
        (self.flags, self.is_foreign) = (self.flags | flag::ATTACHMENT, true);
        Ok(len)
    }

    fn offer(&mut self, purpose: Purpose, load: Load, reporter: Option<Reporter>) {
        self.flags |= match purpose {
            Purpose::Message => flag::OFFERED,
            Purpose::Attachment => flag::ATTACHMENT,
        };
        self.sections.get_or_insert_default().offered[purpose as usize] = Some(Offered {
            len: match &load {
                Load::Whole(source) => source.len(),
                Load::Batch(batch) => batch.capacity(),
            },
            load: Some(load),
            reporter,
            guard: None,
            offer: None,
        });
    }

    fn offered(&self) -> impl Iterator<Item = &Offered> {
        self.sections
            .iter()
            .flat_map(|it| it.offered.iter().flatten())
    }

    fn message_len(&self) -> usize {
        self.message.as_ref().map_or(0, Bytes::len)
    }

    /// Has `keep` count each large part, by its size and perhaps its address, until that has left or been given up.
    pub(crate) fn count(&mut self, mut keep: impl FnMut(usize, Option<usize>) -> Option<Held>) {
        if let Some(large) = self.message.take_if(|it| it.len() > COUNTED_MESSAGE) {
            self.is_foreign = true;
            let guard = keep(large.len(), Some(large.as_ptr().addr()));
            self.message = Some(Bytes::from_owner(Guarded(large, guard)));
        }
        let sections = self.sections.iter_mut();
        for offered in sections.flat_map(|it| it.offered.iter_mut().flatten()) {
            let (len, address) = match &offered.load {
                Some(Load::Whole(source)) => (
                    source.len_outside_arenas(),
                    source.as_slice().map(|it| it.as_ptr().addr()),
                ),
                _ => (offered.len, None),
            };
            offered.guard = (len > 0).then(|| keep(len, address)).flatten();
        }
    }

    pub(crate) fn set_headers(
        &mut self,
        terms: &Terms,
        headers: &MetadataMap,
    ) -> Result<(), Status> {
        self.set_metadata(headers.encoded(terms.limits.max_metadata)?);
        Ok(())
    }

    fn set_metadata(&mut self, encoded: &[u8]) {
        if !encoded.is_empty() {
            self.sections.get_or_insert_default().metadata = Bytes::copy_from_slice(encoded);
            self.flags |= flag::METADATA;
        }
    }

    /// Makes this the last record of its direction.
    pub(crate) fn set_end(&mut self) {
        self.flags |= flag::END;
    }

    pub(crate) fn set_trailers(
        &mut self,
        terms: &Terms,
        trailers: MetadataMap,
    ) -> Result<(), Status> {
        if trailers.is_empty() {
            return Ok(());
        }
        let mut clean = Status::new(Code::Ok, "");
        *clean.metadata_mut() = trailers;
        self.set_status(encode_status(&clean, terms.limits.max_metadata)?);
        Ok(())
    }

    fn set_status(&mut self, encoded: Bytes) {
        self.sections.get_or_insert_default().status = encoded;
        self.flags |= flag::STATUS | flag::END;
    }

    /// The last record of a response that failed. A status that cannot be sent says why not.
    pub(crate) fn failure(terms: &Terms, status: &Status) -> Self {
        if status.code() == Code::Ok {
            let status = Status::unknown("the handler failed with the code Ok");
            return Self::failure(terms, &status);
        }
        match encode_status(status, terms.limits.max_metadata) {
            Ok(encoded) => {
                let mut record = Self::default();
                record.set_status(encoded);
                record
            }
            Err(unsendable) => Self::failure(terms, &unsendable),
        }
    }

    /// Whether it can be dropped under the lock, once it has its offers.
    pub(super) fn is_own(&self) -> bool {
        !self.is_foreign
    }

    pub(super) fn header(&self) -> RecordHeader {
        let mut header = RecordHeader {
            flags: self.flags,
            message: self.message_len() as u32,
            ..RecordHeader::default()
        };
        if let Some(sections) = &self.sections {
            header.metadata = sections.metadata.len() as u32;
            header.attachment = sections.attachment.len() as u32;
            header.status = sections.status.len() as u32;
            [header.message_offer, header.attachment_offer] =
                sections.offered.each_ref().map(|it| it.as_ref()?.offer);
        }
        header
    }

    /// What it counts towards the backlog at which a stream's sender is held up. A batch with room counts little.
    pub(super) fn backlog_cost(&self) -> usize {
        let beside = self.sections.as_ref().map_or(0, |it| it.attachment.len());
        let offered: usize = self
            .offered()
            .filter(|it| !matches!(&it.load, Some(Load::Batch(it)) if !it.is_full()))
            .map(|it| it.len)
            .sum();
        match self.flags & (flag::MESSAGE | flag::OFFERED) {
            0 => 0,
            _ => size_of::<Self>() + self.message_len() + beside + offered,
        }
    }

    /// Whether it has something to be offered, and no offer for it yet.
    pub(super) fn lacks_offer(&self) -> bool {
        self.offered().any(|it| it.offer.is_none())
    }

    /// Whether it has something for this purpose that has yet to be given to the link.
    pub(super) fn has_cargo(&self, purpose: Purpose) -> bool {
        let offered = (self.sections.as_ref()).and_then(|it| it.offered[purpose as usize].as_ref());
        offered.is_some_and(|it| it.load.is_some())
    }

    pub(super) fn take_cargo(&mut self, purpose: Purpose) -> Option<Cargo> {
        let offered = self.sections.as_mut()?.offered[purpose as usize].as_mut()?;
        let source = match offered.load.take()? {
            Load::Whole(source) => source,
            Load::Batch(batch) => {
                // Its backlog cost has to stay as it was.
                offered.len *= usize::from(batch.is_full());
                batch.finish().into()
            }
        };
        let (reporter, guard) = (offered.reporter.take(), offered.guard.take());
        Some(Cargo {
            source,
            reporter,
            guard,
        })
    }

    pub(super) fn set_offer(&mut self, purpose: Purpose, offer: Offer) {
        if let Some(offered) = self
            .sections
            .as_mut()
            .and_then(|it| it.offered[purpose as usize].as_mut())
        {
            offered.offer = Some(offer);
        }
    }

    /// Every section that has bytes, in the order of the wire.
    pub(super) fn for_each_section<'a>(&'a self, mut each: impl FnMut(&'a [u8])) {
        let mut give = |section: &'a Bytes| (!section.is_empty()).then(|| each(section));
        let own = self.sections.as_deref();
        own.map(|own| give(&own.metadata));
        self.message.as_ref().map(&mut give);
        if let Some(own) = own {
            own.attachment.all().iter().for_each(|part| _ = give(part));
            give(&own.status);
        }
    }

    /// The same, for a record that does not fit one frame.
    pub(super) fn into_parts(self) -> Parts {
        let Some(sections) = self.sections else {
            return Parts::new(Vec::from_iter(self.message));
        };
        let attachment = sections.attachment.into_vec();
        let mut parts = Vec::with_capacity(3 + attachment.len());
        parts.push(sections.metadata);
        parts.extend(self.message);
        parts.extend(attachment);
        parts.push(sections.status);
        Parts::new(parts)
    }
}

/// A copy, for a brief record that has to wait after all.
impl From<Brief<'_>> for Record {
    #[cold]
    fn from(brief: Brief<'_>) -> Self {
        let header = brief.header();
        let mut record = Self {
            flags: header.flags,
            message: header
                .has(flag::MESSAGE)
                .then(|| Bytes::copy_from_slice(brief.message)),
            ..Self::default()
        };
        record.set_metadata(brief.metadata);
        record
    }
}
