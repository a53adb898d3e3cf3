//! Printing a call's replies as JSON.

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures::TryStreamExt;
use prost_reflect::{DynamicMessage, MessageDescriptor, ReflectMessage, Value, prost_types::Any};
use rdma_rpc::{Attachment, Body, Response, Status, body::Part};

use crate::{output, reflection::Reflection};

/// An `Any` is decoded and copied afresh, so prost's own limit on nesting does not hold across it.
const MAX_NESTED_ANYS: usize = 8;
/// How many types the server is asked for, for the `Any`s of one call.
const MAX_LOOKUPS: usize = 64;

/// Prints each reply as a line.
pub(super) async fn show(
    response: Result<Response<Body>, Status>,
    kind: MessageDescriptor,
    server: &Reflection,
) -> Result<()> {
    let failed = |status| anyhow!(output::verdict(&status));
    let mut response = response.map_err(failed)?;
    tracing::info!(headers = ?response.metadata(), "response");
    refuse(response.take_attachment());
    let mut trailers = response.trailers().clone();
    let mut body = response.into_inner();
    let mut translator = Translator {
        kind,
        server,
        lookups: 0,
    };
    while let Some(part) = body.try_next().await.map_err(failed)? {
        match part {
            Part::Message(payload, attachment) => {
                refuse(attachment);
                let json = translator.json(payload.into_bytes()).await;
                let json = json.context("the call ran, but a reply cannot be shown")?;
                output::line(output::escaped(&json))?;
            }
            Part::Trailers(more) => trailers.merge(more),
            _ => {}
        }
    }
    tracing::info!(?trailers, "end of the response");
    Ok(())
}

fn refuse(attachment: Option<Attachment>) {
    if let Some(len) = attachment.map(|attachment| attachment.len()) {
        output::note(format_args!("left out a reply's attachment of {len} B"));
    }
}

struct Translator<'a> {
    kind: MessageDescriptor,
    server: &'a Reflection,
    lookups: usize,
}

impl Translator<'_> {
    async fn json(&mut self, encoded: Bytes) -> Result<String> {
        loop {
            let reply = decode(self.kind.clone(), encoded.clone())?;
            let Some(name) = unknown_type(&reply, 0)? else {
                return Ok(serde_json::to_string(&reply)?);
            };
            self.lookups += 1;
            ensure!(
                self.lookups <= MAX_LOOKUPS,
                "its Any fields have over {MAX_LOOKUPS} types that the service does not import"
            );
            let mut pool = self.kind.parent_pool().clone();
            self.server.learn(&name, &mut pool).await?;
            self.kind = pool
                .get_message_by_name(&name)
                .and(pool.get_message_by_name(self.kind.full_name()))
                .with_context(|| format!("the server has no descriptors for {name:?}"))?;
        }
    }
}

fn decode(kind: MessageDescriptor, encoded: Bytes) -> Result<DynamicMessage> {
    DynamicMessage::decode(kind.clone(), encoded)
        .with_context(|| format!("it is not a valid {}", kind.full_name()))
}

/// The first type that an `Any` in `message` has and its descriptors lack.
fn unknown_type(message: &DynamicMessage, anys_above: usize) -> Result<Option<String>> {
    let kind = message.descriptor();
    if kind.full_name() == "google.protobuf.Any" {
        ensure!(
            anys_above < MAX_NESTED_ANYS,
            "it nests more than {MAX_NESTED_ANYS} Any values"
        );
        let Any { type_url, value } = message.transcode_to()?;
        let name = type_url.rsplit('/').next().unwrap_or_default();
        return match kind.parent_pool().get_message_by_name(name) {
            Some(inner) => unknown_type(&decode(inner, value.into())?, anys_above + 1),
            None => Ok(Some(name.to_owned())),
        };
    }
    let mut values = Vec::from_iter(message.fields().map(|(_, value)| value));
    values.extend(message.extensions().map(|(_, value)| value));
    while let Some(value) = values.pop() {
        match value {
            Value::List(items) => values.extend(items),
            Value::Map(entries) => values.extend(entries.values()),
            Value::Message(inner) if let Some(name) = unknown_type(inner, anys_above)? => {
                return Ok(Some(name));
            }
            _ => {}
        }
    }
    Ok(None)
}
