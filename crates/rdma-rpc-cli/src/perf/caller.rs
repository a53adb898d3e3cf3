//! One call in flight: what it sends, and how it checks the reply.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rdma_rpc::{
    Attachment, Request,
    memory::{Arena, Buffer, BufferPool},
};

use super::stamps::{Coverage, Stamps};
use crate::echo::{EchoClient, EchoMessage};

/// A message's payload starts at one of this many places in the caller's random bytes, so that
/// a stale reply differs although nothing is written or allocated for a call.
const SHIFTS: usize = 61;

pub(super) struct Caller {
    client: EchoClient,
    size: usize,
    payload: Payload,
}

enum Payload {
    InMessage {
        noise: Bytes,
        shift: usize,
    },
    /// Each reply's buffer is the next request's.
    Attached(Option<Buffer>),
    /// The request is the even ones of these pages, and the reply lands in the odd ones.
    Pages(Arena, Range<usize>),
}

impl Caller {
    pub(super) fn new(client: EchoClient, size: usize, attached: bool) -> Result<Self> {
        let payload = if attached {
            Payload::Attached(Some(BufferPool::global().get(size)?))
        } else {
            let mut noise = vec![0; size + SHIFTS];
            fastrand::fill(&mut noise);
            let noise = noise.into();
            Payload::InMessage { noise, shift: 0 }
        };
        Ok(Self {
            client,
            size,
            payload,
        })
    }

    /// A caller for each client. They share one arena, with pages of `size`.
    pub(super) async fn with_pages(
        clients: Vec<EchoClient>,
        size: usize,
        count: usize,
    ) -> Result<Vec<Self>> {
        let arena = Arena::register(vec![0; 2 * count * size * clients.len()]).await?;
        let caller = |(index, client)| Self {
            client,
            size,
            payload: Payload::Pages(arena.clone(), 2 * count * index..2 * count * (index + 1)),
        };
        Ok(clients.into_iter().enumerate().map(caller).collect())
    }

    pub(super) async fn call(&mut self, coverage: Coverage) -> Result<()> {
        match &mut self.payload {
            Payload::InMessage { noise, shift } => {
                *shift = (*shift + 1) % SHIFTS;
                let range = *shift..*shift + self.size;
                let payload = noise.slice(range.clone());
                let reply = self.client.echo(EchoMessage { payload }).await?;
                ensure!(
                    reply.get_ref().payload == noise[range],
                    "the reply differs from the request"
                );
            }
            Payload::Attached(slot) => {
                let buffer = slot.take().context("an earlier call failed")?;
                *slot = Some(Box::pin(echo_attachment(&self.client, buffer, coverage)).await?);
            }
            Payload::Pages(arena, numbers) => {
                Box::pin(echo_pages(
                    &self.client,
                    arena,
                    self.size,
                    numbers,
                    coverage,
                ))
                .await?;
            }
        }
        Ok(())
    }
}

async fn echo_attachment(
    client: &EchoClient,
    mut buffer: Buffer,
    coverage: Coverage,
) -> Result<Buffer> {
    let stamps = Stamps::new(coverage);
    stamps.write(&mut buffer);
    // Kept to the end. Otherwise the pool would give it out for the reply, stamps and all.
    let original = buffer.freeze();
    let buffer = echo(client, original.clone().into())
        .await?
        .receive()
        .await?;
    stamps.check(&buffer)?;
    Ok(buffer)
}

async fn echo_pages(
    client: &EchoClient,
    arena: &Arena,
    size: usize,
    numbers: &Range<usize>,
    coverage: Coverage,
) -> Result<()> {
    let every_other = |skipped| arena.write_pages(size, numbers.clone().skip(skipped).step_by(2));
    let (stamps, mut pages) = (Stamps::new(coverage), every_other(0).await?);
    for (place, page) in pages.iter_mut().enumerate() {
        stamps.of_page(place).write(page);
    }
    let reply = echo(client, pages.into()).await?;
    let pages = reply.receive_into_pages(every_other(1).await?).await?;
    pages.iter().enumerate().try_for_each(|(place, page)| {
        let checked = stamps.of_page(place).check(page);
        checked.with_context(|| format!("page {place} is wrong"))
    })
}

async fn echo(client: &EchoClient, attachment: Attachment) -> Result<Attachment> {
    let sent = attachment.len();
    let request = Request::new(EchoMessage::default()).with_attachment(attachment);
    let attachment = client.echo(request).await?.take_attachment();
    let attachment = attachment.context("the reply has no attachment")?;
    let returned = attachment.len();
    ensure!(returned == sent, "{returned} B came back for {sent} B");
    Ok(attachment)
}
