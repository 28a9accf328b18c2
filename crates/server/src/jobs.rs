//! Gives the jobs' state machine a lock and a clock, wakes its ranks, and takes its commits to the
//! servers. An elected coordinator first leaves a memo of whatever it lets out.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use shardwell_control::{Effect, Jobs, Reply};
use shardwell_model::limits::{HEARTBEAT, STALL_TIMEOUT};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::act::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Act, Decision, Enter, JobSnapshot};
use tokio::sync::{oneshot, watch};
use tokio::time::{sleep, timeout};

use crate::clock::Clock;
use crate::coordinator::SharedCoordinator;
use crate::courier::Undelivered;
use crate::lock;
use crate::node::Node;

pub(crate) struct SharedJobs {
    /// An elected coordinator has none until it has read its predecessor's memo.
    inner: Mutex<Option<Inner>>,
    /// If there are memos: the serial that the jobs have come to, and the last that is safe.
    serials: Option<[watch::Sender<u64>; 2]>,
}

struct Inner {
    machine: Jobs,
    clock: Clock,
    /// By member.
    waiters: HashMap<u64, Vec<oneshot::Sender<()>>>,
    /// By job. It closes when the last commit has been delivered.
    deliveries: HashMap<u64, watch::Receiver<()>>,
}

impl Inner {
    fn new((machine, now): (Jobs, Duration)) -> Self {
        Self { machine, clock: Clock::at(now), waiters: HashMap::new(), deliveries: HashMap::new() }
    }
}

impl SharedJobs {
    pub(crate) fn new(elected: bool) -> Self {
        let inner = (!elected).then(|| Inner::new(Default::default())).into();
        Self { inner, serials: elected.then(|| [0, 0].map(watch::Sender::new)) }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Inner>> {
        lock(&self.inner)
    }

    fn note_change(&self) {
        self.serials.iter().for_each(|[serial, _]| serial.send_modify(|serial| *serial += 1));
    }
}

impl SharedCoordinator {
    pub(crate) fn with_jobs<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        work: impl FnOnce(&mut Jobs, Duration) -> T,
    ) -> Result<T, Error> {
        self.with_inner(node, |inner, now| work(&mut inner.machine, now))
    }

    pub(crate) fn tick_jobs(self: &Arc<Self>, node: &Arc<Node>) {
        let _ = self.with_inner(node, |inner, _| {
            inner.machine.handle_tick(inner.clock.tick());
            inner.deliveries.retain(|_, delivery| delivery.has_changed().is_ok());
        });
    }

    /// Effects are begun under the lock, which keeps them in order.
    fn with_inner<T>(
        self: &Arc<Self>,
        node: &Arc<Node>,
        work: impl FnOnce(&mut Inner, Duration) -> T,
    ) -> Result<T, Error> {
        let mut inner = self.jobs.lock();
        let inner = inner.as_mut().ok_or_else(|| Error::moved("the coordinator is taking over"))?;
        let now = inner.clock.now();
        let (result, effects) = (work(inner, now), inner.machine.take_effects());
        if !effects.is_empty() {
            self.jobs.note_change();
        }
        for effect in effects {
            match effect {
                Effect::Wake(member) => drop(inner.waiters.remove(&member)),
                Effect::Lost(why) => tracing::warn!("{why}"),
                Effect::Decision { job, apply, commit } => {
                    let (earlier, (busy, done)) =
                        (inner.deliveries.get(&job).cloned(), watch::channel(()));
                    inner.deliveries.extend(commit.map(|_| (job, done)));
                    let (coordinator, node) = (self.clone(), node.clone());
                    tokio::spawn(async move {
                        if let Some(mut earlier) = earlier {
                            let _ = earlier.changed().await;
                        }
                        if coordinator.remembered().await.is_ok() {
                            let _ = coordinator
                                .while_in_office(coordinator.carry(&node, job, apply, commit))
                                .await;
                        }
                        drop(busy);
                    });
                }
            }
        }
        Ok(result)
    }

    /// It never gives up on a step that is committed, but does not keep its ranks waiting for a
    /// server that is dead.
    async fn carry(
        self: &Arc<Self>,
        node: &Arc<Node>,
        job: u64,
        apply: Decision,
        mut commit: Option<u64>,
    ) {
        let mut left = SlotSet::from_bytes(&apply.slots);
        let call =
            |slots: SlotSet| Call::Decision(Decision { slots: slots.to_bytes(), ..apply.clone() });
        if commit.is_none() {
            return drop(timeout(STALL_TIMEOUT, self.deliver(node, &mut left, call, &[])).await);
        }
        loop {
            let (result, is_over) = match self.deliver(node, &mut left, call, &[]).await {
                Ok(_) => (Ok(()), true),
                Err(Undelivered::Refused(error)) if error.kind == ErrorKind::Unavailable => {
                    (Err(error), false)
                }
                Err(Undelivered::Refused(error)) => (Err(error), true),
                Err(Undelivered::Stranded(error)) => (Err(error), false),
            };
            commit.take().map(|commit| {
                self.with_jobs(node, |jobs, now| jobs.handle_applied(job, commit, result, now))
            });
            if is_over {
                return;
            }
            sleep(HEARTBEAT).await;
        }
    }

    /// Waits until a successor would know all that has happened so far.
    async fn remembered(&self) -> Result<(), Error> {
        let Some([serial, safe]) = &self.jobs.serials else { return Ok(()) };
        let (serial, mut safe) = (*serial.borrow(), safe.subscribe());
        self.while_in_office(safe.wait_for(|&safe| safe >= serial)).await.map(drop)
    }

    /// Takes up the predecessor's jobs, and then leaves memos until a successor forbids it.
    pub(crate) async fn keep_memos(self: &Arc<Self>, node: &Arc<Node>) -> Error {
        let [serial, safe] = self.jobs.serials.as_ref().expect("it was elected");
        let (term, mut serials) = (self.published.borrow().state.term, serial.subscribe());
        let _ = self.published.subscribe().wait_for(|it| it.state.map.is_some()).await;
        let (mut serial, mut memo) = (0, Vec::new());
        loop {
            let call = |_| Call::JobSnapshot(JobSnapshot { term, serial });
            let found = match self.deliver(node, &mut SlotSet::from_iter([0]), call, &memo).await {
                Ok(found) => found,
                Err(Undelivered::Refused(error)) => return error,
                // Jobs must go on, since they are how a script restores what was lost.
                Err(Undelivered::Stranded(_)) => Default::default(),
            };
            self.jobs.lock().get_or_insert_with(|| {
                let jobs = Jobs::from_snapshot(&found);
                if let (None, Some(format)) = (&jobs, found.first()) {
                    tracing::error!("the running jobs are lost: this release cannot read their memo, of format {format}");
                }
                Inner::new(jobs.unwrap_or_default())
            });
            safe.send_replace(serial);
            let _ = serials.wait_for(|&newer| newer > serial).await;
            let inner = self.jobs.lock();
            let inner = inner.as_ref().expect("inserted above");
            (serial, memo) = (*serials.borrow(), inner.machine.memo(inner.clock.now()));
        }
    }

    pub(crate) async fn enter(
        self: &Arc<Self>,
        node: &Arc<Node>,
        enter: &Enter,
    ) -> Result<Answer, Error> {
        let verdict = self.with_jobs(node, |jobs, now| jobs.handle_enter(enter, now))??;
        self.jobs.note_change();
        self.remembered().await.map(|()| Answer::Verdict(verdict))
    }

    pub(crate) async fn act(
        self: &Arc<Self>,
        node: &Arc<Node>,
        mut act: Act,
        payload: &[u8],
    ) -> Reply {
        if let Some(Op::Step(step)) = &mut act.op {
            self.complete_step(step);
        }
        let again = Act { op: None, pace: None, ..act };
        let wait = Duration::from_millis(act.wait_millis.into()).min(HEARTBEAT);
        let (mut reply, woken) = self.with_inner(node, |inner, now| {
            let reply = inner.machine.handle_act(act, payload, now);
            let woken = is_pending(&reply).then(|| {
                let ((sender, receiver), waiters) =
                    (oneshot::channel(), inner.waiters.entry(again.member).or_default());
                waiters.retain(|waiter| !waiter.is_closed());
                waiters.push(sender);
                receiver
            });
            (reply, woken)
        })?;
        if let Some(woken) = woken {
            let start = std::time::Instant::now();
            let _ = timeout(wait, woken).await;
            reply = self.with_jobs(node, |jobs, now| {
                jobs.handle_waited(again.member, start.elapsed());
                jobs.handle_act(again, &[], now)
            })?;
        }
        if !is_pending(&reply) {
            self.remembered().await?;
        }
        reply
    }
}

fn is_pending(reply: &Reply) -> bool {
    reply
        .as_ref()
        .is_ok_and(|(verdict, _)| matches!(verdict.kind(), Kind::Pending | Kind::Applying))
}
