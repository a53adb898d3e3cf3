//! Generated code for awkward `.proto` files compiles, and calls the right handlers.

use bytes::Bytes;
use futures::stream;
use rdma_rpc::{
    Channel, Request, Response, Server, Status, codegen::prost_types::Timestamp,
    server::NamedService,
};
use rdma_rpc_tests::pb::Order;
use rdma_transport::testing::Sim;

use self::pb::{
    Number,
    awkward::v1::{self, send_client::SendClient, send_server::SendServer},
    bare_client::BareClient,
    bare_server::BareServer,
    shared::Blob,
};

#[allow(unreachable_pub)]
mod pb {
    include!(concat!(env!("OUT_DIR"), "/awkward/all.rs"));
}

struct Awkward;

type Reply<T> = Result<Response<T>, Status>;

impl v1::send_server::Send for Awkward {
    async fn r#type(&self, request: Request<v1::Result>) -> Reply<v1::result::Option> {
        let r#match = request.into_inner().r#fn;
        Ok(Response::new(v1::result::Option { r#match }))
    }

    async fn self_(&self, _: Request<()>) -> Reply<Timestamp> {
        Ok(Response::new(Timestamp {
            seconds: 7,
            nanos: 0,
        }))
    }

    async fn new_(&self, request: Request<String>) -> Reply<u64> {
        Ok(Response::new(request.get_ref().len() as u64))
    }

    type GetHttp2Stream = stream::Iter<std::array::IntoIter<Order, 1>>;

    async fn get_http2(&self, request: Request<Blob>) -> Reply<Self::GetHttp2Stream> {
        assert_eq!(request.method().path(), "/awkward.v1.Send/get_HTTP2");
        let data: Bytes = request.into_inner().data;
        Ok(Response::new(stream::iter([Order {
            data,
            ..Order::default()
        }])))
    }
}

impl pb::bare_server::Bare for Awkward {
    async fn get(&self, request: Request<Number>) -> Reply<Number> {
        assert_eq!(request.method().path(), "/Bare/Get");
        Ok(Response::new(request.into_inner()))
    }
}

#[tokio::test]
async fn keywords_imports_and_well_known_types_work() {
    let address = Sim::new().address();
    let server = Server::builder()
        .add_service(SendServer::new(Awkward))
        .add_service(BareServer::new(Awkward));
    tokio::spawn(server.bind(&address).await.unwrap().serve());
    let channel = Channel::connect(address).await.unwrap();
    let client = SendClient::new(channel.clone());

    let request = v1::Result { r#fn: "x".into() };
    assert!(request > v1::Result::default(), "the attribute was applied");
    assert_eq!(
        client.r#type(request).await.unwrap().into_inner().r#match,
        "x"
    );
    assert_eq!(client.self_(()).await.unwrap().into_inner().seconds, 7);
    assert_eq!(
        client.new_("four".to_owned()).await.unwrap().into_inner(),
        4
    );
    let mut orders = client
        .get_http2(Blob { data: "d".into() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!(orders.message().await.unwrap().unwrap().data, "d");
    let number = BareClient::new(channel).get(Number { value: -1 }).await;
    assert_eq!(number.unwrap().into_inner().value, -1);
}

#[test]
fn a_server_carries_the_descriptors_of_its_imports() {
    use rdma_rpc::codegen::{prost::Message, prost_types::FileDescriptorSet};
    let files = FileDescriptorSet::decode(SendServer::<Awkward>::FILE_DESCRIPTOR_SET).unwrap();
    let names: Vec<_> = files.file.iter().map(|file| file.name()).collect();
    assert_eq!((names.len(), names[5]), (6, "awkward.proto"));
    assert!(names.contains(&"shared/types.proto"));
}
