//! One behaviour, behind the native trait and behind tonic's.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::{
    Stream, StreamExt, TryStreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{Code, Request, Response, Status, Streaming};
use rdma_transport::testing::pattern;

use crate::{
    grpc,
    pb::{self, Answer, Ask},
};

pub(crate) const INITIAL: &str = "x-grpc-test-echo-initial";
pub(crate) const TRAILING: &str = "x-grpc-test-echo-trailing-bin";
pub(crate) const DETAILS: &[u8] = b"\0details\xff";

#[derive(Clone, Default)]
pub(crate) struct Handlers {
    /// Cloned by each stream of requests for as long as it is being read.
    readers: Arc<()>,
    whole_uploads: Arc<AtomicUsize>,
}

pub(crate) trait Failure: Send + 'static {
    fn asked_by(ask: &Ask) -> Self;
}

impl Failure for Status {
    fn asked_by(ask: &Ask) -> Self {
        Self::with_details(Code::from_i32(ask.code), &ask.message, DETAILS.into())
    }
}

impl Failure for tonic::Status {
    fn asked_by(ask: &Ask) -> Self {
        Self::with_details(ask.code.into(), &ask.message, DETAILS.into())
    }
}

type Answers<E> = BoxStream<'static, Result<Answer, E>>;

pub(crate) fn answer(size: u32) -> Answer {
    let payload = pattern(size.into(), size as usize);
    Answer { payload, total: 0 }
}

fn download<E: Failure>(ask: Ask) -> Answers<E> {
    if ask.sleep_for_ever {
        return stream::pending().boxed();
    }
    let failure = (ask.code != 0).then(|| Err(E::asked_by(&ask)));
    stream::iter(ask.sizes.into_iter().map(answer).map(Ok).chain(failure)).boxed()
}

async fn unary<E: Failure>(ask: Ask) -> Result<Answer, E> {
    let total = ask.payload.len() as u64;
    let first = download(ask).try_next().await?.unwrap_or_default();
    Ok(Answer { total, ..first })
}

impl Handlers {
    pub(crate) fn readers(&self) -> usize {
        Arc::weak_count(&self.readers)
    }

    pub(crate) fn whole_uploads(&self) -> usize {
        self.whole_uploads.load(SeqCst)
    }

    async fn sum<E>(&self, asks: impl Stream<Item = Result<Ask, E>>) -> Result<Answer, E> {
        let _reading = Arc::downgrade(&self.readers);
        let add = |total, ask: Ask| std::future::ready(Ok(total + ask.payload.len() as u64));
        let total = asks.try_fold(0, add).await?;
        self.whole_uploads.fetch_add(1, SeqCst);
        Ok(Answer { total, ..answer(0) })
    }

    fn converse<E: Failure>(
        &self,
        asks: impl Stream<Item = Result<Ask, E>> + Send + 'static,
    ) -> Answers<E> {
        let reading = Arc::downgrade(&self.readers);
        let answers = asks.map_ok(move |ask| {
            let _reading = &reading;
            download::<E>(ask)
        });
        answers.try_flatten().boxed()
    }
}

/// The tonic server gets this from a layer, since its handlers cannot set trailers.
fn echoing<T>(request: &Request<()>, message: T) -> Response<T> {
    let mut response = Response::new(message);
    if let Some(value) = request.metadata().get(INITIAL) {
        response.metadata_mut().insert(INITIAL, value.clone());
    }
    if let Some(value) = request.metadata().get(TRAILING) {
        response.trailers_mut().insert(TRAILING, value.clone());
    }
    response
}

impl pb::interop_server::Interop for Handlers {
    type DownloadStream = Answers<Status>;
    type DuplexStream = Answers<Status>;

    async fn unary(&self, request: Request<Ask>) -> Result<Response<Answer>, Status> {
        let (ask, head) = request.split();
        Ok(echoing(&head, unary::<Status>(ask).await?))
    }

    async fn upload(&self, request: Request<Streaming<Ask>>) -> Result<Response<Answer>, Status> {
        self.sum(request.into_inner()).await.map(Response::new)
    }

    async fn download(&self, request: Request<Ask>) -> Result<Response<Answers<Status>>, Status> {
        Ok(Response::new(download(request.into_inner())))
    }

    async fn duplex(
        &self,
        request: Request<Streaming<Ask>>,
    ) -> Result<Response<Answers<Status>>, Status> {
        let (asks, head) = request.split();
        Ok(echoing(&head, self.converse(asks)))
    }
}

type Reply<T> = tonic::Result<tonic::Response<T>>;
type Asks = tonic::Request<tonic::Streaming<Ask>>;

#[tonic::async_trait]
impl grpc::interop_server::Interop for Handlers {
    type DownloadStream = Answers<tonic::Status>;
    type DuplexStream = Answers<tonic::Status>;

    async fn unary(&self, request: tonic::Request<Ask>) -> Reply<Answer> {
        unary(request.into_inner()).await.map(Into::into)
    }

    async fn upload(&self, request: Asks) -> Reply<Answer> {
        self.sum(request.into_inner()).await.map(Into::into)
    }

    async fn download(&self, request: tonic::Request<Ask>) -> Reply<Self::DownloadStream> {
        Ok(download(request.into_inner()).into())
    }

    async fn duplex(&self, request: Asks) -> Reply<Self::DuplexStream> {
        Ok(self.converse(request.into_inner()).into())
    }
}
