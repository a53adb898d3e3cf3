//! What a link does with bulk commands, without a device.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use rdma_transport::link::CopyReason;

use crate::proto::{BulkCommand, Destination, Protocol};

#[derive(Default)]
pub(super) struct Link {
    /// What is left to send of each prepared transfer.
    prepared: BTreeMap<u64, Bytes>,
    /// Pieces on their way to the peer.
    pub(super) pieces: VecDeque<Bytes>,
    /// The transfer and the size of each posted receive.
    posted: VecDeque<(u64, usize)>,
    receiving: BTreeMap<u64, Destination>,
}

/// What a real link would end the connection for.
#[derive(Debug)]
pub(super) struct Misuse(pub(super) &'static str);

impl Link {
    /// Returns whether there was any command. Without `in_place`, transfers have to go in frames.
    pub(super) fn run_commands(
        &mut self,
        proto: &mut Protocol,
        in_place: bool,
    ) -> Result<bool, Misuse> {
        let mut commands = Vec::new();
        proto.take_bulk_commands(&mut commands);
        let any = !commands.is_empty();
        for command in commands {
            match command {
                BulkCommand::PrepareSend(id, parts) if in_place => {
                    let sizes = Vec::from_iter(parts.all().iter().map(Bytes::len));
                    self.prepared.insert(id, parts.all().concat().into());
                    proto.on_send_prepared(id, &sizes, None);
                }
                BulkCommand::PrepareSend(id, _) => proto.on_send_prepared(id, &[], None),
                BulkCommand::SendPiece(id, len) => {
                    let rest = self.prepared.get_mut(&id).filter(|rest| len <= rest.len());
                    let rest = rest.ok_or(Misuse("a piece that was not prepared"))?;
                    self.pieces.push_back(rest.split_to(len));
                }
                BulkCommand::CancelSend(id) => _ = self.prepared.remove(&id),
                BulkCommand::ReceiveInto(id, sizes, into) if in_place => {
                    self.receiving.insert(id, into);
                    for len in sizes {
                        self.posted.push_back((id, len));
                        proto.on_posted(id, len);
                    }
                }
                BulkCommand::ReceiveInto(id, _, into) => {
                    proto.on_not_in_place(id, into, CopyReason::NoQueuePair);
                }
                BulkCommand::CancelReceive(id) => {
                    self.receiving.remove(&id);
                    proto.on_receive_cancelled(id);
                }
            }
        }
        Ok(any)
    }

    /// Receives are filled in order, whichever transfer a piece belongs to.
    pub(super) fn land(&mut self, proto: &mut Protocol, piece: &[u8]) -> Result<(), Misuse> {
        let receive = self
            .posted
            .pop_front()
            .filter(|(_, len)| *len == piece.len());
        let (id, _) = receive.ok_or(Misuse("a piece without its receive"))?;
        if let Some(destination) = self.receiving.get_mut(&id) {
            destination.fill(piece);
        }
        if self.posted.iter().all(|(other, _)| *other != id)
            && let Some(filled) = self.receiving.remove(&id)
        {
            proto.on_received(id, filled.into_written());
        }
        Ok(())
    }
}
