//! Lines of `NAME=NUMBER` that say what a process has done and holds.

use std::{alloc::System, fs, time::Duration};

use rdma_rpc::{
    Stats,
    memory::{self, BufferPool},
};
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tokio::time::{Interval, MissedTickBehavior};

/// Resident memory alone cannot tell a slow leak from what the allocator keeps.
#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

/// Ticks whenever a report is due.
pub(crate) fn schedule() -> Interval {
    let mut ticks = tokio::time::interval(Duration::from_millis(200));
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    ticks
}

/// Prints `figures`, and then the memory and descriptors of this process.
pub(crate) fn print(figures: impl IntoIterator<Item = (&'static str, usize)>) {
    let (pool, locked) = (BufferPool::global().stats(), memory::usage());
    let heap = ALLOCATOR.stats();
    let live_bytes = heap.bytes_allocated.saturating_sub(heap.bytes_deallocated);
    let vitals = [
        ("heap_kib", live_bytes >> 10),
        ("rss_kib", resident_kib().expect("the kernel gives VmRSS")),
        ("descriptors", descriptors().expect("/proc is mounted")),
        ("buffers", pool.buffers_in_use),
        ("pool_kib", (pool.bytes_idle + pool.bytes_in_use) >> 10),
        ("locked_kib", locked.registered_bytes >> 10),
        ("lock_limit_kib", locked.limit.unwrap_or(0) >> 10),
    ];
    let all = figures.into_iter().chain(vitals);
    let words: Vec<_> = all.map(|(name, value)| format!("{name}={value}")).collect();
    println!("{}", words.join(" "));
}

/// The figures of a channel or a server.
pub(crate) fn of(stats: &Stats) -> [(&'static str, usize); 6] {
    [
        ("connections", stats.connections.len()),
        ("connections_made", stats.connections_made as usize),
        ("connections_failed", stats.connections_failed as usize),
        ("active", active(stats)),
        (
            "suspended",
            stats
                .connections
                .iter()
                .filter(|it| it.is_suspended)
                .count(),
        ),
        ("resumptions", stats.transport.resumptions as usize),
    ]
}

/// How many rails are in use, what the one that has carried the least has, and how often any has failed.
pub(crate) fn of_rails(stats: &Stats) -> [(&'static str, usize); 3] {
    let all = || stats.connections.iter().flat_map(|it| &it.rails);
    let in_use = || all().filter(|it| it.queue_pairs > 0);
    let least = in_use().map(|it| it.sent_bytes + it.received_bytes).min();
    [
        ("rails", in_use().count()),
        ("least_rail_kib", least.unwrap_or(0) as usize >> 10),
        ("rail_failures", all().map(|it| it.failures as usize).sum()),
    ]
}

/// The calls and attachments that its connections keep a record of.
pub(crate) fn active(stats: &Stats) -> usize {
    let connections = stats.connections.iter();
    connections
        .map(|each| each.active_calls + each.active_attachments)
        .sum()
}

/// Listing thousands is slow enough to disturb a test, and Linux 6.2 gives the count as a size.
fn descriptors() -> Option<usize> {
    match fs::metadata("/proc/self/fd").ok()?.len() {
        0 => Some(fs::read_dir("/proc/self/fd").ok()?.count()),
        count => Some(count as usize),
    }
}

fn resident_kib() -> Option<usize> {
    let status = fs::read_to_string("/proc/self/status").ok()?;
    let rest = status.split_once("VmRSS:")?.1;
    rest.split_whitespace().next()?.parse().ok()
}
