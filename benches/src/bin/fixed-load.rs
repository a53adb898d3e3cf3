//! Makes an exact number of 64 B calls on `mem://` and one thread, for valgrind to count their
//! instructions or allocations: `fixed-load IN_FLIGHT CALLS_EACH`.

use rdma_rpc::Channel;
use rdma_rpc_benches::{EchoService, Error, echo, runtime};

fn main() -> Result<(), Error> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let [in_flight, each] = &arguments[..] else {
        return Err("usage: fixed-load IN_FLIGHT CALLS_EACH".into());
    };
    runtime(1)?.block_on(async {
        let server = EchoService::start(&"mem://fixed-load".parse()?).await?;
        let channel = Channel::connect(&server.address).await?;
        echo(&channel, 64, in_flight.parse()?, each.parse()?).await
    })
}
