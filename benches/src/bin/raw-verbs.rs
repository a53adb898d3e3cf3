//! Times the bare ping-pong: `raw-verbs IP sleep|auto|spin THREADS SECONDS`. Prints JSON.

use rdma_rpc_benches::Error;

#[cfg(all(target_os = "linux", any(feature = "verbs", feature = "dlopen")))]
fn main() -> Result<(), Error> {
    use std::time::{Duration, Instant};

    use rdma_rpc::Wait;
    use rdma_rpc_benches::{raw_verbs::PingPong, runtime};

    const USAGE: &str = "usage: raw-verbs IP sleep|auto|spin THREADS SECONDS";
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [host, wait, threads, seconds] = &arguments[..] else {
        return Err(USAGE.into());
    };
    let wait = match wait.as_str() {
        "sleep" => Wait::Sleep,
        "auto" => Wait::SpinThenSleep,
        "spin" => Wait::Spin,
        _ => return Err(USAGE.into()),
    };
    let (host, duration) = (
        host.parse()?,
        Duration::try_from_secs_f64(seconds.parse()?)?,
    );
    let measure = async move {
        let mut pair = PingPong::start(host, wait).await?;
        let mut times = Vec::new();
        for length in [duration / 4, duration] {
            times.clear();
            let (mut last, end) = (Instant::now(), Instant::now() + length);
            while last <= end {
                pair.round_trip().await?;
                let now = Instant::now();
                times.push(now - std::mem::replace(&mut last, now));
            }
        }
        Ok::<_, Error>(times)
    };
    let runtime = runtime(threads.parse()?)?;
    let mut times = runtime.block_on(runtime.spawn(measure))??;
    times.sort();
    let micros = |percent: usize| times[times.len() * percent / 100].as_secs_f64() * 1e6;
    let rate = times.len() as f64 / times.iter().sum::<Duration>().as_secs_f64();
    println!(
        r#"{{"calls":{},"errors":0,"calls_per_sec":{rate:.1},"p50_us":{:.1},"p99_us":{:.1}}}"#,
        times.len(),
        micros(50),
        micros(99),
    );
    Ok(())
}

#[cfg(not(all(target_os = "linux", any(feature = "verbs", feature = "dlopen"))))]
fn main() -> Result<(), Error> {
    Err("this build has no verbs".into())
}
