//! A gRPC client on bare HTTP/2, whose every header and byte a test chooses.

use bytes::{Buf, Bytes, BytesMut};
use h2::{
    RecvStream, SendStream,
    client::{ResponseFuture, SendRequest},
};
use http::{HeaderMap, StatusCode};
use prost::Message;
use rdma_rpc::{Address, Code};
use rdma_rpc_tests::pb::Order;
use tokio::{net::TcpStream, task::JoinHandle};

pub(super) struct Client {
    sender: SendRequest<Bytes>,
    /// Aborting it cuts the connection.
    pub(super) task: JoinHandle<Result<(), h2::Error>>,
}

/// Dropping it cancels the call.
pub(super) struct Call {
    pub(super) request: SendStream<Bytes>,
    response: Result<(StatusCode, HeaderMap, RecvStream), ResponseFuture>,
    unread: BytesMut,
}

pub(super) async fn socket(address: &Address) -> TcpStream {
    let socket = TcpStream::connect((address.host(), address.port()))
        .await
        .unwrap();
    socket.set_nodelay(true).unwrap();
    socket
}

pub(super) fn framed(flag: u8, message: &[u8]) -> Bytes {
    [&[flag][..], &(message.len() as u32).to_be_bytes(), message]
        .concat()
        .into()
}

impl Client {
    pub(super) async fn connect(address: &Address) -> Self {
        Self::connect_with(address, |it| _ = it.max_header_list_size(1 << 20)).await
    }

    pub(super) async fn connect_with(
        address: &Address,
        change: impl FnOnce(&mut h2::client::Builder),
    ) -> Self {
        let mut builder = h2::client::Builder::new();
        change(builder.initial_connection_window_size(1 << 30));
        let (sender, connection) = builder.handshake(socket(address).await).await.unwrap();
        let task = tokio::spawn(connection);
        Self { sender, task }
    }

    /// `method` is one of the probe's, or a whole path.
    pub(super) async fn open(&self, method: &str, headers: &[(&'static str, &str)]) -> Call {
        let service = if method.starts_with('/') {
            ""
        } else {
            "/probe.v1.Probe/"
        };
        let mut request = http::Request::post(format!("http://server{service}{method}"));
        if headers.iter().all(|(name, _)| *name != "content-type") {
            request = request.header("content-type", "application/grpc");
        }
        let request = headers
            .iter()
            .fold(request, |it, (name, value)| it.header(*name, *value));
        let mut sender = self.sender.clone().ready().await.unwrap();
        let (response, request) = sender
            .send_request(request.body(()).unwrap(), false)
            .unwrap();
        Call {
            request,
            response: Err(response),
            unread: BytesMut::new(),
        }
    }

    /// A call whose whole request has been sent.
    pub(super) async fn call(
        &self,
        method: &str,
        headers: &[(&'static str, &str)],
        order: &Order,
    ) -> Call {
        let mut call = self.open(method, headers).await;
        call.send(order);
        call.end();
        call
    }

    pub(super) async fn echoed(&self, order: Order) {
        let mut call = self.call("Run", &[], &order).await;
        assert!(call.next().await == Some(order));
        call.ends_with(Code::Ok, "").await;
    }
}

impl Call {
    /// The server may have ended the call already.
    pub(super) fn send_bytes(&mut self, bytes: Bytes) {
        let _ = self.request.send_data(bytes, false);
    }

    pub(super) fn send(&mut self, order: &Order) {
        self.send_bytes(framed(0, &order.encode_to_vec()));
    }

    pub(super) fn end(&mut self) {
        let _ = self.request.send_data(Bytes::new(), true);
    }

    pub(super) async fn response(&mut self) -> &mut (StatusCode, HeaderMap, RecvStream) {
        if let Err(future) = &mut self.response {
            let (head, body) = future.await.unwrap().into_parts();
            self.response = Ok((head.status, head.headers, body));
        }
        self.response.as_mut().unwrap()
    }

    pub(super) async fn next(&mut self) -> Option<Order> {
        loop {
            if let [0, a, b, c, d, ref rest @ ..] = self.unread[..]
                && let Some(message) = rest.get(..u32::from_be_bytes([a, b, c, d]) as usize)
            {
                let (order, len) = (Order::decode(message).unwrap(), message.len());
                self.unread.advance(5 + len);
                return Some(order);
            }
            let body = &mut self.response().await.2;
            if body.is_end_stream() {
                return None;
            }
            let data = body.data().await?.unwrap();
            body.flow_control().release_capacity(data.len()).unwrap();
            self.unread.extend_from_slice(&data);
        }
    }

    /// Skips any messages.
    async fn trailers(mut self) -> HeaderMap {
        while self.next().await.is_some() {}
        let (_, headers, body) = self.response().await;
        match headers.contains_key("grpc-status") {
            true => headers.clone(),
            false => body.trailers().await.unwrap().unwrap(),
        }
    }

    pub(super) async fn code(self) -> Code {
        let trailers = self.trailers().await;
        Code::from_i32(trailers["grpc-status"].to_str().unwrap().parse().unwrap())
    }

    /// Checks the status, and returns the trailers.
    pub(super) async fn ends_with(self, code: Code, part: &str) -> HeaderMap {
        let trailers = self.trailers().await;
        let message = trailers
            .get("grpc-message")
            .map_or("", |it| it.to_str().unwrap());
        let is_right = trailers["grpc-status"] == (code as i32).to_string();
        assert!(
            is_right && message.replace("%20", " ").contains(part),
            "{trailers:?} is not {code} {part:?}"
        );
        trailers
    }
}
