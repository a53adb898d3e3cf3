//! Generated code for awkward `.proto` files compiles, and calls the right handlers, directly and
//! through trait objects.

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

mod trait_objects {
    use std::sync::Arc;

    use bytes::Bytes;
    use futures::{StreamExt, TryStreamExt, stream};
    use rdma_rpc::{Attached, Code, Request, Response, Server, Status, Streaming};
    // With both traits in scope, no call may be ambiguous.
    use rdma_rpc_tests::pb::{Order, probe_client::ProbeClient, probe_server::*};
    use rdma_transport::testing::Sim;

    use super::Reply;

    /// Adds `N` to each id, so each `N` is a back end of another type.
    struct Add<const N: u64>;

    fn order(id: u64) -> Order {
        Order {
            id,
            ..Order::default()
        }
    }

    impl<const N: u64> Probe for Add<N> {
        async fn run(&self, request: Request<Order>) -> Reply<Order> {
            Ok(Response::new(order(request.get_ref().id + N)))
        }

        async fn run_again(&self, _: Request<Order>) -> Reply<Order> {
            Err(Status::not_found("no order"))
        }

        async fn upload(&self, request: Request<Streaming<Order>>) -> Reply<Order> {
            let sum = ids(request.into_inner()).await.iter().sum::<u64>();
            Ok(Response::new(order(sum + N)))
        }

        type DownloadStream = stream::Iter<std::vec::IntoIter<Result<Attached<Order>, Status>>>;

        async fn download(&self, request: Request<Order>) -> Reply<Self::DownloadStream> {
            let first = Attached::new(order(request.get_ref().id + N), Bytes::from("abc"));
            let items = vec![Ok(first), Err(Status::aborted("no more"))];
            let mut response = Response::new(stream::iter(items));
            response.metadata_mut().insert("from", "add".into());
            Ok(response)
        }

        type ChatStream = stream::BoxStream<'static, Result<Order, Status>>;

        async fn chat(&self, request: Request<Streaming<Order>>) -> Reply<Self::ChatStream> {
            let answers = request.into_inner().map_ok(|each| order(each.id + N));
            Ok(Response::new(answers.boxed()))
        }
    }

    fn back_ends() -> [(Arc<dyn DynProbe>, u64); 2] {
        [(Arc::new(Add::<10>), 10), (Arc::new(Add::<20>), 20)]
    }

    async fn ids(orders: Streaming<Order>) -> Vec<u64> {
        orders.map_ok(|order| order.id).try_collect().await.unwrap()
    }

    #[tokio::test]
    async fn every_shape_is_served() {
        for (back_end, n) in back_ends() {
            let address = Sim::new().address();
            let server = Server::builder().add_service(ProbeServer::new(back_end));
            tokio::spawn(server.bind(&address).await.unwrap().serve());
            let client = ProbeClient::connect(address).await.unwrap();
            let orders = || stream::iter([order(1), order(2)]);

            assert_eq!(client.run(order(1)).await.unwrap().get_ref().id, 1 + n);
            let failure = client.run_again(order(1)).await.unwrap_err();
            assert_eq!(failure.code(), Code::NotFound);
            assert_eq!(client.upload(orders()).await.unwrap().get_ref().id, 3 + n);
            let answers = client.chat(orders()).await.unwrap().into_inner();
            assert_eq!(ids(answers).await, [1 + n, 2 + n]);

            let response = client.download(order(1)).await.unwrap();
            assert!(response.metadata().get("from").is_some());
            let mut items = response.into_inner();
            let first = items.message_with_attachment().await.unwrap().unwrap();
            assert_eq!(first.message.id, 1 + n);
            let data = first.attachment.unwrap().receive().await.unwrap();
            assert_eq!(&data[..], b"abc");
            assert_eq!(items.message().await.unwrap_err().code(), Code::Aborted);
        }
    }

    #[tokio::test]
    async fn one_is_called_directly_from_a_task() {
        for (back_end, n) in back_ends() {
            let task = tokio::spawn(async move {
                let one = back_end.run(Request::new(order(1))).await.unwrap();
                let orders = Streaming::from_stream(stream::iter([one.into_inner()]));
                let answers = back_end.chat(Request::new(orders)).await.unwrap();
                ids(Streaming::from_stream(answers.into_inner())).await
            });
            assert_eq!(task.await.unwrap(), [1 + 2 * n]);
        }
        let plain = Arc::new(Add::<5>).run(Request::new(order(1))).await;
        assert_eq!(plain.unwrap().get_ref().id, 6);
    }
}
