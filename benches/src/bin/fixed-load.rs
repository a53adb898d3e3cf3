//! An exact amount of work on `mem://` and one thread, for valgrind to count or to see how costs
//! grow. Prints its time and the growth of its peak memory, as JSON.
//!
//! Copies of the work run side by side and share nothing. They show what the larger working set
//! alone costs on this machine.

use std::time::Instant;

use bytes::Bytes;
use futures::future::try_join_all;
use rdma_rpc::{Channel, Rails, Request, Response, Server, channel::Endpoints, memory::Arena, raw};
use rdma_rpc_benches::{EchoService, Error, echo, echo_stream, runtime, status_kib};

const USAGE: &str = "usage: fixed-load calls|size|segments|streams|channels|connections|servers|rails AMOUNT REPEATS [COPIES]";

/// Sends every other page of one arena into every other page of a second.
async fn scatter(
    pages: usize,
    rails: Option<Rails>,
    repeats: u64,
    copy: usize,
) -> Result<(), Error> {
    const PAGE: usize = 4096;
    let ranges = move || (0..pages).map(|page| 2 * page * PAGE..(2 * page + 1) * PAGE);
    let source = Arena::register(vec![7; 2 * pages * PAGE]).await?;
    let target = Arena::register(vec![0; 2 * pages * PAGE]).await?;
    let store = tower::service_fn(move |mut request: Request<Bytes>| {
        let places: Result<Vec<_>, _> = ranges().map(|it| target.slice_mut(it)).collect();
        async move {
            let attachment = request.take_attachment().ok_or("no attachment came")?;
            let filled = attachment.receive_into(places?).await?;
            match filled.iter().all(|page| page[PAGE - 1] == 7) {
                true => Ok(Response::new(Bytes::new())),
                false => Err(Error::from("a page differs from what was sent")),
            }
        }
    });
    let address = format!("mem://scatter-{copy}");
    let server = Server::builder().fallback_service(raw::Unary::new(store));
    tokio::spawn(server.bind(&*address).await?.serve());
    let builder = rails
        .into_iter()
        .fold(Channel::builder(&*address), |it, rails| it.rails(rails));
    let client = raw::Client::new(builder.connect().await?);
    for _ in 0..repeats {
        let segments: Result<Vec<_>, _> = ranges().map(|it| source.slice(it)).collect();
        let request = Request::new(Bytes::new()).with_attachment(segments?);
        client.unary("/bench.Pages/Store", request).await?;
    }
    Ok(())
}

async fn work(kind: &str, amount: usize, repeats: u64, copy: usize) -> Result<(), Error> {
    let server = EchoService::start(&format!("mem://fixed-load-{copy}").parse()?).await?;
    let channel = Channel::connect(&server.address).await?;
    match kind {
        "calls" => echo(&channel, 64, amount, repeats).await,
        "size" => echo(&channel, amount, 1, repeats).await,
        "segments" => scatter(amount, None, repeats, copy).await,
        "rails" => {
            let rails = Rails::all().queue_pairs(amount);
            scatter(4096 * amount, Some(rails), repeats, copy).await
        }
        "servers" => {
            let mut addresses = Vec::new();
            for number in 0..amount {
                let address = format!("mem://fixed-load-{copy}-{number}").parse()?;
                addresses.push(EchoService::start(&address).await?.address);
            }
            let channel = Channel::balance(Endpoints::new(addresses)?)
                .connect()
                .await?;
            echo(&channel, 64, amount, repeats).await
        }
        "streams" => {
            let stream = |_| tokio::spawn(echo_stream(channel.clone(), repeats as usize));
            try_join_all((0..amount).map(stream))
                .await?
                .into_iter()
                .collect()
        }
        "connections" => {
            let builder = Channel::builder(&server.address).connections(amount);
            let channel = builder.connect().await?;
            echo(&channel, 64, amount, repeats).await
        }
        "channels" => {
            let channels =
                try_join_all((0..amount).map(|_| Channel::connect(&server.address))).await?;
            let loads = channels.iter().map(|channel| echo(channel, 64, 1, repeats));
            try_join_all(loads).await.map(drop)
        }
        _ => Err(USAGE.into()),
    }
}

fn main() -> Result<(), Error> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let (kind, amount, repeats, copies) = match &arguments[..] {
        [kind, amount, repeats] => (kind, amount.parse()?, repeats.parse()?, 1),
        [kind, amount, repeats, copies] => {
            (kind, amount.parse()?, repeats.parse()?, copies.parse()?)
        }
        _ => return Err(USAGE.into()),
    };
    let (started, before) = (Instant::now(), status_kib("VmHWM")?);
    let copies = (0..copies).map(|copy| work(kind, amount, repeats, copy));
    runtime(1)?.block_on(try_join_all(copies))?;
    let (seconds, grown) = (
        started.elapsed().as_secs_f64(),
        status_kib("VmHWM")? - before,
    );
    println!(r#"{{"seconds":{seconds},"grown_kib":{grown}}}"#);
    Ok(())
}
