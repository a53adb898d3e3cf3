//! What a link does with transfers, without a device. Its frames go among the protocol's, as real ones do.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use futures::FutureExt;
use rdma_transport::link::{Accept, CopyReason, SendOutcome};

use crate::{
    Error, ErrorKind,
    memory::{Source, Target},
    proto::{Protocol, TransferCommand},
    wire::fuzzing::offer,
};

/// The kinds of its frames, each of which goes on with an id.
pub(in crate::proto) const ASK: u8 = 0xf0;
const BYTES: u8 = 0xf1;
const DONE: u8 = 0xf2;
const DECLINE: u8 = 0xf3;
const WITHDRAW: u8 = 0xf4;

#[derive(Default)]
pub(in crate::proto) struct Link {
    /// Transfers have to be copied.
    pub(in crate::proto) has_no_lane: bool,
    /// Nothing becomes prepared meanwhile.
    pub(in crate::proto) is_registering: bool,
    preparing: Vec<u32>,
    /// Each with whether it has been withdrawn.
    sources: BTreeMap<u32, (Source, bool)>,
    targets: BTreeMap<u32, Target>,
    /// The tags of the peer's early receives that it has been told of.
    pub(in crate::proto) tags: Vec<u32>,
}

fn frame(kind: u8, id: u32, rest: &[u8]) -> Bytes {
    [&[kind], &id.to_le_bytes()[..], rest].concat().into()
}

/// What a real link would end the connection for.
fn misuse(text: &str) -> Error {
    Error::new(ErrorKind::Protocol, text)
}

impl Link {
    /// Whether it holds no memory.
    pub(super) fn is_empty(&self) -> bool {
        self.sources.is_empty() && self.targets.is_empty()
    }

    /// Returns whether there was anything to do.
    pub(super) fn run_commands(
        &mut self,
        proto: &mut Protocol,
        frames: &mut VecDeque<Bytes>,
    ) -> Result<bool, Error> {
        let mut commands = Vec::new();
        proto.take_transfer_commands(&mut commands);
        let any = !commands.is_empty() || !self.is_registering && !self.preparing.is_empty();
        for command in commands {
            self.run(command, proto, frames)?;
        }
        for id in self.preparing.extract_if(.., |_| !self.is_registering) {
            let len = self.sources[&id].0.len();
            let copied = self.has_no_lane.then_some((len, CopyReason::NoQueuePair));
            proto.on_prepared(offer(id, len), copied);
        }
        Ok(any)
    }

    fn run(
        &mut self,
        command: TransferCommand,
        proto: &mut Protocol,
        frames: &mut VecDeque<Bytes>,
    ) -> Result<(), Error> {
        match command {
            TransferCommand::Prepare(id, source, tag) => {
                assert!(self.sources.insert(id, (source, false)).is_none());
                self.preparing.push(id);
                self.tags.extend(tag);
            }
            TransferCommand::Discard(id) => {
                self.sources.remove(&id);
                self.preparing.retain(|other| *other != id);
            }
            TransferCommand::Withdraw(id, _) | TransferCommand::WithdrawIfIdle(id) => {
                if let Some((_, is_withdrawn @ false)) = self.sources.get_mut(&id) {
                    *is_withdrawn = true;
                    frames.push_back(frame(WITHDRAW, id, &[]));
                }
            }
            TransferCommand::Accept(offer, _, Accept::InPlace) if self.has_no_lane => {
                frames.push_back(frame(DECLINE, offer.id(), &[]));
                proto.on_received(offer.id(), Err(CopyReason::NoQueuePair));
            }
            TransferCommand::Accept(offer, target, _) => {
                assert!(target.capacity() >= offer.size());
                frames.push_back(frame(ASK, offer.id(), &[]));
                if self.has_no_lane {
                    proto.on_receive_copied(offer.id(), CopyReason::NoQueuePair);
                }
                if self.targets.insert(offer.id(), target).is_some() {
                    return Err(misuse("a transfer was accepted twice"));
                }
            }
            TransferCommand::Decline(id) => {
                self.targets.remove(&id);
                frames.push_back(frame(DECLINE, id, &[]));
            }
            TransferCommand::AcceptExpected(_) => unreachable!("it posts no early receives"),
            TransferCommand::Expect(..) | TransferCommand::Forget(_) => {}
        }
        Ok(())
    }

    /// Takes in one of its peer's frames.
    pub(super) fn read(
        &mut self,
        bytes: &Bytes,
        proto: &mut Protocol,
        frames: &mut VecDeque<Bytes>,
    ) -> Result<(), Error> {
        let [kind, id @ ..] = *bytes
            .first_chunk::<5>()
            .ok_or_else(|| misuse("a short frame"))?;
        let id = u32::from_le_bytes(id);
        let source = self
            .sources
            .get(&id)
            .filter(|_| !self.preparing.contains(&id));
        match (kind, source) {
            (ASK, Some((_, true))) | (DECLINE, None) => {}
            (ASK, Some((source, false))) => frames.push_back(frame(
                BYTES,
                id,
                &source.to_segments().unwrap_or_default().concat(),
            )),
            (DONE | DECLINE, Some(&(_, is_withdrawn))) => {
                self.sources.remove(&id);
                proto.on_sent(
                    id,
                    match kind {
                        DONE => SendOutcome::Taken,
                        _ if is_withdrawn => SendOutcome::Withdrawn,
                        _ => SendOutcome::Declined,
                    },
                );
            }
            (BYTES, _) => {
                if let Some(target) = self.targets.remove(&id) {
                    let filled = target.copy_from(&bytes.slice(5..).into()).now_or_never();
                    let filled = filled.expect("host memory is copied at once");
                    proto.on_received(id, Ok(filled.map_err(|_| misuse("too many bytes"))?));
                    frames.push_back(frame(DONE, id, &[]));
                }
            }
            (WITHDRAW, _) => proto.on_withdrawn(id, 0),
            _ => return Err(misuse("a frame about an unknown transfer")),
        }
        Ok(())
    }
}
