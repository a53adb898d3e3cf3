//! The records that wait to be written to a socket.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    mem,
};

use socket2::SockRef;
use tokio::net::TcpStream;

use crate::{
    Error,
    fabric::{Completion, Payload},
};

pub(super) const PREFIX: usize = 4;
/// Records in one write.
const GATHER: usize = 16;

#[derive(Default)]
pub(super) struct Output {
    records: VecDeque<([u8; PREFIX], Content)>,
    /// How much of the first record has been written.
    written: usize,
    sent: Vec<Completion>,
    /// Inline packets that have been written since the last that was signalled.
    unsignalled: usize,
    /// The socket is tried whatever tokio last heard of it.
    pub(super) looks_afresh: bool,
    /// A job is going to write, so nobody else does.
    pub(super) is_deferred: bool,
    /// What that job has failed with.
    pub(super) failure: Option<Error>,
}

enum Content {
    Posted(Payload),
    Inline { copy: Box<[u8]>, signal: bool },
}

impl Content {
    fn bytes(&self) -> &[u8] {
        match self {
            Self::Posted(payload) => payload.bytes(),
            Self::Inline { copy, .. } => copy,
        }
    }
}

fn prefix_of(bytes: &[u8]) -> [u8; PREFIX] {
    (bytes.len() as u32).to_le_bytes()
}

impl Output {
    pub(super) fn is_empty(&self) -> bool {
        self.records.is_empty()
    }

    pub(super) fn has_completions(&self) -> bool {
        !self.sent.is_empty()
    }

    pub(super) fn take_completions(&mut self, into: &mut Vec<Completion>) {
        into.append(&mut self.sent);
    }

    pub(super) fn push(&mut self, payload: Payload) {
        let prefix = prefix_of(payload.bytes());
        self.records.push_back((prefix, Content::Posted(payload)));
    }

    /// It is copied only if it cannot all be written now.
    pub(super) fn write_inline(
        &mut self,
        stream: &TcpStream,
        bytes: &[u8],
        signal: bool,
    ) -> Result<(), Error> {
        let prefix = prefix_of(bytes);
        if self.is_empty() && !self.is_deferred {
            let slices = [IoSlice::new(&prefix), IoSlice::new(bytes)];
            let written = self.try_write(stream, &slices)?.unwrap_or(0);
            if written == PREFIX + bytes.len() {
                self.on_inline_written(signal);
                return Ok(());
            }
            self.written = written;
        }
        let copy = bytes.into();
        self.records
            .push_back((prefix, Content::Inline { copy, signal }));
        Ok(())
    }

    pub(super) fn write(&mut self, stream: &TcpStream) -> Result<(), Error> {
        while !self.is_empty() && !self.is_deferred {
            let mut slices = [IoSlice::new(&[]); 2 * GATHER];
            for (pair, (prefix, content)) in slices.chunks_mut(2).zip(&self.records) {
                pair[0] = IoSlice::new(prefix);
                pair[1] = IoSlice::new(content.bytes());
            }
            let mut unwritten = &mut slices[..2 * self.records.len().min(GATHER)];
            IoSlice::advance_slices(&mut unwritten, self.written);
            let Some(count) = self.try_write(stream, unwritten)? else {
                break;
            };
            self.written += count;
            while let Some((_, content)) = self
                .records
                .pop_front_if(|(_, content)| self.written >= PREFIX + content.bytes().len())
            {
                self.written -= PREFIX + content.bytes().len();
                match content {
                    Content::Posted(payload) => {
                        self.report_inline();
                        self.sent.push(Completion::Sent(payload));
                    }
                    Content::Inline { signal, .. } => self.on_inline_written(signal),
                }
            }
        }
        Ok(())
    }

    /// `None` if the socket is full.
    fn try_write(&self, stream: &TcpStream, slices: &[IoSlice]) -> Result<Option<usize>, Error> {
        let written = match self.looks_afresh {
            true => io::Write::write_vectored(&mut &*SockRef::from(stream), slices),
            false => stream.try_write_vectored(slices),
        };
        match written {
            Ok(count) => Ok(Some(count)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(Error::io("write", &error)),
        }
    }

    fn on_inline_written(&mut self, signal: bool) {
        self.unsignalled += 1;
        if signal {
            self.report_inline();
        }
    }

    fn report_inline(&mut self) {
        if let count @ 1.. = mem::take(&mut self.unsignalled) {
            self.sent.push(Completion::SentInline(count));
        }
    }
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, net::TcpListener};

    use super::*;

    #[tokio::test]
    async fn inline_packets_keep_their_order_past_a_full_socket_and_a_deferral() {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let stream = TcpStream::connect(listener.local_addr().unwrap())
            .await
            .unwrap();
        let (mut peer, _) = listener.accept().await.unwrap();
        stream.writable().await.unwrap();
        let (mut output, mut expected, mut count) = (Output::default(), Vec::new(), 0);
        let mut post = |output: &mut Output, signal| {
            count += 1;
            let packet = [count as u8; 999];
            expected.extend(prefix_of(&packet).iter().chain(&packet));
            output.write_inline(&stream, &packet, signal).unwrap();
        };
        while output.is_empty() {
            post(&mut output, false);
        }
        output.is_deferred = true;
        post(&mut output, true);

        let reader = tokio::spawn(async move {
            let mut all = Vec::new();
            peer.read_to_end(&mut all).await.map(|_| all)
        });
        stream.writable().await.unwrap();
        output.write(&stream).unwrap();
        assert_eq!((output.records.len(), output.has_completions()), (2, false));
        output.is_deferred = false;
        while !output.is_empty() {
            stream.writable().await.unwrap();
            output.write(&stream).unwrap();
        }
        assert!(matches!(output.sent[..], [Completion::SentInline(sent)] if sent == count));
        drop(stream);
        assert!(reader.await.unwrap().unwrap() == expected);
    }
}
