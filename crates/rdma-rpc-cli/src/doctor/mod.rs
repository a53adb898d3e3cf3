//! `rdma-rpc doctor`

#[cfg(has_verbs)]
mod checks;
#[cfg(has_verbs)]
mod system;

use std::{fmt::Display, process::ExitCode};

use anyhow::Result;

use crate::{options::Link, output};

pub(crate) async fn run(link: &Link) -> Result<ExitCode> {
    let works = examine(link).await?;
    output::line(match works {
        true => "rdma:// works on this host",
        false => "rdma:// cannot work here; tcp:// needs none of this",
    })?;
    Ok(ExitCode::from(u8::from(!works)))
}

#[cfg(has_verbs)]
use checks::examine;

#[cfg(not(has_verbs))]
async fn examine(_: &Link) -> Result<bool> {
    fault(
        "this build has no RDMA support",
        "build it on Linux with the default feature `dlopen`",
    )?;
    Ok(false)
}

#[cfg(has_verbs)]
fn fine(finding: impl Display) -> Result<()> {
    output::line(format_args!("ok     {finding}"))
}

fn fault(finding: impl Display, remedy: impl Display) -> Result<()> {
    output::line(format_args!("FAULT  {finding}\n       remedy: {remedy}"))
}
