//! Ordinary gRPC on HTTP/2, served by the same services and within the same limits as native calls.

mod call;
mod caller;
mod request;
mod response;

use std::{
    convert::Infallible,
    pin::pin,
    sync::{Arc, Mutex, Weak, atomic::AtomicU64},
};

use futures::FutureExt;
use hyper::server::conn::http2;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use rdma_transport::grpc::Incoming;
use slotmap::SlotMap;
use tracing::Instrument;

pub(crate) use self::caller::Caller;
use crate::{
    Peer,
    admission::{Accounts, Budget, CallQuota},
    erased::BoxService,
    proto::Key,
    server::ServerHandle,
    stats::ConnectionRegistry,
    user_code,
    wire::limits::Limits,
};

const LARGEST_WINDOW: usize = i32::MAX as usize;
/// h2 counts up to 256 B for each unread frame against half of this window, and ends the connection
/// beyond that. One stream that is held up on tiny messages can take 6 MB of it.
const SMALLEST_SHARED_WINDOW: usize = 512 << 20;
/// A list of this size has too few entries to overflow a `HeaderMap`.
const LARGEST_HEADER_LIST: usize = 512 << 10;
/// What each stream may have waiting for the socket, which is outside the budget.
const SEND_BUFFER: usize = 64 << 10;

/// What the calls of one connection share.
struct GrpcConnection {
    peer: Peer,
    limits: Limits,
    quota: Mutex<CallQuota>,
    memory: Accounts,
    calls: Mutex<SlotMap<Key, Weak<Caller>>>,
    /// Of the messages of all its calls.
    bytes_moved: AtomicU64,
    registry: Arc<ConnectionRegistry>,
}

pub(crate) async fn serve_connection(
    incoming: Incoming,
    service: BoxService,
    limits: Limits,
    budget: Arc<Budget>,
    handle: ServerHandle,
) {
    let (address, keepalive) = (incoming.peer().address().clone(), incoming.keepalive());
    let (socket, peer) = tokio::select! {
        biased;
        () = handle.draining() => return,
        accepted = incoming.accept() => match accepted {
            Ok(accepted) => accepted,
            Err(error) => return handle.on_failure(&address, &error),
        },
    };
    handle.registry.note(|stats| stats.connections_made += 1);
    let (quota, memory) = budget.share();
    let connection = Arc::new(GrpcConnection {
        peer,
        limits,
        quota: Mutex::new(quota),
        memory,
        calls: Mutex::default(),
        bytes_moved: AtomicU64::new(0),
        registry: handle.registry.clone(),
    });
    (connection.memory).belong_to(Arc::<GrpcConnection>::downgrade(&connection));
    let span = tracing::info_span!("connection", side = "server", peer = %address);
    let calls = hyper::service::service_fn(move |request| {
        let service = user_code::run("a layer", || service.duplicate());
        call::begin(&connection, service, request).map(Ok::<_, Infallible>)
    });

    // Streams that nobody reads must not use up the window that all of them share.
    let shared_window = limits.window.saturating_mul(limits.max_calls);
    let shared_window = shared_window.clamp(SMALLEST_SHARED_WINDOW, LARGEST_WINDOW);
    // Twice over, for base64, and so that a call a little past the limit gets a status that names it.
    let header_list = (2 * limits.max_metadata + 4096).min(LARGEST_HEADER_LIST);
    let mut builder = http2::Builder::new(TokioExecutor::new());
    builder
        .timer(TokioTimer::new())
        .auto_date_header(false)
        .max_concurrent_streams(limits.max_calls as u32)
        .max_pending_accept_reset_streams(limits.max_calls.max(20))
        .initial_stream_window_size(limits.window as u32)
        .initial_connection_window_size(shared_window as u32)
        .max_header_list_size(header_list as u32)
        .max_send_buf_size(SEND_BUFFER);
    if let Some((interval, timeout)) = keepalive {
        builder
            .keep_alive_interval(interval)
            .keep_alive_timeout(timeout);
    }
    // Dropping it resets every stream, which ends that stream's call.
    let mut serving = pin!(builder.serve_connection(TokioIo::new(socket), calls));
    let serve = async {
        tokio::select! {
            biased;
            () = handle.draining() => serving.as_mut().graceful_shutdown(),
            ended = &mut serving => return ended,
        }
        tokio::select! {
            biased;
            () = handle.out_of_time() => Ok(()),
            ended = serving => ended,
        }
    };
    if let Err(error) = serve.instrument(span.clone()).await {
        tracing::debug!(parent: &span, ?error, "the connection ended");
    }
}
