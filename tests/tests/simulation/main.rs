//! Whole clients and servers on virtual time, with everything drawn from a seed.
//!
//! `SEEDS=123` replays one seed, and `SEEDS=0..100000` runs a range. `STORY=crowd` runs only that story.
//! One more test makes the same calls on real threads.

mod calls;
mod chaos;
mod cluster;
mod crowd;
mod meddling;
mod memory;
mod resumption;
mod stress;
mod tampering;
mod world;

use std::{
    ops::Range,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::{
        Mutex, Once, PoisonError,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
};

static PANICKED: AtomicBool = AtomicBool::new(false);

/// Runs one test at a time, since each checks the pool of the whole process.
fn alone(test: impl FnOnce()) {
    static TURN: Mutex<()> = Mutex::new(());
    static HOOK: Once = Once::new();
    // A panic in a task is caught by the runtime, and would pass for a lost connection.
    HOOK.call_once(|| {
        let report = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANICKED.store(true, Relaxed);
            report(panic);
        }));
    });
    let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    PANICKED.store(false, Relaxed);
    test();
    assert!(!PANICKED.load(Relaxed), "a task has panicked");
}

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

/// A story gives a line for each call: when and how it ended.
fn run(seed: u64, story: &impl AsyncFn(u64) -> Vec<String>) -> Vec<String> {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let runtime = runtime.enable_time().start_paused(true).build().unwrap();
    // The library's jitter and balancing draw from this thread's generator.
    fastrand::seed(seed);
    let trace = catch_unwind(AssertUnwindSafe(|| runtime.block_on(story(seed))));
    match trace {
        Ok(trace) if !PANICKED.load(Relaxed) => trace,
        _ => {
            panic!("replay with: SEEDS={seed} cargo test -p rdma-rpc-tests --test simulation seed")
        }
    }
}

fn run_every_seed(name: &str, story: impl AsyncFn(u64) -> Vec<String>) {
    if std::env::var("STORY").is_ok_and(|wanted| wanted != name) {
        return;
    }
    let (mut calls, mut failed) = (0, 0);
    for seed in seeds() {
        let trace = run(seed, &story);
        if seed % 100 == 0 {
            assert_eq!(trace, run(seed, &story), "seed {seed} does not replay");
        }
        calls += trace.len();
        failed += trace.iter().filter(|line| line.contains("Err")).count();
    }
    assert!(0 < failed && failed < calls);
    let seeds = seeds();
    println!("{name}, seeds {seeds:?}: {calls} calls, of which {failed} failed");
}

#[test]
fn every_promise_holds_under_stress() {
    alone(stress::run);
}

#[test]
fn every_promise_holds_for_every_seed() {
    alone(run_every_story);
}

fn run_every_story() {
    let stories = ["faults", "tampering", "resumption", "crowd", "cluster"];
    let wanted = std::env::var("STORY").ok();
    assert!(
        wanted.is_none_or(|it| stories.contains(&&*it)),
        "STORY must be one of {stories:?}"
    );
    run_every_seed("faults", world::live);
    run_every_seed("tampering", tampering::live);
    run_every_seed("resumption", resumption::live);
    run_every_seed("crowd", crowd::live);
    run_every_seed("cluster", cluster::live);
}
