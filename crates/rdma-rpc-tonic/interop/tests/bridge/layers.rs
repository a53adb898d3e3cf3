//! Interceptors, tower-http layers and native layers around the bridge.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use futures::TryStreamExt;
use http::{HeaderName, HeaderValue};
use rdma_rpc::{Peer, Server};
use rdma_rpc_tonic::{Channel, service};
use rdma_transport::{on_every_fabric, testing::Fabric};
use tonic::{Code, Request, Status};
use tower::ServiceBuilder;
use tower_http::{
    classify::GrpcFailureClass, set_header::SetResponseHeaderLayer, trace::TraceLayer,
};

use crate::{
    grpc::{interop_client::InteropClient, interop_server::InteropServer},
    handlers::{Handlers, answer},
    pb::Ask,
    rig::{Rig, ask},
};

on_every_fabric!(
    interceptors_run_on_both_sides_and_see_the_caller,
    tower_http_layers_change_headers_and_classify_failures
);

async fn interceptors_run_on_both_sides_and_see_the_caller(fabric: Fabric) {
    let check = |request: Request<()>| {
        let peer = request.extensions().get::<Peer>().unwrap();
        assert_eq!(request.remote_addr(), Some(peer.socket_addr()));
        match request.metadata().get("token") {
            Some(token) if token == "sesame" => Ok(request),
            _ => Err(Status::unauthenticated("no token")),
        }
    };
    let rig = Rig::start(&fabric, |handlers| {
        Server::builder().add_service(service(InteropServer::with_interceptor(handlers, check)))
    })
    .await;

    let refused = rig.tonic_client().unary(ask(0, &[])).await.unwrap_err();
    assert_eq!(
        (refused.code(), refused.message()),
        (Code::Unauthenticated, "no token")
    );

    let mut client = InteropClient::with_interceptor(rig.bridge(), |mut request: Request<()>| {
        request
            .metadata_mut()
            .insert("token", "sesame".parse().unwrap());
        Ok(request)
    });
    assert_eq!(
        client.unary(ask(0, &[5])).await.unwrap().into_inner(),
        answer(5)
    );

    // A native interceptor, under the bridge.
    let native = rdma_rpc::interceptor::InterceptedService::new(
        rig.channel.clone(),
        |mut request: rdma_rpc::Request<()>| {
            request.metadata_mut().insert("token", "sesame".into());
            Ok(request)
        },
    );
    let reply = InteropClient::new(Channel::new(native))
        .unary(ask(0, &[6]))
        .await;
    assert_eq!(reply.unwrap().into_inner(), answer(6));
}

async fn tower_http_layers_change_headers_and_classify_failures(fabric: Fabric) {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let trace = |side: &'static str| {
        let seen = seen.clone();
        TraceLayer::new_for_grpc().on_failure(move |class, _: Duration, _: &_| {
            let has_code = !matches!(class, GrpcFailureClass::Error(_));
            seen.lock().unwrap().push((side, has_code));
        })
    };
    let layered = ServiceBuilder::new()
        .layer(trace("server"))
        .layer(SetResponseHeaderLayer::overriding(
            HeaderName::from_static("served-by"),
            HeaderValue::from_static("layer"),
        ))
        .service(InteropServer::new(Handlers::default()));
    let rig = Rig::of(&fabric, service(layered)).await;
    let channel = ServiceBuilder::new().layer(trace("client"));
    let mut client = InteropClient::new(channel.service(rig.bridge()));

    let reply = client.download(ask(0, &[1, 2])).await.unwrap();
    assert_eq!(reply.metadata().get("served-by").unwrap(), "layer");
    let answers: Vec<_> = reply.into_inner().try_collect().await.unwrap();
    assert_eq!(answers, [answer(1), answer(2)]);
    assert_eq!(*seen.lock().unwrap(), []);

    let failing = Ask {
        code: Code::DataLoss as i32,
        ..Ask::default()
    };
    assert_eq!(
        client.unary(failing).await.unwrap_err().code(),
        Code::DataLoss
    );
    assert_eq!(*seen.lock().unwrap(), [("server", true), ("client", true)]);
}
