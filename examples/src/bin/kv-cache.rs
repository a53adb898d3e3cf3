//! `kv-cache ADDRESS` stores scattered pages in a cache, and fetches them into other places.
//!
//! Each side registers one arena at the start. On `rdma://` the pages then go from one arena to the
//! other with no copy, and no further registration.

use std::ops::Range;

use pb::{Done, Pages, cache_client::CacheClient, cache_server};
use rdma_rpc::{Channel, Error, Request, Response, Server, Status, memory::Arena};
use rdma_rpc_examples::{Outcome, address, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("pages.v1");
}

const PAGE: usize = 4096;
const CAPACITY: u32 = 4096;

/// Borrows each page. That fails if one is not in the arena, or if a transfer is in the way.
fn borrow<T>(
    pages: &Pages,
    slice: impl Fn(Range<usize>) -> Result<T, Error>,
) -> Result<Vec<T>, Error> {
    let starts = pages.numbers.iter().map(|&number| number as usize * PAGE);
    starts.map(|start| slice(start..start + PAGE)).collect()
}

struct Cache(Arena);

impl cache_server::Cache for Cache {
    async fn put(&self, mut request: Request<Pages>) -> Result<Response<Done>, Status> {
        let places = borrow(request.get_ref(), |range| self.0.slice_mut(range))?;
        let data = request.take_attachment();
        let data = data.filter(|data| data.len() == places.len() * PAGE);
        let data =
            data.ok_or_else(|| Status::invalid_argument("attach one page for each number"))?;
        data.receive_into(places).await?;
        Ok(Response::new(Done {}))
    }

    async fn get(&self, request: Request<Pages>) -> Result<Response<Done>, Status> {
        let pages = borrow(request.get_ref(), |range| self.0.slice(range))?;
        Ok(Response::new(Done {}).with_attachment(pages))
    }
}

async fn cache() -> Outcome {
    let arena = || Arena::register(vec![0; CAPACITY as usize * PAGE]);
    let service = cache_server::CacheServer::new(Cache(arena().await?));
    let server = Server::builder()
        .add_service(service)
        .bind(address())
        .await?;
    let address = server.local_address().clone();
    tokio::spawn(server.serve());

    let own = arena().await?;
    println!("registered with {:?}", own.devices());
    let channel = Channel::connect(address).await?;
    let client = CacheClient::new(channel.clone());
    let every_other = |first| Pages {
        numbers: (first..CAPACITY).step_by(2).collect(),
    };
    let (even, odd) = (every_other(0), every_other(1));
    let fill = |index: usize| (index % 251) as u8;

    for (index, mut page) in borrow(&even, |range| own.slice_mut(range))?
        .into_iter()
        .enumerate()
    {
        page.fill(fill(index));
    }
    let pages = borrow(&even, |range| own.slice(range))?;
    client
        .put(Request::new(even.clone()).with_attachment(pages))
        .await?;

    let data = client.get(even).await?.take_attachment();
    let places = borrow(&odd, |range| own.slice_mut(range))?;
    let pages = data.ok_or("no pages came")?.receive_into(places).await?;
    for (index, page) in pages.iter().enumerate() {
        if page[..] != [fill(index); PAGE] {
            return Err(format!("page {index} changed").into());
        }
    }
    let direct = channel.stats().transport.direct_bytes;
    println!(
        "stored and fetched {} pages; {direct} B moved with no copy",
        pages.len()
    );
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(cache())
}
