//! What the ranks of a job ask of the coordinator.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_control::job::Reply;
use shardwell_model::Error;
use shardwell_model::limits::HEARTBEAT;
use shardwell_wire::messages::act::{Op, Step};
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Act, Enter, JobUsage, RankHeartbeat, State, Verdict};
use shardwell_wire::table::settings::rate_of;
use tokio::sync::oneshot;
use tokio::time::timeout;

use super::Sequencer;

impl Sequencer {
    pub(crate) async fn enter(self: &Arc<Self>, enter: &Enter) -> Result<Verdict, Error> {
        let verdict = self.with(|machines, now| machines.jobs.handle_enter(enter, now))??;
        self.note_change();
        self.until_snapshot_is_safe().await.map(|()| verdict)
    }

    pub(crate) fn heartbeat(self: &Arc<Self>, heartbeat: &RankHeartbeat) -> Result<Verdict, Error> {
        self.with(|machines, now| machines.jobs.handle_beat(heartbeat, now))?
    }

    /// The connection has closed on which this heartbeat was the last.
    pub(crate) fn disconnect(self: &Arc<Self>, heartbeat: &RankHeartbeat) {
        let _ = self.with(|machines, now| machines.jobs.handle_disconnect(heartbeat, now));
    }

    pub(crate) fn list(self: &Arc<Self>, member: Option<u64>) -> Result<Vec<JobUsage>, Error> {
        self.with(|machines, _| machines.jobs.list(member))
    }

    /// Waits a while for the reply, and otherwise tells the rank to ask again.
    pub(crate) async fn act(self: &Arc<Self>, mut act: Act, payload: &[u8]) -> Reply {
        if let Some(Op::Step(step)) = &mut act.op {
            fill_in_rates(step, &self.dispatcher.cluster.published().state);
        }
        let again = Act { op: None, pace: None, ..act };
        let wait = Duration::from_millis(act.wait_millis.into()).min(HEARTBEAT);
        let (waker, woken) = oneshot::channel();
        let mut reply = self.with(|machines, now| {
            let reply = machines.jobs.handle_act(act, payload, now);
            if is_pending(&reply) {
                let waiters = machines.rank_waiters.entry(again.member).or_default();
                waiters.retain(|waiter| !waiter.is_closed());
                waiters.push(waker);
            }
            reply
        })?;
        if is_pending(&reply) {
            let start = Instant::now();
            let _ = timeout(wait, woken).await;
            reply = self.with(|machines, now| {
                machines.jobs.handle_waited(again.member, start.elapsed());
                machines.jobs.handle_act(again, &[], now)
            })?;
        }
        if !is_pending(&reply) {
            self.until_snapshot_is_safe().await?;
        }
        reply
    }
}

/// Spells out the rates that are the tables' own, so that the ranks' rates can be compared.
fn fill_in_rates(step: &mut Step, state: &State) {
    for rate in step.rates.iter_mut().filter(|rate| rate.lr.is_none()) {
        rate.lr = state.table(&rate.table).and_then(|table| table.settings?.optimizer).map(rate_of);
    }
}

fn is_pending(reply: &Reply) -> bool {
    reply
        .as_ref()
        .is_ok_and(|(verdict, _)| matches!(verdict.kind(), Kind::Pending | Kind::Applying))
}
