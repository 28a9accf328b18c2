//! Hands each call to the coordinator or to the shard.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use shardwell_checkpoint::Access;
use shardwell_memory::{Budget, Buffer};
use shardwell_model::limits::MAX_PAYLOAD_BYTES;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Empty, Member, State};
use tokio::sync::watch;

use crate::coordinator::SharedCoordinator;
use crate::etcd::Etcd;
use crate::memory::Allowance;
use crate::peer::IdlePeers;
use crate::profile::Profiler;
use crate::room::Rooms;
use crate::shard::{Shard, no_buffer};
use crate::tasks::Tasks;
use crate::tls::Tls;
use crate::traffic::Counters;
use crate::{Config, Phase, checkpoints, federations};

/// A reply's header and payload, or why there is none.
pub(crate) type Outcome = Result<(Answer, Buffer<u8>), Error>;

pub(crate) const DONE: Answer = Answer::Done(Empty {});

/// Among more, a heartbeat could wait behind too many blocks if they ran on its thread.
const QUIET_CONNECTIONS: usize = 16;

pub(crate) fn bug() -> Error {
    Error::new(ErrorKind::Internal, "the server met a bug; see its log")
}

/// A reply's payload.
pub(crate) fn copy(bytes: &[u8]) -> Result<Buffer<u8>, Error> {
    if bytes.len() > MAX_PAYLOAD_BYTES {
        return Err(Error::invalid(format!("{} bytes are too many for one reply", bytes.len())));
    }
    Buffer::concat(&[bytes]).map_err(no_buffer)
}

pub(crate) struct Node {
    pub(crate) member: Member,
    pub(crate) phase: watch::Sender<Phase>,
    pub(crate) storage: Access,
    pub(crate) tasks: Tasks,
    pub(crate) peers: IdlePeers,
    /// Where it reaches itself.
    own_address: String,
    token: Option<String>,
    pub(crate) etcd: Option<Etcd>,
    /// It is to hand its slots over, and stop.
    pub(crate) leaving: watch::Sender<bool>,
    in_touch: AtomicBool,
    coordinator: watch::Sender<Option<Arc<SharedCoordinator>>>,
    shard: Option<Arc<Shard>>,
    pub(crate) rooms: Rooms,
    /// That of its tables, which federations share.
    pub(crate) budget: Budget,
    pub(crate) tls: Option<Tls>,
    pub(crate) counters: Counters,
    pub(crate) profiler: Profiler,
    pub(crate) idle_timeout: Duration,
    /// It finishes the requests that have begun, and takes no more.
    pub(crate) closing: AtomicBool,
}

impl Node {
    pub(crate) fn new(
        member: Member,
        own_address: String,
        config: Config,
        allowance: Allowance,
        etcd: Option<Etcd>,
        tls: Option<Tls>,
        shard: Option<Shard>,
    ) -> Self {
        Self {
            member,
            phase: watch::Sender::new(Phase::Joining),
            storage: config.storage,
            tasks: Tasks::default(),
            peers: IdlePeers::default(),
            own_address,
            token: config.token,
            etcd,
            leaving: watch::Sender::new(false),
            in_touch: false.into(),
            coordinator: watch::Sender::new(None),
            budget: shard
                .as_ref()
                .map_or_else(|| Budget::new(allowance.tables), |it| it.budget.clone()),
            shard: shard.map(Arc::new),
            rooms: Rooms::new(allowance.requests),
            tls,
            counters: Counters::default(),
            profiler: Profiler::default(),
            idle_timeout: config.idle_timeout,
            closing: false.into(),
        }
    }

    /// One that works from here.
    pub(crate) fn address_of<'a>(&'a self, member: &'a Member) -> &'a str {
        if member.node_id == self.member.node_id { &self.own_address } else { &member.address }
    }

    pub(crate) fn appoint(&self, coordinator: Option<Arc<SharedCoordinator>>) {
        self.coordinator.send_replace(coordinator);
    }

    /// Whether the cluster depends on this process.
    pub(crate) fn has_own_coordinator(&self) -> bool {
        self.etcd.is_none() && self.coordinator.borrow().is_some()
    }

    /// Whether its coordinator answers.
    pub(crate) fn is_in_touch(&self) -> bool {
        self.in_touch.load(Relaxed)
    }

    /// Gives what it was.
    pub(crate) fn set_in_touch(&self, in_touch: bool) -> bool {
        self.in_touch.swap(in_touch, Relaxed)
    }

    pub(crate) fn token(&self) -> Option<&str> {
        self.token.as_deref()
    }

    /// Moves on to `phase`, unless the node has already ended.
    pub(crate) fn enter(&self, phase: Phase) {
        self.phase.send_modify(|current| {
            if matches!(current, Phase::Joining | Phase::Serving) {
                *current = phase;
            }
        });
    }

    pub(crate) fn state(&self) -> State {
        self.state_after(0).unwrap_or_default()
    }

    fn state_after(&self, known: u64) -> Option<State> {
        let published = self.coordinator.borrow().as_ref().map(|it| it.published.borrow().clone());
        let view = self.shard.as_ref().map(|shard| shard.view());
        let states = published.iter().map(|it| &it.state).chain(view.iter().map(|it| &it.state));
        states
            .max_by_key(|state| state.version)
            .filter(|state| known == 0 || state.version > known)
            .cloned()
    }

    pub(crate) async fn answer_for_shard(
        &self,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        let is_survey = matches!(&call, Call::Measure(measure) if measure.slots.is_empty());
        let is_quiet = self.member.has_few_cores()
            && self.counters.connections.load(Relaxed) <= QUIET_CONNECTIONS;
        let mut outcome = self.shard()?.answer(call, state_version, payload, is_quiet).await;
        if let (true, Ok((Answer::Usage(usage), _))) = (is_survey, &mut outcome) {
            self.counters.add_to(usage);
        }
        outcome
    }

    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        let answer = match call {
            Call::Hello(_) | Call::Proof(_) => Err(Error::invalid("the handshake is over")),
            Call::Describe(describe) => {
                Ok(self.state_after(describe.known).map_or(DONE, Answer::State))
            }
            Call::Stop(_) => {
                if let Some(etcd) = &self.etcd
                    && let Err(error) = etcd.forget().await
                {
                    tracing::warn!("the cluster's keys stay behind: {error}");
                }
                Ok(DONE)
            }
            Call::Join(join) => self.coordinator()?.join(join).await,
            Call::Heartbeat(watch) => self.coordinator()?.watch(watch).await,
            Call::Drain(drain) => self.coordinator()?.drain(drain.node_id).await,
            Call::Open(open) => self.coordinator()?.open(open).await,
            Call::DropTable(table) => self.coordinator()?.drop_table(table.id).await,
            Call::Lease(lease) => self.coordinator()?.lease(lease).await,
            Call::Enter(enter) => self.coordinator()?.enter(self, &enter).await,
            Call::RankHeartbeat(beat) => self
                .coordinator()?
                .with_jobs(self, |jobs, now| jobs.handle_beat(&beat, now))?
                .map(Answer::Verdict),
            Call::ListJobs(list) => {
                self.coordinator()?.list(self, list.member).map(Answer::JobList)
            }
            Call::Command(command) => return federations::answer(self, command, payload).await,
            Call::ParticipantCall(_) => {
                Err(Error::invalid("that needs the token of a federation's client"))
            }
            Call::GraphRead(read) if read.relay => {
                return self.relay(read, state_version, payload).await;
            }
            Call::Poll(poll) => return self.tasks.poll(poll).await,
            Call::Extra(extra) => return self.tasks.extra(extra, &payload),
            Call::Save(save) => {
                Ok(self.tasks.start(save.task, |task| checkpoints::save(self.clone(), task, save)))
            }
            Call::Restore(restore) => Ok(self
                .tasks
                .start(restore.task, |task| checkpoints::restore(self.clone(), task, restore))),
            Call::CopyTables(copy) => {
                Ok(self.tasks.start(copy.task, |task| checkpoints::copy(self.clone(), task, copy)))
            }
            Call::CopyShare(share) => Ok(self.tasks.start(share.task, |task| {
                checkpoints::copy_share(self.clone(), task, state_version, share)
            })),
            Call::SaveShare(share) => Ok(self.tasks.start(share.task, |task| {
                checkpoints::save_share(self.clone(), task, state_version, share)
            })),
            Call::LoadShare(share) => Ok(self.tasks.start(share.task, |task| {
                checkpoints::load_share(self.clone(), task, state_version, share)
            })),
            // Its reply shares its bytes, so the connection answers it.
            Call::Act(_) => Err(bug()),
            Call::Profile(profile) => return self.profiler.answer(profile),
            call => return self.answer_for_shard(call, state_version, payload).await,
        };
        Ok((answer?, Buffer::default()))
    }

    pub(crate) fn coordinator(&self) -> Result<Arc<SharedCoordinator>, Error> {
        let coordinator = self.coordinator.borrow().clone();
        coordinator.ok_or_else(|| {
            let coordinator = self.state().coordinator.unwrap_or_default().address;
            let why = format!("this server is not the coordinator, which is at {coordinator}");
            if self.etcd.is_some() { Error::moved(why) } else { Error::invalid(why) }
        })
    }

    pub(crate) fn shard(&self) -> Result<&Arc<Shard>, Error> {
        self.shard.as_ref().ok_or_else(|| Error::invalid("this coordinator holds no rows"))
    }
}
