//! Decides the transactions that clients have prepared, and delivers every decision.

use std::sync::Arc;
use std::time::Duration;

use shardwell_checkpoint::Meter;
use shardwell_control::txn::{Commits, Delivery, Origin, Standing, expired};
use shardwell_model::limits::{HEARTBEAT, STALL_TIMEOUT};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::commit::Scope;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Commit, Decision, Terms, Verdict, Written};
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::Sequencer;
use crate::coordinator::dispatcher::Undelivered;

/// Between a save's looks at the commits that it waits for.
const DRAIN_PAUSE: Duration = Duration::from_millis(2);
/// Between tries at a commit that cannot be decided during a save.
const SAVE_PAUSE: Duration = Duration::from_millis(20);

/// While it lives, no graph's commit is begun.
pub(crate) struct GraphPause(Arc<Sequencer>);

impl Drop for GraphPause {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            let _ = self.0.with(|machines, _| {
                machines.commits.resume_graphs();
                machines.has_queue_changed = true;
            });
        }
    }
}

fn written(outcome: Result<u64, Error>) -> Result<Answer, Error> {
    outcome.map(|added| Answer::Written(Written { added, ..Written::default() }))
}

impl Sequencer {
    /// Waits a while for the outcome, and otherwise tells the client to ask again.
    pub(crate) async fn commit(self: &Arc<Self>, commit: Commit) -> Result<Answer, Error> {
        let (Some(txn), Some(scope)) = (commit.txn, commit.scope) else {
            return Err(Error::invalid("a commit needs a transaction, and a rank or a graph"));
        };
        let (sender, mut receiver) = oneshot::channel();
        let is_decided = self.with(|machines, now| {
            let mut changes_schema = false;
            if let (Scope::GraphId(id), Some(terms)) = (scope, &commit.terms)
                && !machines.commits.is_decided(txn)
            {
                match self.apply_terms(id, terms, &machines.commits) {
                    Ok(None) => return Ok(false),
                    Ok(Some(changed)) => changes_schema = changed,
                    Err(error) => {
                        let abort = Commit { abort: true, ..commit.clone() };
                        machines.commits.handle_commit(Origin::Graph { id }, &abort);
                        machines.has_queue_changed = true;
                        return Err(error);
                    }
                }
            }
            let origin = match scope {
                // What was decided stands, even if the rank has been lost since.
                Scope::Member(_) if machines.commits.is_decided(txn) => None,
                Scope::Member(member) => {
                    Some(Origin::Rank { job: machines.jobs.handle_step(member, commit.pace, now)? })
                }
                Scope::GraphId(id) => Some(Origin::Graph { id }),
            };
            if let Some(origin) = origin {
                machines.commits.handle_commit(origin, &commit);
                machines.has_queue_changed = true;
                self.note_change();
            }
            if let Some(Standing::Pending(number) | Standing::Overdue(number)) =
                machines.commits.standing(txn, now)
            {
                // A repeat must not drop a feature that another write has made again.
                if changes_schema {
                    machines.commits.handle_polled(number);
                }
                let waiters = machines.commit_waiters.entry(number).or_default();
                waiters.retain(|waiter| !waiter.is_closed());
                waiters.push(sender);
            }
            Ok::<_, Error>(true)
        })??;
        if !is_decided {
            sleep(SAVE_PAUSE).await;
            return Ok(Answer::Verdict(Verdict::of(Kind::Pending)));
        }
        let wait = Duration::from_millis(commit.wait_millis.into()).min(HEARTBEAT);
        if let Ok(Ok(Ok(outcome))) =
            timeout(wait, self.dispatcher.cluster.while_leading(&mut receiver)).await
        {
            return written(outcome);
        }
        self.with(|machines, now| {
            let (number, kind) = match machines.commits.standing(txn, now) {
                Some(Standing::Pending(number)) => (number, Kind::Pending),
                Some(Standing::Overdue(number)) => (number, Kind::Applying),
                Some(Standing::Ended(outcome)) => return written(outcome),
                // It has ended just now. If its outcome went elsewhere, asking again repeats it.
                None => {
                    return receiver
                        .try_recv()
                        .map_or(Ok(Answer::Verdict(Verdict::of(Kind::Pending))), written);
                }
            };
            machines.commits.handle_polled(number);
            Ok(Answer::Verdict(Verdict::of(kind)))
        })?
    }

    /// Changes a graph's schema for a write that is being decided, and says whether it had to. While
    /// a save writes the graphs it does not, since that save has the schema but not the write.
    fn apply_terms(
        &self,
        id: u64,
        terms: &Terms,
        commits: &Commits,
    ) -> Result<Option<bool>, Error> {
        self.dispatcher.cluster.change(|machine, _| match machine.graph_after(id, terms)? {
            None => Ok(Some(false)),
            Some(_) if commits.are_graphs_paused() => Ok(None),
            Some(graph) => machine.put(graph).map(|_| Some(true)),
        })
    }

    /// Returns once every commit that has been decided is on the servers. Graphs' later commits wait
    /// until the result is dropped, so that a save holds each write whole or not at all.
    pub(crate) async fn pause_graphs(self: &Arc<Self>, meter: &Meter) -> Result<GraphPause, Error> {
        let pause = GraphPause(self.clone());
        let mut last = None;
        loop {
            let standing = self.with(|machines, now| {
                let last = *last.get_or_insert_with(|| machines.commits.pause_graphs());
                machines.commits.standing_up_to(last, now)
            });
            match standing {
                Ok(Standing::Ended(ended)) => return ended.map(|_| pause),
                Ok(Standing::Pending(_)) => meter.beat(),
                // Or this coordinator is still taking over. The save's caller has a timeout.
                Ok(Standing::Overdue(_)) | Err(_) => {}
            }
            if meter.is_cancelled() {
                return Err(Error::cancelled());
            }
            self.dispatcher.cluster.while_leading(sleep(DRAIN_PAUSE)).await?;
        }
    }

    pub(super) async fn deliver(self: Arc<Self>, delivery: Delivery) {
        let delivered = async {
            self.until_snapshot_is_safe().await?;
            if !delivery.is_best_effort() {
                return Ok(self.deliver_to_all(&delivery).await);
            }
            let mut left = SlotSet::from_bytes(&delivery.decision.slots);
            let sent =
                self.dispatcher.deliver(&mut left, to_slots(&delivery.decision), &[], |_, _| {});
            let _ = timeout(STALL_TIMEOUT, sent).await;
            Ok::<_, Error>(Ok(0))
        };
        // A successor finds it in the snapshot.
        let Ok(Ok(outcome)) = self.dispatcher.cluster.while_leading(delivered).await else {
            return;
        };
        let _ = self.with(|machines, now| {
            if let Origin::Job { job, step: Some(step) } = delivery.origin {
                machines.jobs.handle_applied(job, step, Ok(()), now);
            }
            let waiters = machines.commit_waiters.remove(&delivery.number).unwrap_or_default();
            // Whoever has waited behind an abort asks again.
            if delivery.decision.ranks > 0 {
                for waiter in waiters {
                    let _ = waiter.send(outcome.clone());
                }
            }
            machines.commits.handle_delivered(delivery.number, outcome, now);
            machines.has_queue_changed = true;
        });
    }

    /// Never gives up, whatever a server answers, since others may have applied their parts. But
    /// whoever waits is told of a failure. Returns the number of a graph's nodes that were new.
    async fn deliver_to_all(self: &Arc<Self>, delivery: &Delivery) -> Result<u64, Error> {
        let mut left = SlotSet::from_bytes(&delivery.decision.slots);
        let mut outcome = Ok(0);
        loop {
            let take = |answer, _| match (answer, &mut outcome) {
                (Answer::Written(written), _) if written.expired => outcome = Err(expired()),
                (Answer::Written(written), Ok(added)) => *added += written.added,
                _ => {}
            };
            let sent =
                self.dispatcher.deliver(&mut left, to_slots(&delivery.decision), &[], take).await;
            let Err(Undelivered::Refused(error) | Undelivered::Stranded(error)) = sent else {
                return outcome;
            };
            let _ = self.with(|machines, now| {
                if let Origin::Job { job, step: Some(step) } = delivery.origin {
                    machines.jobs.handle_applied(job, step, Err(error.clone()), now);
                }
                machines.commits.handle_failure(delivery.number, Some(error));
                machines.commit_waiters.remove(&delivery.number);
            });
            let mut published = self.dispatcher.cluster.subscribe();
            if timeout(HEARTBEAT, published.changed()).await.is_ok() {
                let _ =
                    self.with(|machines, _| machines.commits.handle_failure(delivery.number, None));
            }
        }
    }
}

fn to_slots(decision: &Decision) -> impl Fn(SlotSet) -> Call {
    move |slots| Call::Decision(Decision { slots: slots.to_bytes(), ..decision.clone() })
}
