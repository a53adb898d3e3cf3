//! What a server's sessions make of clients that lie, and a session that keeps moving.

use std::{
    future::poll_fn,
    task::{Context, Poll},
    time::Duration,
};

use rdma_transport::{
    Address, Config, Connector, Error, ErrorKind,
    link::Link,
    on_every_fabric,
    session::{Session, SessionState, Sessions},
    testing::{Fabric, RawPeer, Sim, pattern},
};
use tokio::{sync::mpsc, task::JoinSet};

use crate::support::{as_run, assert_says, listen, raw_client};

on_every_fabric!(also with_tls: conformance_of_a_session_that_keeps_moving);

const MINUTE: Duration = Duration::from_secs(60);
const BEGIN: u8 = 4;
const JOIN: u8 = 6;
const UNKNOWN: u8 = 7;
const RESUME: u8 = 8;
const ACK: u8 = 9;

/// A server, and the links that it accepts.
async fn serve(address: Address) -> (Address, mpsc::UnboundedReceiver<Link>, JoinSet<()>) {
    let mut listener = listen(address, Config::new()).await;
    let (address, (sender, links)) = (listener.local_address().clone(), mpsc::unbounded_channel());
    let (sessions, mut task) = (Sessions::new(MINUTE, 10, 1 << 20), JoinSet::new());
    task.spawn(async move {
        loop {
            let (incoming, sessions, sender) =
                (listener.accept().await, sessions.clone(), sender.clone());
            tokio::spawn(async move { sender.send(sessions.accept(incoming).await.ok()??).ok() });
        }
    });
    (address, links, task)
}

/// Sends `count` frames, and checks that the peer's are the same. Ends only when the link does.
async fn converse(mut link: Link, count: u64, done: mpsc::UnboundedSender<()>) -> Error {
    let frame = |number: u64| pattern(number, 1 + (number * 37 % 3000) as usize);
    let (mut sent, mut read) = (0, 0);
    let mut turn = |cx: &mut Context<'_>| -> Poll<Result<(), Error>> {
        link.receive(cx);
        while let Some(content) = link.next_frame()? {
            assert!(
                read < count && content == frame(read),
                "frame {read} is wrong"
            );
            read += 1;
            if read == count {
                done.send(()).unwrap();
            }
        }
        while sent < count
            && let next = frame(sent)
            && let Some(space) = link.reserve_frame(next.len())
        {
            space[..next.len()].copy_from_slice(&next);
            link.commit_frame(next.len());
            sent += 1;
        }
        link.flush();
        link.poll_wait(cx).map(Ok)
    };
    loop {
        if let Err(error) = poll_fn(&mut turn).await {
            return error;
        }
        tokio::task::yield_now().await;
    }
}

async fn conformance_of_a_session_that_keeps_moving(fabric: Fabric) {
    const FRAMES: u64 = 5000;
    let (address, mut links, _server) = serve(fabric.address()).await;
    let (connector, lookup) = (
        Connector::new(as_run(Config::new())),
        std::future::ready(Ok(vec![address.clone()])),
    );
    let client = Session::connect(&connector, lookup, MINUTE).await.unwrap();
    let (session, (done, mut finished)) =
        (client.session().unwrap().clone(), mpsc::unbounded_channel());
    let mut ends = JoinSet::new();
    for link in [client, links.recv().await.unwrap()] {
        ends.spawn(converse(link, FRAMES, done.clone()));
    }
    let mut moves = 0;
    while finished.len() < 2 && moves < 20 {
        session.resume(&connector, &address).await.unwrap();
        moves += 1;
    }
    assert!(moves > 0 && links.is_empty());
    for _ in 0..2 {
        tokio::select! {
            _ = finished.recv() => {}
            ended = ends.join_next() => panic!("{ended:?}"),
        }
    }
}

/// A client whose frames a test writes out.
struct Liar(RawPeer);

impl Liar {
    async fn greet(address: &Address, joins: bool) -> Self {
        let mut handshake = RawPeer::HANDSHAKE;
        handshake[16] = joins.into();
        let mut liar = Self(raw_client(address, &handshake).await);
        assert_eq!(liar.ask(1, &[&[4][..], &[0; 19]].concat()).await.0, 2);
        liar
    }

    /// Also returns the secret.
    async fn begin(address: &Address) -> (Self, Vec<u8>) {
        let mut liar = Self::greet(address, false).await;
        let (_, answer) = liar.ask(BEGIN, b"\xf8\x1f\0\0\x60\xea\0\0").await;
        (liar, answer[8..].to_vec())
    }

    /// Also returns the kind of the answer.
    async fn join(address: &Address, attempt: u64, secret: &[u8]) -> (Self, u8) {
        let mut liar = Self::greet(address, true).await;
        let (kind, _) = liar
            .ask(JOIN, &[&attempt.to_le_bytes(), secret].concat())
            .await;
        (liar, kind)
    }

    async fn say(&mut self, kind: u8, content: &[u8]) {
        let headers = [0, 0, 0, 0, content.len() as u8, 0, 0, kind];
        self.0.send(&[&headers, content].concat()).await.unwrap();
    }

    async fn ask(&mut self, kind: u8, content: &[u8]) -> (u8, Vec<u8>) {
        self.say(kind, content).await;
        let packet = self.0.receive().await.unwrap();
        (packet[7], packet[8..].to_vec())
    }
}

/// A server whose one link is being driven, and its client with the secret.
async fn begin_a_session() -> (
    Address,
    Liar,
    Vec<u8>,
    Session,
    tokio::task::JoinHandle<Error>,
    JoinSet<()>,
) {
    let (address, mut links, server) = serve(Sim::new().address()).await;
    let (liar, secret) = Liar::begin(&address).await;
    let link = links.recv().await.unwrap();
    let session = link.session().unwrap().clone();
    let driven = tokio::spawn(converse(link, 0, mpsc::unbounded_channel().0));
    (address, liar, secret, session, driven, server)
}

#[tokio::test(start_paused = true)]
async fn a_wrong_replayed_or_stale_secret_joins_nothing_and_disturbs_nothing() {
    let (address, _first, secret, session, driven, _server) = begin_a_session().await;
    let (mut second, answer) = Liar::join(&address, 5, &secret).await;
    assert_eq!(answer, RESUME);
    second.say(RESUME, &[0; 8]).await;
    tokio::time::sleep(Duration::from_secs(1)).await;
    let (peer, mut wrong) = (session.peer(), secret.clone());
    wrong[15] ^= 1;
    for (attempt, secret) in [(6, &wrong), (5, &secret), (4, &secret)] {
        assert_eq!(Liar::join(&address, attempt, secret).await.1, UNKNOWN);
        assert!(matches!(session.state(), SessionState::Active) && session.peer() == peer);
    }

    drop(second);
    assert_says(&driven.await.unwrap(), "not resumed within 60s");
    assert_eq!(Liar::join(&address, 6, &secret).await.1, UNKNOWN);
}

#[tokio::test(start_paused = true)]
async fn a_false_count_or_a_frame_out_of_turn_ends_the_session_for_good() {
    let count = |frames: u64| frames.to_le_bytes().to_vec();
    let lies = [
        (ACK, count(1), "it counts 1 frames"),
        (ACK, vec![0; 7], "cut short"),
        (RESUME, count(0), "kind 8"),
        (BEGIN, vec![9; 8], "kind 4"),
        (10, vec![1], "kind 10"),
        (22, vec![1, 0, 0, 0], "confirmed transfer 1"),
    ];
    for (kind, content, complaint) in lies {
        let (address, mut liar, secret, _, driven, _server) = begin_a_session().await;
        liar.say(kind, &content).await;
        let error = driven.await.unwrap();
        assert_eq!(error.kind(), ErrorKind::Protocol);
        assert_says(&error, complaint);
        assert_eq!(Liar::join(&address, 1, &secret).await.1, UNKNOWN);
    }
}

#[tokio::test(start_paused = true)]
async fn a_peer_that_came_to_resume_gets_no_link_of_its_own() {
    let (address, mut links, _server) = serve(Sim::new().address()).await;
    let mut liar = Liar::greet(&address, true).await;
    liar.say(BEGIN, b"\xf8\x1f\0\0\x60\xea\0\0").await;
    assert!(liar.0.receive().await.is_err());
    assert!(links.try_recv().is_err());
}

#[tokio::test(start_paused = true)]
async fn closing_a_suspended_session_is_no_orderly_close() {
    let (address, mut links, _server) = serve(Sim::new().address()).await;
    let (liar, _) = Liar::begin(&address).await;
    let mut link = links.recv().await.unwrap();
    drop(liar);
    link.receive(&Context::from_waker(std::task::Waker::noop()));
    let state = link.session().unwrap().state();
    assert!(matches!(state, SessionState::Suspended(_)), "{state:?}");
    assert_says(
        &link.close("", MINUTE).await.unwrap_err(),
        "before its session had been resumed",
    );
}
