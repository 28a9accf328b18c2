//! A server's share of every table: stripes of rows, and the threads that work on them.

mod batch;
mod graph_read;
mod graph_write;
mod limits;
mod load;
mod read;
mod save;
mod steps;
mod view;
mod write;

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard};
use std::time::{Duration, Instant};

use rayon::prelude::*;
use shardwell_control::{Sessions, Stages};
use shardwell_memory::{Budget, Buffer, OutOfMemory};
use shardwell_store::{Graph, Rows};
use shardwell_wire::limits::CATCH_UP_TIMEOUT;
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Refusal, State, Write, Written};
use shardwell_wire::{SLOTS, SlotSet};
use tokio::sync::{oneshot, watch};

pub(crate) use self::graph_read::found;
pub(crate) use self::read::reply_bytes;
use self::view::View;
use crate::StartError;
use crate::memory::Allowance;
use crate::node::{DONE, Outcome, bug};

/// A request this small is done sooner than another thread could be woken for it.
const INLINE_BYTES: usize = 64 << 10;
const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

/// A range of slots under one lock.
struct Stripe {
    /// By table id.
    tables: HashMap<u64, Rows>,
    sessions: Sessions<write::Effect>,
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
    view: watch::Sender<Arc<View>>,
    stripes: Vec<RwLock<Stripe>>,
    /// By table id. Each has one lock, which a change holds for one slot at a time.
    graphs: RwLock<HashMap<u64, Arc<SharedGraph>>>,
    pool: rayon::ThreadPool,
    budget: Budget,
    /// For the gradients of steps, once the tables have taken all of theirs.
    spare: Budget,
    allowance: Allowance,
    /// The time of the last write.
    clock: AtomicU64,
    stages: Mutex<Stages<steps::Staged>>,
    /// By caller, so that a repeated `Apply` is not answered while the first is at work.
    applying: [tokio::sync::Mutex<()>; 32],
}

impl Shard {
    pub(crate) fn new(
        node_id: u64,
        cores: usize,
        allowance: Allowance,
    ) -> Result<Self, StartError> {
        shardwell_memory::limit_idle_buffers(allowance.idle_buffers);
        let pool = rayon::ThreadPoolBuilder::new()
            .num_threads(cores)
            .thread_name(|_| "shardwell-rows".into())
            // Without a handler rayon aborts. With one, a bug costs a request and not the tables.
            .panic_handler(|_| tracing::error!("a request panicked"))
            .build()
            .map_err(|error| StartError::Threads(error.to_string()))?;
        // Enough to keep the cores busy, and few enough that each gets a batch worth prefetching.
        let count = (2 * cores).next_power_of_two().clamp(4, 64);
        let stripe = |index| {
            let sessions = Sessions::new(slots_of_stripe(index, count));
            RwLock::new(Stripe { tables: HashMap::new(), sessions })
        };
        let (view, stripes) = (watch::Sender::default(), (0..count).map(stripe).collect());
        let budget = Budget::new(allowance.tables);
        Ok(Self {
            node_id,
            view,
            stripes,
            graphs: RwLock::default(),
            pool,
            budget,
            spare: Budget::new(allowance.overdraft),
            allowance,
            clock: 0.into(),
            stages: Mutex::default(),
            applying: Default::default(),
        })
    }

    pub(crate) fn view(&self) -> Arc<View> {
        self.view.borrow().clone()
    }

    /// Puts a newer state into effect.
    pub(crate) async fn adopt(self: &Arc<Self>, state: State) -> Result<(), Refusal> {
        let view = Arc::new(View::new(state, self.node_id)?);
        self.in_pool(move |shard| {
            // Rows exist before a request can name their table, and go only after none can.
            for index in 0..shard.stripes.len() {
                let mut stripe = shard.stripe_mut(index);
                let staged = view.staged.iter().map(|entry| (entry, shard.allowance.overdraft));
                for (entry, overdraft) in view.tables().map(|entry| (entry, 0)).chain(staged) {
                    let budget = shard.budget.with_overdraft(overdraft);
                    let empty = || Rows::new(&entry.table, shardwell_wire::random_u64(), &budget);
                    let rows = stripe.tables.entry(entry.id).or_insert_with(empty);
                    if rows.configure(&entry.table, entry.clock(shard.tick())).is_err() {
                        tracing::error!("no memory for a table's new settings");
                    }
                }
            }
            let all = view.state.tables.iter().chain(&view.state.staged);
            let graph = |id| {
                shard
                    .graph(id)
                    .unwrap_or_else(|| Arc::new(SharedGraph(Graph::new(&shard.budget).into())))
            };
            let graphs: HashMap<_, _> =
                all.filter(|it| it.schema.is_some()).map(|it| (it.id, graph(it.id))).collect();
            let lock = || shard.graphs.write().unwrap_or_else(PoisonError::into_inner);
            lock().extend(graphs.clone());
            shard.view.send_replace(view.clone());
            let old = std::mem::replace(&mut *lock(), graphs);
            drop(old);
            let live: HashSet<_> = view.tables().chain(&view.staged).map(|it| it.id).collect();
            for index in 0..shard.stripes.len() {
                let mut stripe = shard.stripe_mut(index);
                let dropped: Vec<_> =
                    stripe.tables.extract_if(|id, _| !live.contains(id)).collect();
                // Returning gigabytes to the system takes a while, so unlock first.
                drop(stripe);
                drop(dropped);
            }
            view.tables().for_each(|entry| shard.evict(entry));
            Ok(())
        })
        .await
    }

    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        let view = self.view_at(state_version).await?;
        let bytes = payload.len() + reply_bytes(&call)?;
        if let Call::Apply(apply) = call {
            let added = self.commit(view, apply).await?;
            return Ok((
                Answer::Written(Written { added, ..Written::default() }),
                Buffer::default(),
            ));
        }
        let bytes =
            if let Call::GraphRead(read) = &call { graph_read::work(read, bytes) } else { bytes };
        // Calls without ids are those that may visit every row or session.
        if (1..=INLINE_BYTES).contains(&bytes) {
            return self.execute(&view, &call, payload);
        }
        self.in_pool(move |shard| shard.execute(&view, &call, payload)).await
    }

    pub(crate) async fn expire_sessions(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            self.stages().handle_tick(Instant::now());
            for index in 0..self.stripes.len() {
                self.stripe_mut(index).sessions.handle_tick(Instant::now());
            }
        }
    }

    fn execute(&self, view: &View, call: &Call, payload: Buffer<u8>) -> Outcome {
        if let Call::Write(write @ Write { attempt: Some(attempt), .. }) = call {
            return self.stage(view, write, *attempt, payload);
        }
        if let Call::GraphWrite(write) = call {
            return self.stage_edit(view, write, payload);
        }
        match self.execute_once(view, call, &payload) {
            Err(refusal) if refusal.reason() == Reason::Overtaken => {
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
            Call::Measure(_) => Ok(self.measure(view)),
            Call::Write(write) => self.write(view, write, payload),
            Call::Discard(attempt) => {
                self.stages().handle_discard(*attempt);
                Ok((DONE, Buffer::default()))
            }
            Call::EndSession(end) => {
                for index in 0..self.stripes.len() {
                    self.stripe_mut(index).sessions.handle_end(end.session);
                }
                Ok((DONE, Buffer::default()))
            }
            _ => Err(Refusal::invalid("that request is not for a server")),
        }
    }

    pub(crate) async fn view_at(&self, version: u64) -> Result<Arc<View>, Refusal> {
        let mut views = self.view.subscribe();
        let caught_up = views.wait_for(|view| view.state.version >= version);
        match tokio::time::timeout(CATCH_UP_TIMEOUT, caught_up).await {
            Ok(Ok(view)) => Ok(view.clone()),
            _ => Err(Refusal::unavailable("the server has lost touch with its coordinator")),
        }
    }

    async fn in_pool<T: Send + 'static>(
        self: &Arc<Self>,
        work: impl FnOnce(&Self) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let ((sender, receiver), shard) = (oneshot::channel(), self.clone());
        self.pool.spawn(move || drop(sender.send(work(&shard))));
        receiver.await.map_err(|_| bug())?
    }

    /// Maps over all cores when called from the pool, and otherwise right here.
    fn spread<T: Send, R: Send>(
        &self,
        items: Vec<T>,
        work: impl Fn(T) -> R + Send + Sync,
    ) -> Vec<R> {
        match self.pool.current_thread_index() {
            Some(_) => items.into_par_iter().with_max_len(1).map(work).collect(),
            None => items.into_iter().map(work).collect(),
        }
    }

    fn graph(&self, id: u64) -> Option<Arc<SharedGraph>> {
        self.graphs.read().unwrap_or_else(PoisonError::into_inner).get(&id).cloned()
    }

    /// This server's slots in a stripe.
    fn slots(&self, view: &View, stripe: usize) -> SlotSet {
        slots_of_stripe(stripe, self.stripes.len())
            .filter(|&slot| view.slots.contains(slot))
            .collect()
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
fn side_pool(threads: usize) -> Result<rayon::ThreadPool, Refusal> {
    let pool = rayon::ThreadPoolBuilder::new()
        .num_threads(threads)
        .thread_name(|_| "shardwell-files".into());
    pool.build().map_err(|error| Refusal::unavailable(format!("cannot start threads: {error}")))
}

pub(crate) fn no_buffer(_: OutOfMemory) -> Refusal {
    Refusal::unavailable("the server has no memory for the request")
}
