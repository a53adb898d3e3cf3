//! A model of a GPU's memory, whose copy engine takes time and no CPU.

use std::{
    fs::File,
    io,
    num::NonZero,
    ops::Range,
    os::unix::fs::FileExt,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use rdma_rpc::memory::{DeviceMemory, DmaBuf};
use rustix::{
    fs::{MemfdFlags, memfd_create},
    thread::set_current_timer_slack,
};

use crate::stubs::UNCOPIED;

/// From asking for a copy until the engine can begin it.
const LATENCY: Duration = Duration::from_micros(10);
/// Of each range, a copy moves only this many bytes at the end.
const END: usize = 8;

/// How a card reaches it.
#[derive(Clone, Copy)]
pub(crate) enum Path {
    DmaBuf,
    /// Through an engine of this many Gb/s in each direction.
    Engine(f64),
}

impl std::str::FromStr for Path {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.parse().ok().filter(|it| *it >= 1.0).map(Self::Engine);
        (rate.or((text == "dma-buf").then_some(Self::DmaBuf))).ok_or("give dma-buf, or Gb/s")
    }
}

#[derive(Clone)]
pub(crate) struct Gpu {
    pub(crate) file: Arc<File>,
    len: usize,
    path: Path,
    /// When each direction's engine is free again.
    engines: Arc<[Mutex<Instant>; 2]>,
}

impl Gpu {
    pub(crate) fn new(content: &[u8], path: Path) -> io::Result<Self> {
        let file = File::from(memfd_create("gpu", MemfdFlags::CLOEXEC)?);
        file.write_all_at(content, 0)?;
        Ok(Self {
            file: Arc::new(file),
            len: content.len(),
            path,
            engines: Arc::new([(); 2].map(|()| Mutex::new(Instant::now()))),
        })
    }

    /// Calls `copy` with the end of each range, as its place on the host and here, and waits for the engine.
    fn copy(
        &self,
        engine: usize,
        ranges: &[Range<usize>],
        mut copy: impl FnMut(Range<usize>, u64) -> io::Result<()>,
    ) -> io::Result<()> {
        let Path::Engine(rate) = self.path else {
            return Err(io::Error::other("the dma-buf was not used"));
        };
        let (mut passed, now) = (0, Instant::now());
        for range in ranges {
            let end = END.min(range.len());
            passed += range.len();
            copy(passed - end..passed, (range.end - end) as u64)?;
        }
        let mut free_at = self.engines[engine].lock().expect("nothing panics");
        *free_at =
            (now + LATENCY).max(*free_at) + Duration::from_secs_f64(passed as f64 * 8e-9 / rate);
        let time = free_at.saturating_duration_since(Instant::now());
        drop(free_at);
        // A sleep is otherwise 50 µs late.
        set_current_timer_slack(NonZero::new(1))?;
        std::thread::sleep(time);
        Ok(())
    }
}

impl DeviceMemory for Gpu {
    fn size(&self) -> usize {
        self.len
    }

    fn copy_to_host(&self, ranges: &[Range<usize>], host: &mut [u8]) -> io::Result<()> {
        // A new buffer, which the null card would copy whole.
        if host.first() != Some(&UNCOPIED) {
            host.fill(UNCOPIED);
        }
        self.copy(0, ranges, |end, at| {
            self.file.read_exact_at(&mut host[end], at)
        })
    }

    fn copy_from_host(&self, host: &[u8], ranges: &[Range<usize>]) -> io::Result<()> {
        self.copy(1, ranges, |end, at| self.file.write_all_at(&host[end], at))
    }

    fn dma_buf(&self) -> io::Result<DmaBuf> {
        match self.path {
            Path::DmaBuf => Ok(DmaBuf::new(self.file.try_clone()?, 0)),
            Path::Engine(_) => Err(io::Error::other("it is to be staged")),
        }
    }
}
