//! One call on HTTP/2, from its admission to its trailers.
//!
//! It runs in a task of its own. hyper polls a response only while the client has room for it, and a
//! deadline has to end the handler regardless.

use std::{future::poll_fn, pin::pin, sync::Arc};

use futures::future::{Either, ready};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use hyper::body::Incoming;
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Caller, GrpcConnection,
    request::{self, Reading},
    response::{self, Responder, ResponseBody},
};
use crate::{
    Body, Code, Extensions, Method, Request, Status,
    admission::Need,
    erased::BoxService,
    http_mapping::{Encoding, headers, timeout},
    method::is_valid_path,
    origin::{Marks, Origin},
    proto::Side,
    request::{Head, is_finite},
    sync::lock,
    telemetry::{self, Measurement},
    user_code,
};

/// A call counts against `max_total_calls` until its handler has gone and its response has left.
pub(super) struct Admission(Arc<GrpcConnection>);

impl Drop for Admission {
    fn drop(&mut self) {
        lock(&self.0.quota).end_call();
    }
}

/// Starts the call, and gives its response once that has headers.
pub(super) fn begin(
    connection: &Arc<GrpcConnection>,
    service: Result<BoxService, String>,
    request: http::Request<Incoming>,
) -> impl Future<Output = http::Response<ResponseBody>> + use<> {
    let refuse = |response| Either::Left(ready(response));
    if request.method() != http::Method::POST {
        return refuse(response::not_grpc(StatusCode::METHOD_NOT_ALLOWED));
    } else if !has_grpc_content(request.headers()) {
        return refuse(response::not_grpc(StatusCode::UNSUPPORTED_MEDIA_TYPE));
    } else if !is_valid_path(request.uri().path().as_bytes()) {
        let status =
            Status::unimplemented("a method's path is at most 255 visible ASCII characters");
        return refuse(response::trailers_only(headers::from_failure(&status)));
    }
    let method = Method::new(request.uri().path());
    let admitted = service
        .map_err(|_| Status::internal("a layer panicked"))
        .and_then(|service| {
            let (caller, request, reading) = translate(connection, method.clone(), request)?;
            let mut quota = lock(&connection.quota);
            quota.begin_call()?;
            quota.publish();
            Ok((service, caller, request, reading))
        });
    let (service, caller, request, reading) = match admitted {
        Ok(admitted) => admitted,
        Err(status) => {
            telemetry::call_turned_away(Side::Server, &method, status.code());
            return refuse(response::trailers_only(headers::from_failure(&status)));
        }
    };
    connection.registry.note(|stats| stats.calls += 1);
    let (responder, response) = response::channel(Admission(connection.clone()));
    let span = tracing::debug_span!("call", %method);
    tokio::spawn(run(service, caller, request, reading, responder).instrument(span));
    Either::Right(response)
}

fn has_grpc_content(headers: &HeaderMap) -> bool {
    let rest = headers
        .get(CONTENT_TYPE)
        .and_then(|it| it.as_bytes().strip_prefix(b"application/grpc"));
    matches!(rest, Some([] | [b'+' | b';', ..]))
}

fn translate(
    connection: &Arc<GrpcConnection>,
    method: Method,
    request: http::Request<Incoming>,
) -> Result<(Arc<Caller>, Request<Body>, Reading), Status> {
    let (head, body) = request.into_parts();
    let metadata = headers::to_metadata_within(&head.headers, connection.limits.max_metadata)?;
    let deadline = timeout::read(&head.headers)?
        .filter(is_finite)
        .map(|it| Instant::now() + it);
    let caller = Caller::new(connection, &method, deadline);
    let (message, reading) = request::body(caller.clone(), body, Encoding::of(&head.headers)?);
    let head = Head {
        method,
        deadline,
        metadata,
        extensions: Extensions::new(),
        origin: Origin::Grpc(Marks::default(), caller.clone()),
        attachment: None,
    };
    Ok((caller, Request { message, head }, reading))
}

async fn run(
    mut service: BoxService,
    caller: Arc<Caller>,
    request: Request<Body>,
    reading: Reading,
    mut responder: Responder,
) {
    let (method, began) = (request.method().clone(), Instant::now());
    let (replies, abandoned) = (&caller.connection.memory.replies, responder.abandoned());
    let serve = async {
        let mut turn = match replies.may_be_full() {
            true => Some(
                replies
                    .claim(caller.claim(0, Need::Start))
                    .granted()
                    .await?,
            ),
            false => None,
        };
        let mut handler = pin!(async {
            poll_fn(|cx| service.poll_ready(cx)).await?;
            let response = service.call(request).await?;
            reading.release();
            responder.send(response, &caller, &reading).await
        });
        // A reply that is given at once is counted before the next call has its turn.
        poll_fn(|cx| (handler.as_mut().poll(cx), turn.take()).0).await
    };
    let outcome = tokio::select! {
        biased;
        () = abandoned => Err(Status::cancelled("the client gave the call up")),
        status = caller.cut_short() => Err(status),
        served = user_code::run_async("a layer or a handler", serve) => {
            served.unwrap_or_else(|_| Err(response::cut_short()))
        }
    };
    drop(reading);
    let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
    responder.finish(outcome.unwrap_or_else(|status| {
        tracing::debug!(%status, "the call failed");
        headers::from_failure(&status)
    }));
    Measurement::Call(method, code, began.elapsed()).record(Side::Server);
}
