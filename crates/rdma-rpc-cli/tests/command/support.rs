//! Starting the command, and reading what it says with a time limit.

use std::{
    io::{BufRead, BufReader, Read, Write},
    process::{Child, ChildStdin, Command, Stdio},
    sync::mpsc::{Receiver, RecvTimeoutError, channel},
    thread,
    time::Duration,
};

pub(crate) const BINARY: &str = env!("CARGO_BIN_EXE_rdma-rpc");
pub(crate) const LOOPBACK: &str = "tcp://127.0.0.1:0";
const PATIENCE: Duration = Duration::from_secs(60);

/// A running command, which is killed when this is dropped.
pub(crate) struct Process {
    child: Child,
    pub(crate) stdin: Option<ChildStdin>,
    stdout: Receiver<String>,
    stderr: Receiver<String>,
}

#[derive(Debug)]
pub(crate) struct Ended {
    pub(crate) code: Option<i32>,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
}

/// The command with these arguments, which are split at spaces.
pub(crate) fn command(arguments: &str) -> Command {
    let mut command = Command::new(BINARY);
    command.args(arguments.split_whitespace());
    // So that the tests can name a certificate without a path, which may have spaces.
    command.current_dir(rdma_rpc_test_certificates::path(""));
    command.env_remove("RUST_LOG").stdout(Stdio::piped());
    command
}

pub(crate) fn start(arguments: &str) -> Process {
    Process::spawn(&mut command(arguments))
}

pub(crate) fn run(arguments: &str) -> Ended {
    start(arguments).end()
}

pub(crate) fn feed(arguments: &str, input: &[u8]) -> Ended {
    let mut process = start(arguments);
    // The command may stop reading at a fault.
    let _ = process.stdin.as_mut().unwrap().write_all(input);
    process.end()
}

/// A server, and the address that it got.
pub(crate) fn serve(address: &str) -> (Process, String) {
    let server = start(&format!("serve {address} --threads 2"));
    let line = server.until("listening on ");
    (server, line.replace("listening on ", ""))
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stderr(Stdio::piped());
        let mut child = command.spawn().unwrap();
        Self {
            stdin: child.stdin.take(),
            stdout: lines(child.stdout.take()),
            stderr: lines(child.stderr.take()),
            child,
        }
    }

    /// The next line of stdout that contains `text`.
    pub(crate) fn until(&self, text: &str) -> String {
        let mut lines = std::iter::from_fn(|| next(&self.stdout)).take(10_000);
        let found = lines.find(|line| line.contains(text));
        found.unwrap_or_else(|| panic!("no {text:?}: {:?}", self.stderr.try_recv()))
    }

    pub(crate) fn next_note(&self) -> String {
        next(&self.stderr).unwrap()
    }

    pub(crate) fn send(&mut self, line: &str) {
        writeln!(self.stdin.as_mut().unwrap(), "{line}").unwrap();
    }

    pub(crate) fn signal(&self, name: &str) {
        let script = format!("kill -{name} {}", self.child.id());
        let status = Command::new("sh").args(["-c", &script]).status();
        assert!(status.unwrap().success());
    }

    pub(crate) fn end(mut self) -> Ended {
        self.stdin = None;
        let rest = |lines| Vec::from_iter(std::iter::from_fn(|| next(lines))).join("\n");
        let (stdout, stderr) = (rest(&self.stdout), rest(&self.stderr));
        let code = self.child.wait().unwrap().code();
        Ended {
            code,
            stdout,
            stderr,
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Ended {
    #[track_caller]
    pub(crate) fn success(self) -> String {
        assert_eq!(self.code, Some(0), "{self:#?}");
        self.stdout
    }

    #[track_caller]
    pub(crate) fn json(self) -> serde_json::Value {
        serde_json::from_str(&self.success()).unwrap()
    }

    #[track_caller]
    pub(crate) fn fails(&self, code: i32, text: &str) {
        let said = self.stderr.contains(text) || self.stdout.contains(text);
        assert!(self.code == Some(code) && said, "{text:?}: {self:#?}");
    }
}

fn lines(pipe: Option<impl Read + Send + 'static>) -> Receiver<String> {
    let (sender, receiver) = channel();
    if let Some(pipe) = pipe {
        let mut lines = BufReader::new(pipe).lines().map_while(Result::ok);
        thread::spawn(move || lines.try_for_each(|line| sender.send(line)));
    }
    receiver
}

fn next(lines: &Receiver<String>) -> Option<String> {
    match lines.recv_timeout(PATIENCE) {
        Err(RecvTimeoutError::Timeout) => panic!("the command hangs"),
        line => line.ok(),
    }
}
