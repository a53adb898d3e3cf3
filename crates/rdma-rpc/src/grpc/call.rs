//! One call on HTTP/2, from its admission to its trailers.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use h2::{RecvStream, server::SendResponse};
use http::{HeaderMap, StatusCode, header::CONTENT_TYPE};
use tokio::time::Instant;
use tracing::Instrument;

use super::{
    Caller, GrpcConnection,
    request::{self, Reading},
    response::{Chunk, Responder},
    trailers::with_head,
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
pub(super) struct Admission {
    connection: Arc<GrpcConnection>,
    #[cfg(feature = "metrics")]
    _counted: telemetry::gauges::Counted,
}

impl Drop for Admission {
    fn drop(&mut self) {
        lock(&self.connection.quota).end_call();
    }
}

/// Starts the call in a task of its own, or else refuses it.
pub(super) fn begin(
    connection: &Arc<GrpcConnection>,
    service: Result<BoxService, String>,
    request: http::Request<RecvStream>,
    mut respond: SendResponse<Chunk>,
) {
    let mut refuse = |http_status, status| {
        let mut response = with_head(connection.header_limit.of_failure(&status), true);
        *response.status_mut() = http_status;
        drop(respond.send_response(response, true));
    };
    // An HTTP client must not take the first two answers for a success.
    if request.method() != http::Method::POST {
        let status = Status::unimplemented("this server takes only gRPC calls, which are POSTs");
        return refuse(StatusCode::METHOD_NOT_ALLOWED, status);
    } else if let Err(status) = check_content(request.headers()) {
        return refuse(StatusCode::UNSUPPORTED_MEDIA_TYPE, status);
    } else if !is_valid_path(request.uri().path().as_bytes()) {
        let status =
            Status::unimplemented("a method's path is at most 255 visible ASCII characters");
        return refuse(StatusCode::OK, status);
    }
    let method = Method::new(request.uri().path()).of_unknown_shape();
    let compresses = headers::find(request.headers(), "grpc-encoding").is_some();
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
            return refuse(StatusCode::OK, status);
        }
    };
    connection.calls_begun.fetch_add(1, Relaxed);
    let admission = Admission {
        connection: connection.clone(),
        #[cfg(feature = "metrics")]
        _counted: telemetry::gauges::Counted::served_call(),
    };
    let responder = Responder::new(respond, admission, compresses);
    let span = tracing::debug_span!("call", %method);
    tokio::spawn(run(service, caller, request, reading, responder).instrument(span));
}

/// A handler is not told the content type, and would take any other encoding for protobuf.
fn check_content(headers: &HeaderMap) -> Result<(), Status> {
    let whole = headers
        .get(CONTENT_TYPE)
        .map_or(&[][..], |it| it.as_bytes());
    let name = whole
        .split(|byte| *byte == b';')
        .next()
        .unwrap_or_default()
        .trim_ascii();
    let known = [
        "application/grpc",
        "application/grpc+proto",
        "application/grpc+protobuf",
    ];
    if known
        .iter()
        .any(|it| name.eq_ignore_ascii_case(it.as_bytes()))
    {
        return Ok(());
    }
    Err(Status::unimplemented(format!(
        "the content-type is \"{}\", and this server takes only application/grpc, in protobuf",
        name[..name.len().min(64)].escape_ascii()
    )))
}

fn translate(
    connection: &Arc<GrpcConnection>,
    method: Method,
    request: http::Request<RecvStream>,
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
        rare: None,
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
    let replies = &caller.connection.memory.replies;
    let serve = async {
        let mut turn = None;
        if replies.may_be_full() {
            let claim = replies.claim(caller.claim(0, Need::Start));
            turn = Some(responder.unless_abandoned(claim.granted()).await?);
        }
        let mut handler = pin!(async {
            let call = async {
                poll_fn(|cx| service.poll_ready(cx)).await?;
                service.call(request).await
            };
            let response = responder.unless_abandoned(call).await?;
            reading.release();
            responder.send(response, &caller, &reading).await
        });
        // A reply that is given at once is counted before the next call has its turn.
        poll_fn(|cx| (handler.as_mut().poll(cx), turn.take()).0).await
    };
    let outcome = tokio::select! {
        biased;
        status = caller.cut_short() => Err(status),
        served = user_code::run_async("a layer or a handler", serve) => {
            served.unwrap_or_else(|_| Err(Status::internal("the handler panicked")))
        }
    };
    drop(reading);
    let code = outcome.as_ref().map_or_else(Status::code, |_| Code::Ok);
    responder.finish(outcome.unwrap_or_else(|status| {
        tracing::debug!(%status, "the call failed");
        caller.connection.header_limit.of_failure(&status)
    }));
    Measurement::Call(method, code, began.elapsed()).record(Side::Server);
}
