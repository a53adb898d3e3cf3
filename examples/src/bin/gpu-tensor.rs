//! `gpu-tensor ADDRESS [FROM TO]` sends a tensor from one GPU to another. Both ordinals default to 0.
//!
//! Where the card and the driver have dma-buf, it moves from GPU to GPU with no copy. Elsewhere it goes by way of the host.

use bytes::Bytes;
use pb::{
    ReadReply, ReadRequest, WriteReply, WriteRequest, blocks_client::BlocksClient, blocks_server,
};
use rdma_rpc::{Request, Response, Server, Status, memory::DeviceArena};
use rdma_rpc_cuda::CudaMemory;
use rdma_rpc_examples::{Outcome, address, run};

#[allow(unreachable_pub)]
mod pb {
    rdma_rpc::include_proto!("blocks.v1");
}

const SIDE: usize = 1024;
const BYTES: usize = SIDE * SIDE * size_of::<f32>();

struct Tensors(DeviceArena);

impl blocks_server::Blocks for Tensors {
    async fn read(&self, request: Request<ReadRequest>) -> Result<Response<ReadReply>, Status> {
        let ReadRequest { offset, length } = request.into_inner();
        let start = usize::try_from(offset).unwrap_or(usize::MAX);
        let tensor = self
            .0
            .read(start..start.saturating_add(length as usize))
            .await?;
        Ok(Response::new(ReadReply {}).with_attachment(tensor))
    }

    async fn write(&self, _: Request<WriteRequest>) -> Result<Response<WriteReply>, Status> {
        Err(Status::permission_denied("the tensor is read-only"))
    }
}

async fn arena_on(argument: usize) -> Result<DeviceArena, Box<dyn std::error::Error>> {
    let text = std::env::args().nth(argument).unwrap_or("0".into());
    let ordinal = text
        .parse()
        .map_err(|_| format!("{text:?} is not a GPU's ordinal"))?;
    // Your kernels would be given `memory.address()`.
    let memory = CudaMemory::allocate(ordinal, BYTES)?;
    Ok(DeviceArena::register(memory).await?)
}

async fn send() -> Outcome {
    let (address, from, to) = (address(), arena_on(2).await?, arena_on(3).await?);
    let numbers = Bytes::from_iter((0..SIDE * SIDE).flat_map(|it| (it as f32).to_le_bytes()));
    from.slice_mut(0..BYTES)?.copy_from(numbers.clone()).await?;
    let server = Server::builder()
        .add_service(blocks_server::BlocksServer::new(Tensors(from)))
        .bind(address)
        .await?;
    let channel = rdma_rpc::Channel::connect(server.local_address().clone());
    tokio::spawn(server.serve());

    let (channel, length) = (channel.await?, BYTES as u32);
    let client = BlocksClient::new(channel.clone());
    let mut reply = client.read(ReadRequest { offset: 0, length }).await?;
    let tensor = reply.take_attachment().ok_or("no tensor came")?;
    let tensor = tensor.receive_into_device(to.slice_mut(0..BYTES)?).await?;
    // Kernels can read it from here on.
    if tensor.to_host().await?[..] != numbers {
        return Err("the tensor has changed".into());
    }
    let direct = channel.stats().transport.direct_bytes;
    println!("a tensor of {SIDE} x {SIDE} floats has arrived; {direct} B landed with no copy");
    Ok(())
}

fn main() -> std::process::ExitCode {
    run(send())
}
