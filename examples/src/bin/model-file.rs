//! `model-file ADDRESS FILE` serves a file, such as a model's weights, and fetches all of it.
//!
//! The server maps the file and registers it for reading. On `rdma://` the card then sends from the page cache,
//! so the file is neither copied nor held twice. It counts against the locked-memory limit.

use std::fs::{self, File};

use memmap2::Mmap;
use pb::{
    ReadReply, ReadRequest, WriteReply, WriteRequest, blocks_client::BlocksClient, blocks_server,
};
use rdma_rpc::{Request, Response, Server, Status, memory::Arena};
use rdma_rpc_examples::{Outcome, address, argument, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("blocks.v1");
}

const CHUNK: usize = 1 << 20;

struct Weights(Arena);

impl blocks_server::Blocks for Weights {
    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadReply>, Status> {
        let ReadRequest { offset, length } = request.into_inner();
        let start = usize::try_from(offset).unwrap_or(usize::MAX);
        // A range outside the file fails the call.
        let data = self.0.slice(start..start.saturating_add(length as usize))?;
        Ok(Response::new(ReadReply {}).with_attachment(data))
    }

    async fn write(&self, _: Request<WriteRequest>) -> Result<Response<WriteReply>, Status> {
        Err(Status::permission_denied("the file is read-only"))
    }
}

/// The process's memory that no file stands behind, as Linux counts it.
fn private_kib() -> Option<u64> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let (_, rest) = status.split_once("RssAnon:")?;
    rest.split_whitespace().next()?.parse().ok()
}

async fn serve_and_fetch() -> Outcome {
    let (address, path) = (address(), argument(2, "a file to serve"));
    let file = File::open(&path).map_err(|error| format!("cannot open {path}: {error}"))?;
    let before = private_kib();
    #[allow(unsafe_code)]
    // SAFETY: the file must not change while this runs, as for any program that maps one.
    let mapping =
        unsafe { Mmap::map(&file) }.map_err(|error| format!("cannot map {path}: {error}"))?;
    let weights = Arena::register_read_only(mapping).await?;
    let server = Server::builder()
        .add_service(blocks_server::BlocksServer::new(Weights(weights.clone())))
        .bind(address)
        .await?;
    let (address, handle) = (server.local_address().clone(), server.handle());
    tokio::spawn(server.serve());

    let client = BlocksClient::connect(address).await?;
    for start in (0..weights.len()).step_by(CHUNK) {
        let range = start..weights.len().min(start + CHUNK);
        let (offset, length) = (start as u64, range.len() as u32);
        let mut reply = client.read(ReadRequest { offset, length }).await?;
        let data = reply.take_attachment().ok_or("no data came")?;
        if data.receive().await?[..] != weights.slice(range)? {
            return Err(format!("the data at {offset} changed").into());
        }
    }
    // The last of it is counted a moment after it has arrived.
    weights.released(0..weights.len()).await;
    let direct = handle.stats().transport.direct_bytes;
    println!("served {} B; {direct} B moved with no copy", weights.len());
    if let Some((before, after)) = before.zip(private_kib()) {
        println!(
            "private memory grew by {} KiB",
            after.saturating_sub(before)
        );
    }
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(serve_and_fetch())
}
