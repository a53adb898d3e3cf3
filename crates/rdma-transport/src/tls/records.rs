//! Packets as TLS records.
//!
//! TLS protects the order of records, but not how they are grouped into SENDs. So each packet is
//! exactly one record's plaintext. If two could be joined, the second's header would read as a frame's.
//!
//! The two sides finish their handshake at different moments, while credits and pings go on. So a
//! side may send bare headers in the clear until its first record, and a server sends no record
//! before it has had one.

use std::io::{BufRead, Write};

use rustls::Connection;

use super::{Chain, chain_of, sides::process};
use crate::{
    Error, ErrorKind,
    wire::packet::{HEADER, TLS_EXPANSION},
};

pub(crate) struct Records {
    connection: Connection,
    has_received: bool,
    /// Nothing that follows a bad record counts.
    failure: Option<Error>,
    /// The record of a packet that goes inline.
    inline: Vec<u8>,
}

impl Records {
    pub(crate) fn new(connection: Connection) -> Self {
        Self {
            connection,
            has_received: false,
            failure: None,
            inline: Vec::new(),
        }
    }

    pub(crate) fn peer_chain(&self) -> Chain {
        chain_of(&self.connection)
    }

    #[inline(never)]
    pub(crate) fn encrypt(&mut self, packet: &[u8]) -> Result<&[u8], Error> {
        let mut space = std::mem::take(&mut self.inline);
        space.resize(packet.len() + TLS_EXPANSION, 0);
        space[..packet.len()].copy_from_slice(packet);
        let len = self.encrypt_in_place(&mut space, packet.len())?;
        self.inline = space;
        Ok(&self.inline[..len])
    }

    /// Replaces the packet in the first `len` bytes of `slot` by its record, and returns that length.
    #[inline(never)]
    pub(crate) fn encrypt_in_place(&mut self, slot: &mut [u8], len: usize) -> Result<usize, Error> {
        if !self.has_received && matches!(self.connection, Connection::Server(_)) {
            return Ok(len);
        }
        let failed = |why: &dyn std::fmt::Display| {
            Error::new(ErrorKind::Tls, format!("cannot encrypt a packet: {why}"))
        };
        let written = self.connection.writer().write_all(&slot[..len]);
        written.map_err(|error| failed(&error))?;
        let mut space = &mut slot[..len + TLS_EXPANSION];
        match self.connection.write_tls(&mut space) {
            Ok(len) if !self.connection.wants_write() => Ok(len),
            _ => Err(failed(&"its records do not fit a slot")),
        }
    }

    /// Gives the packet in `record` to `read`.
    pub(crate) fn decrypt(
        &mut self,
        record: &[u8],
        read: impl FnOnce(&[u8]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if let Some(failure) = &self.failure {
            return Err(failure.clone());
        } else if record.len() == HEADER && !self.has_received {
            return read(record);
        }
        self.has_received = true;
        let why = match process(&mut self.connection, record) {
            Ok(len) => {
                let mut reader = self.connection.reader();
                // This gives one record's plaintext at a time.
                if let Some(packet) = reader
                    .fill_buf()
                    .ok()
                    .filter(|it| it.len() == len && are_whole(record))
                {
                    let outcome = read(packet);
                    reader.consume(len);
                    return outcome;
                }
                "it is not one whole record".into()
            }
            Err(error) => error.to_string(),
        };
        let text = format!(
            "a packet is not authentic, so one was altered, repeated or lost on the way: {why}"
        );
        Err(self
            .failure
            .insert(Error::new(ErrorKind::Tls, text))
            .clone())
    }
}

/// Whether `bytes` are whole records, with the type and version that TLS 1.3 gives to all that are
/// encrypted. rustls does not look at those.
fn are_whole(mut bytes: &[u8]) -> bool {
    while let [23, 3, 3, high, low, rest @ ..] = bytes
        && let Some(next) = rest.get(u16::from_be_bytes([*high, *low]).into()..)
    {
        bytes = next;
    }
    bytes.is_empty()
}
