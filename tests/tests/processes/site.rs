//! Where a test's processes run: a fabric, a folder for their journals, and what they hold.

use std::{
    cell::RefCell,
    env, fs,
    path::PathBuf,
    process::Command,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::Duration,
};

use rdma_transport::testing::Fabric;

use crate::process::{Process, Report, eventually};

pub(crate) const PROBE: &str = env!("CARGO_BIN_EXE_probe");
/// The registered slots that a process keeps for its next connections.
const IDLE_SLOTS_KIB: usize = 2048;

pub(crate) struct Site {
    pub(crate) fabric: Fabric,
    pub(crate) folder: PathBuf,
    /// Its port is chosen by the first server, and taken again by each later one.
    address: RefCell<String>,
    /// Another test could take that port between two servers.
    _turn: MutexGuard<'static, ()>,
}

/// What a resting load and its server hold.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Holdings {
    descriptors: [usize; 2],
    device: String,
}

impl Site {
    pub(crate) fn new(fabric: Fabric) -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        let folder = env::temp_dir().join(format!("rdma-rpc-processes-{}", std::process::id()));
        fs::create_dir(&folder).unwrap();
        Self {
            address: fabric.address().to_string().into(),
            fabric,
            folder,
            _turn: turn,
        }
    }

    /// Completes a command that runs the probe.
    pub(crate) fn start(&self, mut probe: Command, mode: &str, options: &str) -> Process {
        probe.args([mode, &self.address.borrow()]);
        let probe = probe.args(options.split_whitespace());
        let process = Process::spawn(probe.current_dir(&self.folder));
        if mode == "serve" {
            let port = process.report()["port"];
            let mut address = self.address.borrow_mut();
            *address = format!("{}:{port}", address.rsplit_once(':').unwrap().0);
        }
        process
    }

    pub(crate) fn serve(&self, options: &str) -> Process {
        let options = format!("--runs runs {options}");
        self.start(Command::new(PROBE), "serve", &options)
    }

    /// Its largest calls exceed the window, and yet are quick under emulation.
    pub(crate) fn load(&self, options: &str) -> Process {
        let options = format!("--verdicts verdicts --max-size 262144 {options}");
        self.start(Command::new(PROBE), "load", &options)
    }

    pub(crate) fn audit_command(&self) -> Command {
        let mut audit = Command::new(PROBE);
        audit.args(["audit", "--runs", "runs", "--verdicts", "verdicts"]);
        audit.current_dir(&self.folder);
        audit
    }

    /// Checks that no call ran twice, and that the load was told the truth about each.
    #[track_caller]
    pub(crate) fn audit(&self) -> Report {
        let report = Process::spawn(&mut self.audit_command()).finish();
        assert!(report["succeeded"] > 0);
        report
    }

    /// Lets a new load prove itself, takes the baseline, and sets the load going again.
    pub(crate) fn warm_up(&self, load: &Process, server: &Process) -> Holdings {
        load.gains("ok", 50);
        self.rest(load, server);
        // Library threads destroy a connection's objects a little after it ends.
        let baseline = eventually("the holdings settle", || {
            let first = self.holdings(load, server);
            thread::sleep(Duration::from_millis(500));
            (self.holdings(load, server) == first).then_some(first)
        });
        load.tell("run");
        load.gains("ok", 10);
        baseline
    }

    /// Rests the load, and checks that neither process holds more or less than it did.
    #[track_caller]
    pub(crate) fn assert_back_to(&self, baseline: &Holdings, load: &Process, server: &Process) {
        self.rest(load, server);
        eventually(&format!("they hold {baseline:?}"), || {
            let now = self.holdings(load, server);
            println!("{now:?}");
            (now == *baseline).then_some(())
        });
    }

    fn rest(&self, load: &Process, server: &Process) {
        load.tell("rest");
        load.until("it rests", |now| now["resting"] == 1);
        for process in [load, server] {
            process.until("only idle memory is left", |now| {
                (now["connections"], now["buffers"]) == (0, 0)
                    && now["locked_kib"] <= now["pool_kib"] + IDLE_SLOTS_KIB
            });
        }
        self.until_only_the_listener_is_left();
    }

    pub(crate) fn until_only_the_listener_is_left(&self) {
        if let Fabric::Device = self.fabric {
            eventually("the listener's is the only id or queue pair", || {
                (self.fabric.connections() == (0, 1)).then_some(())
            });
        }
    }

    fn holdings(&self, load: &Process, server: &Process) -> Holdings {
        Holdings {
            descriptors: [load, server].map(|process| process.report()["descriptors"]),
            device: self.resources(),
        }
    }

    /// The device's objects, except for registrations, which pools keep for reuse.
    pub(crate) fn resources(&self) -> String {
        let Fabric::Device = self.fabric else {
            return String::new();
        };
        let output = Command::new("rdma").args(["resource", "show"]).output();
        let summary = String::from_utf8(output.unwrap().stdout).unwrap();
        assert!(summary.contains(" qp "), "{summary:?} is no summary");
        // A line starts with the device's index, which changes when it is added again.
        let words: Vec<_> = summary.split_whitespace().collect();
        let kept = |pair: &&[&str]| pair[0] != "mr" && !pair[0].ends_with(':');
        Vec::from_iter(words.chunks(2).filter(kept).map(|pair| pair.join(" "))).join(", ")
    }
}

impl Drop for Site {
    fn drop(&mut self) {
        let _ = fs::remove_dir_all(&self.folder);
    }
}
