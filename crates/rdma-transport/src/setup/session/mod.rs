//! What both sides do, after the greetings, to begin a session or to join a link to one.

mod client;
mod server;

use std::time::Duration;

use super::exchange;
use crate::{
    Config, Error,
    config::{DEFAULT_SLOT_SIZE, SLOT_SIZES},
    link::Link,
    session::{
        Entry, Session,
        resumable::Resumable,
        stream::{MIN_LOG, Stream},
    },
    wire::{
        packet::{FRAME_HEADER, HEADER, kind},
        session::{SessionFrame, Terms},
    },
};

async fn say(link: &mut Link, frame: SessionFrame) -> Result<(), Error> {
    let mut space = [0; SessionFrame::LONGEST];
    let (kind, len) = frame.encode(&mut space);
    exchange::send(link, kind, &space[..len]).await
}

async fn hear(link: &mut Link) -> Result<SessionFrame, Error> {
    let (kind, content) = exchange::receive(link, |kind| kind < kind::FIRST_OPTIONAL).await?;
    SessionFrame::decode(kind, &content)
}

/// The largest frame that this link, and any later one with these settings, can carry.
fn largest_frame(link: &Link, config: &Config) -> usize {
    let slot_size = config.slot_size.unwrap_or(DEFAULT_SLOT_SIZE);
    link.max_frame_size().min(slot_size - HEADER - FRAME_HEADER)
}

fn agree_on_frames(theirs: Terms, link: &Link, config: &Config) -> Result<usize, Error> {
    match theirs.max_frame {
        size if size + HEADER + FRAME_HEADER < *SLOT_SIZES.start() => Err(Error::protocol(
            format_args!("it wants a session with frames of {size} B"),
        )),
        size => Ok(size.min(largest_frame(link, config))),
    }
}

/// Makes `link` the first of `session`.
fn begin(
    link: &mut Link,
    session: Session,
    max_frame: usize,
    keep: Duration,
    entry: Option<Entry>,
    config: &Config,
) {
    // Twice what the credits let be in flight, so that acknowledgements do not set the pace.
    let stream = Stream::new(MIN_LOG.max(2 * config.slots * max_frame));
    let resumable = Resumable::new(session, stream, keep, entry, link.counters(), link.span());
    link.begin_session(resumable, max_frame);
}
