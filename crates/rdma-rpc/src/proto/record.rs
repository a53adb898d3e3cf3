//! One step of a call, checked against the peer's limits and ready to be written.
//!
//! A record is made and encoded outside the connection's lock. Most steps never become one, since
//! they are [brief](Brief) and are written at once.

use bytes::Bytes;

use super::{flow::largest_unannounced, parts::Parts};
use crate::{
    Code, Status,
    admission::{COUNTED_MESSAGE, Guarded},
    body::{Payload, unencodable},
    memory::BufferPool,
    metadata::MetadataMap,
    receipt::Reporter,
    user_code,
    wire::{
        brief::{Brief, MAX_BRIEF_PREFIX},
        frame::{RecordHeader, flag},
        limits::Limits,
        sections::encode_status,
    },
};

/// An attachment of up to this size travels with its message.
pub(super) const INLINE_ATTACHMENT: usize = 16 << 10;
/// A message from this size up is encoded into registered memory, and moves like an attachment. It is
/// the least that has to wait for its reader under the default window.
pub(super) const LARGE_MESSAGE: usize = (64 << 10) - 63;
/// Stands for the id of an offer that has not been made.
const SOME_OFFER: u32 = u32::MAX;

/// What the peer will take.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Terms {
    pub(crate) limits: Limits,
    pub(crate) max_frame: usize,
    /// Whether bulk data can move in place at all.
    pub(crate) in_place: bool,
}

impl Terms {
    /// The most bytes of headers and message that a [`Brief`] may have.
    pub(crate) fn largest_brief(&self) -> usize {
        let limits = [
            self.max_frame - MAX_BRIEF_PREFIX,
            self.limits.max_message,
            largest_unannounced(self.limits.window),
            COUNTED_MESSAGE,
        ];
        limits.into_iter().fold(usize::MAX, usize::min)
    }
}

#[derive(Default)]
pub(crate) struct Record {
    flags: u8,
    /// The size of the message that it holds or announces.
    len: u32,
    message: Option<Bytes>,
    /// Whether dropping it may run a user's code.
    is_foreign: bool,
    sections: Option<Box<Sections>>,
}

#[derive(Default)]
struct Sections {
    metadata: Bytes,
    /// The data, or for an offer the sizes of its segments.
    attachment: Parts,
    attachment_len: usize,
    /// The id of the offer and the number of sizes, once it is prepared.
    offer: Option<(u32, u32)>,
    /// Whether the attachment has a receipt, and its reporter until the offer takes that over.
    receipt: bool,
    reporter: Option<Reporter>,
    status: Bytes,
    /// The size of the message, if that is offered in an announcement and not sent in the record.
    offered_message: usize,
}

impl Sections {
    fn is_offered(&self) -> bool {
        self.attachment_len > INLINE_ATTACHMENT || self.receipt
    }
}

impl Record {
    /// A record of one message, with the segments of its attachment.
    pub(crate) fn message(
        terms: &Terms,
        payload: Payload,
        attachment: Option<&[Bytes]>,
    ) -> Result<Self, Status> {
        let (len, limit) = (payload.len(), terms.limits.max_message);
        if len > limit {
            return Err(Status::over_limit("a message", len, "max_message", limit));
        }
        let mut record = Self {
            flags: flag::MESSAGE,
            len: len as u32,
            is_foreign: payload.is_encoded(),
            message: Some(encode(payload)?),
            sections: None,
        };
        if let Some(segments) = attachment {
            record.attach(terms, segments)?;
        }
        if len >= LARGE_MESSAGE && len > terms.max_frame {
            record.sections.get_or_insert_default().offered_message = len;
        }
        Ok(record)
    }

    fn attach(&mut self, terms: &Terms, segments: &[Bytes]) -> Result<(), Status> {
        let len = segments.iter().map(Bytes::len).sum();
        let limit = terms.limits.max_attachment;
        if len > limit {
            let what = "an attachment";
            return Err(Status::over_limit(what, len, "max_attachment", limit));
        }
        let sections = self.sections.get_or_insert_default();
        (sections.attachment, sections.attachment_len) = (Parts::new(segments.to_vec()), len);
        self.flags |= flag::ATTACHMENT;
        self.is_foreign = true;
        Ok(())
    }

    /// Has the attachment offered, whatever its size, and its outcome reported.
    pub(crate) fn ask_for_receipt(&mut self, reporter: Reporter) {
        let sections = self.sections.get_or_insert_default();
        (sections.receipt, sections.reporter) = (true, Some(reporter));
    }

    /// Whether it holds enough for a server to count.
    pub(crate) fn is_large(&self) -> bool {
        self.len as usize > COUNTED_MESSAGE || self.lacks_offer()
    }

    /// Ties a guard to each large part, which is dropped when that has left or been given up.
    pub(crate) fn guard<G: Send + 'static>(&mut self, guard_for: impl Fn(usize) -> G) {
        let tie = |bytes, len| Bytes::from_owner(Guarded(bytes, guard_for(len)));
        self.is_foreign = true;
        if self.len as usize > COUNTED_MESSAGE {
            self.message = self.message.take().map(|it| tie(it, self.len as usize));
        }
        if self.lacks_offer()
            && let Some(sections) = &mut self.sections
        {
            let mut segments = std::mem::take(&mut sections.attachment).into_vec();
            let last = segments.pop();
            segments.extend(last.map(|last| tie(last, sections.attachment_len)));
            sections.attachment = Parts::new(segments);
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

    /// Whether it can be dropped under the lock.
    pub(super) fn is_own(&self) -> bool {
        !self.is_foreign
    }

    pub(super) fn header(&self) -> RecordHeader {
        let mut header = RecordHeader {
            flags: self.flags,
            message: self.len,
            ..RecordHeader::default()
        };
        if let Some(sections) = &self.sections {
            header.metadata = sections.metadata.len() as u32;
            header.attachment = sections.attachment_len as u32;
            header.receipt = sections.receipt;
            if sections.is_offered() {
                (header.offer, header.segments) = sections.offer.unwrap_or((SOME_OFFER, 0));
            }
            header.status = sections.status.len() as u32;
        }
        header
    }

    /// What it counts towards the backlog at which a stream's sender is held up.
    pub(super) fn backlog_cost(&self) -> usize {
        let sections = self.sections.as_ref();
        let offered = sections.map_or(0, |it| it.attachment_len + it.offered_message);
        match self.message {
            Some(_) => size_of::<Self>() + self.len as usize + offered,
            None => 0,
        }
    }

    pub(super) fn must_offer_message(&self) -> bool {
        let sections = self.sections.as_ref();
        sections.is_some_and(|it| it.offered_message > 0)
    }

    /// Splits off the record that goes ahead of a large message: the headers, its size and, if it
    /// is to be offered, the message itself in the place of an attachment.
    pub(super) fn announcement(&mut self) -> Self {
        let mut ahead = Self {
            flags: flag::ANNOUNCE | self.flags & flag::METADATA,
            len: self.len,
            message: None,
            is_foreign: self.is_foreign,
            sections: None,
        };
        self.flags &= !flag::METADATA;
        if let Some(own) = &mut self.sections {
            let sections = ahead.sections.insert(Box::default());
            sections.metadata = std::mem::take(&mut own.metadata);
            if own.offered_message > 0 {
                sections.attachment =
                    Parts::new(Vec::from_iter(self.message.replace(Bytes::new())));
                sections.attachment_len = own.offered_message;
                ahead.flags |= flag::ATTACHMENT;
                self.len = 0;
            }
        }
        ahead
    }

    /// Whether it has an attachment to be offered, and no offer for it yet.
    pub(super) fn lacks_offer(&self) -> bool {
        let lacks = |it: &Sections| it.is_offered() && it.offer.is_none();
        self.sections.as_deref().is_some_and(lacks)
    }

    pub(super) fn take_attachment(&mut self) -> (Parts, Option<Reporter>) {
        let sections = self.sections.get_or_insert_default();
        (
            std::mem::take(&mut sections.attachment),
            sections.reporter.take(),
        )
    }

    /// Puts an offer in the place of the attachment that was taken. With no `sizes`, the peer can
    /// ask for it only in chunks.
    pub(super) fn set_offer(&mut self, id: u32, sizes: &[usize]) {
        let sections = self.sections.get_or_insert_default();
        sections.offer = Some((id, sizes.len() as u32));
        if !sizes.is_empty() {
            let size = |size: &usize| (*size as u32).to_le_bytes();
            sections.attachment = Parts::new(vec![sizes.iter().flat_map(size).collect()]);
        }
    }

    /// Every section, in the order of the wire.
    pub(super) fn sections(&self) -> impl Iterator<Item = &Bytes> {
        let own = self.sections.as_deref();
        let last = own
            .into_iter()
            .flat_map(|it| it.attachment.all().iter().chain([&it.status]));
        own.map(|it| &it.metadata)
            .into_iter()
            .chain(&self.message)
            .chain(last)
    }

    /// The same, for a record that does not fit one frame.
    pub(super) fn into_parts(self) -> Parts {
        let sections = *self.sections.unwrap_or_default();
        let mut parts = vec![sections.metadata];
        parts.extend(self.message);
        parts.extend(sections.attachment.into_vec());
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
            len: header.message,
            message: header
                .has(flag::MESSAGE)
                .then(|| Bytes::copy_from_slice(brief.message)),
            ..Self::default()
        };
        record.set_metadata(brief.metadata);
        record
    }
}

fn encode(payload: Payload) -> Result<Bytes, Status> {
    let len = payload.len();
    let pooled = match len >= LARGE_MESSAGE && !payload.is_encoded() {
        true => Some(BufferPool::global().writer(len)?),
        false => None,
    };
    let encode = || match pooled {
        Some(writer) => payload.encode_with(writer),
        None => payload.into_bytes(),
    };
    let encoded = user_code::run("a message's encoder", encode).ok();
    encoded.filter(|it| it.len() == len).ok_or_else(unencodable)
}
