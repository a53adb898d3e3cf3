//! Where a seed's callers keep their attachments: in a pool, on the heap, in an arena's pages, or on a GPU.

use std::time::Duration;

use bytes::Bytes;
use fastrand::Rng;
use rdma_rpc::{
    Attachment, Status,
    memory::{Arena, Buffer, BufferPool, DeviceArena, DeviceSliceMut, PagesMut},
};
use rdma_transport::testing::{StandIn, copy_on_this_thread, pattern};

use crate::world::pick;

const PAGE: usize = 17_000;
const PAGES: usize = 16;
/// Those of lists, which are counted apart from slices and overlap them.
const SMALL_PAGE: usize = 4096;

thread_local! {
    static ARENA: Arena = outside(|| Arena::register(vec![0; PAGES * PAGE]));
    /// Without a dma-buf, with one, and with one that needs a flush.
    static GPUS: [Gpu; 3] = [0, 1, 2].map(|kind| {
        let memory = StandIn::new(PAGES * PAGE);
        memory.with(|it| (it.has_dma_buf, it.needs_flush) = (kind > 0, kind > 1));
        let arena = outside(|| DeviceArena::register(memory.clone()));
        Gpu { arena, memory }
    });
}

/// Arenas are made outside any story, since looking for the host's devices takes real time.
fn outside<T: Send, F: Future<Output = Result<T, rdma_rpc::Error>>>(
    register: impl FnOnce() -> F + Send,
) -> T {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    let run = || runtime.enable_all().build().unwrap().block_on(register());
    std::thread::scope(|it| it.spawn(run).join().unwrap().unwrap())
}

#[derive(Clone)]
struct Gpu {
    arena: DeviceArena,
    memory: StandIn,
}

#[derive(Clone)]
pub(crate) struct Memory {
    pool: BufferPool,
    arena: Option<Arena>,
    gpu: Option<Gpu>,
}

impl Memory {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        copy_on_this_thread(Some(Duration::from_millis(pick(rng, [0, 1, 5]))));
        Self {
            gpu: GPUS.with(|all| all.get(rng.usize(..6)).cloned()),
            pool: BufferPool::new(pick(rng, [0, 1 << 20])),
            arena: rng.bool().then(|| ARENA.with(Arena::clone)),
        }
    }

    /// Scattered pages, with the pool's memory in place of those that another call has.
    fn pages(&self, arena: &Arena, id: u64, len: usize) -> Vec<Buffer> {
        let rng = &mut Rng::with_seed(id);
        let page = |offset: usize| {
            let (start, len) = (rng.usize(..PAGES) * PAGE, PAGE.min(len - offset));
            let page = arena.slice_mut(start..start + len);
            page.or_else(|_| self.pool.get(len)).unwrap()
        };
        (0..len).step_by(PAGE).map(page).collect()
    }

    /// A list with room for `len` bytes, for some ids, unless another call has one of its pages.
    pub(crate) fn list(&self, id: u64, len: usize) -> Option<PagesMut> {
        let (rng, count) = (&mut Rng::with_seed(id), len.div_ceil(SMALL_PAGE));
        let arena = self.arena.as_ref().filter(|_| rng.bool())?;
        let first = rng.usize(..=(arena.len() / SMALL_PAGE).checked_sub(count)?);
        arena
            .pages_mut(SMALL_PAGE, (first..first + count).rev())
            .ok()
    }

    /// The same on the GPU, as a range or a list.
    pub(crate) fn on_gpu(&self, id: u64, len: usize) -> Option<DeviceSliceMut> {
        let rng = &mut Rng::with_seed(!id);
        let arena = &self.gpu.as_ref().filter(|_| rng.u8(..3) > 0)?.arena;
        let start = rng.usize(..=arena.len().checked_sub(len)?);
        let pages = start / SMALL_PAGE..(start + len) / SMALL_PAGE;
        match len.is_multiple_of(SMALL_PAGE) {
            true => arena.pages_mut(SMALL_PAGE, pages.rev()).ok(),
            false => arena.slice_mut(start..start + len).ok(),
        }
    }

    /// The attachment of this id, if it is to come from the GPU.
    pub(crate) fn filled_on_gpu(&self, id: u64, len: usize) -> Option<Attachment> {
        let slice = self.on_gpu(id, len).filter(|it| !it.is_empty())?;
        (self.gpu.as_ref()?.memory).write(&slice.ranges(), &pattern(id, len));
        Some(slice.into())
    }

    pub(crate) fn front_on_gpu(&self, slice: &DeviceSliceMut, len: usize) -> Vec<u8> {
        self.gpu.as_ref().unwrap().memory.read(&slice.ranges())[..len].to_vec()
    }

    async fn watch_free_gpu_pages(&self) {
        let Some(Gpu { arena, memory }) = &self.gpu else {
            return;
        };
        let free = |number| arena.pages_mut(SMALL_PAGE, [number]).ok();
        let pages = Vec::from_iter((0..arena.len() / SMALL_PAGE).filter_map(free));
        let ranges = Vec::from_iter(pages.iter().flat_map(DeviceSliceMut::ranges));
        let marks = vec![0xEE; ranges.len() * SMALL_PAGE];
        memory.write(&ranges, &marks);
        // For longer than a copy takes.
        tokio::time::sleep(Duration::from_millis(7)).await;
        assert!(memory.read(&ranges) == marks, "a late write to the GPU");
    }

    /// Nothing may write to memory that a call has given back. So this borrows what is free, marks it, and after
    /// a while looks again.
    pub(crate) async fn watch_free_pages(&self) {
        tokio::join!(biased; self.watch_free_host_pages(), self.watch_free_gpu_pages());
    }

    async fn watch_free_host_pages(&self) {
        let Some(arena) = &self.arena else { return };
        let free = |number| arena.pages_mut(SMALL_PAGE, [number]).ok();
        let mut pages = Vec::from_iter((0..arena.len() / SMALL_PAGE).filter_map(free));
        pages
            .iter_mut()
            .flat_map(PagesMut::iter_mut)
            .for_each(|page| page.fill(0xEE));
        tokio::time::sleep(Duration::from_millis(1)).await;
        let is_untouched = |page: &[u8]| page == [0xEE; SMALL_PAGE];
        assert!(
            pages.iter().flat_map(PagesMut::iter).all(is_untouched),
            "a late write"
        );
    }

    /// The segments of the attachment of this id.
    pub(crate) fn filled(&self, id: u64, len: usize) -> Vec<Bytes> {
        let buffers = match &self.arena {
            Some(arena) => self.pages(arena, id, len),
            None => {
                let mut buffer = self.pool.get(len).unwrap();
                vec![buffer.split_to(len / (1 + id as usize % 3)), buffer]
            }
        };
        let mut data = pattern(id, len);
        let fill = |mut buffer: Buffer| {
            let part = data.split_to(buffer.len());
            buffer.copy_from_slice(&part);
            buffer.freeze()
        };
        let mut segments: Vec<_> = buffers.into_iter().map(fill).collect();
        if id.is_multiple_of(2) {
            segments[0] = segments[0].to_vec().into();
        }
        segments
    }

    pub(crate) async fn receive(&self, id: u64, attachment: Attachment) -> Result<Vec<u8>, Status> {
        let len = attachment.len();
        if let Some(slice) = self.on_gpu(id + 1, len) {
            return Ok(self.front_on_gpu(&attachment.receive_into_device(slice).await?, len));
        }
        if let Some(pages) = self.list(id + 1, len) {
            return Ok(front(&attachment.receive_into_pages(pages).await?, len));
        }
        let buffers = match &self.arena {
            Some(arena) if attachment.len() <= PAGES * PAGE => {
                let pages = self.pages(arena, !id, attachment.len());
                attachment.receive_into(pages).await?
            }
            _ => vec![attachment.receive().await?],
        };
        Ok(Vec::from_iter(buffers.iter().map(|buffer| &buffer[..])).concat())
    }

    pub(crate) fn is_all_back(&self) -> bool {
        let pools = [&self.pool, BufferPool::global()];
        let mut gpus = self.gpu.iter().map(|it| &it.arena);
        pools.iter().all(|it| it.stats().buffers_in_use == 0)
            && (self.arena.iter()).all(|it| it.slice_mut(0..it.len()).is_ok())
            && gpus.all(|it| it.slice_mut(0..it.len()).is_ok())
    }
}

pub(crate) fn front(pages: &PagesMut, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(pages.iter()).concat();
    bytes.truncate(len);
    bytes
}
