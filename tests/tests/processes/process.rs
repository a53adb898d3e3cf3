//! A child process, and the figures that it reports.

use std::{
    collections::BTreeMap,
    io::{BufRead, BufReader, Write},
    process::{Child, Command, ExitStatus, Stdio},
    sync::mpsc,
    thread,
    time::{Duration, Instant},
};

/// Generous, because the lab emulates its CPUs. It only turns a hang into a failure.
const TIME_LIMIT: Duration = Duration::from_secs(150);

/// One line of `NAME=NUMBER`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Report(BTreeMap<String, usize>);

impl Report {
    fn parse(line: &str) -> Option<Self> {
        let figures = line.split(' ').map(|word| {
            let (name, value) = word.split_once('=')?;
            Some((name.to_owned(), value.parse().ok()?))
        });
        figures.collect::<Option<_>>().map(Self)
    }
}

impl std::ops::Index<&str> for Report {
    type Output = usize;

    fn index(&self, name: &str) -> &usize {
        &self.0[name]
    }
}

/// Dropping it sends SIGKILL.
pub(crate) struct Process {
    child: Child,
    lines: mpsc::Receiver<String>,
}

impl Process {
    pub(crate) fn spawn(command: &mut Command) -> Self {
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let (sender, lines) = mpsc::channel();
        thread::spawn(move || {
            let mut lines = output.lines().map_while(Result::ok);
            lines.try_for_each(|line| sender.send(line))
        });
        Self { child, lines }
    }

    /// The first report, from the latest on, for which `holds` is true.
    #[track_caller]
    pub(crate) fn until(&self, what: &str, holds: impl Fn(&Report) -> bool) -> Report {
        let (limit, mut last) = (Instant::now() + TIME_LIMIT, Report::default());
        let mut line = self.lines.try_iter().last();
        loop {
            if let Some(line) = line {
                last = Report::parse(&line).expect("a line is a report");
                if holds(&last) {
                    return last;
                }
            }
            let left = limit.checked_duration_since(Instant::now());
            line = left.and_then(|left| self.lines.recv_timeout(left).ok());
            assert!(line.is_some(), "it never came true that {what}: {last:?}");
        }
    }

    #[track_caller]
    pub(crate) fn report(&self) -> Report {
        self.until("it reports", |_| true)
    }

    /// Waits until a figure has grown by `more` from its latest value.
    #[track_caller]
    pub(crate) fn gains(&self, name: &str, more: usize) -> Report {
        let goal = self.report()[name] + more;
        self.until(&format!("{name} is {goal}"), |now| now[name] >= goal)
    }

    pub(crate) fn tell(&self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    pub(crate) fn signal(&self, name: &str) {
        let line = format!("kill -{name} {}", self.child.id());
        let status = Command::new("sh").args(["-c", &line]).status();
        assert!(status.unwrap().success());
    }

    /// Sends SIGKILL, and checks that the process had lived until then.
    #[track_caller]
    pub(crate) fn kill(mut self) {
        assert_eq!(self.child.try_wait().unwrap(), None, "it had ended");
    }

    /// Ends its input, and waits for its own end.
    #[track_caller]
    pub(crate) fn wait(&mut self) -> ExitStatus {
        drop(self.child.stdin.take());
        eventually("the process ends", || self.child.try_wait().unwrap())
    }

    /// Checks that it ends well, and returns its last report.
    #[track_caller]
    pub(crate) fn finish(mut self) -> Report {
        let status = self.wait();
        assert!(status.success(), "it failed with {status}");
        Report::parse(&self.lines.iter().last().unwrap_or_default()).unwrap_or_default()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[track_caller]
pub(crate) fn eventually<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(
            start.elapsed() < TIME_LIMIT,
            "it never came true that {what}"
        );
        thread::sleep(Duration::from_millis(50));
    }
}
