//! Judging and counting how the calls of a load end.

use std::{sync::Mutex, time::Duration};

use rdma_rpc::Code;
use rdma_rpc_tests::Client;

use crate::{
    Outcome,
    calls::{Call, Fault, Shape},
    journal::{Journal, NOT_RUN},
};

/// How far a call may outlive its deadline, on a busy machine, before it counts as hung.
const MARGIN: Duration = Duration::from_secs(15);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Role {
    /// On the lasting channel, with a deadline beyond any outage.
    Lasting,
    /// The same on a brief channel.
    Visiting,
    /// On the lasting channel, and not expected to finish.
    Hasty,
}

#[derive(Default)]
struct Counts {
    ok: usize,
    visitors_ok: usize,
    hasty_ok: usize,
    cancelled: usize,
    expired: usize,
    unavailable: usize,
    not_run: usize,
    wrong: usize,
    hung: usize,
}

pub(crate) struct Tally {
    counts: Mutex<Counts>,
    verdicts: Journal,
}

impl Tally {
    pub(crate) fn new(verdicts: Journal) -> Self {
        let counts = Mutex::default();
        Self { counts, verdicts }
    }

    pub(crate) async fn make(&self, call: Call, client: &Client, role: Role) {
        let outcome = tokio::time::timeout(call.timeout + MARGIN, call.make(client)).await;
        let counts = &mut *self.counts.lock().unwrap();
        let note = |entry| {
            if call.shape != Shape::Idempotent {
                self.verdicts.append(entry);
            }
        };
        let complain = |count: &mut usize, why: &dyn std::fmt::Display| {
            eprintln!("probe: {call:?}: {why}");
            *count += 1;
        };
        match outcome {
            Ok(Ok(())) => {
                note(call.id);
                match role {
                    Role::Lasting => counts.ok += 1,
                    Role::Visiting => counts.visitors_ok += 1,
                    Role::Hasty => counts.hasty_ok += 1,
                }
            }
            Ok(Err(Fault::Failed(status))) => {
                if !status.may_have_run() {
                    note(call.id | NOT_RUN);
                    counts.not_run += 1;
                }
                match status.code() {
                    Code::Unavailable => counts.unavailable += 1,
                    Code::DeadlineExceeded if role == Role::Hasty => counts.expired += 1,
                    // It was stuck, and only its deadline freed it.
                    Code::DeadlineExceeded => complain(&mut counts.hung, &status),
                    _ => complain(&mut counts.wrong, &status),
                }
            }
            Ok(Err(wrong)) => complain(&mut counts.wrong, &wrong),
            Err(_) => complain(&mut counts.hung, &"it outlived its deadline"),
        }
    }

    pub(crate) fn cancelled(&self) {
        self.counts.lock().unwrap().cancelled += 1;
    }

    pub(crate) fn figures(&self) -> [(&'static str, usize); 9] {
        let counts = self.counts.lock().unwrap();
        [
            ("ok", counts.ok),
            ("visitors_ok", counts.visitors_ok),
            ("hasty_ok", counts.hasty_ok),
            ("cancelled", counts.cancelled),
            ("expired", counts.expired),
            ("unavailable", counts.unavailable),
            ("not_run", counts.not_run),
            ("wrong", counts.wrong),
            ("hung", counts.hung),
        ]
    }

    pub(crate) fn check(&self) -> Outcome {
        let Counts { wrong, hung, .. } = *self.counts.lock().unwrap();
        match wrong + hung {
            0 => Ok(()),
            _ => Err(format!("{wrong} calls ended wrongly, and {hung} hung").into()),
        }
    }
}
