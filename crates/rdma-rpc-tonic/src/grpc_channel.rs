//! Native stubs that call an ordinary gRPC server, through tonic's own HTTP/2.

use std::{
    error::Error,
    iter::successors,
    mem,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use bytes::Bytes;
use futures::{
    FutureExt,
    channel::oneshot,
    future::{BoxFuture, poll_fn},
};
use http::Uri;
use http_body::Frame;
use rdma_rpc::{Body, Code, Request, Response, Status, http_mapping::unsent};
use tokio::{
    runtime::Handle,
    time::{Instant, Sleep, sleep_until, timeout},
};
use tonic::body::Body as HttpBody;
use tower::{BoxError, Service};

use crate::{
    exchange::{http_request, native_response},
    status,
};

/// An upload that waits for its window is not polled, and so cannot fail.
const LONGEST_CANCEL: Duration = Duration::from_secs(1);

/// Lets a native client call an ordinary gRPC server, such as etcd, through any tonic channel.
///
/// ```no_run
/// # async fn run<T>(tonic_channel: T) -> Result<(), rdma_rpc::Status>
/// # where rdma_rpc_tonic::GrpcChannel<T>: rdma_rpc::RpcService {
/// use rdma_rpc::health::pb::{HealthCheckRequest, health_client::HealthClient};
///
/// let client = HealthClient::new(rdma_rpc_tonic::GrpcChannel::new(tonic_channel));
/// client.check(HealthCheckRequest::default()).await?;
/// # Ok(()) }
/// ```
///
/// Connecting, TLS and balancing are the tonic channel's, so a [`Route`](rdma_rpc::channel::Route) is refused, and no call
/// is sent again. Deadlines hold to the end of a stream. A call with an attachment fails with `Unimplemented`.
#[derive(Clone, Debug)]
pub struct GrpcChannel<T> {
    inner: T,
    max_message: usize,
    last_uri: Uri,
}

impl<T> GrpcChannel<T> {
    /// Calls through `channel`: a `tonic::transport::Channel`, or HTTP layers round one.
    pub fn new(channel: T) -> Self {
        Self {
            inner: channel,
            max_message: 16 << 20,
            last_uri: Uri::default(),
        }
    }

    /// The largest message that it accepts. Default 16 MiB.
    #[must_use]
    pub fn max_message(mut self, bytes: usize) -> Self {
        self.max_message = bytes;
        self
    }

    fn translate(
        &mut self,
        request: Request<Body>,
    ) -> Result<(http::Request<HttpBody>, Endings), Status> {
        let is_stream = request.get_ref().as_single().is_none();
        let (body, mut head) = request.split();
        if head.route().is_some() {
            return Err(Status::failed_precondition(
                "a tonic channel cannot follow a call's key or route",
            ));
        }
        let mut request = http_request(body, &mut head, &mut self.last_uri)?;
        let mut endings = Endings {
            deadline: head.deadline().map(|at| Box::pin(sleep_until(at.into()))),
            upload: None,
        };
        if is_stream {
            let (call, upload) = oneshot::channel();
            request = request.map(|body| HttpBody::new(Upload(body, Some(call))));
            endings.upload = Some(upload);
        }
        Ok((request, endings))
    }
}

impl<T, B> Service<Request<Body>> for GrpcChannel<T>
where
    T: Service<http::Request<HttpBody>, Response = http::Response<B>>,
    T::Error: Into<BoxError>,
    T::Future: Send + 'static,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response<Body>;
    type Error = Status;
    type Future = BoxFuture<'static, Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Status>> {
        self.inner
            .poll_ready(cx)
            .map_err(|error| unsent(of_transport(error.into())))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let (max_message, translated) = (self.max_message, self.translate(request));
        let call = translated.map(|(request, endings)| (self.inner.call(request), endings));
        Box::pin(async move {
            let (call, endings) = call.map_err(unsent)?;
            let mut call = Call(
                Some(Box::pin(
                    call.map(|it| it.map_err(|error| of_transport(error.into()))),
                )),
                endings,
            );
            let response = poll_fn(|cx| call.poll(cx)).await;
            let deadline = call.1.deadline.as_ref().map(|it| it.deadline());
            let response = response.map(|it| (it, mem::take(&mut call.1)));
            let translate = |(response, endings): (http::Response<B>, _)| {
                let download = |body| HttpBody::new(Download(Box::pin(body), endings));
                native_response(response.map(download), max_message)
            };
            match response.and_then(translate) {
                // tonic has timers of its own on both sides, and gives this code for them.
                Err(status)
                    if status.code() == Code::Cancelled
                        && deadline.is_some_and(|at| at <= Instant::now()) =>
                {
                    Err(status::from_error(deadline_passed()))
                }
                outcome => outcome,
            }
        })
    }
}

/// tonic has no code for a connection that breaks, where native stubs expect `Unavailable`.
fn of_transport(error: BoxError) -> Status {
    let chain = || successors(Some(&*error as &(dyn Error + 'static)), |&it| it.source());
    let never_left = chain().any(|it| it.is::<tonic::ConnectError>());
    let has_no_code =
        |it: &tonic::Status| it.code() == tonic::Code::Unknown && it.source().is_some();
    let is_lost = |it: &(dyn Error + 'static)| {
        it.is::<std::io::Error>() || it.downcast_ref().is_some_and(has_no_code)
    };
    if !never_left && !chain().any(is_lost) {
        return status::from_error(error);
    }
    let text_of = |it: &(dyn Error + 'static)| match it.downcast_ref::<tonic::Status>() {
        Some(status) => status.message().to_owned(),
        None => it.to_string(),
    };
    let mut causes = Vec::from_iter(chain().map(text_of));
    causes.dedup();
    let status = Status::unavailable(causes.join(": "));
    if never_left { unsent(status) } else { status }
}

fn deadline_passed() -> tonic::Status {
    tonic::Status::deadline_exceeded("the deadline passed")
}

/// The wait for a response's headers.
struct Call<T: 'static>(Option<BoxFuture<'static, Result<T, Status>>>, Endings);

impl<T> Call<T> {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<Result<T, Status>> {
        if let Poll::Ready(status) = self.1.poll(cx) {
            return Poll::Ready(Err(status::from_error(status)));
        }
        let response = self.0.as_mut().expect("it is not polled after its end");
        let outcome = ready!(response.poll_unpin(cx));
        self.0 = None;
        Poll::Ready(outcome)
    }
}

impl<T> Drop for Call<T> {
    /// hyper would reset the stream with CANCEL, which tonic's server reads as the clean end of an upload. So the
    /// response is awaited until the upload has failed, which resets the stream with an error.
    fn drop(&mut self) {
        let is_uploading =
            (self.1.upload.take()).is_some_and(|mut it| matches!(it.try_recv(), Ok(None)));
        if let (true, Some(response), Ok(runtime)) =
            (is_uploading, self.0.take(), Handle::try_current())
        {
            runtime.spawn(async { drop(timeout(LONGEST_CANCEL, response).await) });
        }
    }
}

/// What ends a call on this side. Dropping it stops the request stream, which hyper sends from a task of its own.
#[derive(Default)]
struct Endings {
    deadline: Option<Pin<Box<Sleep>>>,
    upload: Option<oneshot::Receiver<tonic::Status>>,
}

impl Endings {
    fn poll(&mut self, cx: &mut Context<'_>) -> Poll<tonic::Status> {
        if self
            .deadline
            .as_mut()
            .is_some_and(|it| it.poll_unpin(cx).is_ready())
        {
            return Poll::Ready(deadline_passed());
        }
        let Some(upload) = &mut self.upload else {
            return Poll::Pending;
        };
        let failure = ready!(upload.poll_unpin(cx));
        self.upload = None;
        failure.map_or(Poll::Pending, Poll::Ready)
    }
}

type Next = Poll<Option<Result<Frame<Bytes>, tonic::Status>>>;

/// A request stream. HTTP/2 would not bring the status that it fails with back to its caller.
struct Upload(HttpBody, Option<oneshot::Sender<tonic::Status>>);

impl http_body::Body for Upload {
    type Data = Bytes;
    type Error = tonic::Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Next {
        if self
            .1
            .as_mut()
            .is_none_or(|call| call.poll_canceled(cx).is_ready())
        {
            return Poll::Ready(Some(Err(tonic::Status::aborted("the call is over"))));
        }
        let frame = ready!(Pin::new(&mut self.0).poll_frame(cx));
        if let Some(Err(status)) = &frame {
            self.1.take().map(|call| call.send(status.clone()));
        }
        Poll::Ready(frame)
    }
}

struct Download<B>(Pin<Box<B>>, Endings);

impl<B: http_body::Body<Data = Bytes, Error: Into<BoxError>>> http_body::Body for Download<B> {
    type Data = Bytes;
    type Error = tonic::Status;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Next {
        match self.1.poll(cx) {
            Poll::Ready(status) => Poll::Ready(Some(Err(status))),
            Poll::Pending => (self.0.as_mut().poll_frame(cx))
                .map_err(|error| status::to_tonic(of_transport(error.into()))),
        }
    }
}
