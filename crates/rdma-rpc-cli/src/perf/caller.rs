//! One call in flight: what it sends, and how it checks the reply.

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use rdma_rpc::{
    Request,
    memory::{Buffer, BufferPool},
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
        }
        Ok(())
    }
}

async fn echo_attachment(
    client: &EchoClient,
    mut buffer: Buffer,
    coverage: Coverage,
) -> Result<Buffer> {
    let (stamps, sent) = (Stamps::new(coverage), buffer.len());
    stamps.write(&mut buffer);
    // Kept to the end. Otherwise the pool would give it out for the reply, stamps and all.
    let original = buffer.freeze();
    let request = Request::new(EchoMessage::default()).with_attachment(original.clone());
    let attachment = client.echo(request).await?.take_attachment();
    let attachment = attachment.context("the reply has no attachment")?;
    let returned = attachment.len();
    ensure!(returned == sent, "{returned} B came back for {sent} B");
    let buffer = attachment.receive().await?;
    stamps.check(&buffer)?;
    Ok(buffer)
}
