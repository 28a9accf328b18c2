//! Hands each call to the coordinator or to the shard.

use std::sync::Arc;

use shardwell_checkpoint::Access;
use shardwell_memory::Buffer;
use shardwell_wire::limits::MAX_PAYLOAD_BYTES;
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Empty, JobList, Member, Refusal, State};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::coordinator::SharedCoordinator;
use crate::relay::IdlePeers;
use crate::shard::{Shard, no_buffer};
use crate::tasks::Tasks;
use crate::{Config, Phase, checkpoints};

/// A reply's header and payload, or why there is none.
pub(crate) type Outcome = Result<(Answer, Buffer<u8>), Refusal>;

pub(crate) const DONE: Answer = Answer::Done(Empty {});

pub(crate) fn bug() -> Refusal {
    Refusal::new(Reason::Internal, "the server met a bug; see its log")
}

/// A reply's payload.
pub(crate) fn copy(bytes: &[u8]) -> Result<Buffer<u8>, Refusal> {
    if bytes.len() > MAX_PAYLOAD_BYTES {
        return Err(Refusal::invalid(format!("{} bytes are too many for one reply", bytes.len())));
    }
    let mut buffer = Buffer::dirty(bytes.len()).map_err(no_buffer)?;
    buffer.copy_from_slice(bytes);
    Ok(buffer)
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
    coordinator: Option<SharedCoordinator>,
    shard: Option<Arc<Shard>>,
    room: Semaphore,
    room_bytes: usize,
}

impl Node {
    pub(crate) fn new(
        member: Member,
        own_address: String,
        config: Config,
        room_bytes: usize,
        coordinator: Option<SharedCoordinator>,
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
            coordinator,
            shard: shard.map(Arc::new),
            room: Semaphore::new(room_bytes),
            room_bytes,
        }
    }

    /// The member, at an address that works from here.
    pub(crate) fn reachable(&self, member: &Member) -> Member {
        let own = member.node_id == self.member.node_id;
        Member { address: if own { &self.own_address } else { &member.address }.clone(), ..*member }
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
        match (&self.coordinator, &self.shard) {
            (Some(coordinator), _) => coordinator.state(),
            (None, Some(shard)) => shard.view().state.clone(),
            (None, None) => unreachable!("every role has one or the other"),
        }
    }

    /// Waits until the node may hold this many more bytes of arrays. A request that is larger than
    /// all the room goes alone.
    pub(crate) async fn reserve(&self, bytes: usize) -> SemaphorePermit<'_> {
        self.room
            .acquire_many(bytes.min(self.room_bytes) as u32)
            .await
            .expect("the semaphore is never closed")
    }

    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        let answer = match call {
            Call::Hello(_) | Call::Proof(_) => Err(Refusal::invalid("the handshake is over")),
            Call::Describe(_) => Ok(Answer::State(self.state())),
            Call::Stop(_) => Ok(DONE),
            Call::Join(member) => self.coordinator()?.join(member),
            Call::Watch(watch) => self.coordinator()?.watch(watch).await,
            Call::Open(open) => self.coordinator()?.open(open).await,
            Call::DropTable(table) => self.coordinator()?.drop_table(table.id).await,
            Call::Enter(enter) => {
                self.with_jobs(|jobs, now| jobs.handle_enter(&enter, now))?.map(Answer::Verdict)
            }
            Call::Beat(beat) => {
                self.with_jobs(|jobs, now| jobs.handle_beat(&beat, now))?.map(Answer::Verdict)
            }
            Call::Act(act) => return self.act(act, &payload).await,
            Call::ListJobs(list) => {
                self.with_jobs(|jobs, _| Answer::JobList(JobList { jobs: jobs.list(list.member) }))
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
            Call::SaveShare(share) => Ok(self.tasks.start(share.task, |task| {
                checkpoints::save_share(self.clone(), task, state_version, share)
            })),
            Call::LoadShare(share) => Ok(self.tasks.start(share.task, |task| {
                checkpoints::load_share(self.clone(), task, state_version, share)
            })),
            call => return self.shard()?.answer(call, state_version, payload).await,
        };
        Ok((answer?, Buffer::default()))
    }

    pub(crate) fn coordinator(&self) -> Result<&SharedCoordinator, Refusal> {
        self.coordinator.as_ref().ok_or_else(|| {
            let coordinator = self.state().coordinator.unwrap_or_default().address;
            Refusal::invalid(format!(
                "this server is not the coordinator, which is at {coordinator}"
            ))
        })
    }

    pub(crate) fn shard(&self) -> Result<&Arc<Shard>, Refusal> {
        self.shard.as_ref().ok_or_else(|| Refusal::invalid("this coordinator holds no rows"))
    }
}
