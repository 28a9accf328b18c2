//! A server's share of a save, a restore or a copy, as the coordinator asks for it and as it is begun.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use shardwell_checkpoint::{Chain, Manifest, Stamp};
use shardwell_model::Error;
use shardwell_model::limits::REFUSED_GRACE;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    CopyShare, Empty, LoadShare, Member, Poll, Progress, SaveShare, State,
};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::open;
use super::steady::same_holders;
use crate::framed::LinkError;
use crate::lock;
use crate::node::{Node, bug};
use crate::peer::{Peer, Trouble};
use crate::tasks::{Task, blocking};

const TICK: Duration = Duration::from_millis(100);

pub(crate) async fn save_share(
    node: Arc<Node>,
    task: Arc<Task>,
    version: u64,
    call: SaveShare,
) -> Result<End, Error> {
    let (shard, storage) = (node.shard()?.clone(), open(&node, &task, &call.url).await?);
    let view = shard.view_at(version).await?;
    let shares = blocking(move || shard.save(&view, &storage, &call)).await?;
    task.offer(serde_json::to_vec(&shares).expect("plain data"));
    Ok(End::Share(Empty {}))
}

pub(crate) async fn load_share(
    node: Arc<Node>,
    task: Arc<Task>,
    version: u64,
    call: LoadShare,
) -> Result<End, Error> {
    let (shard, storage) = (node.shard()?.clone(), open(&node, &task, &call.url).await?);
    let view = shard.view_at(version).await?;
    blocking(move || {
        let manifest = Manifest::read(&storage, call.number)?;
        if manifest.stamp != (Stamp { number: call.number, id: call.checkpoint_id }) {
            return Err(Error::invalid(format!(
                "its {} is not the coordinator's",
                storage.location()
            )));
        }
        shard.load(&view, &storage, &Chain::open(&storage, manifest)?, &call.fillings)
    })
    .await?;
    Ok(End::Share(Empty {}))
}

pub(crate) async fn copy_share(
    node: Arc<Node>,
    task: Arc<Task>,
    version: u64,
    call: CopyShare,
) -> Result<End, Error> {
    let shard = node.shard()?.clone();
    let view = shard.view_at(version).await?;
    blocking(move || shard.copy_tables(&view, &task.meter, &call.fillings)).await?;
    Ok(End::Share(Empty {}))
}

/// What the coordinator's calls to all servers have in common.
struct Mission {
    id: u64,
    call: Call,
    state_version: u64,
    node: Arc<Node>,
    stop: AtomicBool,
    task: Arc<Task>,
    /// By server.
    progress: Mutex<Vec<Progress>>,
}

/// Has every server carry out `call`, which starts the task `id`, and gives their reports. The
/// first failure calls the others off.
pub(super) async fn on_servers(
    node: &Arc<Node>,
    task: &Arc<Task>,
    state: &State,
    id: u64,
    call: Call,
) -> Result<Vec<Vec<u8>>, Error> {
    if state.map.is_none() {
        return Err(Error::unavailable("the cluster is still waiting for its servers"));
    }
    let mission = Arc::new(Mission {
        id,
        call,
        state_version: state.version,
        node: node.clone(),
        stop: false.into(),
        task: task.clone(),
        progress: vec![Progress::default(); state.servers.len()].into(),
    });
    let mut running = JoinSet::new();
    for (index, server) in state.servers.iter().enumerate() {
        let (mission, name) = (mission.clone(), format!("server {index} at {}", server.address));
        let (server, loss) = (server.clone(), state.describe_loss(server.node_id));
        running.spawn(async move {
            mission.run(index, &server, loss).await.map_err(|it| it.within(name))
        });
    }
    let mut reports = Vec::new();
    let error = loop {
        match timeout(TICK, running.join_next()).await {
            _ if !node
                .coordinator()
                .is_ok_and(|it| same_holders(state, &it.published.borrow().state)) =>
            {
                break Error::moved("slots moved to other servers meanwhile");
            }
            Ok(None) => return Ok(reports),
            Ok(Some(ended)) => match ended.unwrap_or_else(|_| Err(bug())) {
                Ok(report) => reports.push(report),
                Err(error) => break error,
            },
            Err(_) if task.meter.is_cancelled() => break Error::cancelled(),
            Err(_) => {}
        }
    };
    mission.stop.store(true, Relaxed);
    let _ = timeout(REFUSED_GRACE, async { while running.join_next().await.is_some() {} }).await;
    Err(error)
}

impl Mission {
    async fn run(
        &self,
        index: usize,
        server: &Member,
        loss: Option<String>,
    ) -> Result<Vec<u8>, Error> {
        let mut failing_since = None;
        loop {
            match self.converse(index, server, &mut failing_since).await {
                Ok(report) => return Ok(report),
                Err(Trouble::Refused(error)) => return Err(error),
                Err(Trouble::Link(LinkError::Io(_)))
                    if failing_since.get_or_insert_with(Instant::now).elapsed() < REFUSED_GRACE =>
                {
                    sleep(TICK).await;
                }
                Err(trouble) => {
                    let loss = loss.map_or(String::new(), |loss| format!("; {loss}"));
                    return Err(Error::unavailable(format!(
                        "it cannot be reached ({trouble}){loss}"
                    )));
                }
            }
        }
    }

    async fn converse(
        &self,
        index: usize,
        server: &Member,
        failing_since: &mut Option<Instant>,
    ) -> Result<Vec<u8>, Trouble> {
        let mut peer = Peer::dial_member(server, &self.node).await?;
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
        let sum = |part: fn(&Progress) -> u64| all.iter().map(part).fold(0, u64::saturating_add);
        self.task.meter.set(sum(|it| it.done_bytes), sum(|it| it.total_bytes));
    }
}
