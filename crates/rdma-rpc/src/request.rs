//! A request, with all that travels beside its message.

use std::{net::SocketAddr, time::Duration};

use bytes::Bytes;
use tokio::time::Instant;

use crate::{
    Attachment, Body, Destination, Extensions, Method, Peer, Status,
    channel::Route,
    destination::Named,
    memory::{Filled, Target},
    metadata::MetadataMap,
    origin::Origin,
};

/// A message with its method, deadline, metadata, extensions and attachment.
#[derive(Debug)]
pub struct Request<T> {
    pub(crate) message: T,
    pub(crate) head: Head,
}

#[derive(Debug)]
pub(crate) struct Head {
    pub(crate) method: Method,
    pub(crate) deadline: Option<Instant>,
    pub(crate) metadata: MetadataMap,
    pub(crate) extensions: Extensions,
    pub(crate) origin: Origin,
    pub(crate) rare: Option<Box<Rare>>,
}

/// What most requests lack, which then stay cheap to move.
#[derive(Debug, Default)]
pub(crate) struct Rare {
    attachment: Option<Attachment>,
    route: Option<Route>,
}

impl Rare {
    #[inline(always)]
    pub(crate) fn of(attachment: Option<Attachment>) -> Option<Box<Self>> {
        let route = None;
        attachment
            .is_some()
            .then(|| Box::new(Self { attachment, route }))
    }
}

impl Head {
    #[inline(always)]
    pub(crate) fn attachment(&self) -> &Option<Attachment> {
        self.rare.as_ref().map_or(&None, |it| &it.attachment)
    }

    pub(crate) fn attachment_mut(&mut self) -> &mut Option<Attachment> {
        &mut self.rare.get_or_insert_default().attachment
    }

    /// Gives it an attachment that has come some other way, unless it has one already.
    pub(crate) fn add_attachment(&mut self, attachment: Option<Attachment>) -> Result<(), Status> {
        if attachment.is_some() {
            let own = self.attachment_mut();
            *own = Attachment::either(own.take(), attachment)?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn route(&self) -> Option<&Route> {
        self.rare.as_ref()?.route.as_ref()
    }

    /// Whether it has an attachment, or a destination for the response's.
    #[inline]
    pub(crate) fn has_bulk(&self) -> bool {
        self.attachment().is_some()
            || !self.extensions.is_empty() && self.extensions.get::<Named>().is_some()
    }

    /// Holds a server's call to the deadline that a layer has set.
    #[inline]
    pub(crate) fn enforce_deadline(&mut self) {
        self.origin.enforce(self.deadline);
    }

    /// The last layer has seen the request.
    #[inline]
    pub(crate) fn enter_handler(&mut self) {
        self.enforce_deadline();
        self.origin.detach();
    }
}

impl<T> Request<T> {
    /// A request with nothing but its message. A client sets the method.
    #[inline]
    pub fn new(message: T) -> Self {
        let head = Head {
            method: Method::from_static(""),
            deadline: None,
            metadata: MetadataMap::new(),
            extensions: Extensions::new(),
            origin: Origin::default(),
            rare: None,
        };
        Self { message, head }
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
    pub fn into_inner(self) -> T {
        self.message
    }

    /// The same request with another message.
    #[inline(always)]
    pub fn map<U>(self, change: impl FnOnce(T) -> U) -> Request<U> {
        Request {
            message: change(self.message),
            head: self.head,
        }
    }

    /// The message, and the request without it.
    pub fn split(self) -> (T, Request<()>) {
        let (message, head) = (self.message, self.head);
        (message, Request { message: (), head })
    }

    /// The method called.
    #[inline]
    pub fn method(&self) -> &Method {
        &self.head.method
    }

    /// Sets the method, for calling a [`Channel`](crate::Channel) directly.
    #[must_use]
    #[inline]
    pub fn with_method(mut self, method: impl Into<Method>) -> Self {
        self.head.method = method.into();
        self
    }

    /// The headers.
    pub fn metadata(&self) -> &MetadataMap {
        &self.head.metadata
    }

    /// The headers, to change.
    pub fn metadata_mut(&mut self) -> &mut MetadataMap {
        &mut self.head.metadata
    }

    /// Values that layers pass to each other and to the handler. They do not travel.
    pub fn extensions(&self) -> &Extensions {
        &self.head.extensions
    }

    /// The extensions, to change.
    pub fn extensions_mut(&mut self) -> &mut Extensions {
        &mut self.head.extensions
    }

    /// When the call is given up, on both sides.
    pub fn deadline(&self) -> Option<std::time::Instant> {
        self.head.deadline.map(Instant::into_std)
    }

    /// Sets the deadline, which covers every wait of the call, to the end of its streams.
    ///
    /// It binds the channel that sends the request. On a server, a layer or an interceptor can
    /// shorten the client's deadline with it, but not extend it. One that a handler sets does not
    /// affect its own call. A deadline over thirty years away is none.
    pub fn set_deadline(&mut self, deadline: std::time::Instant) {
        let deadline = Instant::from_std(deadline);
        let timeout = deadline.saturating_duration_since(Instant::now());
        self.head.deadline = is_finite(&timeout).then_some(deadline);
        self.head.origin.mark_deadline();
    }

    /// Sets the deadline to `timeout` from now.
    pub fn set_timeout(&mut self, timeout: Duration) {
        self.head.deadline = is_finite(&timeout).then(|| Instant::now() + timeout);
        self.head.origin.mark_deadline();
    }

    /// [`set_timeout`](Self::set_timeout), by value.
    #[must_use]
    pub fn with_timeout(mut self, timeout: Duration) -> Self {
        self.set_timeout(timeout);
        self
    }

    /// Has a balancing channel send it only to the server that owns `key`. That is short for [`Route::key`].
    #[must_use]
    #[inline]
    pub fn with_key(self, key: impl AsRef<[u8]>) -> Self {
        self.with_route(Route::key(key))
    }

    /// Says which of a balancing channel's servers may take it.
    #[must_use]
    #[inline]
    pub fn with_route(mut self, route: Route) -> Self {
        let (attachment, route) = (self.take_attachment(), Some(route));
        self.head.rare = Some(Box::new(Rare { attachment, route }));
        self
    }

    /// What [`with_route`](Self::with_route) or [`with_key`](Self::with_key) has set.
    #[inline]
    pub fn route(&self) -> Option<&Route> {
        self.head.route()
    }

    /// On a server, the caller.
    pub fn peer(&self) -> Option<&Peer> {
        self.head.origin.peer()
    }

    /// On a server, the caller's IP address and port.
    pub fn remote_addr(&self) -> Option<SocketAddr> {
        self.peer().map(Peer::socket_addr)
    }

    /// On a server, the address and port that the caller reached.
    pub fn local_addr(&self) -> Option<SocketAddr> {
        self.peer().map(Peer::local_addr)
    }

    /// On a server, the verified certificates that the caller showed, if any. Its own is the first.
    #[cfg(feature = "tls")]
    pub fn peer_certs(
        &self,
    ) -> Option<std::sync::Arc<Vec<crate::tls::rustls::pki_types::CertificateDer<'static>>>> {
        self.peer()?.certs()
    }

    /// The attachment of a single message. Those of a stream come with its items.
    pub fn attachment(&self) -> Option<&Attachment> {
        self.head.attachment().as_ref()
    }

    /// Takes the attachment out, to receive it.
    pub fn take_attachment(&mut self) -> Option<Attachment> {
        self.head.rare.as_mut()?.attachment.take()
    }

    /// Sets the bulk data of the message, in place of any that it had; in a stream, of the first.
    #[must_use]
    pub fn with_attachment(mut self, attachment: impl Into<Attachment>) -> Self {
        *self.head.attachment_mut() = Some(attachment.into());
        self
    }

    /// On a client, says where the response's attachment is to land; in a stream, its first. `memory` is a
    /// [`PagesMut`](crate::memory::PagesMut), a [`DeviceSliceMut`](crate::memory::DeviceSliceMut) or a `Vec` of
    /// [`Buffer`](crate::memory::Buffer)s.
    ///
    /// The data can then leave with the response, which saves a round trip. See [`Destination`].
    pub fn set_destination<M: Into<Target> + TryFrom<Filled>>(
        &mut self,
        memory: M,
    ) -> Destination<M> {
        let (destination, named) = Destination::new(memory);
        self.head.extensions.insert(named);
        destination
    }
}

/// A timeout of over thirty years is none, which keeps the arithmetic on deadlines safe.
pub(crate) fn is_finite(timeout: &Duration) -> bool {
    timeout.as_secs() < 1 << 30
}

/// Ends `wait` at the deadline, saying `when` that was.
pub(crate) async fn until<T>(
    deadline: Option<Instant>,
    when: &str,
    wait: impl Future<Output = Result<T, Status>>,
) -> Result<T, Status> {
    let expired = |_| {
        Err(Status::deadline_exceeded(format!(
            "the deadline passed {when}"
        )))
    };
    // Outside tokio there is no timer, and the call's connection still keeps the deadline.
    match deadline.filter(|_| tokio::runtime::Handle::try_current().is_ok()) {
        Some(deadline) => tokio::time::timeout_at(deadline, wait)
            .await
            .unwrap_or_else(expired),
        None => wait.await,
    }
}

impl Request<Body> {
    /// A copy for another attempt, as tower's `Retry` needs. It shares the message.
    ///
    /// There is none of a stream, or of an attachment that is still with its sender.
    pub fn try_clone(&self) -> Option<Self> {
        let attachment = match self.head.attachment() {
            Some(attachment) => Some(attachment.try_clone()?),
            None => None,
        };
        let route = self.route().cloned();
        let head = Head {
            method: self.head.method.clone(),
            deadline: self.head.deadline,
            metadata: self.head.metadata.clone(),
            extensions: self.head.extensions.clone(),
            origin: self.head.origin.clone(),
            rare: (self.head.rare.is_some()).then(|| Box::new(Rare { attachment, route })),
        };
        let message = self.message.try_clone()?;
        Some(Self { message, head })
    }

    /// Waits for the one message of a unary call. None, or more than one, is an error.
    pub async fn into_unary(mut self) -> Result<Request<Bytes>, Status> {
        let message = match self.message.take_single() {
            Some(message) => message,
            None => {
                let (message, attachment, _) = Box::pin(self.message.read_single()).await?;
                self.head.add_attachment(attachment)?;
                message
            }
        };
        let head = self.head;
        Ok(Request { message, head })
    }
}

/// A message, or a [`Request`] of it.
pub trait IntoRequest<T> {
    /// Wraps a bare message.
    fn into_request(self) -> Request<T>;
}

impl<T> IntoRequest<T> for T {
    fn into_request(self) -> Request<T> {
        Request::new(self)
    }
}

impl<T> IntoRequest<T> for Request<T> {
    fn into_request(self) -> Self {
        self
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A larger one would be moved by a call to `memcpy`, several times for each call.
    #[test]
    fn a_request_fits_eight_vector_moves() {
        assert!(
            size_of::<Request<Body>>() <= 128,
            "{}",
            size_of::<Request<Body>>()
        );
    }
}
