//! Ordinary gRPC on HTTP/2, served by the same services and within the same limits as native calls.

mod call;
mod caller;
mod cork;
mod request;
mod response;
mod trailers;

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::{
        Arc, Mutex, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    task::{Poll, ready},
    time::Duration,
};

use futures::FutureExt;
use h2::{Ping, PingPong, server::Builder};
use rdma_transport::grpc::{Accepted, Incoming};
use slotmap::SlotMap;
use tokio::{
    io::{AsyncRead, AsyncWrite},
    time::{sleep, timeout},
};
use tracing::Instrument;

pub(crate) use self::caller::Caller;
use self::{cork::Corked, response::Chunk, trailers::HeaderLimit};
use crate::{
    Peer,
    admission::{Accounts, Budget, CallQuota},
    erased::BoxService,
    proto::{Key, Options},
    registry::Open,
    server::ServerHandle,
    stats::ConnectionStats,
    sync::lock,
    user_code,
    wire::limits::Limits,
};

/// A stream's, unless one was set. It is tonic's, and fills paths that are longer than RDMA's.
const WINDOW: usize = 1 << 20;
const LARGEST_WINDOW: usize = i32::MAX as usize;
/// h2 counts up to 256 B for each unread frame, and ends the connection beyond this. One stream that is held up
/// on tiny messages can take 50 MB of it.
const TINY_FRAMES: usize = 256 << 20;
/// A list of this size has too few entries to overflow a `HeaderMap`.
const LARGEST_HEADER_LIST: usize = 512 << 10;
/// A client makes a system call for each frame, and the default is 16 KiB.
const LARGEST_FRAME: u32 = 64 << 10;
/// What each stream may have waiting for the socket, which is outside the budget.
const SEND_BUFFER: usize = 192 << 10;

/// What the calls of one connection share.
pub(crate) struct GrpcConnection {
    peer: Peer,
    limits: Limits,
    header_limit: HeaderLimit,
    quota: Mutex<CallQuota>,
    memory: Accounts,
    calls: Mutex<SlotMap<Key, Weak<Caller>>>,
    calls_begun: AtomicU64,
    /// Of the messages of all its calls.
    bytes_moved: AtomicU64,
}

pub(crate) async fn serve_connection(
    incoming: Incoming,
    service: BoxService,
    options: Options,
    budget: Arc<Budget>,
    handle: ServerHandle,
) {
    let (address, keepalive) = (incoming.peer().address().clone(), incoming.keepalive());
    let Accepted {
        stream,
        peer,
        settings,
    } = tokio::select! {
        biased;
        () = handle.draining() => return,
        accepted = incoming.accept() => match accepted {
            Ok(accepted) => accepted,
            Err(error) => return handle.on_failure(&address, &error),
        },
    };
    let (quota, memory) = budget.share();
    let connection = Arc::new(GrpcConnection {
        peer,
        limits: options.limits,
        header_limit: HeaderLimit::of_client(&settings),
        quota: Mutex::new(quota),
        memory,
        calls: Mutex::default(),
        calls_begun: AtomicU64::new(0),
        bytes_moved: AtomicU64::new(0),
    });
    (connection.memory).belong_to(Arc::<GrpcConnection>::downgrade(&connection));
    let _registration = handle.registry.register(Open::Grpc(connection.clone()));
    let span = tracing::info_span!("connection", side = "server", peer = %address);
    let stream = Corked::new(stream);
    let mut serve = pin!(async {
        // Dropping it resets every stream, which ends that stream's call.
        let mut http2 = builder(&options).handshake(&stream).await?;
        let pings = http2.ping_pong().zip(keepalive);
        tokio::select! {
            biased;
            ended = connection.accept_calls(&mut http2, service, &handle) => ended,
            () = connection.until_silent(pings) => {
                tracing::info!("the client stopped answering pings");
                Ok(())
            }
        }
    });
    let serve = poll_fn(|cx| match serve.as_mut().poll(cx) {
        Poll::Pending => match stream.poll_uncork(cx) {
            Poll::Ready(Err(error)) => Poll::Ready(Err(error)),
            _ => Poll::Pending,
        },
        ended => ended.map_err(std::io::Error::other::<h2::Error>),
    });
    tokio::select! {
        biased;
        ended = serve.instrument(span.clone()) => if let Err(error) = ended {
            tracing::debug!(parent: &span, %error, "the connection ended");
        },
        () = handle.out_of_time() => {}
    }
}

fn builder(options: &Options) -> Builder {
    let limits = &options.limits;
    let window = if options.has_own_window {
        limits.window
    } else {
        WINDOW
    };
    // Streams that nobody reads must not use up the window that all of them share.
    let shared_window = window.saturating_mul(limits.max_calls).min(LARGEST_WINDOW);
    // Twice over, for base64, and so that a call a little past the limit gets a status that names it.
    let header_list = (2 * limits.max_metadata + 4096).min(LARGEST_HEADER_LIST);
    let mut builder = Builder::new();
    builder
        .max_concurrent_streams(limits.max_calls as u32)
        .max_pending_accept_reset_streams(limits.max_calls.max(20))
        .initial_window_size(window as u32)
        .initial_connection_window_size(shared_window as u32)
        .data_frame_budget(TINY_FRAMES)
        .max_frame_size(LARGEST_FRAME)
        .max_header_list_size(header_list as u32)
        .max_send_buffer_size(SEND_BUFFER);
    builder
}

impl GrpcConnection {
    async fn accept_calls(
        self: &Arc<Self>,
        http2: &mut h2::server::Connection<impl AsyncRead + AsyncWrite + Unpin, Chunk>,
        service: BoxService,
        handle: &ServerHandle,
    ) -> Result<(), h2::Error> {
        let mut draining = pin!(handle.draining().fuse());
        poll_fn(move |cx| {
            if draining.as_mut().poll(cx).is_ready() {
                http2.graceful_shutdown();
            }
            while let Some(accepted) = ready!(http2.poll_accept(cx)) {
                let (request, respond) = accepted?;
                let service = user_code::run("a layer", || service.duplicate());
                call::begin(self, service, request, respond);
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    /// Ends when a ping has gone unanswered while nothing else moved. Its answer may queue behind messages.
    async fn until_silent(&self, pings: Option<(PingPong, (Duration, Duration))>) {
        let Some((mut pings, (interval, patience))) = pings else {
            return pending().await;
        };
        let progress = || self.bytes_moved.load(Relaxed) + self.calls_begun.load(Relaxed);
        loop {
            sleep(interval).await;
            let (mut pong, mut before) = (pin!(pings.ping(Ping::opaque())), progress());
            while timeout(patience, &mut pong).await.is_err() {
                if std::mem::replace(&mut before, progress()) == before {
                    return;
                }
            }
        }
    }

    pub(crate) fn stats(&self) -> ConnectionStats {
        ConnectionStats {
            peer: self.peer.clone(),
            is_suspended: false,
            is_ejected: false,
            kept_bytes: 0,
            calls: self.calls_begun.load(Relaxed),
            active_calls: lock(&self.quota).calls(),
            active_attachments: 0,
            unread_bytes: 0,
            request_bytes: self.memory.requests.bytes(),
            reply_bytes: self.memory.replies.bytes(),
            copies: Default::default(),
            transport: Default::default(),
            rails: Vec::new(),
            are_rails_listed: false,
        }
    }
}
