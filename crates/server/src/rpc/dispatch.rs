//! Hands each call to the part of the node that answers it.

use std::sync::Arc;

use shardwell_checkpoint::Access;
use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::JobList;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;

use super::relay::relay;
use crate::checkpoint::task::Tasks;
use crate::checkpoint::{Assist, Lead};
use crate::cluster::peers::Peers;
use crate::coordinator::{Leadership, capacity};
use crate::federated::Federations;
use crate::observe::profile::Profiler;
use crate::serving::follower::Follower;
use crate::serving::read_only;
use crate::serving::tokens::{self, Tokens};
use crate::shard::Shard;
use crate::transport::reply::{DONE, Outcome, bare};

pub(crate) struct Services {
    pub(crate) leadership: Arc<Leadership>,
    /// A node that only coordinates has none.
    pub(crate) shard: Option<Arc<Shard>>,
    pub(crate) follower: Option<Arc<Follower>>,
    pub(crate) tokens: Arc<Tokens>,
    pub(crate) peers: Arc<Peers>,
    pub(crate) tasks: Arc<Tasks>,
    pub(crate) federations: Arc<Federations>,
    pub(crate) profiler: Profiler,
    /// The storage that checkpoints may use.
    pub(crate) access: Access,
    /// The node has a data folder, so its cluster's state must outlast a `stop`.
    pub(crate) is_durable: bool,
}

/// A reply's arrays.
pub(crate) enum Payload {
    Own(Buffer<u8>),
    /// A value that a thousand ranks fetch is sent from the one copy that there is.
    Shared(Arc<[u8]>),
}

impl Payload {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Shared(bytes) => bytes,
        }
    }
}

impl Services {
    /// [`answer`](Self::answer), for a caller who has proved the read-only token with this id.
    pub(crate) async fn answer_reader(
        &self,
        token_id: u64,
        call: Call,
        version: u64,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Result<(Answer, Payload), Error> {
        let token = self.tokens.find(token_id)?;
        let refuse = |what| tokens::refuse(&token, what);
        let answer = match call {
            Call::Open(open) if self.follower.is_none() => {
                tokens::check_table(&token, &open.name)?;
                let published = self.leadership.coordinator()?.cluster.published();
                let mut answer = read_only::open(published.state.table(&open.name), &open, refuse)?;
                if let Answer::Changed(changed) = &mut answer {
                    changed.state_version = published.state.version;
                }
                answer
            }
            // A follower opens nothing for writing either.
            call if tokens::is_allowed_read(&token, &call)? || matches!(call, Call::Open(_)) => {
                if let Call::Open(open) = &call {
                    tokens::check_table(&token, &open.name)?;
                }
                let (mut answer, arrays) = self.answer(call, version, payload, room).await?;
                tokens::hide(&token, &mut answer);
                return Ok((answer, arrays));
            }
            call => read_only::answer_other(&call).map_err(refuse)?,
        };
        Ok((answer, Payload::Own(Buffer::default())))
    }

    /// `version` is that of the newest state which the caller has seen. A reply may be made in `room`.
    pub(crate) async fn answer(
        &self,
        call: Call,
        version: u64,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Result<(Answer, Payload), Error> {
        let coordinator = || self.leadership.coordinator();
        if let Some(follower) = &self.follower
            && !matches!(call, Call::Describe(_) | Call::Profile(_) | Call::Stop(_))
        {
            let (answer, arrays) = follower.answer(call, payload, room).await?;
            return Ok((answer, Payload::Own(arrays)));
        }
        let (answer, arrays) = match call {
            Call::GraphRead(read) if read.relay => {
                relay(self.shard()?, &self.peers, read, version, payload).await
            }
            Call::GraphRead(read) => self.shard()?.read_graph(read, version, payload, room).await,
            Call::Pull(pull) => self.shard()?.pull(pull, version, payload, room).await,
            Call::FetchRows(fetch) => self.shard()?.fetch_rows(fetch, version, payload, room).await,
            Call::Contains(_)
            | Call::ListChanges(_)
            | Call::ListRows(_)
            | Call::Write(_)
            | Call::Scan(_)
            | Call::Search(_)
            | Call::Measure(_)
            | Call::EndSession(_)
            | Call::Decision(_)
            | Call::GraphWrite(_)
            | Call::Replicate(_)
            | Call::Compare(_)
            | Call::MendRows(_)
            | Call::Blob(_)
            | Call::JobSnapshot(_) => self.shard()?.answer(call, version, payload).await,

            Call::Testimony(testimony) => {
                self.leadership.coordinator_even_in_doubt()?.cluster.testimony(testimony).await?;
                bare(DONE)
            }
            Call::Join(join) => bare(coordinator()?.cluster.join(join).await?),
            Call::Heartbeat(heartbeat) => bare(coordinator()?.cluster.heartbeat(heartbeat).await?),
            Call::Drain(drain) => {
                let cluster = &self.leadership.coordinator_even_in_doubt()?.cluster;
                if drain.must_fit && cluster.check_certain().is_ok() {
                    capacity::check_drain(&self.peers, &cluster.published().state, drain.node_id)
                        .await?;
                }
                bare(cluster.drain(drain).await?)
            }
            Call::Open(open) => {
                let cluster = &coordinator()?.cluster;
                capacity::check_settings(&self.peers, &cluster.published().state, &open).await?;
                bare(cluster.open(open).await?)
            }
            Call::DropTable(table) => bare(coordinator()?.cluster.drop_table(table.id).await?),
            Call::Grant(token) => bare(coordinator()?.cluster.grant(token).await?),
            Call::Revoke(token) => bare(coordinator()?.cluster.revoke(token.id).await?),
            Call::Lease(lease) => bare(coordinator()?.cluster.lease(lease).await?),

            Call::Commit(commit) => bare(coordinator()?.sequencer.commit(commit).await?),
            Call::Enter(enter) => {
                bare(Answer::Verdict(coordinator()?.sequencer.enter(&enter).await?))
            }
            Call::RankHeartbeat(heartbeat) => {
                bare(Answer::Verdict(coordinator()?.sequencer.heartbeat(&heartbeat)?))
            }
            Call::Act(act) => match coordinator()?.sequencer.act(act, &payload).await? {
                (verdict, Some(value)) => {
                    return Ok((Answer::Verdict(verdict), Payload::Shared(value)));
                }
                (verdict, None) => bare(Answer::Verdict(verdict)),
            },
            Call::ListJobs(list) => {
                let jobs = coordinator()?.sequencer.list(list.member)?;
                let federations =
                    if list.member.is_none() { self.federations.list() } else { Vec::new() };
                bare(Answer::JobList(JobList { jobs, federations }))
            }

            Call::Save(save) => self.lead(save.task, |lead| lead.save(save)),
            Call::Restore(restore) => self.lead(restore.task, |lead| lead.restore(restore)),
            Call::CopyTables(copy) => self.lead(copy.task, |lead| lead.copy(copy)),
            Call::SaveShare(share) => self.assist(share.task, version, |assist| assist.save(share)),
            Call::LoadShare(share) => self.assist(share.task, version, |assist| assist.load(share)),
            Call::CopyShare(share) => self.assist(share.task, version, |assist| assist.copy(share)),
            Call::Poll(poll) => {
                self.tasks.poll(poll).await.map_err(|error| self.of_lost_task(error))
            }
            Call::Extra(extra) => {
                self.tasks.extra(extra, &payload).map_err(|error| self.of_lost_task(error))
            }

            Call::Command(command) => self.federations.answer(command, payload).await,
            Call::ParticipantCall(_) => {
                Err(Error::invalid("that needs the token of a federation's client"))
            }

            Call::Hello(_) | Call::Proof(_) => Err(Error::invalid("the handshake is over")),
            Call::ShareMemory(_) => Err(Error::invalid("only a socket can share memory")),
            Call::Describe(describe) => {
                let mut state = self.leadership.state_after(describe.known);
                if let (Some(state), true) = (&mut state, describe.without_tables) {
                    state.tables.clear();
                    state.staged.clear();
                }
                bare(state.map_or(DONE, Answer::State))
            }
            Call::Profile(profile) => self.profiler.answer(profile),
            Call::Stop(_) if self.is_durable => bare(DONE),
            Call::Stop(_) => {
                if let Err(error) = self.leadership.store.forget().await {
                    tracing::warn!("the cluster's stored state stays behind: {error}");
                }
                bare(DONE)
            }
        }?;
        Ok((answer, Payload::Own(arrays)))
    }

    /// A node that was started again has lost its tasks, and their callers are to begin them anew.
    fn of_lost_task(&self, error: Error) -> Error {
        let is_lost = self.is_durable && error.kind == ErrorKind::Unavailable;
        if is_lost { Error::moved(error.message) } else { error }
    }

    fn shard(&self) -> Result<&Arc<Shard>, Error> {
        self.shard.as_ref().ok_or_else(|| Error::invalid("this coordinator holds no rows"))
    }

    /// Starts the coordinator's side of a save, a restore or a copy.
    fn lead<F>(&self, task_id: u64, work: impl FnOnce(Lead) -> F) -> Outcome
    where
        F: Future<Output = Result<End, Error>> + Send + 'static,
    {
        let coordinator = self.leadership.coordinator()?;
        let connector = self.peers.connector.clone();
        let access = self.access.clone();
        bare(self.tasks.start(task_id, |task| work(Lead { coordinator, connector, access, task })))
    }

    /// Starts this server's share of one.
    fn assist<F>(&self, task_id: u64, version: u64, work: impl FnOnce(Assist) -> F) -> Outcome
    where
        F: Future<Output = Result<End, Error>> + Send + 'static,
    {
        let shard = self.shard()?.clone();
        let access = self.access.clone();
        bare(self.tasks.start(task_id, |task| work(Assist { shard, access, task, version })))
    }
}
