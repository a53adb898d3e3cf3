use std::task::{Context, Poll};

use futures::{StreamExt, future::Pending, stream};
use prost::Message;
use prost_types::FileDescriptorProto;
use rdma_rpc::{
    Body, Channel, Code, IntoStreamingRequest, Method, Request, Response, Server, Status,
    body::Part,
    health::health_reporter,
    raw,
    reflection::pb::{
        ExtensionRequest, ServerReflectionRequest, ServerReflectionResponse,
        server_reflection_request::MessageRequest::{self, *},
        server_reflection_response::MessageResponse as Answer,
    },
    server::NamedService,
};

/// A service with descriptors that are whole, or cut short.
#[derive(Clone)]
struct Described<const WHOLE: bool>;

impl<const WHOLE: bool> NamedService for Described<WHOLE> {
    const NAME: &str = "S";
    // File "b": message M {}. File "a": import "b"; service S {} extend M { e = 7; }
    const FILE_DESCRIPTOR_SET: &[u8] = match WHOLE {
        true => {
            b"\x0a\x08\x0a\x01b\x22\x03\x0a\x01M\
              \x0a\x16\x0a\x01a\x1a\x01b\x32\x03\x0a\x01S\x3a\x09\x0a\x01e\x12\x02.M\x18\x07"
        }
        false => b"\x0a\x08\x0a",
    };
}

impl<const WHOLE: bool> tower::Service<Request<Body>> for Described<WHOLE> {
    type Response = Response<Body>;
    type Error = Status;
    type Future = Pending<Result<Response<Body>, Status>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Status>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, _: Request<Body>) -> Self::Future {
        futures::future::pending()
    }
}

/// The answers to `questions`, all asked on one stream, in short.
async fn ask(client: &raw::Client, version: &str, questions: Vec<MessageRequest>) -> Vec<String> {
    let path = format!("/grpc.reflection.{version}.ServerReflection/ServerReflectionInfo");
    let requests = stream::iter(questions).map(|question| ServerReflectionRequest {
        host: String::new(),
        message_request: Some(question),
    });
    let request = IntoStreamingRequest::<ServerReflectionRequest>::into_streaming_request(requests);
    let request = request.with_method(Method::new(path).server_streaming());
    let parts = client.call(request).await.unwrap().into_inner();
    let answers = parts.filter_map(async |part| match part.unwrap() {
        Part::Message(payload, _) => Some(summary(payload.into_bytes())),
        _ => None,
    });
    answers.collect().await
}

fn summary(encoded: bytes::Bytes) -> String {
    let response = ServerReflectionResponse::decode(encoded).unwrap();
    assert!(response.original_request.is_some());
    match response.message_response.unwrap() {
        Answer::FileDescriptorResponse(found) => {
            let name = |file| FileDescriptorProto::decode(file).unwrap().name.unwrap();
            Vec::from_iter(found.file_descriptor_proto.into_iter().map(name)).join(" ")
        }
        Answer::AllExtensionNumbersResponse(found) => format!("{:?}", found.extension_number),
        Answer::ListServicesResponse(found) => {
            Vec::from_iter(found.service.into_iter().map(|service| service.name)).join(" ")
        }
        Answer::ErrorResponse(error) => Code::from_i32(error.error_code).to_string(),
    }
}

#[tokio::test]
async fn both_versions_describe_services_added_before_and_after() {
    let server = Server::builder()
        .add_service(health_reporter().1)
        .add_reflection()
        .layer(tower::layer::util::Identity::new())
        .add_service(Described::<true>)
        .bind("mem://reflection");
    tokio::spawn(server.await.unwrap().serve());
    let client = raw::Client::new(Channel::connect("mem://reflection").await.unwrap());

    let symbol = |name: &str| FileContainingSymbol(name.into());
    let extension = |extension_number| {
        FileContainingExtension(ExtensionRequest {
            containing_type: "M".into(),
            extension_number,
        })
    };
    let health = "grpc/health/v1/health.proto";
    let cases = [
        (
            ListServices(String::new()),
            "S grpc.health.v1.Health grpc.reflection.v1.ServerReflection \
             grpc.reflection.v1alpha.ServerReflection",
        ),
        (symbol("Nothing"), "NotFound"),
        (symbol("S"), "a b"),
        (symbol(".M"), "b"),
        (symbol("grpc.health.v1.Health.Watch"), health),
        (symbol("grpc.health.v1.HealthCheckRequest.service"), health),
        (symbol("grpc.health.v1.HealthCheckResponse.SERVING"), health),
        (FileByFilename("b".into()), "b"),
        (FileByFilename("c".into()), "NotFound"),
        (extension(7), "a b"),
        (extension(8), "NotFound"),
        (AllExtensionNumbersOfType("M".into()), "[7]"),
        (AllExtensionNumbersOfType("S".into()), "NotFound"),
    ];
    let (questions, expected): (Vec<_>, Vec<_>) = cases.into_iter().unzip();
    for version in ["v1", "v1alpha"] {
        assert_eq!(ask(&client, version, questions.clone()).await, expected);
    }
}

#[tokio::test]
async fn broken_descriptors_are_reported_when_binding() {
    let server = Server::builder().add_service(Described::<false>);
    let bound = server.add_reflection().bind("mem://broken").await;
    let error = bound.unwrap_err().to_string();
    assert!(error.contains("of the service S are invalid"), "{error}");
}

#[tokio::test]
async fn a_service_is_listed_only_if_it_can_be_described() {
    const OWN: &str =
        "grpc.reflection.v1.ServerReflection grpc.reflection.v1alpha.ServerReflection";
    let (bare, set) = (Described::<false>, Described::<true>::FILE_DESCRIPTOR_SET);
    let named = || Server::builder().add_named_service("S", bare.clone());
    for (server, is_known) in [
        (named(), false),
        (named().add_descriptors(set), true),
        (
            Server::builder()
                .fallback_service(bare.clone())
                .add_descriptors(set),
            true,
        ),
    ] {
        let address = rdma_transport::testing::Sim::new().address();
        tokio::spawn(
            server
                .add_reflection()
                .bind(&address)
                .await
                .unwrap()
                .serve(),
        );
        let client = raw::Client::new(Channel::connect(address).await.unwrap());
        let questions = vec![
            ListServices(String::new()),
            FileContainingSymbol("S".into()),
        ];
        let expected = match is_known {
            true => [format!("S {OWN}"), "a b".into()],
            false => [OWN.into(), "NotFound".into()],
        };
        assert_eq!(ask(&client, "v1", questions).await, expected);
    }
}
