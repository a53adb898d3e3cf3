//! The probe service and its clients as processes, which tests can kill, stop and measure.

mod calls;
mod crowd;
mod echo;
mod journal;
mod load;
mod options;
mod report;
mod say;
mod serve;
mod tally;

use std::process::ExitCode;

use options::Options;

const USAGE: &str = "\
probe serve ADDR,... [--runs FILE] [--keepalive-ms N] [--tls NAME]
    Serves, and appends the id of each non-idempotent call to FILE before it runs.
probe load ADDR,... --verdicts FILE [--series N] [--workers N] [--max-size BYTES] [--churn-ms N]
                [--keepalive-ms N] [--resume-ms N] [--fallback ADDR] [--slow-ms N] [--tls NAME]
                [--rails QUEUE_PAIRS]
    Mixed calls, until the input ends. The line `rest` finishes the calls and closes the channel,
    and `run` starts another. Loads that share a server need different series. It fails at once
    on a wrong reply or a hung call. Its `path` is the place of the address in use, counting from 1
    with the fallback last, or 0. --slow-ms adds a stream whose items each take that long.
probe crowd ADDR --channels N
    Keeps N channels, and calls on each of them for every line of input.
probe echo ADDR --size BYTES --at-once N
    Echoes N messages at once, and then N attachments.
probe say ADDR --message TEXT --attachment TEXT [--tls NAME]
    Echoes each text, repeated, at a small and at a large size.
probe audit --runs FILE --verdicts FILE
    Checks that no call ran twice, and that what its client was told is true.

--tls names one of the tests' certificates. Each prints lines of NAME=NUMBER.";

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error + Send + Sync>>;

#[tokio::main(worker_threads = 2)]
async fn main() -> ExitCode {
    // tokio would contain the panic of a library task, and no test would hear of it.
    let print = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        print(panic);
        std::process::abort();
    }));
    match run().await {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("probe: {error}");
            ExitCode::FAILURE
        }
    }
}

async fn run() -> Outcome {
    let mut words = std::env::args().skip(1);
    let mode = words.next().unwrap_or_default();
    let options = Options::new(words);
    match mode.as_str() {
        "serve" => serve::run(options).await,
        "load" => load::run(options).await,
        "crowd" => crowd::run(options).await,
        "echo" => echo::run(options).await,
        "say" => say::run(options).await,
        "audit" => journal::audit(options),
        _ => Err(format!("usage:\n{USAGE}").into()),
    }
}
