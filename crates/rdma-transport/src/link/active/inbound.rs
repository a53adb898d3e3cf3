//! What a packet that has arrived means for its link.

use std::time::Duration;

use tokio::time::Instant;

use crate::{
    Error, ErrorKind,
    link::confirmation::Confirmation,
    packet::{recv::Inbox, ring::Ring, send::Outbox},
    reactor::ReactorHandle,
    wire::packet::{self, Header},
};

/// The shortest keepalive tick gives 400, and a shrinking ring up to 500 more.
const MAX_PINGS_PER_SECOND: u32 = 1000;

/// Apart from the queue pair, so that a packet can be read where that holds it.
pub(crate) struct Inbound {
    pub(super) ring: Ring,
    pub(super) confirmation: Confirmation,
    /// Since the keepalive last asked.
    pub(super) heard: bool,
    /// The peer has ended the connection on purpose.
    pub(crate) heard_close: bool,
    pings: (Instant, u32),
}

impl Inbound {
    pub(super) fn new(ring: Ring) -> Self {
        Self {
            ring,
            confirmation: Confirmation::default(),
            heard: false,
            heard_close: false,
            pings: (Instant::now(), 0),
        }
    }

    /// What one receive has brought.
    #[inline(always)]
    pub(super) fn on_received(
        &mut self,
        bytes: &[u8],
        outbox: &mut Outbox,
        reactor: &ReactorHandle,
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        match outbox.tls {
            None => self.on_packet(bytes, outbox, reactor, inbox),
            Some(_) => self.on_record(bytes, outbox, reactor, inbox),
        }
    }

    #[inline(never)]
    fn on_record(
        &mut self,
        record: &[u8],
        outbox: &mut Outbox,
        reactor: &ReactorHandle,
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        let mut tls = outbox.tls.take();
        let read = |packet: &[u8]| self.on_packet(packet, outbox, reactor, inbox);
        let outcome = tls.as_mut().map_or(Ok(()), |tls| tls.decrypt(record, read));
        outbox.tls = tls;
        outcome
    }

    #[inline(always)]
    fn on_packet(
        &mut self,
        packet: &[u8],
        outbox: &mut Outbox,
        reactor: &ReactorHandle,
        inbox: &mut Inbox,
    ) -> Result<(), Error> {
        let (header, frames) = Header::decode(packet)?;
        outbox.credits.on_packet(header.credits)?;
        self.heard = true;
        self.confirmation.on_packet();
        let is_control = header.flags & !packet::SHORT != 0;
        if is_control {
            self.on_flags(header.flags, frames, outbox)?;
        }
        if frames.is_empty() {
            outbox.credits.release();
        } else {
            outbox.counters.copied_bytes.add(frames.len());
            inbox.push(frames, &mut outbox.credits);
            let is_short = header.flags & packet::SHORT != 0;
            self.ring.on_frames(is_short, &mut outbox.credits, reactor);
        }
        if !is_control && (!frames.is_empty() || outbox.blocked) {
            reactor.on_received();
        }
        Ok(())
    }

    #[cold]
    fn on_flags(&mut self, flags: u16, content: &[u8], outbox: &mut Outbox) -> Result<(), Error> {
        if flags & packet::CLOSE != 0 {
            self.heard_close = true;
            let text = "the peer closed the connection";
            let reason = String::from_utf8_lossy(&content[..content.len().min(512)]);
            return Err(match reason.is_empty() {
                true => Error::new(ErrorKind::Closed, text),
                false => Error::new(
                    ErrorKind::Disconnected,
                    format!("{text}, saying {reason:?}"),
                ),
            });
        }
        if flags & packet::PING != 0 {
            let (since, count) = &mut self.pings;
            if since.elapsed() >= Duration::from_secs(1) {
                (*since, *count) = (Instant::now(), 0);
            }
            *count += 1;
            if *count > MAX_PINGS_PER_SECOND {
                return Err(Error::protocol("a flood of pings"));
            }
            outbox.urgent.get_or_insert(0);
        }
        Ok(())
    }
}
