//! The server that `list`, `call` and `health` talk to, and what their requests carry.

use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use rdma_rpc::{
    Address, Channel,
    metadata::{self, MetadataMap},
    raw,
};

use crate::{
    options::{self, Link},
    reflection::Reflection,
};

pub(crate) const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Args)]
pub(crate) struct Target {
    /// The server, such as rdma://node1:7471
    #[arg(value_name = "ADDR")]
    address: Address,
    /// A header for every request, those to reflection included. Repeatable
    #[arg(short, long, value_name = "KEY=VALUE", value_parser = header)]
    metadata: Vec<(String, String)>,
    /// The limit for connecting and for each call [default: 30s; none for a method that streams]
    #[arg(long, value_name = "D", value_parser = options::duration)]
    pub(crate) timeout: Option<Duration>,
}

impl Target {
    pub(crate) fn limit(&self) -> Duration {
        self.timeout.unwrap_or(DEFAULT_TIMEOUT)
    }

    pub(crate) fn metadata(&self) -> MetadataMap {
        let mut metadata = MetadataMap::new();
        for (key, value) in &self.metadata {
            metadata.append(key, value.as_str().into());
        }
        metadata
    }

    pub(crate) async fn connect(&self, link: &Link) -> Result<Channel> {
        let (address, timeout) = (&self.address, self.limit());
        let channel = tokio::time::timeout(timeout, link.connect(address)).await;
        let late = || format!("cannot reach {address} within {timeout:?}");
        channel.ok().with_context(late)?
    }

    pub(crate) async fn open(&self, link: &Link) -> Result<Reflection> {
        Ok(Reflection {
            client: raw::Client::new(self.connect(link).await?),
            metadata: self.metadata(),
            timeout: self.limit(),
        })
    }
}

/// `key=value`, or `key: value` as curl has it.
fn header(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once(['=', ':']);
    let (key, value) = pair.ok_or("write it like authorization=t0ken")?;
    let (key, value) = (key.trim().to_ascii_lowercase(), value.trim_start());
    metadata::check_entry(&key, value.as_bytes())?;
    Ok((key, value.into()))
}
