//! Running one test on every fabric.

use std::{fs, time::Duration};

use bytes::Bytes;

use super::Sim;
use crate::Address;

/// Generous, because the lab emulates its CPUs. It only turns a hang into a failure.
const TIME_LIMIT: Duration = Duration::from_secs(120);

/// Where a test runs.
#[derive(Clone, Debug)]
pub enum Fabric {
    /// `mem://`
    Sim(Sim),
    /// `tcp://` on loopback.
    Tcp,
    /// `rdma://` at the address in `RDMA_TEST_HOST`.
    Device,
}

impl Fabric {
    /// An address that is free to listen on.
    pub fn address(&self) -> Address {
        let text = match self {
            Self::Sim(sim) => return sim.address(),
            Self::Tcp => "tcp://127.0.0.1:0".to_owned(),
            Self::Device => {
                let host = std::env::var("RDMA_TEST_HOST");
                let host = host.expect("RDMA_TEST_HOST must hold the IP address of an RDMA device");
                format!("rdma://{host}:0")
            }
        };
        text.parse().expect("the test address is valid")
    }

    /// Runs a test within a time limit, and checks that it broke no rule of the fabric.
    pub async fn run(&self, test: impl Future<Output = ()>) {
        let not_ready = self.receiver_not_ready();
        let finished = tokio::time::timeout(TIME_LIMIT, test).await;
        assert!(finished.is_ok(), "the test hung");
        assert_eq!(
            self.receiver_not_ready(),
            not_ready,
            "a receiver was not ready"
        );
        if let Self::Sim(sim) = self {
            sim.assert_lawful();
        }
    }

    /// The sum of rxe's RNR counters. siw has none: it ends the connection instead.
    fn receiver_not_ready(&self) -> u64 {
        if !matches!(self, Self::Device)
            || std::env::var("RDMA_TEST_DRIVER").as_deref() != Ok("rxe")
        {
            return 0;
        }
        let read = |name| {
            let path = format!("/sys/class/infiniband/rdma0/ports/1/hw_counters/{name}");
            let text = fs::read_to_string(path).expect("rxe has counters");
            text.trim().parse::<u64>().expect("a counter is a number")
        };
        ["rcvd_rnr_err", "send_rnr_err", "retry_rnr_exceeded_err"]
            .into_iter()
            .map(read)
            .sum()
    }

    /// The counts of queue pairs and of CM ids. TCP has neither: see [`open_sockets`].
    pub fn connections(&self) -> (usize, usize) {
        match self {
            Self::Sim(sim) => (sim.resources().queue_pairs, sim.resources().ids),
            Self::Tcp => (0, 0),
            Self::Device => {
                // For the whole host: the kernel names each one's thread, which may have ended.
                let count = |kind, mark| {
                    let mut rdma = std::process::Command::new("rdma");
                    let listing = rdma.args(["resource", "show", kind]).output();
                    let listing = listing.expect("the rdma command runs");
                    assert!(listing.status.success(), "{listing:?}");
                    String::from_utf8_lossy(&listing.stdout)
                        .matches(mark)
                        .count()
                };
                (count("qp", " type RC "), count("cm_id", " cm-idn "))
            }
        }
    }
}

/// How many IPv4 TCP sockets with `port` at either end some process still holds.
pub fn open_sockets(port: u16) -> usize {
    let (table, port) = (fs::read_to_string("/proc/net/tcp"), format!(":{port:04X}"));
    let is_held = |line: &&str| {
        let fields = Vec::from_iter(line.split_whitespace());
        fields[1..3].iter().any(|end| end.ends_with(&port)) && fields[9] != "0"
    };
    table
        .expect("/proc is mounted")
        .lines()
        .filter(is_held)
        .count()
}

tokio::task_local!(static WITH_TLS: bool);

/// Tells the helpers that `test` calls whether to give its clients and servers TLS.
pub fn with_tls(is_on: bool, test: impl Future<Output = ()>) -> impl Future<Output = ()> {
    WITH_TLS.scope(is_on, test)
}

/// See [`with_tls`].
pub fn is_with_tls() -> bool {
    WITH_TLS.try_get() == Ok(true)
}

/// Waits for something that happens in the background, and panics if it never does.
pub async fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    for _ in 0..3000 {
        if holds() {
            return;
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    panic!("it never came true that {what}");
}

/// Bytes that differ with `seed` and with their position, so that a mix-up shows.
pub fn pattern(seed: u64, len: usize) -> Bytes {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes.into()
}

/// Makes the tests `NAME::sim`, `NAME::tcp` and `NAME::device` of each `async fn NAME(Fabric)`.
/// After `also with_tls:`, it also makes each again as `NAME::with_tls::...`, in a crate with the `tls` feature.
#[doc(hidden)]
#[macro_export]
macro_rules! on_every_fabric {
    ($($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::on_every_fabric!(@run $name);
            $crate::on_every_fabric!(@tests on, false);
        }
    )*};
    (also with_tls: $($name:ident),* $(,)?) => {$(
        mod $name {
            $crate::on_every_fabric!(@run $name);
            $crate::on_every_fabric!(@tests on, false);

            #[cfg(feature = "tls")]
            mod with_tls {
                $crate::on_every_fabric!(@tests super::on, true);
            }
        }
    )*};
    (@run $name:ident) => {
        async fn on(fabric: $crate::testing::Fabric, tls: bool) {
            let test = $crate::testing::with_tls(tls, super::$name(fabric.clone()));
            fabric.run(test).await;
        }
    };
    (@tests $on:path, $tls:literal) => {
        use $crate::testing::{Fabric, Sim};

        #[tokio::test]
        async fn sim() {
            $on(Fabric::Sim(Sim::new()), $tls).await;
        }

        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        async fn tcp() {
            $on(Fabric::Tcp, $tls).await;
        }

        #[tokio::test(flavor = "multi_thread", worker_threads = 2)]
        #[ignore = "needs an RDMA device: run scripts/test"]
        async fn device() {
            $on(Fabric::Device, $tls).await;
        }
    };
}
