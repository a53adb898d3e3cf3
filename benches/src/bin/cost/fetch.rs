//! Calls that fetch every other page of the server's arena into every other page of the client's.

use std::{iter::StepBy, ops::Range, os::unix::fs::FileExt};

use clap::ValueEnum;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use rdma_rpc::{
    Attached, Attachment, Channel, Request, Response, Status,
    memory::{Arena, DeviceArena},
};
use rdma_rpc_benches::Error;

use crate::gpu::{Gpu, Path};
use crate::stubs::{
    UNCOPIED,
    native::{
        Shelf,
        store_client::StoreClient,
        store_server::{Store, StoreServer},
    },
};

/// How both sides borrow their pages.
#[derive(Clone, Copy, ValueEnum)]
pub(crate) enum Way {
    /// As one list
    List,
    /// With a slice for each
    Slices,
    /// As one list, which the request names as its destination
    Named,
    /// As one list, in the items of one stream
    Stream,
}

#[derive(Clone)]
enum Memory {
    Host(Arena),
    /// Its pages are always borrowed as a list, and never named.
    Gpu(DeviceArena, Gpu),
}

/// One side's pages. Each of the server's ends in its number.
#[derive(Clone)]
pub(crate) struct Pages {
    memory: Memory,
    way: Way,
    size: usize,
    count: usize,
}

impl Pages {
    /// Room for `count` pages of `size` for each caller.
    pub(crate) async fn new(
        way: Way,
        size: usize,
        count: usize,
        callers: usize,
        gpu: Option<Path>,
    ) -> Result<Self, Error> {
        let mut memory = vec![UNCOPIED; 2 * size * count * callers];
        for (number, page) in memory.chunks_mut(size).enumerate() {
            page[size - 8..].copy_from_slice(&(number as u64).to_le_bytes());
        }
        let memory = match gpu.map(|path| Gpu::new(&memory, path)).transpose()? {
            Some(gpu) => Memory::Gpu(DeviceArena::register(gpu.clone()).await?, gpu),
            None => Memory::Host(Arena::register(memory).await?),
        };
        Ok(Self {
            memory,
            way,
            size,
            count,
        })
    }

    fn numbers(&self, caller: usize) -> StepBy<Range<usize>> {
        (2 * self.count * caller..2 * self.count * (caller + 1)).step_by(2)
    }

    fn ranges(&self, caller: usize) -> impl Iterator<Item = Range<usize>> {
        (self.numbers(caller)).map(|number| number * self.size..(number + 1) * self.size)
    }

    pub(crate) fn into_service(self) -> StoreServer<Self> {
        StoreServer::new(self)
    }

    /// Makes `calls` of them. Each checks one page, and the next call the next.
    pub(crate) async fn call(
        self,
        channel: Channel,
        caller: usize,
        calls: u64,
    ) -> Result<(), Error> {
        let (client, size) = (StoreClient::new(channel), self.size);
        let shelf = Shelf {
            caller: caller as u64,
        };
        let mut items = match self.way {
            Way::Stream => Some(client.pour(shelf).await?.into_inner()),
            _ => None,
        };
        let mut fetch = async |request| -> Result<Attachment, Error> {
            let attachment = match &mut items {
                Some(items) => {
                    (items.message_with_attachment().await?).and_then(|it| it.attachment)
                }
                None => client.fetch(request).await?.take_attachment(),
            };
            Ok(attachment.ok_or("no attachment came")?)
        };
        let places = self.numbers(caller).enumerate().cycle();
        for (place, number) in places.take(calls as usize) {
            let mut request = Request::new(shelf);
            let check = |page: &[u8]| match page.ends_with(&(number as u64).to_le_bytes()) {
                true => Ok(()),
                false => Err("a page differs from the server's"),
            };
            let arena = match &self.memory {
                Memory::Host(arena) => arena,
                Memory::Gpu(arena, gpu) => {
                    let pages = arena.pages_mut(size, self.numbers(caller))?;
                    let (mut end, at) = ([!0; 8], ((number + 1) * size - 8) as u64);
                    gpu.file.write_all_at(&end, at)?;
                    fetch(request).await?.receive_into_device(pages).await?;
                    gpu.file.read_exact_at(&mut end, at)?;
                    check(&end)?;
                    continue;
                }
            };
            if let Way::Slices = self.way {
                let slices = self.ranges(caller).map(|range| arena.slice_mut(range));
                let mut slices = slices.collect::<Result<Vec<_>, _>>()?;
                slices[place][size - 8..].fill(!0);
                check(&fetch(request).await?.receive_into(slices).await?[place])?;
                continue;
            }
            let mut pages = arena.pages_mut(size, self.numbers(caller))?;
            pages.get_mut(place).ok_or("no such page")?[size - 8..].fill(!0);
            let pages = if let Way::Named = self.way {
                let destination = request.set_destination(pages);
                destination.receive(fetch(request).await?).await?
            } else {
                fetch(request).await?.receive_into_pages(pages).await?
            };
            check(pages.get(place).ok_or("no such page")?)?;
        }
        Ok(())
    }

    fn attachment(&self, shelf: &Shelf) -> Result<Attachment, Status> {
        let caller = shelf.caller as usize;
        Ok(match (&self.memory, self.way) {
            (Memory::Gpu(arena, _), _) => arena.pages(self.size, self.numbers(caller))?.into(),
            (Memory::Host(arena), Way::Slices) => {
                let slices = self.ranges(caller).map(|range| arena.slice(range));
                slices.collect::<Result<Vec<_>, _>>()?.into()
            }
            (Memory::Host(arena), _) => arena.pages(self.size, self.numbers(caller))?.into(),
        })
    }
}

impl Store for Pages {
    type PourStream = BoxStream<'static, Result<Attached<Shelf>, Status>>;

    async fn fetch(&self, request: Request<Shelf>) -> Result<Response<Shelf>, Status> {
        let attachment = self.attachment(request.get_ref())?;
        Ok(Response::new(Shelf::default()).with_attachment(attachment))
    }

    async fn pour(&self, request: Request<Shelf>) -> Result<Response<Self::PourStream>, Status> {
        let (pages, shelf) = (self.clone(), request.into_inner());
        let item = move || Ok(Attached::new(shelf, pages.attachment(&shelf)?));
        Ok(Response::new(stream::repeat_with(item).boxed()))
    }
}
