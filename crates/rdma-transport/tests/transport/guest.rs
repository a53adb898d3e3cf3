//! Changing the lab's guest, and running a test again in a process that is set up differently.

use std::{fs::File, process::Command, time::Duration};

const IN_CHILD: &str = "RDMA_TEST_CHILD";

pub(crate) fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set: run scripts/test"))
}

/// Runs a command while the test's tasks carry on.
pub(crate) async fn run(line: &str) -> String {
    // This also keeps the tests away from a real host's devices.
    variable("RDMA_TEST_DRIVER");
    let mut command = Command::new("sh");
    command.args(["-c", line]);
    let (sender, output) = tokio::sync::oneshot::channel();
    // Not the runtime's blocking pool, whose shutdown would turn a failure into a hang.
    std::thread::spawn(move || sender.send(command.output().unwrap()));
    let output = tokio::time::timeout(Duration::from_secs(20), output).await;
    let output = output.expect("the command did not return").unwrap();
    assert!(output.status.success(), "{line}: {output:?}");
    String::from_utf8(output.stdout).unwrap()
}

/// One more device, on an interface of its own.
pub(crate) struct SpareDevice {
    name: &'static str,
    pub(crate) interface: String,
}

impl SpareDevice {
    pub(crate) async fn add(name: &'static str) -> Self {
        let (interface, driver) = (format!("under-{name}"), variable("RDMA_TEST_DRIVER"));
        run(&format!("ip link add {interface} up mtu 4200 type dummy")).await;
        run(&format!(
            "rdma link add {name} type {driver} netdev {interface}"
        ))
        .await;
        Self { name, interface }
    }

    pub(crate) async fn remove(self) {
        run(&format!(
            "rdma link del {}; ip link del {}",
            self.name, self.interface
        ))
        .await;
    }
}

/// Whether [`Child::run`] started this process.
pub(crate) fn is_child() -> bool {
    std::env::var_os(IN_CHILD).is_some()
}

/// The current test, run again behind some commands and with more variables.
pub(crate) struct Child(Command);

impl Child {
    pub(crate) fn new() -> Self {
        // udev does this on a real host.
        let opened = Command::new("chmod")
            .args(["-R", "a+rwX", "/dev/infiniband"])
            .status();
        assert!(opened.unwrap().success());
        let mut command = Command::new("env");
        command.env(IN_CHILD, "1");
        Self(command)
    }

    /// Adds a command that ends by running its arguments.
    pub(crate) fn behind(mut self, words: &str) -> Self {
        self.0.args(words.split(' '));
        self
    }

    pub(crate) fn with(mut self, name: &str, value: &str) -> Self {
        self.0.env(name, value);
        self
    }

    pub(crate) fn on_card(self, card: &str) -> Self {
        self.with("LD_PRELOAD", &variable("RDMA_TEST_CARD_LAYER"))
            .with("RDMA_TEST_CARD", card)
    }

    /// As `nobody`, under a locked-memory limit.
    pub(crate) fn unprivileged(self, limit: usize) -> Self {
        self.behind(&format!("prlimit --memlock={limit}"))
            .behind("setpriv --reuid=65534 --regid=65534 --clear-groups")
    }

    pub(crate) fn run(mut self, test: &str) {
        // The folders above the test binary may be closed to another user.
        let program = File::open(std::env::current_exe().unwrap()).unwrap();
        self.0
            .stdin(program)
            .args(["/proc/self/fd/0", "--ignored", "--exact", test]);
        let output = self.0.output().unwrap();
        let text =
            String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
        assert!(
            output.status.success() && text.contains("1 passed"),
            "{:?}, {}: {text}",
            self.0,
            output.status
        );
    }
}
