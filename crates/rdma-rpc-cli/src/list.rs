//! `rdma-rpc list`

use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use prost_reflect::MethodDescriptor;

use crate::{options::Link, output, target::Target};

#[derive(Args)]
pub(crate) struct List {
    #[command(flatten)]
    target: Target,
}

impl List {
    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let server = self.target.open(link).await?;
        for name in server.services().await? {
            let lines = match server.service(&name).await? {
                Some(service) if service.methods().len() > 0 => {
                    service.methods().map(signature).collect()
                }
                _ => vec![format!("{name} (no methods are described)")],
            };
            for line in lines {
                output::line(output::escaped(&line))?;
            }
        }
        Ok(ExitCode::SUCCESS)
    }
}

fn signature(method: MethodDescriptor) -> String {
    let stream = |streams| if streams { "stream " } else { "" };
    format!(
        "{}/{} ({}{}) returns ({}{})",
        method.parent_service().full_name(),
        method.name(),
        stream(method.is_client_streaming()),
        method.input().full_name(),
        stream(method.is_server_streaming()),
        method.output().full_name(),
    )
}
