//! Runs the jobs' state machine and the queue of commits under one lock, so that a step is either
//! committed before its rank is lost, or not at all.
//!
//! An elected coordinator lets no decision out before a snapshot that holds it is safe in slot 0.

mod job;
mod snapshot;
mod txn;

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use shardwell_control::job::{Effect, Jobs};
use shardwell_control::txn::{Commits, Origin};
use shardwell_model::Error;
use tokio::sync::oneshot;

use self::snapshot::Serials;
pub(crate) use self::txn::GraphPause;
use super::dispatcher::Dispatcher;
use super::state::ClusterState;
use crate::clock::Clock;
use crate::cluster::peers::Peers;
use crate::sync::lock;

pub(crate) struct Sequencer {
    /// An elected coordinator has none until it has read its predecessor's snapshot.
    machines: Mutex<Option<Machines>>,
    /// Present if there can be a successor.
    serials: Option<Serials>,
    dispatcher: Dispatcher,
}

struct Machines {
    jobs: Jobs,
    commits: Commits,
    clock: Clock,
    /// By member: the requests that wait for its act's reply. Dropping a sender wakes one.
    rank_waiters: HashMap<u64, Vec<oneshot::Sender<()>>>,
    /// By the decision's number: the requests that wait for its outcome.
    commit_waiters: HashMap<u64, Vec<oneshot::Sender<Result<u64, Error>>>>,
    /// The queue of commits has changed, so some may be ready for delivery.
    has_queue_changed: bool,
}

impl Machines {
    fn new(jobs: Jobs, commits: Commits, now: Duration) -> Self {
        Self {
            jobs,
            commits,
            clock: Clock::at(now),
            rank_waiters: HashMap::new(),
            commit_waiters: HashMap::new(),
            has_queue_changed: true,
        }
    }
}

impl Sequencer {
    pub(super) fn new(cluster: Arc<ClusterState>, peers: Arc<Peers>) -> Self {
        let has_succession = cluster.published().state.has_succession();
        let empty = || Machines::new(Jobs::default(), Commits::default(), Duration::ZERO);
        Self {
            machines: Mutex::new((!has_succession).then(empty)),
            serials: has_succession.then(Serials::default),
            dispatcher: Dispatcher { cluster, peers },
        }
    }

    pub(super) fn tick(self: &Arc<Self>) {
        let _ = self.with(|machines, _| {
            let now = machines.clock.tick();
            machines.jobs.handle_tick(now);
            machines.commits.handle_tick(now);
        });
    }

    /// Does some work under the lock, and then starts whatever it has made due.
    fn with<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Machines, Duration) -> T,
    ) -> Result<T, Error> {
        let mut machines = lock(&self.machines);
        let machines =
            machines.as_mut().ok_or_else(|| Error::moved("the coordinator is taking over"))?;
        let now = machines.clock.now();
        let result = work(machines, now);
        let effects = machines.jobs.take_effects();
        if !effects.is_empty() {
            self.note_change();
        }
        for effect in effects {
            match effect {
                Effect::Wake(member) => drop(machines.rank_waiters.remove(&member)),
                Effect::Lost(why) => tracing::warn!("{why}"),
                Effect::Decision { job, apply, commit } => {
                    machines.commits.push(Origin::Job { job, step: commit }, apply, Duration::ZERO);
                    machines.has_queue_changed = true;
                }
            }
        }
        if std::mem::take(&mut machines.has_queue_changed) {
            for delivery in machines.commits.take_ready(now) {
                tokio::spawn(self.clone().deliver(delivery));
            }
        }
        Ok(result)
    }
}
