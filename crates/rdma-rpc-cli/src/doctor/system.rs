//! What the kernel gives this process: devices, their files, and locked memory.

use std::{
    fs::{self, OpenOptions},
    io::ErrorKind,
    path::Path,
};

use anyhow::Result;
use bytesize::ByteSize;
use rdma_rpc::memory;

use super::{fault, fine};

/// An idle connection's three receive slots, and its share of those for sending.
const SLOT_BYTES: usize = 25 << 10;
/// What the library's defaults are made for.
const USUAL_LIMIT: usize = 8 << 20;

/// The names of the kernel's devices, whether or not the C libraries can open them.
pub(super) fn kernel_devices() -> Vec<String> {
    names_in("/sys/class/infiniband")
}

/// Returns whether every device file can be opened.
pub(super) fn check_permissions() -> Result<bool> {
    let mut files = names_in("/sys/class/infiniband_verbs");
    files.retain(|name| name.starts_with("uverbs"));
    let mut all = !files.is_empty();
    if !all {
        let finding = "the kernel offers its devices to no program";
        fault(finding, "run `modprobe ib_uverbs`")?;
    }
    for name in files.iter().map(String::as_str).chain(["rdma_cm"]) {
        let path = Path::new("/dev/infiniband").join(name);
        let opened = OpenOptions::new().read(true).write(true).open(&path);
        let path = path.display();
        let Err(error) = opened else {
            fine(format_args!("{path} can be opened"))?;
            continue;
        };
        let remedy = match error.kind() {
            ErrorKind::NotFound => {
                "run `modprobe -a ib_uverbs rdma_ucm`; give a container `--device /dev/infiniband`"
            }
            _ => {
                "let this user read and write it, as rdma-core's udev rules do; \
                 give a container `--device /dev/infiniband`"
            }
        };
        fault(format_args!("cannot open {path}: {error}"), remedy)?;
        all = false;
    }
    Ok(all)
}

/// `queue_bytes` is what a connection's queues lock at the default depths.
pub(super) fn check_locked_memory(queue_bytes: usize) -> Result<()> {
    let Some(limit) = memory::usage().limit else {
        return fine("locked memory has no limit");
    };
    let (size, connections) = (ByteSize(limit as u64), limit / (SLOT_BYTES + queue_bytes));
    let finding = format!("locked memory is limited to {size}: at most {connections} connections");
    if limit >= USUAL_LIMIT {
        return fine(finding);
    }
    fault(
        finding,
        "raise it to 8 MiB or more with `ulimit -l`, systemd's LimitMEMLOCK or \
         Docker's `--ulimit memlock=-1`, or grant CAP_IPC_LOCK",
    )
}

fn names_in(folder: &str) -> Vec<String> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut names = Vec::from_iter(entries.map(|it| it.file_name().to_string_lossy().into_owned()));
    names.sort();
    names
}
