//! The same echo through native stubs, and through tonic's over the bridge.

use std::time::Duration;

use bytes::Bytes;
use prost::Message;
use rdma_rpc::{
    Channel, Method, Request, Response, Server, Status, channel::Route,
    interceptor::InterceptedService, memory::BufferPool, raw,
};
use rdma_rpc_benches::Error;
use tower::{limit::ConcurrencyLimit, timeout::Timeout};

pub(crate) use self::native::Sample;

#[allow(unreachable_pub)]
pub(crate) mod native {
    rdma_rpc::include_proto!("cost.v1");
}

#[allow(unreachable_pub)]
mod bridged {
    include!(concat!(env!("OUT_DIR"), "/tonic/cost.v1.rs"));
}

/// With a wire, the null card copies only the ends of data that is made of this, as it would cost a card no CPU.
pub(crate) const UNCOPIED: u8 = 0xa5;

/// What a request has beside its message.
#[derive(Clone, Copy)]
pub(crate) struct Extras {
    pub(crate) timeout: Option<Duration>,
    pub(crate) headers: bool,
    pub(crate) key: bool,
}

const HEADERS: [(&str, &str); 2] = [
    (
        "authorization",
        "Bearer 0123456789abcdefghijklmnopqrstuvwxyzABCDEFG",
    ),
    (
        "traceparent",
        "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba-01",
    ),
];

impl Extras {
    /// One of 16 B, which differs with each call.
    fn route(self, sample: &Sample) -> Option<Route> {
        let key = || [sample.number, sample.data[0].into()].map(u64::to_le_bytes);
        self.key.then(|| Route::key(key().as_flattened()))
    }

    fn request(self, sample: Sample) -> Request<Sample> {
        let route = self.route(&sample);
        let mut request = Request::new(sample);
        if let Some(route) = route {
            request = request.with_route(route);
        }
        if let Some(timeout) = self.timeout {
            request.set_timeout(timeout);
        }
        if self.headers {
            for (key, value) in HEADERS {
                request.metadata_mut().insert(key, value.into());
            }
        }
        request
    }
}

/// One kind of stub.
pub(crate) trait Stubs: Send + 'static {
    fn add_service(server: Server) -> Server;

    fn client(channel: Channel) -> Self;

    fn call(
        &mut self,
        sample: Sample,
        extras: Extras,
    ) -> impl Future<Output = Result<Sample, Error>> + Send;
}

struct Mirror;

impl native::mirror_server::Mirror for Mirror {
    async fn reflect(&self, request: Request<Sample>) -> Result<Response<Sample>, Status> {
        Ok(Response::new(request.into_inner()))
    }
}

#[tonic::async_trait]
impl bridged::mirror_server::Mirror for Mirror {
    async fn reflect(
        &self,
        request: tonic::Request<Sample>,
    ) -> Result<tonic::Response<Sample>, tonic::Status> {
        Ok(tonic::Response::new(request.into_inner()))
    }
}

struct AttachmentMirror;

impl native::mirror_server::Mirror for AttachmentMirror {
    async fn reflect(&self, mut request: Request<Sample>) -> Result<Response<Sample>, Status> {
        let attachment = request.take_attachment();
        let attachment = attachment.ok_or_else(|| Status::invalid_argument("no attachment"))?;
        let mut data = attachment.receive().await?;
        // A reply may land in the buffer that its request left, so it has to differ from that.
        data[0] = !data[0];
        Ok(Response::new(request.into_inner()).with_attachment(data))
    }
}

pub(crate) fn add_attachment_mirror(server: Server) -> Server {
    server.add_service(native::mirror_server::MirrorServer::new(AttachmentMirror))
}

/// Each call sends the buffer that the last one received, stamped at both ends.
pub(crate) async fn echo_attachments(
    channel: Channel,
    data: Bytes,
    calls: u64,
) -> Result<(), Error> {
    let (client, last) = (Native::new(channel), data.len() - 8);
    let mut buffer = BufferPool::global().get(data.len())?;
    buffer.copy_from_slice(&data);
    for number in 0..calls {
        let stamp = number.to_le_bytes();
        buffer[..8].copy_from_slice(&stamp);
        buffer[last..].copy_from_slice(&stamp);
        let request = Request::new(Sample::default()).with_attachment(buffer);
        let attachment = client.reflect(request).await?.take_attachment();
        buffer = attachment.ok_or("no attachment came")?.receive().await?;
        buffer[0] = !buffer[0];
        if buffer[..8] != stamp || buffer[last..] != stamp {
            return Err("the reply differs from the request".into());
        }
    }
    match buffer[8..last] == data[8..last] {
        true => Ok(()),
        false => Err("the data has changed on its way".into()),
    }
}

pub(crate) type Native = native::mirror_client::MirrorClient;
pub(crate) type Bridged = bridged::mirror_client::MirrorClient<rdma_rpc_tonic::Channel>;

impl Stubs for Native {
    fn add_service(server: Server) -> Server {
        server.add_service(native::mirror_server::MirrorServer::new(Mirror))
    }

    fn client(channel: Channel) -> Self {
        Self::new(channel)
    }

    async fn call(&mut self, sample: Sample, extras: Extras) -> Result<Sample, Error> {
        Ok(self.reflect(extras.request(sample)).await?.into_inner())
    }
}

/// Its method is idempotent, so that it can be hedged.
pub(crate) type Raw = raw::Client;

impl Stubs for Raw {
    fn add_service(server: Server) -> Server {
        Native::add_service(server)
    }

    fn client(channel: Channel) -> Self {
        Self::new(channel)
    }

    async fn call(&mut self, sample: Sample, extras: Extras) -> Result<Sample, Error> {
        const REFLECT: Method = Method::from_static("/cost.v1.Mirror/Reflect").idempotent();
        let request = extras
            .request(sample)
            .map(|it| Bytes::from(it.encode_to_vec()));
        Ok(Sample::decode(
            self.unary(REFLECT, request).await?.into_inner(),
        )?)
    }
}

type Check = fn(Request<()>) -> Result<Request<()>, Status>;
type Stack<S> = ConcurrencyLimit<Timeout<InterceptedService<S, Check>>>;
pub(crate) type Layered = native::mirror_client::MirrorClient<Stack<Channel>>;

fn stack<S>(service: S) -> Stack<S> {
    let checked = InterceptedService::new(service, Ok as Check);
    ConcurrencyLimit::new(Timeout::new(checked, Duration::from_secs(10)), 1000)
}

impl Stubs for Layered {
    fn add_service(server: Server) -> Server {
        let service = stack(native::mirror_server::MirrorServer::new(Mirror));
        server.add_named_service("cost.v1.Mirror", service)
    }

    fn client(channel: Channel) -> Self {
        Self::new(stack(channel))
    }

    async fn call(&mut self, sample: Sample, extras: Extras) -> Result<Sample, Error> {
        Ok(self.reflect(extras.request(sample)).await?.into_inner())
    }
}

impl Stubs for Bridged {
    fn add_service(server: Server) -> Server {
        let service = bridged::mirror_server::MirrorServer::new(Mirror);
        let service = service.max_decoding_message_size(usize::MAX);
        server.add_service(rdma_rpc_tonic::service(service))
    }

    fn client(channel: Channel) -> Self {
        Self::new(rdma_rpc_tonic::Channel::new(channel)).max_decoding_message_size(usize::MAX)
    }

    async fn call(&mut self, sample: Sample, extras: Extras) -> Result<Sample, Error> {
        let route = extras.route(&sample);
        let mut request = tonic::Request::new(sample);
        if let Some(route) = route {
            request.extensions_mut().insert(route);
        }
        if let Some(timeout) = extras.timeout {
            request.set_timeout(timeout);
        }
        if extras.headers {
            for (key, value) in HEADERS {
                request.metadata_mut().insert(key, value.parse()?);
            }
        }
        Ok(self.reflect(request).await?.into_inner())
    }
}
