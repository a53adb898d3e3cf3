//! `rdma-rpc health`

use std::process::ExitCode;

use anyhow::{Result, anyhow};
use clap::Args;
use rdma_rpc::{
    Code,
    health::pb::{
        HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient,
    },
};

use crate::{options::Link, output, target::Target};

#[derive(Args)]
pub(crate) struct Health {
    #[command(flatten)]
    target: Target,
    /// The service's full name, such as store.v1.Store [default: the whole server]
    #[arg(value_name = "SERVICE")]
    service: Option<String>,
}

impl Health {
    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let client = HealthClient::new(self.target.connect(link).await?);
        let service = self.service.unwrap_or_default();
        let mut request = rdma_rpc::Request::new(HealthCheckRequest { service });
        request.set_timeout(self.target.limit());
        *request.metadata_mut() = self.target.metadata();
        let status = match client.check(request).await {
            Ok(reply) => reply.into_inner().status(),
            Err(status) if status.code() == Code::NotFound => ServingStatus::ServiceUnknown,
            Err(status) => return Err(anyhow!(status).context("the health check failed")),
        };
        output::line(status.as_str_name())?;
        Ok(ExitCode::from(u8::from(status != ServingStatus::Serving)))
    }
}
