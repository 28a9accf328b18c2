//! A cluster's status, as the client and the status page give it.

use serde::Serialize;

use crate::federated;
use crate::messages::{JobList, JobUsage, Member, Slot, State, TableKind, Usage, job_usage};
use crate::table::settings::{kind_of, name_of};

/// A cluster at one moment. It serializes to what `shardwell status --json` prints.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// Whether every expected server has joined, every server answers, and no table has lost slots.
    pub ready: bool,
    /// The address or URL that these servers follow, if they are followers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub follows: Option<String>,
    /// The coordinator's address.
    pub coordinator: String,
    /// The version of the slot map, or 0 until every server has joined.
    pub map_version: u64,
    /// How many servers the cluster was started for.
    pub expected_servers: u32,
    /// The copies that each slot should have.
    pub replicas: u32,
    /// The copies that are missing, over all slots.
    pub missing_copies: usize,
    /// The slots that are being copied or handed over.
    pub moving_slots: usize,
    /// The servers that have joined.
    pub servers: Vec<ServerStatus>,
    /// The tables, by name.
    pub tables: Vec<TableStatus>,
    /// The jobs that run, and the last of each name. None while the coordinator is away.
    pub jobs: Vec<JobStatus>,
    /// The federations that are open, by name. None while the coordinator is away.
    pub federations: Vec<FederationStatus>,
}

/// One federation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FederationStatus {
    /// Its name.
    pub name: String,
    /// `idle`, `gathering`, `training`, `evaluating`, `aggregating`, `failed` or `finished`.
    pub state: String,
    /// The rounds that it is to have.
    pub rounds: u64,
    /// Those that have ended.
    pub completed: u64,
    /// Its clients.
    pub enrolled: u32,
    /// Those whose updates it waits for.
    pub training: u32,
    /// Its latest rounds, oldest first.
    pub history: Vec<RoundStatus>,
    /// Its latest evaluations, oldest first.
    pub evaluations: Vec<EvaluationStatus>,
    /// That of secure aggregation, if it is on.
    pub threshold: Option<u32>,
    /// With privacy, what has been spent. Without noise, it is the greatest finite number.
    pub epsilon: Option<f64>,
    /// The delta that goes with it.
    pub delta: Option<f64>,
    /// Where the run ends.
    pub max_epsilon: Option<f64>,
}

/// One evaluation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct EvaluationStatus {
    /// The rounds that had ended.
    pub round: u64,
    /// The clients that gave a score.
    pub counted: u32,
    /// The means of its first metrics by name.
    pub metrics: std::collections::BTreeMap<String, f64>,
}

/// One round that has ended.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct RoundStatus {
    /// From 1.
    pub number: u64,
    /// The updates that went into the model.
    pub counted: u32,
    /// The clients that joined and did not count.
    pub dropped: u32,
    /// The mean of the metric `loss`.
    pub loss: Option<f64>,
}

impl FederationStatus {
    fn new(usage: federated::Usage) -> Self {
        let federated::Usage {
            name,
            state,
            rounds,
            completed,
            enrolled,
            training,
            history,
            evaluations,
            spending,
            threshold,
        } = usage;
        let evaluation = |federated::EvaluationMark { round, counted, metrics }| EvaluationStatus {
            round,
            counted,
            metrics,
        };
        let round = |federated::Mark { round, counted, dropped, loss }| RoundStatus {
            number: round,
            counted,
            dropped,
            loss,
        };
        let history = history.into_iter().map(round).collect();
        Self {
            name,
            state,
            rounds,
            completed,
            enrolled,
            training,
            history,
            evaluations: evaluations.into_iter().map(evaluation).collect(),
            threshold: (threshold > 0).then_some(threshold),
            epsilon: spending.as_ref().map(|it| it.epsilon.min(f64::MAX)),
            delta: spending.as_ref().map(|it| it.delta),
            max_epsilon: spending.and_then(|it| it.max_epsilon),
        }
    }
}

/// One job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct JobStatus {
    /// Its name.
    pub name: String,
    /// Its mode, as Python spells it.
    pub mode: String,
    /// By rank.
    pub workers: Vec<WorkerStatus>,
}

/// One rank of a job.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// How far it has come.
    pub state: Standing,
    /// Its steps, as of its last heartbeat.
    pub steps: u64,
    /// How long it has waited for other ranks and for its steps. A straggler waits least.
    pub waited_seconds: f64,
    /// Why it was lost, if it was.
    pub why: Option<String>,
}

/// How far a rank has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Standing {
    /// It has not joined yet.
    Waiting,
    /// It has joined, and shows signs of life.
    Running,
    /// It has made its last step.
    Finished,
    /// It died, stalled, or never came.
    Lost,
}

impl JobStatus {
    #[doc(hidden)]
    pub fn new(job: JobUsage) -> Self {
        let worker = |it: job_usage::Worker| WorkerStatus {
            state: match it.standing() {
                job_usage::Standing::Waiting => Standing::Waiting,
                job_usage::Standing::Running => Standing::Running,
                job_usage::Standing::Finished => Standing::Finished,
                job_usage::Standing::Lost => Standing::Lost,
            },
            steps: it.steps,
            waited_seconds: it.waited_micros as f64 / 1e6,
            why: Some(it.why).filter(|why| !why.is_empty()),
        };
        let settings = job.settings.unwrap_or_default();
        Self {
            mode: settings.describe_mode(),
            name: settings.name,
            workers: job.workers.into_iter().map(worker).collect(),
        }
    }
}

/// What a server does beside holding slots.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum ServerRole {
    /// Nothing more.
    Server,
    /// It coordinates the cluster.
    Coordinator,
    /// It is handing its slots over, and will leave.
    Draining,
    /// It serves a read-only copy.
    Follower,
}

/// How a follower is doing.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct FollowerStatus {
    /// It has every change that is older than this. `None` until it is ready.
    pub lag_seconds: Option<f64>,
    /// The number of the checkpoint that it serves, if it follows checkpoints.
    pub checkpoint: Option<u64>,
    /// What keeps it from catching up.
    pub problems: Vec<String>,
}

/// One server. Its counts are 0 if it did not answer.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ServerStatus {
    /// Where it says that it can be reached.
    pub address: String,
    /// Its process id, on its own machine.
    pub pid: u32,
    /// Why it did not answer, if it did not.
    pub error: Option<String>,
    /// What else it does.
    pub role: ServerRole,
    /// How many of the 1,024 slots it is the primary of.
    pub slots: usize,
    /// How many it is a backup of.
    pub backup_slots: usize,
    /// The copies that are missing of the slots of which it is the primary.
    pub missing_copies: usize,
    /// Its rows as a primary, over all tables.
    pub rows: u64,
    /// The memory of its rows and their indexes, backups included.
    pub bytes: u64,
    /// The most memory that it may use, for rows and all else.
    pub max_memory: u64,
    /// The steps whose gradients wait on it.
    pub staged_steps: u64,
    /// The sessions whose writes it remembers.
    pub sessions: u64,
    /// Present if it is a follower, and has answered.
    #[serde(flatten)]
    pub following: Option<FollowerStatus>,
    /// Its data folder, if it has one.
    pub disk: Option<DiskStatus>,
}

/// A server's data folder. The counts are since the server started.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DiskStatus {
    /// What its log and its cold rows take.
    pub bytes: u64,
    /// The most that they may take.
    pub max_bytes: u64,
    /// The rows that are on the disk and not in memory, backups included.
    pub cold_rows: u64,
    /// The rows that requests found in memory. They are counted only while memory is short.
    pub hits: u64,
    /// The rows that requests had to read from the disk.
    pub misses: u64,
    /// The reads that the disk was asked for.
    pub reads: u64,
    /// How long requests have waited for the disk, in all.
    pub waited_seconds: f64,
    /// The cold rows that could not be read.
    pub damaged_rows: u64,
    /// Those that replicas gave back.
    pub mended_rows: u64,
}

/// One table, counted over the servers that answered.
#[derive(Clone, Debug, Default, Serialize)]
#[non_exhaustive]
pub struct TableStatus {
    /// Its name.
    pub name: String,
    /// The numbers in a row, if it is sparse.
    pub dim: Option<u32>,
    /// The length of each axis, if it is dense.
    pub shape: Option<Vec<u64>>,
    /// The kind of its optimizer, if it has one.
    pub optimizer: Option<String>,
    /// How its weights are stored.
    pub dtype: String,
    /// Its edges, if it is a graph.
    pub edges: Option<u64>,
    /// Its rows, the blocks of a dense one, or a graph's nodes.
    pub rows: u64,
    /// The memory of its rows, their indexes and the ids that wait.
    pub bytes: u64,
    /// Its rows that are on disk and not in memory, backups included.
    pub cold_rows: u64,
    /// The ids that have been seen but not admitted.
    pub waiting: u64,
    /// How often a row found no memory. This and the next two start again at a restore.
    pub dropped: u64,
    /// The rows that `max_rows` has removed.
    pub evicted: u64,
    /// The rows that `ttl` has removed.
    pub expired: u64,
    /// Its slots whose last copy is gone. With any, it must be restored or dropped.
    pub lost_slots: u32,
}

/// From each server's answer, or why there was none.
pub fn summarize(state: State, usages: Vec<Result<Usage, String>>, list: JobList) -> Status {
    let tables = state.tables.iter().map(|table| table.to_table()).map(|table| {
        let settings = table.settings.unwrap_or_default();
        let optimizer = settings.optimizer.map(|optimizer| kind_of(Some(&optimizer)).into());
        let dtype = match table.served_dtype.as_str() {
            "" => name_of(settings.dtype()),
            served => served.into(),
        };
        TableStatus {
            dim: (table.kind() == TableKind::Sparse).then_some(settings.dim),
            name: table.name,
            edges: table.schema.map(|_| 0),
            shape: table.shape.map(|shape| shape.sizes),
            optimizer,
            lost_slots: table.lost,
            dtype,
            ..TableStatus::default()
        }
    });
    let mut tables: Vec<_> = tables.collect();
    let mut servers = Vec::new();
    let answering: Vec<_> = state
        .servers
        .iter()
        .zip(&usages)
        .filter(|(_, it)| it.is_ok())
        .map(|(it, _)| it.node_id)
        .collect();
    let missing = |slot: &Slot| slot.missing_copies(state.replicas, |it| answering.contains(it));
    let coordinator = state.coordinator.clone().unwrap_or_default();
    for (member @ &Member { node_id, .. }, usage) in state.servers.iter().zip(usages) {
        let error = usage.as_ref().err().map(|error| match state.describe_loss(node_id) {
            Some(loss) => format!("{error}; {loss}"),
            None => error.to_string(),
        });
        let led = state.slots().iter().filter(|slot| slot.primary == node_id);
        let usage = usage.unwrap_or_default();
        for share in &usage.tables {
            if let Ok(at) = tables.binary_search_by(|table| table.name.cmp(&share.name)) {
                tables[at].rows += share.rows;
                tables[at].bytes += share.bytes;
                tables[at].edges.iter_mut().for_each(|edges| *edges += share.edges);
                tables[at].cold_rows += share.cold_rows;
                tables[at].waiting += share.waiting;
                tables[at].dropped += share.dropped;
                tables[at].evicted += share.evicted;
                tables[at].expired += share.expired;
            }
        }
        servers.push(ServerStatus {
            address: member.address.clone(),
            pid: usage.following.as_ref().map_or(member.pid, |following| following.pid),
            error,
            role: match member.draining {
                _ if state.is_of_follower() => ServerRole::Follower,
                1.. => ServerRole::Draining,
                0 if node_id == coordinator.node_id => ServerRole::Coordinator,
                0 => ServerRole::Server,
            },
            slots: led.clone().count(),
            backup_slots: state
                .slots_where(|slot| slot.backups.iter().any(|it| it.node_id == node_id))
                .len(),
            missing_copies: led.map(missing).sum(),
            rows: usage.tables.iter().map(|share| share.rows).sum(),
            bytes: usage.tables.iter().map(|share| share.bytes).sum(),
            max_memory: usage.max_memory,
            staged_steps: usage.steps,
            sessions: usage.sessions,
            disk: usage.disk.map(|disk| DiskStatus {
                bytes: disk.bytes,
                max_bytes: disk.max_bytes,
                cold_rows: usage.tables.iter().map(|share| share.cold_rows).sum(),
                hits: disk.hits,
                misses: disk.misses,
                reads: disk.reads,
                waited_seconds: disk.waited_micros as f64 / 1e6,
                damaged_rows: disk.damaged,
                mended_rows: disk.mended,
            }),
            following: usage.following.map(|following| FollowerStatus {
                lag_seconds: following.lag_micros.map(|micros| micros as f64 / 1e6),
                checkpoint: (following.checkpoint > 0).then_some(following.checkpoint),
                problems: following.problems,
            }),
        });
    }
    let mut followers = servers.iter().filter_map(|server| server.following.as_ref());
    Status {
        ready: state.map.is_some()
            && answering.len() == servers.len()
            && followers.all(|follower| follower.lag_seconds.is_some())
            && tables.iter().all(|it| it.lost_slots == 0),
        follows: state.is_of_follower().then(|| state.follows.clone()),
        coordinator: coordinator.address,
        map_version: state.map_version(),
        replicas: state.replicas,
        missing_copies: servers.iter().map(|server| server.missing_copies).sum(),
        moving_slots: state.slots_where(Slot::is_moving).len(),
        expected_servers: state.expected_servers,
        servers,
        tables,
        jobs: list.jobs.into_iter().map(JobStatus::new).collect(),
        federations: list.federations.into_iter().map(FederationStatus::new).collect(),
    }
}
