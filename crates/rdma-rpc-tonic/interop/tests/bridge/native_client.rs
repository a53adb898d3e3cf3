//! The cases with a native client.

#[allow(clippy::duplicate_mod)]
#[path = "cases.rs"]
mod cases;

use bytes::Bytes;
use rdma_rpc::{Code, Request, Response, metadata::MetadataMap, raw};

use crate::{
    handlers::{INITIAL, TRAILING},
    pb::interop_client::InteropClient,
    rig::Rig,
};

crate::rig::with_either_server!();

fn client(rig: &Rig) -> InteropClient {
    rig.native_client()
}

pub(crate) fn echo_request<T>(message: T, text: &'static str, bytes: &[u8]) -> Request<T> {
    let mut request = Request::new(message);
    let metadata = request.metadata_mut();
    metadata.insert(INITIAL, text.into());
    metadata.insert(TRAILING, bytes.to_vec().into());
    request
}

pub(crate) fn unary_trailers<T>(response: &Response<T>) -> &MetadataMap {
    response.trailers()
}

pub(crate) fn binary(metadata: &MetadataMap, key: &str) -> Vec<u8> {
    metadata.get(key).unwrap().as_bytes().to_vec()
}

async fn call_path(rig: &Rig, path: &'static str) -> Result<(), Code> {
    let client = raw::Client::new(rig.channel.clone());
    let reply = client.unary(path, Bytes::new()).await;
    reply.map(drop).map_err(|status| status.code())
}
