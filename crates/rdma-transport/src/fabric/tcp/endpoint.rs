//! A socket that behaves like a queue pair.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    sync::{Arc, Mutex, MutexGuard},
    task::{Context, Poll},
};

use futures::future::BoxFuture;
use socket2::SockRef;
use tokio::{
    io::Interest,
    net::TcpStream,
    runtime::{self, Handle},
};

use super::{
    DEVICE, PROCEED, REFUSE,
    output::{Output, PREFIX},
    read_first_record,
};
use crate::{
    Error, RejectReason,
    fabric::{Completion, Depths, Endpoint, Event, Payload, SharedCompletions},
    memory::{Device, Slot},
    sync::lock,
};

/// A packet of up to this size is written from where it is, with no slot.
const INLINE: usize = 1024;

pub(super) struct TcpEndpoint {
    /// Shared, like the output, only with a [deferred write](Endpoint::defer_posts).
    stream: Arc<TcpStream>,
    /// The one whose I/O driver watches the stream.
    runtime: runtime::Id,
    peer: SocketAddr,
    local: SocketAddr,
    event: Option<Event>,
    receives: VecDeque<Slot>,
    /// Holds at least one whole record. The unparsed bytes are the first `buffered`.
    input: Vec<u8>,
    buffered: usize,
    output: Arc<Mutex<Output>>,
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
            stream: Arc::new(stream),
            runtime: Handle::current().id(),
            event: None,
            receives: VecDeque::new(),
            input: Vec::new(),
            buffered: 0,
            output: Arc::default(),
            looks_afresh: false,
        })
    }

    /// For the handshake.
    pub(super) fn unshared_stream(&mut self) -> &mut TcpStream {
        Arc::get_mut(&mut self.stream).expect("nothing has been posted yet")
    }

    /// A new socket always has room for this, so it goes past tokio's readiness.
    fn write_first_record(&self, verdict: u8, private_data: &[u8]) -> Result<(), Error> {
        let len = (1 + private_data.len() as u32).to_le_bytes();
        let record = [&len[..], &[verdict], private_data].concat();
        let socket = SockRef::from(&*self.stream);
        io::Write::write_all(&mut &*socket, &record).map_err(|error| Error::io("write", &error))
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        let mut output = lock(&self.output);
        output.looks_afresh = self.looks_afresh;
        output
    }

    /// Returns false if there is nothing to read now.
    fn read(&mut self) -> Result<bool, Error> {
        let space = &mut self.input[self.buffered..];
        let (room, socket) = (space.len(), SockRef::from(&*self.stream));
        let mut read = || io::Read::read(&mut &*socket, space);
        let read = if self.looks_afresh {
            read()
        } else {
            // A short read is taken as the end of the data, which saves a system call.
            let mut short = None;
            let read = self.stream.try_io(Interest::READABLE, || match read()? {
                count @ 1.. if count < room => {
                    short = Some(count);
                    Err(io::ErrorKind::WouldBlock.into())
                }
                count => Ok(count),
            });
            short.map_or(read, Ok)
        };
        match read {
            Ok(0) => Err(Error::disconnected()),
            Ok(count) => {
                self.buffered += count;
                Ok(true)
            }
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                if self.looks_afresh {
                    self.output().write(&self.stream)?;
                    self.looks_afresh = false;
                }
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
            let copy = SockRef::from(&*self.stream).try_clone();
            let moved = copy.and_then(|copy| TcpStream::from_std(copy.into()));
            self.stream = Arc::new(moved.map_err(|error| Error::io("accept", &error))?);
        }
        Ok(())
    }

    fn create_queue_pair(
        &mut self,
        _: Depths,
        _: Option<&dyn SharedCompletions>,
    ) -> Result<usize, Error> {
        Ok(INLINE)
    }

    fn connect(
        mut self: Box<Self>,
        private_data: Vec<u8>,
    ) -> BoxFuture<'static, Result<Box<dyn Endpoint>, Error>> {
        Box::pin(async move {
            self.write_first_record(PROCEED, &private_data)?;
            self.event = Some(match read_first_record(self.unshared_stream()).await? {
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
        let mut output = self.output();
        payloads.drain(..).for_each(|it| output.push(it));
        output.write(&self.stream)
    }

    fn post_inline(&mut self, bytes: &[u8], signal: bool) -> Result<(), Error> {
        self.output().write_inline(&self.stream, bytes, signal)
    }

    fn posts_unattended(&self) -> bool {
        true
    }

    fn needs_turn(&self) -> bool {
        let output = self.output();
        !output.is_empty() || output.has_completions()
    }

    fn defer_posts(&mut self) -> Option<Box<dyn FnOnce() + Send>> {
        if self.looks_afresh || std::mem::replace(&mut self.output().is_deferred, true) {
            return None;
        }
        let (stream, output) = (self.stream.clone(), self.output.clone());
        Some(Box::new(move || {
            let mut output = lock(&output);
            output.is_deferred = false;
            output.failure = output.write(&stream).err();
        }))
    }

    /// A link that is detached gets no turn after a deferred write, and so does not wait for it.
    fn route_to(&mut self, _: Option<u32>) {
        self.output().is_deferred = false;
    }

    fn reap(&mut self, completions: &mut Vec<Completion>) -> Result<(), Error> {
        let before = completions.len();
        while (completions.len() == before || self.looks_afresh) && self.read()? {
            self.parse(completions)?;
        }
        let mut output = self.output();
        output.failure.take().map_or(Ok(()), Err)?;
        output.write(&self.stream)?;
        output.take_completions(completions);
        Ok(())
    }

    fn look_afresh(&mut self) {
        self.looks_afresh = true;
    }

    fn arm(&mut self) -> Result<(), Error> {
        Ok(())
    }

    fn poll_notified(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        let output = self.output();
        let has_to_write = !(output.is_empty() || output.is_deferred);
        let writable = has_to_write && self.stream.poll_write_ready(cx).is_ready();
        match writable || self.stream.poll_read_ready(cx).is_ready() {
            true => Poll::Ready(Ok(())),
            false => Poll::Pending,
        }
    }
}
