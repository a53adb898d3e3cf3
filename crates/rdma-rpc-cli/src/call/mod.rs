//! `rdma-rpc call`

mod input;
mod replies;

use std::{
    io::{self, IsTerminal},
    process::ExitCode,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use clap::Args;
use futures::{StreamExt, TryStreamExt, stream};
use prost_reflect::{DynamicMessage, MethodDescriptor};
use rdma_rpc::{
    Body, Method, Request, Status,
    body::{Part, Payload},
};

use self::input::Messages;
use crate::{
    options::Link,
    reflection::Reflection,
    target::{DEFAULT_TIMEOUT, Target},
};

#[derive(Args)]
pub(crate) struct Call {
    #[command(flatten)]
    target: Target,
    /// The method, as `rdma-rpc list` shows it
    #[arg(value_name = "pkg.Service/Method")]
    method: String,
    /// The request, or a sequence of them for a client stream; - reads standard input
    ///
    /// If left out, standard input is read unless it is a terminal. No value at all is an empty
    /// request, or an empty stream.
    #[arg(value_name = "JSON")]
    json: Option<String>,
}

impl Call {
    pub(crate) async fn run(self, link: &Link) -> Result<ExitCode> {
        let server = self.target.open(link).await?;
        let method = find(&server, &self.method).await?;
        let service = method.parent_service();
        let mut path = Method::new(format!("/{}/{}", service.full_name(), method.name()));
        if method.is_server_streaming() {
            path = path.server_streaming();
        }
        let mut request = Request::new(self.body(&method).await?).with_method(path);
        *request.metadata_mut() = server.metadata.clone();
        let streams = method.is_client_streaming() || method.is_server_streaming();
        let default = (!streams).then_some(DEFAULT_TIMEOUT);
        if let Some(timeout) = self.target.timeout.or(default) {
            request.set_timeout(timeout);
        }
        let response = server.client.call(request).await;
        replies::show(response, method.output(), &server).await?;
        Ok(ExitCode::SUCCESS)
    }

    async fn body(&self, method: &MethodDescriptor) -> Result<Body> {
        let kind = method.input();
        let (messages, timeout): (Messages, _) = match self.json.as_deref() {
            Some("-") => (input::from_stdin(kind.clone())?, Duration::MAX),
            Some(text) => (input::from_text(text, &kind)?, Duration::MAX),
            None if io::stdin().is_terminal() => (stream::empty().boxed(), Duration::MAX),
            // Nobody asked for this read, and the pipe may be one that never closes.
            None => (input::from_stdin(kind.clone())?, self.target.limit()),
        };
        if method.is_client_streaming() {
            let parts = messages
                .map_ok(|message| Part::Message(Payload::from_message(message), None))
                .map_err(|error| Status::invalid_argument(format!("{error:#}")));
            return Ok(Body::from_stream(parts));
        }
        let read = tokio::time::timeout(timeout, messages.take(2).try_collect::<Vec<_>>());
        let Ok(messages) = read.await else {
            bail!("standard input did not end within {timeout:?}; for an empty request, pass {{}}")
        };
        let (mut messages, name) = (messages?, method.name());
        ensure!(
            messages.len() < 2,
            "{name} takes one request, but there are several JSON values"
        );
        let message = messages.pop().unwrap_or_else(|| DynamicMessage::new(kind));
        Ok(Body::from_message(message))
    }
}

/// Takes `pkg.Service/Method`, also with a leading slash or with a dot for the slash.
async fn find(server: &Reflection, path: &str) -> Result<MethodDescriptor> {
    let path = path.trim_start_matches('/');
    let known = server.services().await?;
    let (name, method) = match known.iter().any(|name| name == path) {
        true => (path, ""),
        false => (path.split_once('/').or(path.rsplit_once('.'))).unwrap_or((path, "")),
    };
    let Some(service) = server.service(name).await? else {
        ensure!(
            !known.iter().any(|known| known == name),
            "the server has no descriptors for {name}, so it cannot be called with JSON"
        );
        let known = known.join(", ");
        bail!("the server describes no service {name:?}; it has {known}");
    };
    let found = service.methods().find(|known| known.name() == method);
    found.with_context(|| {
        let known = Vec::from_iter(service.methods().map(|it| format!("{name}/{}", it.name())));
        let known = known.join(", ");
        format!("{name} has no method {method:?}; it has {known}")
    })
}
