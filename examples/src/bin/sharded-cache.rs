//! `sharded-cache ADDRESS` keeps each value on two of three servers, and goes on reading all of them while one
//! server is killed, then removed from the list, and another is added.
//!
//! With `mem://name`, the servers are `mem://name-0` and so on. Any other address needs the port 0.

use std::{collections::HashMap, sync::Mutex, time::Duration};

use bytes::Bytes;
use futures::future::{join_all, try_join_all};
use pb::{Done, Key, shard_client::ShardClient, shard_server};
use rdma_rpc::{
    Address, Channel, Code, Request, Response, Server, Status,
    channel::{Endpoints, Hedge, Ring, Route},
    memory::{Arena, PagesMut},
};
use rdma_rpc_examples::{Outcome, address, run};
use tokio::task::JoinSet;

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("shards.v1");
}

const REPLICAS: usize = 2;
const KEYS: usize = 48;
const PAGE: usize = 4096;
const PAGES: usize = 16;
const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Default)]
struct Shard(Mutex<HashMap<String, Bytes>>);

impl shard_server::Shard for Shard {
    async fn put(&self, mut request: Request<Key>) -> Result<Response<Done>, Status> {
        let value = request
            .take_attachment()
            .ok_or_else(|| Status::invalid_argument("attach a value"))?;
        let value = value.receive().await?.freeze();
        self.0
            .lock()
            .unwrap()
            .insert(request.into_inner().name, value);
        Ok(Response::new(Done {}))
    }

    async fn get(&self, request: Request<Key>) -> Result<Response<Done>, Status> {
        let value = self.0.lock().unwrap().get(&request.get_ref().name).cloned();
        let value = value.ok_or_else(|| Status::not_found("no such key"))?;
        Ok(Response::new(Done {}).with_attachment(value))
    }
}

struct Cache {
    shards: ShardClient,
    arena: Arena,
}

fn request(key: &str, route: Route) -> Request<Key> {
    Request::new(Key { name: key.into() })
        .with_route(route)
        .with_timeout(TIMEOUT)
}

impl Cache {
    /// Writes to each replica that is up, and to no other server. Returns how many have the value.
    async fn put(&self, key: &str, value: Bytes) -> Result<usize, Status> {
        let write = |replica| {
            let route = Route::key(key).replica(replica).fail_fast();
            self.shards
                .put(request(key, route).with_attachment(value.clone()))
        };
        let mut outcomes = join_all((0..REPLICAS).map(write)).await;
        match outcomes.iter().filter(|it| it.is_ok()).count() {
            0 => outcomes.remove(0).map(|_| 0),
            copies => Ok(copies),
        }
    }

    /// Reads into `pages` of the arena. `meanwhile` is this example's way to strike in the middle.
    async fn get(
        &self,
        key: &str,
        pages: impl Iterator<Item = usize> + Clone,
        mut meanwhile: impl AsyncFnMut(&Address),
    ) -> Result<PagesMut, Status> {
        // The channel passes over a replica that is down, and asks the next beside one that is slow. So a failure
        // may be either's, and each is then asked by itself.
        let mut route = Route::key(key).or_next(REPLICAS - 1);
        let mut alone = (0..REPLICAS).map(|it| Route::key(key).replica(it).fail_fast());
        loop {
            let read = async {
                let mut response = self.shards.get(request(key, route)).await?;
                let value = response
                    .take_attachment()
                    .ok_or_else(|| Status::data_loss("no value came"))?;
                // After a transfer that failed, this waits until nothing can write to the pages: a second at most.
                let places = self.arena.write_pages(PAGE, pages.clone()).await?;
                meanwhile(response.server().expect("a channel names its server")).await;
                value.receive_into_pages(places).await
            };
            // The channel cannot repeat a transfer, whose call is over. A new server may also lack the key.
            let outcome = read.await;
            let code = outcome.as_ref().err().map(Status::code);
            match (code, alone.next()) {
                (Some(Code::Unavailable | Code::NotFound), Some(next)) => route = next,
                _ => return outcome,
            }
        }
    }

    /// Reads one key into pages of its own, and checks it.
    async fn check(&self, number: usize, meanwhile: impl AsyncFnMut(&Address)) -> Outcome {
        let pages = self
            .get(
                &key(number),
                (number..KEYS * PAGES).step_by(KEYS),
                meanwhile,
            )
            .await?;
        match pages.iter().eq(value(number).chunks(PAGE)) {
            true => Ok(()),
            false => Err(format!("the value of {} has changed", key(number)).into()),
        }
    }

    async fn check_all(&self, when: &str) -> Outcome {
        try_join_all((0..KEYS).map(|number| self.check(number, async |_| ()))).await?;
        println!("{when}: read {KEYS} values");
        Ok(())
    }

    async fn put_all(&self) -> Result<usize, Status> {
        let put = async |number| self.put(&key(number), value(number)).await;
        Ok(try_join_all((0..KEYS).map(put)).await?.iter().sum())
    }
}

fn key(number: usize) -> String {
    format!("key-{number}")
}

fn value(number: usize) -> Bytes {
    (0..PAGES * PAGE)
        .map(|at| (number + at / PAGE + at % 251) as u8)
        .collect()
}

type Running = JoinSet<Result<(), rdma_rpc::Error>>;

async fn start_server(number: usize) -> Result<(Address, Running), rdma_rpc::Error> {
    let address = match address() {
        name if name.starts_with("mem://") => format!("{name}-{number}"),
        with_any_port => with_any_port,
    };
    let service = shard_server::ShardServer::new(Shard::default());
    let server = Server::builder().add_service(service).bind(address).await?;
    Ok((
        server.local_address().clone(),
        JoinSet::from_iter([server.serve()]),
    ))
}

async fn cluster() -> Outcome {
    let mut servers = HashMap::<_, _>::from_iter(try_join_all((0..3).map(start_server)).await?);
    let mut list = Vec::from_iter(servers.keys().cloned());
    let endpoints = Endpoints::new(&list)?;
    let channel = Channel::balance(endpoints.clone())
        .hedge(Hedge::at_percentile(99.0))
        .lazy();
    let cache = Cache {
        shards: ShardClient::new(channel.clone()),
        arena: Arena::register(vec![0; KEYS * PAGES * PAGE]).await?,
    };
    let wait_for = async |server: &Address| {
        let greeting = cache.shards.get(request("", Route::server(server.clone())));
        greeting
            .await
            .err()
            .filter(|it| it.code() != Code::NotFound)
            .map_or(Ok(()), Err)
    };
    try_join_all(list.iter().map(wait_for)).await?;
    println!("three servers: wrote {} copies", cache.put_all().await?);
    cache.check_all("three servers").await?;

    let (mut asked, ring) = (Vec::new(), Ring::new(&list)?);
    let kill_the_first = async |server: &Address| {
        asked.push(server.clone());
        if let Some(running) = servers.get_mut(server).filter(|_| asked.len() == 1) {
            running.shutdown().await;
            // Its connections end a moment later, and could still finish the transfer.
            while channel.stats().connections.len() == list.len() {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        }
    };
    cache.check(0, kill_the_first).await?;
    let mut replicas = ring.replicas(key(0)).take(REPLICAS);
    if asked.len() != REPLICAS || !replicas.all(|it| asked.contains(it)) {
        return Err(format!("the read went to {asked:?}").into());
    }
    println!("one killed in mid-transfer: its replica filled the same pages");
    cache.check_all("one killed").await?;

    // A value is safe while one of its replicas has it, so each change is followed by writing all again.
    let (added, _running) = start_server(3).await?;
    list.retain(|server| *server != asked[0]);
    endpoints.set(&list)?;
    cache.check_all("that one removed").await?;
    println!("two servers: wrote {} copies", cache.put_all().await?);

    list.push(added.clone());
    endpoints.set(&list)?;
    cache.check_all("one added").await?;
    wait_for(&added).await?;
    println!(
        "three servers again: wrote {} copies",
        cache.put_all().await?
    );
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(cluster())
}
