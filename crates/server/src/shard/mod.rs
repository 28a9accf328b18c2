//! A server's share of every table: stripes of rows, and the threads that work on them.

mod adopt;
mod batch;
mod copy;
mod follow;
mod graph_read;
mod graph_write;
mod limits;
mod load;
mod log;
mod pools;
mod read;
mod save;
mod staging;
mod steps;
mod view;
mod write;

use std::collections::{BTreeSet, HashMap};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::Instant;

use shardwell_control::{Log, Roles, Sessions, Stages};
use shardwell_memory::{Budget, Buffer, OutOfMemory};
use shardwell_model::limits::CATCH_UP_TIMEOUT;
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet};
use shardwell_store::{Graph, Rows};
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{JobSnapshot, Write};
use tokio::sync::watch;

pub(crate) use self::graph_read::found;
use self::pools::{Effort, Pools};
pub(crate) use self::read::reply_bytes;
use self::view::View;
use crate::memory::Allowance;
use crate::node::{DONE, Outcome};
use crate::{StartError, lock};

/// A range of slots under one lock. Their graphs, stages and log change only under it too.
struct Stripe {
    /// By table id.
    tables: HashMap<u64, Rows>,
    sessions: Sessions<write::Effect>,
    roles: Arc<Roles>,
    /// Slots that still have rows which are to go.
    unswept: SlotSet,
    /// Part of slot 0.
    memo: (JobSnapshot, Vec<u8>),
}

impl Stripe {
    fn check_leads(&self, slots: &SlotSet) -> Result<(), Error> {
        if slots.is_subset(&self.roles.led) { Ok(()) } else { Err(moved()) }
    }
}

pub(crate) fn moved() -> Error {
    Error::moved("some slots are moving to another server")
}

struct SharedGraph(RwLock<Graph>);

impl SharedGraph {
    fn read(&self) -> RwLockReadGuard<'_, Graph> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    fn write(&self) -> RwLockWriteGuard<'_, Graph> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(crate) struct Shard {
    node_id: u64,
    pub(crate) view: watch::Sender<Arc<View>>,
    stripes: Vec<RwLock<Stripe>>,
    /// By table id. Each has one lock, which a change holds for one slot at a time.
    graphs: RwLock<HashMap<u64, Arc<SharedGraph>>>,
    pools: Pools,
    pub(crate) budget: Budget,
    /// For the gradients of steps, once the tables have taken all of theirs.
    spare: Budget,
    allowance: Allowance,
    /// The time of the last write.
    clock: AtomicU64,
    stages: Mutex<Stages<staging::Waiting>>,
    /// By caller, so that a repeated `Decision` is not answered while the first is at work.
    applying: [Arc<tokio::sync::Mutex<()>>; 32],
    log: Mutex<Log<log::Record>>,
    /// Signalled when a follower may have more to get, and when a write may have its outcome.
    pub(crate) stirred: watch::Sender<()>,
    acknowledged: watch::Sender<()>,
    /// Signalled when the coordinator should hear something at once.
    pub(crate) news: watch::Sender<()>,
    /// Set when a change could not be passed on or taken over, so this server must not go on.
    pub(crate) fatal: watch::Sender<bool>,
    /// With this version in effect and until then, no backup takes over.
    lease: Mutex<(u64, Instant)>,
    /// By slot: the learner that has its copy, and since when it learns.
    copied: Mutex<HashMap<usize, (u64, u64)>>,
    failing: Mutex<BTreeSet<u64>>,
    sweeping: Mutex<()>,
    /// That of all stripes, for heartbeats, which must not wait for their locks.
    unswept: Mutex<SlotSet>,
}

impl Shard {
    pub(crate) fn new(
        node_id: u64,
        cores: usize,
        allowance: Allowance,
    ) -> Result<Self, StartError> {
        shardwell_memory::limit_idle_buffers(allowance.idle_buffers);
        // Enough to keep the cores busy, and few enough that each gets a batch worth prefetching.
        let count = (2 * cores).next_power_of_two().clamp(4, 64);
        let stripe = |index| {
            let sessions = Sessions::new(slots_of_stripe(index, count));
            let (tables, roles, unswept, memo) = Default::default();
            RwLock::new(Stripe { tables, sessions, roles, unswept, memo })
        };
        let (view, stripes) = (watch::Sender::default(), (0..count).map(stripe).collect());
        let budget = Budget::new(allowance.tables);
        Ok(Self {
            node_id,
            view,
            stripes,
            graphs: RwLock::default(),
            pools: Pools::new(cores)?,
            budget,
            spare: Budget::new(allowance.overdraft),
            allowance,
            clock: 0.into(),
            stages: Mutex::default(),
            applying: Default::default(),
            log: Mutex::default(),
            stirred: watch::Sender::default(),
            acknowledged: watch::Sender::default(),
            news: watch::Sender::default(),
            fatal: watch::Sender::default(),
            lease: Mutex::new((u64::MAX, Instant::now())),
            copied: Mutex::default(),
            failing: Mutex::default(),
            sweeping: Mutex::default(),
            unswept: Mutex::default(),
        })
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// `is_quiet` lets a block of rows stay on the thread that read it.
    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
        is_quiet: bool,
    ) -> Outcome {
        let (view, ticket) = (self.view_at(state_version).await?, lock(&self.log).ticket());
        let bytes = payload.len() + reply_bytes(&call)?;
        let is_write = matches!(
            call,
            Call::Write(_) | Call::GraphWrite(_) | Call::Decision(_) | Call::JobSnapshot(_)
        );
        let effort = match &call {
            Call::GraphRead(read) => Effort::of(graph_read::work(read, bytes)),
            Call::Write(write) if write.action().is_whole_table() => Effort::Long,
            Call::Replicate(feed) if follow::is_long(feed) => Effort::Long,
            Call::Replicate(_) | Call::Measure(_) | Call::Scan(_) | Call::EndSession(_) => {
                Effort::Bounded
            }
            Call::Pull(_) | Call::Write(_) if is_quiet => Effort::of_block(bytes),
            _ => Effort::of(bytes),
        };
        let outcome = match call {
            Call::Replicate(feed) => {
                return self.work(effort, move |shard| shard.follow(&view, feed, payload)).await;
            }
            Call::Measure(measure) if measure.slots.is_empty() => {
                return self.work(effort, move |shard| shard.measure(&view, &measure)).await;
            }
            Call::Decision(apply) => self.commit(view.clone(), apply).await,
            call => {
                let view = view.clone();
                self.work(effort, move |shard| shard.execute(&view, &call, payload)).await
            }
        };
        match is_write {
            true => self.flush(ticket).await?,
            false => self.confirm(&view, ticket).await?,
        }
        outcome
    }

    fn execute(&self, view: &View, call: &Call, payload: Buffer<u8>) -> Outcome {
        if let Call::Write(write @ Write { txn: Some(_), .. }) = call {
            return self.stage(view, write, payload);
        }
        if let Call::GraphWrite(write) = call {
            return self.stage_edit(write, payload);
        }
        match self.execute_once(view, call, &payload) {
            Err(error) if error.kind == ErrorKind::Overtaken => {
                self.execute_once(&self.view(), call, &payload)
            }
            outcome => outcome,
        }
    }

    fn execute_once(&self, view: &View, call: &Call, payload: &[u8]) -> Outcome {
        match call {
            Call::Pull(pull) => self.pull(view, pull, payload),
            Call::Contains(contains) => self.contains(view, contains, payload),
            Call::Scan(scan) => self.scan(view, scan.clone()),
            Call::GraphRead(read) => self.read_graph(view, read, payload),
            Call::Measure(measure) => self.measure(view, measure),
            Call::Write(write) => self.write(view, write, payload),
            Call::JobSnapshot(memo) => self.keep_memo(*memo, payload),
            Call::EndSession(end) => {
                for index in 0..self.stripes.len() {
                    self.stripe_mut(index).sessions.handle_end(end.session);
                }
                Ok((DONE, Buffer::default()))
            }
            _ => Err(Error::invalid("that request is not for a server")),
        }
    }

    pub(crate) async fn view_at(&self, version: u64) -> Result<Arc<View>, Error> {
        let mut views = self.view.subscribe();
        let caught_up = views.wait_for(|view| view.state.version >= version);
        match tokio::time::timeout(CATCH_UP_TIMEOUT, caught_up).await {
            Ok(Ok(view)) => Ok(view.clone()),
            _ => Err(Error::moved("the server has lost touch with its coordinator")),
        }
    }

    fn graph(&self, id: u64) -> Option<Arc<SharedGraph>> {
        self.graphs.read().unwrap_or_else(PoisonError::into_inner).get(&id).cloned()
    }

    /// Those of `slots` that are in a stripe.
    fn within(&self, stripe: usize, slots: &SlotSet) -> SlotSet {
        SlotSet::range(slots_of_stripe(stripe, self.stripes.len())).intersection(slots)
    }

    /// The stripes that have any of `slots`, each with those.
    fn by_stripe(&self, slots: &SlotSet) -> Vec<(usize, SlotSet)> {
        let all = (0..self.stripes.len()).map(|stripe| (stripe, self.within(stripe, slots)));
        all.filter(|(_, slots)| !slots.is_empty()).collect()
    }

    fn stripe(&self, index: usize) -> RwLockReadGuard<'_, Stripe> {
        self.stripes[index].read().unwrap_or_else(PoisonError::into_inner)
    }

    fn stripe_mut(&self, index: usize) -> RwLockWriteGuard<'_, Stripe> {
        self.stripes[index].write().unwrap_or_else(PoisonError::into_inner)
    }
}

fn slots_of_stripe(index: usize, stripes: usize) -> Range<usize> {
    index * SLOTS / stripes..(index + 1) * SLOTS / stripes
}

/// Threads for a save or a restore, whose waits for storage must not hold requests up.
fn side_pool(threads: usize) -> Result<rayon::ThreadPool, Error> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|_| "shardwell-files".into());
    pool.build().map_err(|error| Error::unavailable(format!("cannot start threads: {error}")))
}

pub(crate) fn no_buffer(_: OutOfMemory) -> Error {
    Error::unavailable("the server has no memory for the request")
}
