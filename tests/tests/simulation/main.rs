//! Whole clients and servers on virtual time, with everything drawn from a seed.
//!
//! `SEEDS=123` replays one seed, and `SEEDS=0..100000` runs a range.

mod calls;
mod chaos;
mod world;

use std::{ops::Range, panic::catch_unwind};

/// A closing connection asked for a piece before posting its receive.
const ONCE_FAILED: [u64; 2] = [19_297, 55_043];

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("SEEDS") else {
        return 0..500;
    };
    let number = |text: &str| text.parse::<u64>().expect("SEEDS must be N or FROM..TO");
    match text.split_once("..") {
        Some((from, to)) => number(from)..number(to),
        None => number(&text)..number(&text) + 1,
    }
}

/// Returns a line for each call: when and how it ended.
fn run(seed: u64) -> Vec<String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    // The library's jitter and balancing draw from this thread's generator.
    fastrand::seed(seed);
    runtime.block_on(world::live(seed))
}

#[test]
fn every_promise_holds_for_every_seed() {
    // A panic in a task is caught by the runtime, and would pass for a lost connection.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        world::PANICKED.set(true);
        report(panic);
    }));
    let (mut calls, mut failed) = (0, 0);
    for seed in seeds().chain(ONCE_FAILED) {
        let outcome = catch_unwind(|| run(seed))
            .ok()
            .filter(|_| !world::PANICKED.get());
        let Some(trace) = outcome else {
            panic!("replay with: SEEDS={seed} cargo test -p rdma-rpc-tests --test simulation");
        };
        if seed % 100 == 0 {
            assert_eq!(trace, run(seed), "seed {seed} does not replay");
        }
        calls += trace.len();
        failed += trace.iter().filter(|line| line.contains("Err")).count();
    }
    assert!(calls > 0);
    println!(
        "seeds {:?}: {calls} calls, {failed} of them ended by a fault or a deadline",
        seeds()
    );
}
