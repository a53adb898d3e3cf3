//! A socket that behaves like a queue pair.

use std::{
    collections::VecDeque,
    io::{self, IoSlice},
    net::SocketAddr,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use futures::future::BoxFuture;
use socket2::SockRef;
use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
    runtime::{self, Handle},
};

use super::{DEVICE, PROCEED, REFUSE, read_first_record};
use crate::{
    Error, RejectReason,
    fabric::{Completion, Depths, Endpoint, Event, Payload, SharedCompletions},
    memory::{Device, Slot},
};

const PREFIX: usize = 4;
/// Records in one write.
const GATHER: usize = 16;

pub(super) struct TcpEndpoint {
    pub(super) stream: TcpStream,
    /// The one whose I/O driver watches the stream.
    runtime: runtime::Id,
    peer: SocketAddr,
    local: SocketAddr,
    event: Option<Event>,
    receives: VecDeque<Slot>,
    /// Holds at least one whole record. The unparsed bytes are the first `buffered`.
    input: Vec<u8>,
    buffered: usize,
    output: VecDeque<([u8; PREFIX], Payload)>,
    /// How much of the first record has been written.
    written: usize,
    sent: Vec<Completion>,
    /// Until a read finds nothing, the socket is tried whatever tokio last heard of it.
    looks_afresh: bool,
}

impl TcpEndpoint {
    pub(super) fn new(stream: TcpStream) -> io::Result<Self> {
        stream.set_nodelay(true)?;
        let [peer, local] = super::ends(&stream)?;
        Ok(Self {
            peer,
            local,
            stream,
            runtime: Handle::current().id(),
            event: None,
            receives: VecDeque::new(),
            input: Vec::new(),
            buffered: 0,
            output: VecDeque::new(),
            written: 0,
            sent: Vec::new(),
            looks_afresh: false,
        })
    }

    /// A new socket always has room for this, so it goes past tokio's readiness.
    fn write_first_record(&self, verdict: u8, private_data: &[u8]) -> Result<(), Error> {
        let len = (1 + private_data.len() as u32).to_le_bytes();
        let record = [&len[..], &[verdict], private_data].concat();
        let socket = SockRef::from(&self.stream);
        io::Write::write_all(&mut &*socket, &record).map_err(|error| Error::io("write", &error))
    }

    fn write(&mut self) -> Result<(), Error> {
        while !self.output.is_empty() {
            let mut slices = [IoSlice::new(&[]); 2 * GATHER];
            for (pair, (prefix, payload)) in slices.chunks_mut(2).zip(&self.output) {
                pair[0] = IoSlice::new(prefix);
                pair[1] = IoSlice::new(payload.bytes());
            }
            let mut unwritten = &mut slices[..2 * self.output.len().min(GATHER)];
            IoSlice::advance_slices(&mut unwritten, self.written);
            let written = match self.looks_afresh {
                true => io::Write::write_vectored(&mut &*SockRef::from(&self.stream), unwritten),
                false => self.stream.try_write_vectored(unwritten),
            };
            match written {
                Ok(count) => self.written += count,
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                Err(error) => return Err(Error::io("write", &error)),
            }
            while let Some((_, payload)) = self
                .output
                .pop_front_if(|(_, payload)| self.written >= PREFIX + payload.bytes().len())
            {
                self.written -= PREFIX + payload.bytes().len();
                self.sent.push(Completion::Sent(payload));
            }
        }
        Ok(())
    }

    /// Returns false if there is nothing to read now.
    fn read(&mut self) -> Result<bool, Error> {
        let space = &mut self.input[self.buffered..];
        let read = if self.looks_afresh {
            io::Read::read(&mut &*SockRef::from(&self.stream), space)
        } else {
            // Unlike `try_read`, this takes a short read as the end of the data, which saves a
            // system call. `poll_notified` puts the real waker in place before any sleep.
            let (mut space, cx) = (ReadBuf::new(space), &mut Context::from_waker(Waker::noop()));
            match Pin::new(&mut self.stream).poll_read(cx, &mut space) {
                Poll::Pending => return Ok(false),
                Poll::Ready(outcome) => outcome.map(|()| space.filled().len()),
            }
        };
        match read {
            Ok(0) => Err(Error::disconnected()),
            Ok(count) => {
                self.buffered += count;
                Ok(true)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                self.write()?;
                self.looks_afresh = false;
                Ok(false)
            }
            Err(error) => Err(Error::io("read", &error)),
        }
    }

    /// Moves each whole record into a posted receive.
    fn parse(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let mut rest = &self.input[..self.buffered];
        while let Some((prefix, body)) = rest.split_first_chunk() {
            let len = u32::from_le_bytes(*prefix) as usize;
            let Some(room) = self.receives.front().map(|slot| slot.buffer.len()) else {
                return Err(Error::protocol("it sent without a credit"));
            };
            if len > room {
                let what = format_args!("a packet of {len} B for slots of {room} B");
                return Err(Error::protocol(what));
            }
            let Some((record, after)) = body.split_at_checked(len) else {
                break;
            };
            completions.extend(self.receives.pop_front().map(|mut slot| {
                slot.buffer[..len].copy_from_slice(record);
                Completion::Received { slot, len }
            }));
            rest = after;
        }
        let left = rest.len();
        self.input
            .copy_within(self.buffered - left..self.buffered, 0);
        self.buffered = left;
        Ok(())
    }
}

impl Endpoint for TcpEndpoint {
    fn device(&self) -> &Arc<Device> {
        &DEVICE
    }

    fn peer_addr(&self) -> SocketAddr {
        self.peer
    }

    fn local_addr(&self) -> SocketAddr {
        self.local
    }

    fn join_runtime(&mut self) -> Result<(), Error> {
        let here = Handle::current().id();
        if std::mem::replace(&mut self.runtime, here) != here {
            let copy = SockRef::from(&self.stream).try_clone();
            let moved = copy.and_then(|copy| TcpStream::from_std(copy.into()));
            self.stream = moved.map_err(|error| Error::io("accept", &error))?;
        }
        Ok(())
    }

    fn create_queue_pair(
        &mut self,
        _: Depths,
        _: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error> {
        Ok(0)
    }

    fn connect(
        mut self: Box<Self>,
        private_data: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>> {
        Box::pin(async move {
            self.write_first_record(PROCEED, &private_data)?;
            self.event = Some(match read_first_record(&mut self.stream).await? {
                (PROCEED, private_data) => Event::Established { private_data },
                (_, private_data) => Event::Rejected {
                    private_data,
                    error: Error::rejected(RejectReason::Unspecified),
                },
            });
            Ok(self as Box<dyn Endpoint>)
        })
    }

    fn accept(&mut self, private_data: &[u8]) -> Result<(), Error> {
        self.event = Some(Event::Established {
            private_data: Vec::new(),
        });
        self.write_first_record(PROCEED, private_data)
    }

    fn reject(self: Box<Self>, private_data: &[u8]) {
        let _ = self.write_first_record(REFUSE, private_data);
    }

    fn notify_established(&mut self) {}

    /// The handshake gives the only event; `reap` finds the end of the connection.
    fn poll_event(&mut self, _: &mut Context<'_>) -> Poll<Event> {
        self.event.take().map_or(Poll::Pending, Poll::Ready)
    }

    fn post_receives(&mut self, slots: &mut Vec<Slot>) -> Result<(), Error> {
        if let (true, Some(slot)) = (self.input.is_empty(), slots.first()) {
            self.input = vec![0; 2 * (PREFIX + slot.buffer.len())];
        }
        self.receives.extend(slots.drain(..));
        Ok(())
    }

    fn post_sends(&mut self, payloads: &mut Vec<Payload>, _signal: bool) -> Result<(), Error> {
        let record = |payload: Payload| ((payload.bytes().len() as u32).to_le_bytes(), payload);
        self.output.extend(payloads.drain(..).map(record));
        self.write()
    }

    fn post_inline(&mut self, _: &[u8], _signal: bool) -> Result<(), Error> {
        unreachable!("no packet is as small as this fabric's inline limit of zero")
    }

    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let before = completions.len();
        while (completions.len() == before || self.looks_afresh) && self.read()? {
            self.parse(completions)?;
        }
        self.write()?;
        completions.append(&mut self.sent);
        Ok(())
    }

    fn look_afresh(&mut self) {
        self.looks_afresh = true;
    }

    fn arm(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let writable = !self.output.is_empty() && self.stream.poll_write_ready(cx).is_ready();
        match writable || self.stream.poll_read_ready(cx).is_ready() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }
}
