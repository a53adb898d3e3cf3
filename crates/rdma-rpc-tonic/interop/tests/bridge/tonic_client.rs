//! The cases with a tonic client.

#[allow(clippy::duplicate_mod)]
#[path = "cases.rs"]
mod cases;

use tonic::{
    Code, Request, Response,
    client::Grpc,
    metadata::{MetadataMap, MetadataValue},
};
use tonic_prost::ProstCodec;

use crate::{
    handlers::{INITIAL, TRAILING},
    rig::{Rig, TonicClient},
};

crate::rig::with_either_server!();

fn client(rig: &Rig) -> TonicClient {
    rig.tonic_client()
}

fn echo_request<T>(message: T, text: &'static str, bytes: &[u8]) -> Request<T> {
    let mut request = Request::new(message);
    let metadata = request.metadata_mut();
    metadata.insert(INITIAL, MetadataValue::from_static(text));
    metadata.insert_bin(TRAILING, MetadataValue::from_bytes(bytes));
    request
}

fn unary_trailers<T>(response: &Response<T>) -> &MetadataMap {
    response.metadata()
}

fn binary(metadata: &MetadataMap, key: &str) -> Vec<u8> {
    metadata.get_bin(key).unwrap().to_bytes().unwrap().to_vec()
}

async fn call_path(rig: &Rig, path: &'static str) -> Result<(), Code> {
    let (mut client, codec) = (Grpc::new(rig.bridge()), ProstCodec::<(), ()>::default());
    let reply = client.unary(Request::new(()), path.parse().unwrap(), codec);
    reply.await.map(drop).map_err(|status| status.code())
}
