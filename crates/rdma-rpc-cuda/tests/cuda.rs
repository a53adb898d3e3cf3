//! Each test runs again in a process of its own, under `scripts/modelled-gpu`.
#![cfg(target_os = "linux")]

use std::{env, io, process::Command, sync::Arc};

use bytes::Bytes;
use libloading::Library;
use rdma_rpc::{
    Request, Response, Server, Status,
    memory::{BufferPool, DeviceArena, DeviceMemory},
    raw,
};
use rdma_rpc_cuda::{CudaMemory, cudarc::driver::CudaContext};
use rdma_transport::testing::{Sim, eventually, pattern};

const PAGE: usize = 4096;
const LEN: usize = 600 * PAGE;

fn is_modelled() -> bool {
    env::var("RDMA_TEST_GPU").as_deref() != Ok("real")
}

fn with_a_gpu(test: impl Future<Output = ()>) {
    if env::var_os("RDMA_TEST_HAS_GPU").is_some() {
        return tokio::runtime::Runtime::new().unwrap().block_on(test);
    }
    let output = Command::new(concat!(
        env!("CARGO_MANIFEST_DIR"),
        "/../../scripts/modelled-gpu"
    ))
    .arg(env::current_exe().unwrap())
    .args(["--exact", std::thread::current().name().unwrap()])
    .env("RDMA_TEST_HAS_GPU", "1")
    .output()
    .unwrap();
    let text = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
    assert!(
        output.status.success() && text.contains(" 1 passed"),
        "{text}"
    );
}

/// One of the model's counts. A real driver has none.
fn count(name: &str) -> Option<i32> {
    // SAFETY: the model has no initialiser, and each of those functions has this type.
    is_modelled().then(|| unsafe {
        let (model, name) = (
            Library::new("libcuda.so.1").unwrap(),
            format!("modelled_{name}"),
        );
        model
            .get::<extern "C" fn() -> i32>(name.as_bytes())
            .unwrap()()
    })
}

async fn assert_all_is_freed() {
    eventually("the driver has everything back", || {
        count("objects").unwrap_or(0) == 0
    })
    .await;
}

fn read(memory: &CudaMemory) -> Vec<u8> {
    let mut bytes = vec![0xEE; memory.size()];
    let all = Vec::from_iter(std::iter::once(0..bytes.len()));
    memory.copy_to_host(&all, &mut bytes).unwrap();
    bytes
}

/// Sends every other page from one GPU's memory to a range of another's, and returns how many sides copied it.
async fn send(from: CudaMemory, to: CudaMemory) -> u64 {
    let (from, to) = (
        DeviceArena::register(from).await.unwrap(),
        DeviceArena::register(to).await.unwrap(),
    );
    let data = pattern(1, LEN / 2);
    let pages = from
        .pages_mut(PAGE, (0..LEN / PAGE).step_by(2).rev())
        .unwrap();
    let pages = pages.copy_from(data.clone()).await.unwrap().freeze();
    let give = tower::service_fn(move |_: Request<Bytes>| {
        std::future::ready(Ok::<_, Status>(
            Response::new(Bytes::new()).with_attachment(pages.clone()),
        ))
    });
    let sim = Sim::new();
    // The simulated card takes the model's dma-bufs, which are files.
    sim.hardware(|it| it.dma_buf = is_modelled().into());
    let server = Server::builder().fallback_service(raw::Unary::new(give));
    let server = server.bind(sim.address()).await.unwrap();
    let (handle, serving) = (server.handle(), tokio::spawn(server.serve()));
    let channel = rdma_rpc::Channel::connect(sim.address()).await.unwrap();

    let client = raw::Client::new(channel.clone());
    let mut reply = client
        .unary("/gpu.Tensors/Get", Request::new(Bytes::new()))
        .await
        .unwrap();
    let target = to.slice_mut(5..5 + data.len()).unwrap();
    drop(
        reply
            .take_attachment()
            .unwrap()
            .receive_into_device(target)
            .await
            .unwrap(),
    );
    let all = to.slice(0..to.len()).unwrap().to_host().await.unwrap();
    let (front, rest) = all.split_at(5);
    assert!(
        rest[..data.len()] == data
            && [front, &rest[data.len()..]]
                .concat()
                .iter()
                .all(|it| *it == 0)
    );
    sim.assert_lawful();
    let copies = channel.stats().copies.device_memory + handle.stats().copies.device_memory;
    handle.shutdown();
    serving.await.unwrap().unwrap();
    copies
}

#[test]
fn pages_move_between_gpus_in_place_or_staged() {
    with_a_gpu(async {
        let cases = match is_modelled() {
            true => &[(0, 0, 0, 1), (0, 1, 1, 1), (1, 0, 1, 2), (1, 1, 2, 2)][..],
            false => &[(0, 0, 2, 0)],
        };
        for &(from, to, copies, flushes) in cases {
            let [from, to] = [from, to].map(|it| CudaMemory::allocate(it, LEN).unwrap());
            assert_eq!(send(from, to).await, copies);
            assert_eq!(count("flushes").unwrap_or(0), flushes);
            assert_all_is_freed().await;
        }
        assert_eq!(
            count("depth").unwrap_or(0),
            0,
            "a context has been left current"
        );
        assert_eq!(BufferPool::global().stats().buffers_in_use, 0);
    });
}

#[test]
fn a_part_of_the_users_own_allocation_is_used_and_given_back() {
    with_a_gpu(async {
        let own = Arc::new(CudaMemory::allocate(0, 2 * LEN).unwrap());
        // SAFETY: the owner keeps those bytes, and nothing else uses them.
        let part = unsafe { CudaMemory::from_raw(own.address() + 512, LEN, own.clone()) };
        let copies = send(CudaMemory::allocate(0, LEN).unwrap(), part.unwrap()).await;
        assert!(copies == 0 || !is_modelled());
        assert!(read(&own)[517..][..LEN / 2] == pattern(1, LEN / 2));
        eventually("the owner is dropped", || Arc::strong_count(&own) == 1).await;
    });
}

#[test]
fn a_slice_of_cudarcs_keeps_its_numbers() {
    with_a_gpu(async {
        let stream = CudaContext::new(0).unwrap().default_stream();
        let memory = CudaMemory::from_slice(stream.clone_htod(&[1.5f32, -2.0]).unwrap()).unwrap();
        assert_eq!(read(&memory), [1.5f32, -2.0].map(f32::to_ne_bytes).concat());
        drop((stream, memory));
        assert_all_is_freed().await;
    });
}

#[test]
fn each_mistake_is_named() {
    with_a_gpu(async {
        let (memory, host) = (CudaMemory::allocate(0, PAGE).unwrap(), [0u8; 64]);
        // SAFETY: each is refused.
        let raw = |address, len| unsafe { CudaMemory::from_raw(address, len, ()) }.map(drop);
        let outcomes: [(io::Result<()>, _); 5] = [
            (CudaMemory::allocate(99, 1).map(drop), "there is no GPU 99"),
            (CudaMemory::allocate(0, 1 << 50).map(drop), "OUT_OF_MEMORY"),
            (raw(host.as_ptr().addr() as u64, 64), "not a GPU's memory"),
            (
                raw(memory.address() + 96, 1 << 40),
                "the allocation ends after",
            ),
            (
                memory.copy_from_host(&host, &[0..8, PAGE - 55..PAGE + 1]),
                "do not fit",
            ),
        ];
        for (outcome, cause) in outcomes {
            let text = outcome.unwrap_err().to_string();
            assert!(text.contains(cause), "{text}");
        }
        drop(memory);
        assert_all_is_freed().await;
    });
}
