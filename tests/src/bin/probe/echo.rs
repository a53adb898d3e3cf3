//! `probe echo`: a few calls of one size at once, with default settings.

use futures::future::try_join_all;
use rdma_rpc_tests::Client;

use crate::{
    Options, Outcome,
    calls::{Call, Shape},
    report,
};

pub(crate) async fn run(mut options: Options) -> Outcome {
    let address = options.address()?;
    let (size, at_once) = (options.required("--size")?, options.required("--at-once")?);
    options.finish()?;

    let client = Client::connect(address).await?;
    let mut ok = 0;
    for shape in [Shape::Unary, Shape::Attachment] {
        let calls = (ok + 1..).map(|id| Call::patient(shape, id as u64, size).make(&client));
        ok += try_join_all(calls.take(at_once)).await?.len();
    }
    report::print([("ok", ok)]);
    Ok(())
}
