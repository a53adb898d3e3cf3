//! `block-store ADDRESS NEW_FILE` writes blocks to a file and reads them back.
//!
//! Attachments arrive in 4 KiB-aligned buffers, so `O_DIRECT` can use them as they are. On
//! `rdma://` the data goes between the card and the disk with no copy.

use std::{
    fs::File,
    io,
    os::unix::fs::{FileExt, OpenOptionsExt},
    sync::Arc,
};

use pb::{
    ReadReply, ReadRequest, WriteReply, WriteRequest, blocks_client::BlocksClient, blocks_server,
};
use rdma_rpc::{Channel, Request, Response, Server, Status, memory::BufferPool};
use rdma_rpc_examples::{Outcome, address, argument, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("blocks.v1");
}

const BLOCK: usize = 4096;
const MAX_TRANSFER: usize = 1 << 20;
const CAPACITY: u64 = 4 << 20;

struct Disk(Arc<File>);

impl Disk {
    /// File I/O blocks, so it gets a thread.
    async fn io<T: Send + 'static>(
        &self,
        work: impl FnOnce(&File) -> io::Result<T> + Send + 'static,
    ) -> Result<T, Status> {
        let file = self.0.clone();
        let done = tokio::task::spawn_blocking(move || work(&file)).await;
        Ok(done.map_err(Status::from_error)??)
    }
}

fn check(offset: u64, length: usize) -> Result<(), Status> {
    let aligned = offset.is_multiple_of(BLOCK as u64) && length.is_multiple_of(BLOCK);
    if aligned && length <= MAX_TRANSFER && offset <= CAPACITY - length as u64 {
        return Ok(());
    }
    Err(Status::invalid_argument(format!(
        "{length} B at {offset} is not up to {MAX_TRANSFER} B of whole blocks within {CAPACITY} B"
    )))
}

impl blocks_server::Blocks for Disk {
    async fn write(
        &self,
        mut request: Request<WriteRequest>,
    ) -> Result<Response<WriteReply>, Status> {
        let offset = request.get_ref().offset;
        let attachment = request.take_attachment();
        let attachment =
            attachment.ok_or_else(|| Status::invalid_argument("no data is attached"))?;
        // Only the length of a large attachment has arrived, so refusing it costs nothing.
        check(offset, attachment.len())?;
        let data = attachment.receive().await?;
        self.io(move |file| file.write_all_at(&data, offset))
            .await?;
        Ok(Response::new(WriteReply {}))
    }

    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadReply>, Status> {
        let ReadRequest { offset, length } = request.into_inner();
        check(offset, length as usize)?;
        // A writer is not zeroed first, and after a short read it holds only what was read.
        let mut data = BufferPool::global().writer(length as usize)?;
        let data = self
            .io(move |file| data.read_at(file, offset).map(|_| data.finish()))
            .await?;
        Ok(Response::new(ReadReply {}).with_attachment(data))
    }
}

fn create(path: &str) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create_new(true);
    #[cfg(target_os = "linux")]
    options.custom_flags(libc::O_DIRECT);
    let file = options.open(path)?;
    file.set_len(CAPACITY)?;
    Ok(file)
}

async fn store() -> Outcome {
    let address: rdma_rpc::Address = address().parse()?;
    let path = argument(2, "a file to create");
    let file =
        create(&path).map_err(|error| format!("cannot create {path} with O_DIRECT: {error}"))?;
    let server = Server::builder()
        .add_service(blocks_server::BlocksServer::new(Disk(file.into())))
        .bind(address)
        .await?;
    let address = server.local_address().clone();
    tokio::spawn(server.serve());
    let channel = Channel::connect(address).await?;
    let client = BlocksClient::new(channel.clone());

    let extents = || (1..).zip((0..CAPACITY).step_by(MAX_TRANSFER));
    for (fill, offset) in extents() {
        let mut data = BufferPool::global().get(MAX_TRANSFER)?;
        data.fill(fill);
        client
            .write(Request::new(WriteRequest { offset }).with_attachment(data))
            .await?;
    }
    for (fill, offset) in extents() {
        let length = MAX_TRANSFER as u32;
        let mut reply = client.read(ReadRequest { offset, length }).await?;
        let data = reply
            .take_attachment()
            .ok_or("no data came")?
            .receive()
            .await?;
        if data.len() != MAX_TRANSFER || data.iter().any(|byte| *byte != fill) {
            return Err(format!("the data at {offset} changed").into());
        }
    }
    let direct = channel.stats().transport.direct_bytes;
    println!("wrote {CAPACITY} B and read them back; {direct} B moved with no copy");

    let crooked = client
        .read(ReadRequest {
            offset: 1,
            length: 4096,
        })
        .await;
    println!("{}", crooked.err().ok_or("an unaligned read passed")?);
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(store())
}
