//! A well-behaved bystander among clients that crash, pause and hoard, on a server with little memory.
//!
//! The bystander has a network of its own. None of its calls may fail or wait long. The others' may fail only for
//! what they have done themselves, and must be told so.

use std::time::Duration;

use fastrand::Rng;
use futures::future::{join_all, try_join_all};
use rdma_rpc::{Body, Channel, Code, Request, Server, Status};
use rdma_rpc_tests::{
    Client, Probe, Rig, order,
    pb::{Order, probe_server::ProbeServer},
};
use rdma_transport::testing::{Incident, Side, Sim, pattern};
use tokio::time::{Instant, sleep, timeout};
use tower::Service;

use crate::{
    chaos::{heal, pause},
    meddling::Meddler,
    memory::Memory,
    world::{self, WINDOW, World, pick},
};

/// Just over what travels without being counted.
const SIZE: usize = 34_000;
const SECOND: Duration = Duration::from_secs(1);
/// How long the careless stay so. It is more than any wait that the server ends.
const NEGLECT: Duration = Duration::from_secs(40);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Habit {
    /// Asks for replies, and reads them late.
    Hoards,
    /// Opens streams, each with a large request, and reads them late and in turn.
    Subscribes,
    /// Writes to a slow disk.
    Uploads,
}

/// Its reply is large in one of three ways.
fn wanting(rng: &mut Rng, id: u64) -> Order {
    let (reply_size, attachment_size) = pick(rng, [(SIZE, 0), (0, SIZE), (0, SIZE), (SIZE, SIZE)]);
    Order {
        reply_size: reply_size as u32,
        attachment_size: attachment_size as u32,
        delay_ms: pick(rng, [0, 5]),
        ..order(id, 0)
    }
}

async fn check(reply: Order, attachment: Option<rdma_rpc::Attachment>) -> Result<(), Status> {
    assert!(reply.data == pattern(reply.id, reply.data.len()));
    if let Some(attachment) = attachment {
        assert!(attachment.receive().await?[..] == pattern(reply.id, SIZE));
    }
    Ok(())
}

async fn read_stream(mut replies: rdma_rpc::Streaming<Order>) -> Result<(), Status> {
    while let Some(item) = replies.message_with_attachment().await? {
        check(item.message, item.attachment).await?;
    }
    Ok(())
}

fn upload(rng: &mut Rng, id: u64, delay_ms: u32) -> Request<Order> {
    match rng.bool() {
        true => Request::new(Order {
            delay_ms,
            reply_size: 1,
            ..order(id, SIZE)
        }),
        false => Request::new(order(id, 0)).with_attachment(pattern(id, SIZE)),
    }
}

async fn misbehave(channel: Channel, habit: Habit, mut rng: Rng) -> Vec<Result<(), Status>> {
    let (client, rng) = (Client::new(channel.clone()), &mut rng);
    let ids = 1..=rng.u64(1..=10);
    pause(rng, 20).await;
    match habit {
        Habit::Hoards => {
            let wanted = wanting(rng, 0);
            let request = |id| {
                Request::new(Body::from_message(Order {
                    id,
                    ..wanted.clone()
                }))
            };
            let ask = |id| {
                channel
                    .clone()
                    .call(request(id).with_method("/probe.v1.Probe/Run"))
            };
            let unread = Vec::from_iter(ids.map(ask));
            sleep(NEGLECT).await;
            join_all(unread.into_iter().map(|response| async move {
                let mut response = response.await?.into_unary().await?;
                let reply = prost::Message::decode(response.get_ref().clone()).unwrap();
                check(reply, response.take_attachment()).await
            }))
            .await
        }
        Habit::Subscribes => {
            let wanted = Order {
                count: 3,
                data: pattern(0, SIZE),
                ..wanting(rng, 0)
            };
            let wanted = Order {
                reply_size: wanted.reply_size.max(1),
                ..wanted
            };
            let open = |id| {
                client.download(Order {
                    id: 100 * id,
                    ..wanted.clone()
                })
            };
            let (streams, ()) = tokio::join!(biased; join_all(ids.map(open)), sleep(NEGLECT));
            let mut outcomes = Vec::new();
            for stream in streams.into_iter().rev() {
                outcomes.push(async { read_stream(stream?.into_inner()).await }.await);
            }
            outcomes
        }
        Habit::Uploads => {
            let requests = ids.map(|id| upload(rng, id, 300));
            join_all(requests.map(|request| async { client.run(request).await.map(drop) })).await
        }
    }
}

/// Each round is one ordinary thing.
async fn stand_by(channel: Channel, mut rng: Rng) {
    let (client, rng) = (Client::new(channel), &mut rng);
    for _ in 0..6 {
        pause(rng, 3000).await;
        let (kind, began) = (rng.u8(..4), Instant::now());
        let outcome = async {
            match kind {
                0 => client.run(order(1, 100)).await.map(drop),
                1 => client.run(upload(rng, 1, 0)).await.map(drop),
                2 => {
                    let wanted = Order {
                        count: 3,
                        ..wanting(rng, 1)
                    };
                    read_stream(client.download(wanted).await?.into_inner()).await
                }
                _ => {
                    let mut reply = client.run(wanting(rng, 1)).await?;
                    let attachment = reply.take_attachment();
                    check(reply.into_inner(), attachment).await
                }
            }
        };
        let outcome = timeout(NEGLECT, outcome).await;
        // Only a large request waits for others: in line behind theirs, or for a stalled one to be evicted.
        let most = if kind == 1 { 12 * SECOND } else { SECOND / 10 };
        let time = began.elapsed();
        assert!(
            matches!(outcome, Ok(Ok(()))) && time <= most,
            "a bystander's call {kind} gave {outcome:?} after {time:?}"
        );
    }
}

pub(crate) async fn live(seed: u64) -> Vec<String> {
    let rng = &mut Rng::with_seed(seed);
    let [near, far] = [(); 2].map(|()| World::network(rng, &Meddler::default()));
    let (budget, count, probe) = (
        SIZE * pick(rng, [3, 8, 20]),
        rng.usize(1..=5),
        Probe::default(),
    );
    let server = Server::builder()
        .window(WINDOW)
        .memory_budget(budget)
        .max_connections(count + 1);
    let server = server.add_service(ProbeServer::new(probe.clone()));
    let rig = Rig::serve(
        server
            .bind_all([far.address(), near.address()])
            .await
            .unwrap(),
        &probe,
    );
    let connect = async |sim: &Sim, resumes: bool| {
        let builder = Channel::builder(sim.address()).window(WINDOW);
        if resumes {
            builder.resume(2 * NEGLECT)
        } else {
            builder
        }
        .connect()
        .await
    };

    let mut others = Vec::new();
    for _ in 0..count {
        let habit = pick(
            rng,
            [
                Habit::Hoards,
                Habit::Hoards,
                Habit::Subscribes,
                Habit::Uploads,
            ],
        );
        let channel = connect(&far, rng.u8(..4) > 0).await.unwrap();
        others.push((habit, tokio::spawn(misbehave(channel, habit, rng.fork()))));
    }
    let bystander = tokio::spawn(stand_by(
        connect(&near, rng.bool()).await.unwrap(),
        rng.fork(),
    ));
    let is_cut_off = rng.bool();
    pause(rng, 20).await;
    if is_cut_off {
        far.faults(|faults| faults.partition = true);
        rng.bool()
            .then(|| far.inflict(Side::Passive, Incident::Disconnected));
    }
    let held = |bytes: fn(&rdma_rpc::ConnectionStats) -> usize| -> usize {
        rig.handle.stats().connections.iter().map(bytes).sum()
    };
    for second in 0..20 {
        sleep(SECOND).await;
        assert!(held(|it| it.request_bytes) <= budget + SIZE + 100);
        // Each connection may have had one more reply since the last eviction.
        let most = budget + (count + 2) * 2 * (SIZE + 100);
        assert!(
            second < 5 || held(|it| it.reply_bytes) <= most,
            "{} B of replies",
            held(|it| it.reply_bytes)
        );
    }
    bystander.await.unwrap();
    far.faults(heal);

    let mut trace = Vec::new();
    for (habit, task) in others {
        for outcome in timeout(100 * NEGLECT, task)
            .await
            .expect("a client hangs")
            .unwrap()
        {
            let is_explained = outcome
                .as_ref()
                .err()
                .is_none_or(|status| match status.code() {
                    Code::Unavailable => is_cut_off,
                    Code::ResourceExhausted => {
                        status.message().contains("memory_budget")
                            && (habit != Habit::Uploads || is_cut_off)
                    }
                    _ => false,
                });
            assert!(is_explained, "one that {habit:?} got {outcome:?}");
            trace.push(format!("{:?}", outcome.map_err(|status| status.code())));
        }
    }

    // Jobs that vanish with idle sessions do not lock a newcomer out.
    sleep(2 * NEGLECT).await;
    assert_eq!(
        (held(|it| it.request_bytes), held(|it| it.reply_bytes)),
        (0, 0)
    );
    let jobs = try_join_all((0..=count).map(|_| connect(&far, true)))
        .await
        .unwrap();
    far.faults(|faults| faults.partition = true);
    far.inflict(Side::Passive, Incident::Disconnected);
    sleep(SECOND).await;
    world::assert_works(
        &connect(&near, false)
            .await
            .expect("a newcomer finds a place"),
    )
    .await;
    drop(jobs);
    sleep(2 * NEGLECT).await;
    far.faults(heal);
    world::assert_nothing_is_left(&far, rig, &Memory::draw(rng)).await;
    [near, far].iter().for_each(Sim::assert_lawful);
    trace
}
