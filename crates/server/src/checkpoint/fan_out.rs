//! Has every server do its share of a save, a restore or a copy, and follows their progress.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_model::Error;
use shardwell_model::limits::REFUSED_GRACE;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, Poll, Progress, State};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::Lead;
use super::task::Task;
use super::turn::same_holders;
use crate::coordinator::sequencer::GraphPause;
use crate::sync::{bug, lock};
use crate::transport::framed::StreamError;
use crate::transport::peer::{Connector, PeerError};

const TICK: Duration = Duration::from_millis(100);

/// What the coordinator's calls to all servers have in common.
struct FanOut {
    /// Of the task that `call` starts on each server.
    id: u64,
    call: Call,
    state_version: u64,
    connector: Arc<Connector>,
    /// One server has failed, so the others are to be called off.
    stop: AtomicBool,
    task: Arc<Task>,
    /// By server.
    progress: Mutex<Vec<Progress>>,
    /// It is dropped once every server has saved its graphs.
    graph_pause: Mutex<Option<GraphPause>>,
}

impl Lead {
    /// Has every server carry out `call`, which starts the task `id`, and returns their reports.
    /// The first failure calls the others off.
    pub(super) async fn on_servers(
        &self,
        state: &State,
        id: u64,
        call: Call,
        graph_pause: Option<GraphPause>,
    ) -> Result<Vec<Vec<u8>>, Error> {
        if state.map.is_none() {
            return Err(Error::unavailable("the cluster is still waiting for its servers"));
        }
        let fan_out = Arc::new(FanOut {
            id,
            call,
            state_version: state.version,
            connector: self.connector.clone(),
            stop: false.into(),
            task: self.task.clone(),
            progress: vec![Progress::default(); state.servers.len()].into(),
            graph_pause: graph_pause.into(),
        });
        let mut running = JoinSet::new();
        for (index, server) in state.servers.iter().cloned().enumerate() {
            let fan_out = fan_out.clone();
            let name = format!("server {index} at {}", server.address);
            let loss = state.describe_loss(server.node_id);
            running.spawn(async move {
                fan_out.run(index, &server, loss).await.map_err(|error| error.within(name))
            });
        }
        let cluster = &self.coordinator.cluster;
        let mut reports = Vec::new();
        let error = loop {
            match timeout(TICK, running.join_next()).await {
                _ if cluster.is_deposed() || !same_holders(state, &cluster.published().state) => {
                    break Error::moved("slots moved to other servers meanwhile");
                }
                Ok(None) => return Ok(reports),
                Ok(Some(ended)) => match ended.unwrap_or_else(|_| Err(bug())) {
                    Ok(report) => reports.push(report),
                    Err(error) => break error,
                },
                Err(_) if self.task.meter.is_cancelled() => break Error::cancelled(),
                Err(_) => {}
            }
        };
        fan_out.stop.store(true, Relaxed);
        // A server's call may outlive this one, and must not hold up the graphs or a later save.
        lock(&fan_out.graph_pause).take();
        let _ =
            timeout(REFUSED_GRACE, async { while running.join_next().await.is_some() {} }).await;
        Err(error)
    }
}

impl FanOut {
    /// `loss` says what it means if the server cannot be reached.
    async fn run(
        &self,
        index: usize,
        server: &Member,
        loss: Option<String>,
    ) -> Result<Vec<u8>, Error> {
        let mut failing_since = None;
        loop {
            match self.start_and_poll(index, server, &mut failing_since).await {
                Ok(report) => return Ok(report),
                Err(PeerError::Refused(error)) => return Err(error),
                Err(PeerError::Stream(StreamError::Io(_)))
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < REFUSED_GRACE =>
                {
                    sleep(TICK).await;
                }
                Err(error) => {
                    let loss = loss.map_or(String::new(), |loss| format!("; {loss}"));
                    return Err(Error::unavailable(format!(
                        "it cannot be reached ({error}){loss}"
                    )));
                }
            }
        }
    }

    async fn start_and_poll(
        &self,
        index: usize,
        server: &Member,
        failing_since: &mut Option<Instant>,
    ) -> Result<Vec<u8>, PeerError> {
        let mut peer = self.connector.dial_member(server).await?;
        peer.ask(self.call.clone(), self.state_version).await?;
        loop {
            let poll = Poll { task: self.id, cancel: self.stop.load(Relaxed), witnessed: false };
            let (Answer::Progress(mut progress), report) = peer.ask(Call::Poll(poll), 0).await?
            else {
                return Err(Error::unavailable("its answer makes no sense").into());
            };
            let end = progress.end.take();
            *failing_since = None;
            self.note(index, progress);
            match end {
                Some(End::Failed(refusal)) => return Err(Error::from(refusal).into()),
                Some(_) => return Ok(report.to_vec()),
                None => {}
            }
        }
    }

    fn note(&self, index: usize, new: Progress) {
        let mut all = lock(&self.progress);
        // Not its pulse: a server that is also the coordinator would keep itself alive.
        if all[index].steps != new.steps {
            self.task.meter.beat();
        }
        all[index] = new;
        if all.iter().all(|progress| progress.graphs_saved) {
            lock(&self.graph_pause).take();
        }
        let sum = |part: fn(&Progress) -> u64| all.iter().map(part).fold(0, u64::saturating_add);
        self.task.meter.set(sum(|it| it.done_bytes), sum(|it| it.total_bytes));
    }
}
