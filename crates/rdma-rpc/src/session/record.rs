//! One step of a call, checked against the peer's limits and ready to be written.

use bytes::Bytes;

use super::Terms;
use crate::{
    Attachment, Code, Status,
    body::Payload,
    metadata::MetadataMap,
    wire::{
        frame::{Shape, flag},
        sections::{encode_metadata, encode_status},
    },
};

/// An attachment of up to this size travels with its message.
pub(super) const INLINE_ATTACHMENT: usize = 16 << 10;
/// What each message takes from the window beside its bytes, so that empty ones count too.
const MESSAGE_OVERHEAD: usize = 64;

#[derive(Default)]
pub(crate) struct Record {
    pub(super) flags: u8,
    /// The size of the message that it holds or announces.
    pub(super) len: u32,
    pub(super) payload: Option<Payload>,
    pub(super) sections: Option<Box<Sections>>,
}

#[derive(Default)]
pub(super) struct Sections {
    pub(super) metadata: Bytes,
    pub(super) attachment: Vec<Bytes>,
    pub(super) attachment_len: usize,
    pub(super) status: Bytes,
}

/// What a record takes from its call's window, unless it was granted.
#[inline]
pub(super) fn window_cost(shape: &Shape) -> usize {
    let inline = match shape.offer {
        0 => shape.attachment as usize,
        _ => 0,
    };
    match shape.has(flag::MESSAGE) {
        true => MESSAGE_OVERHEAD + shape.message as usize + inline,
        false => 0,
    }
}

impl Record {
    /// A record of one message. The attachment must be here, and not with its sender.
    #[inline]
    pub(crate) fn message(
        terms: &Terms,
        mut payload: Payload,
        attachment: Option<&Attachment>,
    ) -> Result<Self, Status> {
        let (len, limit) = (payload.len(), terms.limits.max_message);
        if len > limit {
            return Err(Status::over_limit("a message", len, "max_message", limit));
        }
        if len > terms.max_frame {
            // It will be chunked. Encode it here, and not in the driver with the lock held.
            payload = payload.into_bytes().into();
        }
        let mut record = Self {
            flags: flag::MESSAGE,
            len: len as u32,
            payload: Some(payload),
            sections: None,
        };
        if let Some(attachment) = attachment {
            record.attach(terms, attachment)?;
        }
        Ok(record)
    }

    fn attach(&mut self, terms: &Terms, attachment: &Attachment) -> Result<(), Status> {
        let (len, limit) = (attachment.len(), terms.limits.max_attachment);
        if len > limit {
            return Err(Status::over_limit(
                "an attachment",
                len,
                "max_attachment",
                limit,
            ));
        }
        let segments = attachment
            .segments()
            .expect("the attachment was brought here");
        let sections = self.sections.get_or_insert_default();
        (sections.attachment, sections.attachment_len) = (segments.to_vec(), len);
        self.flags |= flag::ATTACHMENT;
        Ok(())
    }

    #[inline]
    pub(crate) fn set_headers(
        &mut self,
        terms: &Terms,
        headers: &MetadataMap,
    ) -> Result<(), Status> {
        if !headers.is_empty() {
            let encoded = encode_metadata(headers, terms.limits.max_metadata)?;
            self.sections.get_or_insert_default().metadata = encoded;
            self.flags |= flag::METADATA;
        }
        Ok(())
    }

    /// Makes this the last record of its direction.
    #[inline]
    pub(crate) fn set_end(&mut self) {
        self.flags |= flag::END;
    }

    pub(crate) fn set_trailers(
        &mut self,
        terms: &Terms,
        trailers: MetadataMap,
    ) -> Result<(), Status> {
        if !trailers.is_empty() {
            let mut clean = Status::new(Code::Ok, "");
            *clean.metadata_mut() = trailers;
            self.set_status(encode_status(&clean, terms.limits.max_metadata)?);
        }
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

    /// Its shape on the wire, with 1 standing for the id of an offer.
    #[inline]
    pub(super) fn shape(&self) -> Shape {
        let mut shape = Shape {
            flags: self.flags,
            message: self.len,
            ..Shape::default()
        };
        if let Some(sections) = &self.sections {
            shape.metadata = sections.metadata.len() as u32;
            shape.attachment = sections.attachment_len as u32;
            shape.offer = (sections.attachment_len > INLINE_ATTACHMENT).into();
            shape.status = sections.status.len() as u32;
        }
        shape
    }

    /// Splits off the record that goes ahead of a large message: the headers and its size.
    pub(super) fn announcement(&mut self) -> Self {
        let metadata = self
            .sections
            .as_mut()
            .map(|sections| std::mem::take(&mut sections.metadata));
        let flags = flag::ANNOUNCE | self.flags & flag::METADATA;
        self.flags &= !flag::METADATA;
        Self {
            flags,
            len: self.len,
            payload: None,
            sections: metadata.map(|metadata| {
                Box::new(Sections {
                    metadata,
                    ..Sections::default()
                })
            }),
        }
    }
}
