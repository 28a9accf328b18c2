//! Jobs and commits change too often for etcd, so an elected or durable coordinator keeps a snapshot of them in
//! slot 0, which is replicated like a row.

use std::sync::Arc;

use shardwell_control::job::Jobs;
use shardwell_control::txn::Commits;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::JobSnapshot;
use shardwell_wire::messages::request::Call;
use tokio::sync::watch;

use super::{Machines, Sequencer};
use crate::coordinator::dispatcher::Undelivered;
use crate::sync::lock;

/// Counts the changes that a successor must know of.
#[derive(Default)]
pub(super) struct Serials {
    latest: watch::Sender<u64>,
    /// The last that is in a snapshot which slot 0 and its backups have.
    safe: watch::Sender<u64>,
}

impl Sequencer {
    pub(super) fn note_change(&self) {
        if let Some(serials) = &self.serials {
            serials.latest.send_modify(|serial| *serial += 1);
        }
    }

    /// Waits until a successor would know all that has happened so far.
    pub(super) async fn until_snapshot_is_safe(&self) -> Result<(), Error> {
        let Some(serials) = &self.serials else { return Ok(()) };
        let latest = *serials.latest.borrow();
        let mut safe = serials.safe.subscribe();
        self.dispatcher.cluster.while_leading(safe.wait_for(|&safe| safe >= latest)).await.map(drop)
    }

    /// Takes up the predecessor's snapshot, and then writes its own until a successor forbids it.
    pub(in crate::coordinator) async fn keep_snapshots(
        self: &Arc<Self>,
        are_ranks_gone: bool,
    ) -> Error {
        let Some(serials) = &self.serials else { return std::future::pending().await };
        let term = self.dispatcher.cluster.until_formed().await.state.term;
        let mut latest = serials.latest.subscribe();
        // Serial 0 asks for the predecessor's.
        let mut serial = 0;
        let mut snapshot = Vec::new();
        loop {
            let call = |_| Call::JobSnapshot(JobSnapshot { term, serial });
            let mut found = Buffer::default();
            let take = |_, payload| found = payload;
            match self.dispatcher.deliver(&mut SlotSet::from_iter([0]), call, &snapshot, take).await
            {
                Err(Undelivered::Refused(error)) => return error,
                // Jobs must go on, since they are how a script restores what was lost.
                Ok(()) | Err(Undelivered::Stranded(_)) => {}
            }
            lock(&self.machines).get_or_insert_with(|| read(&found, are_ranks_gone));
            serials.safe.send_replace(serial);
            let _ = latest.wait_for(|&newer| newer > serial).await;
            let machines = lock(&self.machines);
            let Machines { jobs, commits, clock, .. } = machines.as_ref().expect("inserted above");
            serial = *latest.borrow();
            snapshot = jobs.snapshot(commits.export(), clock.now());
        }
    }
}

fn read(snapshot: &[u8], are_ranks_gone: bool) -> Machines {
    let found = Jobs::from_snapshot(snapshot);
    if let (None, Some(format)) = (&found, snapshot.first()) {
        tracing::error!(
            "the running jobs are lost: this release cannot read format {format} of their snapshot"
        );
    }
    let (mut jobs, decisions, now) = found.unwrap_or_default();
    if are_ranks_gone {
        jobs.disconnect_all(now);
    }
    let mut commits = Commits::default();
    commits.import(decisions);
    Machines::new(jobs, commits, now)
}
