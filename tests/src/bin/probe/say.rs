//! `probe say`: calls whose content can be looked for in a capture.

use bytes::Bytes;
use rdma_rpc::{Channel, Request};
use rdma_rpc_tests::{Client, pb::Order};

use crate::{Options, Outcome, report};

pub(crate) async fn run(mut options: Options) -> Outcome {
    let builder = Channel::builder(options.address()?);
    let client = Client::new(options.secure_channel(builder)?.lazy());
    let texts: [String; 2] = [
        options.required("--message")?,
        options.required("--attachment")?,
    ];
    options.finish()?;

    // The first fits a packet, and the second goes on the second queue pair if there is one.
    let repeats = [1, 10_000];
    for times in repeats {
        let [data, bulk] = texts.each_ref().map(|text| Bytes::from(text.repeat(times)));
        let order = Order {
            data,
            ..Order::default()
        };
        let mut reply = client
            .run(Request::new(order.clone()).with_attachment(bulk.clone()))
            .await?;
        let attachment = reply.take_attachment().ok_or("no attachment came")?;
        if attachment.receive().await?[..] != bulk || *reply.get_ref() != order {
            return Err("the reply differs from the request".into());
        }
    }
    report::print([("ok", repeats.len())]);
    Ok(())
}
