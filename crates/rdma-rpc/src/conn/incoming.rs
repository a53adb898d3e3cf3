//! What a server does with a new call.

use std::sync::Arc;

use super::{Connection, RecvStream, SendStream, offered};
use crate::{
    Body, Extensions, Request, Status, origin::Origin, proto::IncomingCall, request::Head,
    wire::frame::Verdict,
};

impl Connection {
    /// The request for the service, and the handle for its response.
    #[inline]
    pub(crate) fn accept(self: &Arc<Self>, call: IncomingCall) -> (Request<Body>, SendStream) {
        let (message, attachment) = match call.whole {
            Some(message) => {
                let (payload, attachment) = offered::open(message, self, call.key);
                (payload.into(), attachment)
            }
            None => {
                let rest = RecvStream::new(self.clone(), call.key, false);
                (Body::from_stream(rest), None)
            }
        };
        let head = Head {
            method: call.method,
            deadline: call.deadline.map(Into::into),
            metadata: call.metadata,
            extensions: Extensions::new(),
            origin: Origin::served(self.clone(), call.key),
            attachment,
        };
        let sender = SendStream::new(self.clone(), call.key);
        (Request { message, head }, sender)
    }

    /// Whether the call has failed while it waited for the service.
    pub(crate) fn is_over(&self, call: &IncomingCall) -> bool {
        self.with(|state| state.proto.is_over(call.key))
    }

    /// Ends the call without the service having seen it.
    pub(crate) fn refuse(self: &Arc<Self>, call: IncomingCall, status: Status, verdict: Verdict) {
        let (request, sender) = self.accept(call);
        drop(request);
        sender.refuse(status, verdict);
    }
}
