//! Hands each call to the coordinator or to the shard.

use std::sync::Arc;

use shardwell_memory::Buffer;
use shardwell_wire::limits::SERVER_BYTES_IN_FLIGHT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Empty, Member, Refusal, State};
use tokio::sync::{Semaphore, SemaphorePermit, watch};

use crate::Phase;
use crate::coordinator::SharedCoordinator;
use crate::shard::Shard;

/// A reply's header and payload, or why there is none.
pub(crate) type Outcome = Result<(Answer, Buffer<u8>), Refusal>;

pub(crate) const DONE: Answer = Answer::Done(Empty {});

pub(crate) struct Node {
    pub(crate) member: Member,
    pub(crate) phase: watch::Sender<Phase>,
    token: Option<String>,
    coordinator: Option<SharedCoordinator>,
    shard: Option<Arc<Shard>>,
    room: Semaphore,
}

impl Node {
    pub(crate) fn new(
        member: Member,
        token: Option<String>,
        coordinator: Option<SharedCoordinator>,
        shard: Option<Shard>,
    ) -> Self {
        let (phase, room) =
            (watch::Sender::new(Phase::Joining), Semaphore::new(SERVER_BYTES_IN_FLIGHT));
        Self { member, phase, token, coordinator, shard: shard.map(Arc::new), room }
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

    /// Waits until the node may hold this many more bytes of arrays.
    pub(crate) async fn reserve(&self, bytes: usize) -> SemaphorePermit<'_> {
        self.room.acquire_many(bytes as u32).await.expect("the semaphore is never closed")
    }

    pub(crate) async fn answer(
        &self,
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
            call => return self.shard()?.answer(call, state_version, payload).await,
        };
        Ok((answer?, Buffer::default()))
    }

    fn coordinator(&self) -> Result<&SharedCoordinator, Refusal> {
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
