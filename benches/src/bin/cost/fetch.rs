//! Calls that fetch every other page of the server's arena into every other page of the client's.

use std::{iter::StepBy, ops::Range};

use clap::ValueEnum;
use rdma_rpc::{Attachment, Channel, Request, Response, Status, memory::Arena};
use rdma_rpc_benches::Error;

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
}

/// One side's pages. Each of the server's ends in its number.
#[derive(Clone)]
pub(crate) struct Pages {
    arena: Arena,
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
    ) -> Result<Self, Error> {
        let mut memory = vec![UNCOPIED; 2 * size * count * callers];
        for (number, page) in memory.chunks_mut(size).enumerate() {
            page[size - 8..].copy_from_slice(&(number as u64).to_le_bytes());
        }
        let arena = Arena::register(memory).await?;
        Ok(Self {
            arena,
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
        let (client, arena, size) = (StoreClient::new(channel), &self.arena, self.size);
        let fetch = async |request| -> Result<Attachment, Error> {
            let attachment = client.fetch(request).await?.take_attachment();
            Ok(attachment.ok_or("no attachment came")?)
        };
        for (place, number) in self
            .numbers(caller)
            .enumerate()
            .cycle()
            .take(calls as usize)
        {
            let mut request = Request::new(Shelf {
                caller: caller as u64,
            });
            let check = |page: &[u8]| match page.ends_with(&(number as u64).to_le_bytes()) {
                true => Ok(()),
                false => Err("a page differs from the server's"),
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
}

impl Store for Pages {
    async fn fetch(&self, request: Request<Shelf>) -> Result<Response<Shelf>, Status> {
        let caller = request.get_ref().caller as usize;
        let attachment: Attachment = match self.way {
            Way::Slices => {
                let slices = self.ranges(caller).map(|range| self.arena.slice(range));
                slices.collect::<Result<Vec<_>, _>>()?.into()
            }
            _ => self.arena.pages(self.size, self.numbers(caller))?.into(),
        };
        Ok(Response::new(Shelf::default()).with_attachment(attachment))
    }
}
