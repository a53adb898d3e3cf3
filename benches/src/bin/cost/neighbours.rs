//! Other work on the same runtime, to show that it still gets its turns.

use std::{
    io::{Read, Write},
    time::{Duration, Instant},
};

use rdma_rpc_benches::Error;
use tokio::net::TcpListener;

const SAMPLES: usize = 500;
const TICK: Duration = Duration::from_millis(1);

/// The median and the 99th percentile, in microseconds.
fn percentiles(mut times: Vec<Duration>) -> [f64; 2] {
    times.sort();
    [50, 99].map(|share| times[times.len() * share / 100].as_secs_f64() * 1e6)
}

/// How far apart the ticks of a 1 ms timer are.
async fn timer() -> [f64; 2] {
    let (mut ticks, mut gaps) = (tokio::time::interval(TICK), Vec::new());
    ticks.tick().await;
    for _ in 0..SAMPLES {
        let before = Instant::now();
        ticks.tick().await;
        gaps.push(before.elapsed());
    }
    percentiles(gaps)
}

/// The round trips of a thread's bytes through an echo task.
async fn tcp_echo() -> Result<[f64; 2], Error> {
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let mut client = std::net::TcpStream::connect(listener.local_addr()?)?;
    let trips = tokio::task::spawn_blocking(move || {
        crate::keep_to_core(1);
        let trip = |_| {
            std::thread::sleep(TICK);
            let began = Instant::now();
            client.write_all(b"?")?;
            client.read_exact(&mut [0]).map(|()| began.elapsed())
        };
        (0..SAMPLES).map(trip).collect::<Result<_, _>>()
    });
    let (mut reader, mut writer) = listener.accept().await?.0.into_split();
    tokio::io::copy(&mut reader, &mut writer).await?;
    Ok(percentiles(trips.await??))
}

/// Runs both for half a second, and returns their JSON fields.
pub(crate) async fn measure() -> Result<String, Error> {
    let (timer, echo) = (tokio::spawn(timer()), tokio::spawn(tcp_echo()));
    let ([tick_p50, tick_p99], [echo_p50, echo_p99]) = (timer.await?, echo.await??);
    Ok(format!(
        r#""tick_p50_us":{tick_p50:.0},"tick_p99_us":{tick_p99:.0},"echo_p50_us":{echo_p50:.0},"echo_p99_us":{echo_p99:.0}"#
    ))
}
