//! A server's TLS on a TCP socket, for `grpc://`.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
};

use tokio::{net::TcpStream, sync::Notify};
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use super::{
    Chain, Server, chain_of,
    errors::{failed, refused},
    workers::Stage,
};
use crate::{Error, Scheme};

impl Server {
    pub(crate) async fn accept_http2(
        &self,
        socket: TcpStream,
    ) -> Result<(TlsStream<TcpStream>, Chain), Error> {
        // The first step is then the costly one.
        (socket.readable().await).map_err(|error| Error::io("the TLS handshake", &error))?;
        let mut stage = Stage::New;
        let mut config = (*self.config).clone();
        config.alpn_protocols = vec![b"h2".into()];
        let mut handshake = Box::new(TlsAcceptor::from(Arc::new(config)).accept(socket));
        let ready = Arc::new(Ready(Notify::new()));
        // Each poll does all the computing that its input allows, so each is a worker's step.
        let outcome = loop {
            let waker = Waker::from(ready.clone());
            let step = move || {
                let polled = Pin::new(&mut handshake).poll(&mut Context::from_waker(&waker));
                (handshake, polled)
            };
            match self.workers.run(Scheme::Grpc, stage, step).await? {
                (_, Poll::Ready(outcome)) => break outcome,
                (unfinished, Poll::Pending) => (handshake, stage) = (unfinished, Stage::Begun),
            }
            ready.0.notified().await;
        };
        let stream =
            outcome.map_err(
                |error| match error.get_ref().and_then(|it| it.downcast_ref()) {
                    Some(rustls::Error::InvalidMessage(_)) => {
                        failed("the client does not speak TLS")
                    }
                    Some(cause) => refused("the client", cause),
                    None => Error::io("the TLS handshake", &error),
                },
            )?;
        let chain = chain_of(stream.get_ref().1);
        Ok((stream, chain))
    }
}

struct Ready(Notify);

impl Wake for Ready {
    fn wake(self: Arc<Self>) {
        self.0.notify_one();
    }
}
