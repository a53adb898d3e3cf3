//! Where a call stands on the wire.

/// ```text
///  client:  Waiting ─ an id is free ─▶ Queued ─ OPEN written ─┐
///              │                         │                    ▼
///  server:     │    OPEN read ─▶ Arriving┼─ first record ─▶ Open ─ the server's last frame ─┐
///              │                    │    │    is whole        │                             │
///              │                    └────┼───── fail ─────▶ Failed ─ the server's last frame┤
///              │                         │                                                  ▼
///              └──────── fail ───────────┴──────────────────────────────────────────────▶ Closed
/// ```
///
/// The server's last frame is END, RESET or REFUSED, and only that frees an id, even after a cancel.
/// So the client never counts fewer calls than the server, and a late frame cannot be taken for a
/// later call's. Losing the connection closes a call in any state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) enum CallState {
    /// Beyond the server's `max_calls`, so it has no id yet.
    Waiting,
    /// Nothing of it has been written, so the server cannot have run it.
    Queued { id: u32 },
    /// Its first record is not yet whole, so no service has seen it.
    Arriving { id: u32 },
    /// Both sides know of it.
    Open { id: u32 },
    /// It has failed on this side. A client waits for the server's last frame, and a server for its
    /// handler to be dropped, so that `max_calls` bounds the handlers too.
    Failed { id: u32 },
    /// It has left the wire. What it has received stays until its owner lets go.
    #[default]
    Closed,
}

impl CallState {
    pub(super) fn id(self) -> Option<u32> {
        match self {
            Self::Queued { id } | Self::Arriving { id } | Self::Open { id } => Some(id),
            Self::Failed { id } => Some(id),
            Self::Waiting | Self::Closed => None,
        }
    }

    /// Whether the peer may send frames for it, and may have run it.
    pub(super) fn is_known_to_peer(self) -> bool {
        matches!(
            self,
            Self::Arriving { .. } | Self::Open { .. } | Self::Failed { .. }
        )
    }

    /// Whether its outcome is settled, so that no more of it is written or taken in.
    pub(super) fn is_over(self) -> bool {
        matches!(self, Self::Failed { .. } | Self::Closed)
    }

    /// Returns false if it was not waiting for one.
    pub(super) fn assign_id(&mut self, id: u32) -> bool {
        let waiting = *self == Self::Waiting;
        if waiting {
            *self = Self::Queued { id };
        }
        waiting
    }

    /// A client has written the call's first frame, or a server has all of its first record.
    pub(super) fn open(&mut self) {
        if let Self::Queued { id } | Self::Arriving { id } = *self {
            *self = Self::Open { id };
        }
    }

    /// Returns the id under which the peer has to be told. With none, the call can be closed.
    pub(super) fn fail(&mut self) -> Option<u32> {
        let (Self::Arriving { id } | Self::Open { id }) = *self else {
            return None;
        };
        *self = Self::Failed { id };
        Some(id)
    }

    /// Returns the id that is now free.
    pub(super) fn close(&mut self) -> Option<u32> {
        std::mem::replace(self, Self::Closed).id()
    }
}

#[cfg(test)]
mod tests {
    use super::CallState::{self, *};

    #[test]
    fn every_state_answers_every_step_as_the_diagram_says() {
        let id = 7;
        let (queued, arriving) = (Queued { id }, Arriving { id });
        let (open, failed) = (Open { id }, Failed { id });
        // From each state: after `assign_id(7)`, after `open`, after `fail`, and the id it frees.
        let table = [
            (Waiting, queued, Waiting, Waiting, None),
            (queued, queued, open, queued, Some(id)),
            (arriving, arriving, open, failed, Some(id)),
            (open, open, open, failed, Some(id)),
            (failed, failed, failed, failed, Some(id)),
            (Closed, Closed, Closed, Closed, None),
        ];
        for (from, assigned, opened, after_failure, freed) in table {
            let [mut a, mut b, mut c, mut d]: [CallState; 4] = [from; 4];
            assert_eq!((a.assign_id(id), a), (assigned != from, assigned));
            b.open();
            assert_eq!(b, opened);
            let told = (after_failure != from).then_some(id);
            assert_eq!((c.fail(), c), (told, after_failure));
            assert_eq!((d.close(), d), (freed, Closed));
        }
    }
}
