//! Gives the jobs' state machine a lock and a clock, wakes its ranks, and takes its commits to the
//! servers.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use shardwell_control::{Effect, Jobs, Reply};
use shardwell_wire::limits::{HEARTBEAT, REFUSED_GRACE};
use shardwell_wire::messages::act::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Act, Apply, Member, Refusal};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use crate::node::{Node, Outcome, copy};
use crate::peer::{Peer, Trouble};

const TICK: Duration = Duration::from_millis(50);
/// The jobs' clock advances no further between ticks, so that ranks are not blamed for a time in
/// which this process was stopped.
const LONGEST_TICK: Duration = Duration::from_millis(250);

type Delivery = (Apply, Option<(u64, u64)>);

pub(crate) struct SharedJobs(Mutex<Inner>);

struct Inner {
    machine: Jobs,
    clock: Duration,
    ticked: Instant,
    /// By member.
    waiters: HashMap<u64, Vec<oneshot::Sender<()>>>,
    /// By server, once there is anything to deliver.
    couriers: Vec<mpsc::UnboundedSender<Delivery>>,
}

impl Default for SharedJobs {
    fn default() -> Self {
        let (waiters, couriers) = (HashMap::new(), Vec::new());
        Self(
            Inner {
                machine: Jobs::default(),
                clock: Duration::ZERO,
                ticked: Instant::now(),
                waiters,
                couriers,
            }
            .into(),
        )
    }
}

impl Node {
    pub(crate) fn with_jobs<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Jobs, Duration) -> T,
    ) -> Result<T, Refusal> {
        self.with_inner(|inner, now| work(&mut inner.machine, now))
    }

    /// Effects are begun under the lock, which keeps them in order.
    fn with_inner<T>(
        self: &Arc<Self>,
        work: impl FnOnce(&mut Inner, Duration) -> T,
    ) -> Result<T, Refusal> {
        let coordinator = self.coordinator()?;
        let mut inner = coordinator.jobs.0.lock().unwrap_or_else(PoisonError::into_inner);
        let now = inner.clock + inner.ticked.elapsed().min(LONGEST_TICK);
        let result = work(&mut inner, now);
        for effect in inner.machine.take_effects() {
            match effect {
                Effect::Wake(member) => drop(inner.waiters.remove(&member)),
                Effect::Lost(why) => tracing::warn!("{why}"),
                Effect::Apply { servers, apply, commit } => {
                    if inner.couriers.is_empty() {
                        for (index, server) in coordinator.state().servers.into_iter().enumerate() {
                            let (sender, receiver) = mpsc::unbounded_channel();
                            tokio::spawn(courier(self.clone(), index as u32, server, receiver));
                            inner.couriers.push(sender);
                        }
                    }
                    for server in
                        servers.unwrap_or_else(|| (0..inner.couriers.len() as u32).collect())
                    {
                        inner
                            .couriers
                            .get(server as usize)
                            .map(|it| it.send((apply.clone(), commit)));
                    }
                }
            }
        }
        Ok(result)
    }

    pub(crate) async fn act(self: &Arc<Self>, mut act: Act, payload: &[u8]) -> Outcome {
        if let Some(Op::Step(step)) = &mut act.op {
            self.coordinator()?.complete_step(step)?;
        }
        let again = Act { op: None, pace: None, ..act };
        let wait = Duration::from_millis(act.wait_millis.into()).min(HEARTBEAT);
        let (mut reply, woken) = self.with_inner(|inner, now| {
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
            let _ = timeout(wait, woken).await;
            reply = self.with_jobs(|jobs, now| jobs.handle_act(again, &[], now))?;
        }
        let (verdict, payload) = reply?;
        Ok((Answer::Verdict(verdict), copy(payload.as_deref().unwrap_or_default())?))
    }
}

fn is_pending(reply: &Reply) -> bool {
    reply
        .as_ref()
        .is_ok_and(|(verdict, _)| matches!(verdict.kind(), Kind::Pending | Kind::Applying))
}

pub(crate) async fn keep_time(node: Arc<Node>) {
    let tick = |inner: &mut Inner, now| {
        (inner.clock, inner.ticked) = (now, Instant::now());
        inner.machine.handle_tick(now);
    };
    while node.with_inner(tick).is_ok() {
        sleep(TICK).await;
    }
}

/// Delivers to one server in order. It never gives up on a step that is committed, unless the
/// server is gone for good, but it does not keep the step's ranks waiting for that.
async fn courier(
    node: Arc<Node>,
    index: u32,
    server: Member,
    mut deliveries: mpsc::UnboundedReceiver<Delivery>,
) {
    let (name, server) = (format!("server {index} at {}", server.address), node.reachable(&server));
    let mut peer = None;
    while let Some((apply, mut commit)) = deliveries.recv().await {
        let mut report = |result: Result<(), Refusal>| {
            let result = result.map_err(|refusal| refusal.within(&name));
            commit.take().map(|commit| {
                node.with_jobs(|jobs, now| jobs.handle_applied(commit, index, result, now))
            });
        };
        let start = Instant::now();
        loop {
            let delivered = async {
                let mut link = match peer.take() {
                    Some(link) => link,
                    None => Peer::dial_member(&server, node.token()).await?,
                };
                link.ask(Call::Apply(apply.clone()), 0).await.map(|_| link)
            };
            match delivered.await {
                Ok(link) => {
                    peer = Some(link);
                    break report(Ok(()));
                }
                Err(Trouble::Refused(refusal)) => break report(Err(refusal)),
                Err(trouble) if start.elapsed() >= REFUSED_GRACE => {
                    report(Err(Refusal::unavailable(format!("it cannot be reached ({trouble})"))));
                }
                Err(_) => {}
            }
            sleep(start.elapsed().min(HEARTBEAT)).await;
        }
    }
}
