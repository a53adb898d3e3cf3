//! A response, with all that travels beside its message.

use std::sync::Arc;

use bytes::Bytes;

use crate::{
    Address, Attachment, Body, Extensions, Status, conn::Connection, metadata::MetadataMap,
    streaming::decode,
};

/// A message with its headers, trailers, extensions and attachment.
#[derive(Debug)]
pub struct Response<T> {
    pub(crate) message: T,
    /// Most responses have none of it, and stay cheap to move.
    pub(crate) extras: Option<Box<Extras>>,
    /// On a client, the call's own reference is moved here, so that naming the server costs no other.
    pub(crate) connection: Option<Arc<Connection>>,
}

#[derive(Debug, Default)]
pub(crate) struct Extras {
    pub(crate) metadata: MetadataMap,
    pub(crate) trailers: MetadataMap,
    pub(crate) extensions: Extensions,
    pub(crate) attachment: Option<Attachment>,
}

impl<T> Response<T> {
    /// A response with nothing but its message.
    #[inline]
    pub fn new(message: T) -> Self {
        Self::over(message, None)
    }

    #[inline(always)]
    pub(crate) fn over(message: T, connection: Option<Arc<Connection>>) -> Self {
        Self {
            message,
            extras: None,
            connection,
        }
    }

    /// On a client, the server that gave it. A balancing channel names it as its list does, and any other by the
    /// address that it connected to.
    pub fn server(&self) -> Option<&Address> {
        self.connection.as_ref()?.server()
    }

    /// The message.
    pub fn get_ref(&self) -> &T {
        &self.message
    }

    /// The message, to change.
    pub fn get_mut(&mut self) -> &mut T {
        &mut self.message
    }

    /// The message alone. An attachment that was not taken is refused.
    #[inline]
    pub fn into_inner(self) -> T {
        self.message
    }

    /// The same response with another message.
    #[inline(always)]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Response<U> {
        Response {
            message: change(self.message),
            extras: self.extras,
            connection: self.connection,
        }
    }

    /// The message, and the response without it.
    #[inline]
    pub fn split(self) -> (T, Response<()>) {
        let mut head = Response::over((), self.connection);
        head.extras = self.extras;
        (self.message, head)
    }

    /// The headers.
    pub fn metadata(&self) -> &MetadataMap {
        &self.extras().metadata
    }

    /// The headers, to change.
    pub fn metadata_mut(&mut self) -> &mut MetadataMap {
        &mut self.extras_mut().metadata
    }

    /// The trailers of a single message. A client reads those of a stream with
    /// [`Streaming::trailers`](crate::Streaming::trailers).
    pub fn trailers(&self) -> &MetadataMap {
        &self.extras().trailers
    }

    /// The trailers, to change. A stream's are sent when it ends cleanly.
    pub fn trailers_mut(&mut self) -> &mut MetadataMap {
        &mut self.extras_mut().trailers
    }

    /// Values that the handler and layers pass to each other. They do not travel.
    pub fn extensions(&self) -> &Extensions {
        &self.extras().extensions
    }

    /// The extensions, to change.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.extras_mut().extensions
    }

    /// The attachment of a single message. Those of a stream come with its items.
    pub fn attachment(&self) -> Option<&Attachment> {
        self.extras().attachment.as_ref()
    }

    /// Takes the attachment out, to receive it.
    #[inline]
    pub fn take_attachment(&mut self) -> Option<Attachment> {
        self.extras.as_mut()?.attachment.take()
    }

    /// Sets the bulk data of the message, in place of any that it had; in a stream, of the first.
    #[must_use]
    pub fn with_attachment(mut self, attachment: impl Into<Attachment>) -> Self {
        self.extras_mut().attachment = Some(attachment.into());
        self
    }

    fn extras(&self) -> &Extras {
        static NONE: std::sync::LazyLock<Extras> = std::sync::LazyLock::new(Extras::default);
        self.extras.as_deref().unwrap_or_else(|| &NONE)
    }

    pub(crate) fn extras_mut(&mut self) -> &mut Extras {
        self.extras.get_or_insert_default()
    }
}

impl Response<Body> {
    /// Waits for the one message of a unary call. None, or more than one, is an error.
    pub async fn into_unary(mut self) -> Result<Response<Bytes>, Status> {
        let message = match self.message.take_single() {
            Some(message) => message,
            None => {
                let (message, attachment, trailers) = Box::pin(self.message.read_single()).await?;
                let extras = self.extras.get_or_insert_default();
                extras.attachment = Attachment::either(attachment, extras.attachment.take())?;
                extras.trailers.merge(trailers);
                message
            }
        };
        let (extras, connection) = (self.extras, self.connection);
        Ok(Response {
            message,
            extras,
            connection,
        })
    }
}

impl Response<Bytes> {
    #[inline(always)]
    pub(crate) fn decode<T: prost::Message + Default>(self) -> Result<Response<T>, Status> {
        let Self {
            message,
            extras,
            connection,
        } = self;
        match decode(message) {
            Ok(message) => Ok(Response {
                message,
                extras,
                connection,
            }),
            Err(status) => {
                Err(status.at_server(connection.as_deref().and_then(Connection::server)))
            }
        }
    }
}

impl<T> From<T> for Response<T> {
    fn from(message: T) -> Self {
        Self::new(message)
    }
}
