//! Where a seed's callers keep their attachments: in a pool, on the heap, or in an arena's pages.

use bytes::Bytes;
use fastrand::Rng;
use rdma_rpc::{
    Attachment, Status,
    memory::{Arena, Buffer, BufferPool, PagesMut},
};
use rdma_transport::testing::pattern;

use crate::world::pick;

const PAGE: usize = 17_000;
const PAGES: usize = 16;
/// Those of lists, which are counted apart from slices and overlap them.
const SMALL_PAGE: usize = 4096;

thread_local! {
    /// Made outside any story, since looking for the host's devices takes real time.
    static ARENA: Arena = std::thread::spawn(|| {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.unwrap().block_on(Arena::register(vec![0; PAGES * PAGE])).unwrap()
    })
    .join()
    .unwrap();
}

#[derive(Clone)]
pub(crate) struct Memory {
    pool: BufferPool,
    arena: Option<Arena>,
}

impl Memory {
    pub(crate) fn draw(rng: &mut Rng) -> Self {
        Self {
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

    /// Nothing may write to memory that a call has given back. So this borrows what is free, marks it, and after
    /// a while looks again.
    pub(crate) async fn watch_free_pages(&self) {
        let Some(arena) = &self.arena else { return };
        let free = |number| arena.pages_mut(SMALL_PAGE, [number]).ok();
        let mut pages = Vec::from_iter((0..arena.len() / SMALL_PAGE).filter_map(free));
        pages
            .iter_mut()
            .flat_map(PagesMut::iter_mut)
            .for_each(|page| page.fill(0xEE));
        tokio::time::sleep(std::time::Duration::from_millis(1)).await;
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

    pub(crate) fn assert_all_is_back(&self) {
        for pool in [&self.pool, BufferPool::global()] {
            assert_eq!(pool.stats().buffers_in_use, 0);
        }
        if let Some(arena) = &self.arena {
            arena
                .slice_mut(0..arena.len())
                .expect("no page is borrowed");
        }
    }
}

pub(crate) fn front(pages: &PagesMut, len: usize) -> Vec<u8> {
    let mut bytes = Vec::from_iter(pages.iter()).concat();
    bytes.truncate(len);
    bytes
}
