//! Requests from a sequence of JSON values.

use std::{
    cell::Cell,
    io::{self, BufReader, Read},
    thread,
};

use anyhow::{Context, Result, bail};
use encoding_rs_io::DecodeReaderBytesBuilder;
use futures::{
    StreamExt,
    stream::{self, BoxStream},
};
use prost_reflect::{DynamicMessage, MessageDescriptor};
use serde_json::{Deserializer, value::RawValue};
use serde_path_to_error::Track;
use tokio::sync::mpsc;

/// Room for the largest echo payload in base64.
const MAX_VALUE: usize = 64 << 20;

pub(super) type Messages = BoxStream<'static, Result<DynamicMessage>>;

/// Parses all of `text` first, so that nothing is sent if any of it is wrong.
pub(super) fn from_text(text: &str, kind: &MessageDescriptor) -> Result<Messages> {
    let mut messages = Vec::new();
    read(text.as_bytes(), kind, |message| {
        messages.push(Ok(message));
        true
    })?;
    Ok(stream::iter(messages).boxed())
}

/// Yields each message as soon as it has been read.
pub(super) fn from_stdin(kind: MessageDescriptor) -> Result<Messages> {
    let (sender, mut receiver) = mpsc::channel(1);
    let reader = move || {
        let deliver = |message| sender.blocking_send(Ok(message)).is_ok();
        if let Err(error) = read(io::stdin(), &kind, deliver) {
            let _ = sender.blocking_send(Err(error));
        }
    };
    let started = thread::Builder::new().spawn(reader);
    started.context("cannot start reading standard input")?;
    Ok(stream::poll_fn(move |cx| receiver.poll_recv(cx)).boxed())
}

/// Hands each message to `deliver`, until that returns false.
fn read(
    source: impl Read,
    kind: &MessageDescriptor,
    mut deliver: impl FnMut(DynamicMessage) -> bool,
) -> Result<()> {
    // Windows tools write a byte order mark, and often UTF-16.
    let text = DecodeReaderBytesBuilder::new()
        .utf8_passthru(true)
        .strip_bom(true)
        .build(source);
    let left = Cell::new(MAX_VALUE);
    let text = BufReader::new(Rationed { text, left: &left });
    let values = Deserializer::from_reader(text).into_iter::<Box<RawValue>>();
    for (number, value) in (1u64..).zip(values) {
        left.set(MAX_VALUE);
        let value = value.with_context(|| format!("request {number} is not valid JSON"))?;
        let message = parse(value.get(), kind)
            .with_context(|| format!("request {number} is not a valid {}", kind.full_name()))?;
        if !deliver(message) {
            break;
        }
    }
    Ok(())
}

fn parse(json: &str, kind: &MessageDescriptor) -> Result<DynamicMessage> {
    let (mut json, mut track) = (Deserializer::from_str(json), Track::new());
    let tracked = serde_path_to_error::Deserializer::new(&mut json, &mut track);
    let error = match DynamicMessage::deserialize(kind.clone(), tracked) {
        Ok(message) => return Ok(message),
        Err(error) => error,
    };
    // The position counts from the start of this value, not of the input.
    let position = format!(" at line {} column {}", error.line(), error.column());
    let error = error.to_string();
    let (error, path) = (error.trim_end_matches(&position), track.path());
    if path.iter().len() > 0 {
        bail!("in the field {path}: {error}");
    }
    let fields = Vec::from_iter(kind.fields().map(|field| field.json_name().to_owned()));
    bail!("{error}; its fields are [{}]", fields.join(", "))
}

/// Fails once it has given `left` bytes.
struct Rationed<'a, R> {
    text: R,
    left: &'a Cell<usize>,
}

impl<R: Read> Read for Rationed<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = self.text.read(buffer)?;
        let left = self.left.get().checked_sub(len);
        let left = left.ok_or_else(|| io::Error::other("one value may have at most 64 MiB"))?;
        self.left.set(left);
        Ok(len)
    }
}
