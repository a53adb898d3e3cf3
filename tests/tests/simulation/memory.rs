//! Where a seed's callers keep their attachments: in a pool, on the heap, or in an arena's pages.

use bytes::Bytes;
use fastrand::Rng;
use rdma_rpc::{
    Attachment, Status,
    memory::{Arena, Buffer, BufferPool},
};
use rdma_transport::testing::pattern;

use crate::world::pick;

const PAGE: usize = 17_000;
const PAGES: usize = 16;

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
