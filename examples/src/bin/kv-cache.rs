//! `kv-cache ADDRESS [ROUNDS]` stores scattered pages in a cache, and fetches them into other places. It then
//! gets and puts a few, 100 times or as often as you say.
//!
//! Each side registers one arena at the start. On `rdma://` the pages then go from one arena to the
//! other with no copy, and no further registration.

use pb::{Done, Pages, cache_client::CacheClient, cache_server};
use rdma_rpc::{
    Channel, Request, Response, Server, Status,
    memory::{Arena, PagesMut},
};
use rdma_rpc_examples::{Outcome, address, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("pages.v1");
}

const PAGE: usize = 4096;
const CAPACITY: u32 = 4096;

/// A page stays borrowed until its transfer is confirmed, which may be after the next call has come. So the
/// handlers wait their turn for it. A number outside the arena fails the call.
struct Cache(Arena);

impl cache_server::Cache for Cache {
    async fn put(&self, mut request: Request<Pages>) -> Result<Response<Done>, Status> {
        let (data, numbers) = (request.take_attachment(), request.into_inner().numbers);
        let data = data.filter(|data| data.len() == numbers.len() * PAGE);
        let data =
            data.ok_or_else(|| Status::invalid_argument("attach one page for each number"))?;
        let places = self.0.write_pages(PAGE, numbers).await?;
        data.receive_into_pages(places).await?;
        Ok(Response::new(Done {}))
    }

    async fn get(&self, request: Request<Pages>) -> Result<Response<Done>, Status> {
        let pages = self
            .0
            .read_pages(PAGE, request.into_inner().numbers)
            .await?;
        Ok(Response::new(Done {}).with_attachment(pages))
    }
}

async fn put(client: &CacheClient, numbers: Vec<u32>, pages: PagesMut) -> Result<(), Status> {
    let request = Request::new(Pages { numbers }).with_attachment(pages);
    client.put(request).await.map(drop)
}

/// The request names where the pages go, so the server need not wait to be asked for them.
async fn get(
    client: &CacheClient,
    numbers: Vec<u32>,
    places: PagesMut,
) -> Result<PagesMut, Status> {
    let mut request = Request::new(Pages { numbers });
    let destination = request.set_destination(places);
    let data = client.get(request).await?.take_attachment();
    let data = data.ok_or_else(|| Status::data_loss("no pages came"))?;
    destination.receive(data).await
}

fn check(pages: &PagesMut, fill: impl Fn(usize) -> u8) -> Outcome {
    let is_wrong = |(index, page): (usize, &[u8])| page != [fill(index); PAGE];
    match pages.iter().enumerate().position(is_wrong) {
        Some(index) => Err(format!("page {index} changed").into()),
        None => Ok(()),
    }
}

async fn cache() -> Outcome {
    let rounds = std::env::args().nth(2).map_or(Ok(100), |it| it.parse());
    let rounds: usize = rounds.map_err(|_| "argument 2 must be a number of rounds")?;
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
    let every_other = |first| (first..CAPACITY).step_by(2);
    let fill = |index: usize| (index % 251) as u8;

    let mut pages = own.write_pages(PAGE, every_other(0)).await?;
    for (index, page) in pages.iter_mut().enumerate() {
        page.fill(fill(index));
    }
    put(&client, every_other(0).collect(), pages).await?;
    let places = own.write_pages(PAGE, every_other(1)).await?;
    let pages = get(&client, every_other(0).collect(), places).await?;
    check(&pages, fill)?;
    let (count, direct) = (pages.count(), channel.stats().transport.direct_bytes);
    println!("stored and fetched {count} pages; {direct} B moved with no copy");
    drop(pages);

    // Eight pages are too many to travel in a message, so they are on loan for as long as they move.
    let few = || (0..16).step_by(2);
    for round in 0..rounds {
        let mut pages = get(
            &client,
            few().collect(),
            own.write_pages(PAGE, few()).await?,
        )
        .await?;
        check(&pages, |index| fill(index + round))?;
        for (index, page) in pages.iter_mut().enumerate() {
            page.fill(fill(index + round + 1));
        }
        put(&client, few().collect(), pages).await?;
    }
    println!("{rounds} rounds of get and put");
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(cache())
}
