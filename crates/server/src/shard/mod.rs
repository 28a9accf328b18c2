//! A server's share of every table and graph.
//!
//! [`Shard`] owns a few parts, each with its own lock. An operation is a short-lived struct that
//! borrows only the parts which it uses.

mod background;
mod blobs;
mod checkpoint;
mod cold;
mod compaction;
mod dispatch;
mod graph;
mod job;
mod learners;
mod maintenance;
mod replication;
pub(crate) mod serving;
mod stripes;
mod table;
mod txn;
mod view;
mod wal;
mod workers;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use shardwell_wire::messages::{Heartbeat, LeaseGrant, TxnId};
use tokio::sync::watch;

use self::checkpoint::load::Loader;
use self::checkpoint::save::Saver;
pub(crate) use self::checkpoint::side_pool;
use self::cold::Cold;
pub use self::cold::SPILL_ALL;
use self::graph::Graphs;
pub(crate) use self::graph::read::found;
use self::maintenance::adopt::Adopter;
use self::maintenance::sweep::{Sweep, Sweeper};
use self::replication::Replication;
use self::replication::apply::Applier;
use self::replication::copy::Copier;
use self::replication::secondary::Secondary;
use self::stripes::Stripes;
pub(crate) use self::stripes::moved;
pub(crate) use self::table::batch::arrays;
pub(crate) use self::table::pull::narrow;
use self::table::{Tables, WriteClock};
use self::txn::Txns;
use self::txn::prepared::SharedPrepared;
pub(crate) use self::view::View;
use self::view::Views;
use self::wal::Wal;
use self::wal::compact::Compactor;
use self::wal::replay::Replayer;
use self::workers::Workers;
use crate::config::StartError;
use crate::lifecycle::Lifecycle;
use crate::memory::Budgets;
use crate::observe::counters::Counters;

pub(crate) struct Shard {
    pub(crate) views: Views,
    stripes: Stripes,
    graphs: Graphs,
    prepared: SharedPrepared,
    replication: Replication,
    sweeper: Sweeper,
    clock: WriteClock,
    workers: Workers,
    budgets: Budgets,
    counters: Arc<Counters>,
    lifecycle: Arc<Lifecycle>,
}

impl Shard {
    /// `cold` is the file for the rows that memory has no room for, and the folder's limit.
    pub(crate) fn new(
        node_id: u64,
        cores: usize,
        budgets: Budgets,
        cold: Option<(PathBuf, Option<u64>)>,
        counters: Arc<Counters>,
        lifecycle: Arc<Lifecycle>,
    ) -> Result<Self, StartError> {
        shardwell_memory::limit_idle_buffers(budgets.allowance.idle_buffers);
        let graphs = Graphs::default();
        let open = |(path, max_disk): (PathBuf, _)| {
            Cold::open(&path, max_disk, cores, budgets.clone(), graphs.clone())
                .map_err(|error| StartError::Data(format!("cannot open {path:?}: {error}")))
        };
        Ok(Self {
            views: Views::default(),
            stripes: Stripes::new(cores, cold.map(open).transpose()?),
            graphs,
            prepared: SharedPrepared::default(),
            replication: Replication::new(node_id, lifecycle.clone()),
            sweeper: Sweeper::default(),
            clock: WriteClock::default(),
            workers: Workers::new(cores)?,
            budgets,
            counters,
            lifecycle,
        })
    }

    /// What the coordinator should know of this server. It waits for no stripe's lock.
    pub(crate) fn heartbeat(&self) -> Heartbeat {
        Heartbeat { unswept: self.sweeper.unswept().to_bytes(), ..self.replication.heartbeat() }
    }

    /// Signalled when the coordinator should get a heartbeat at once.
    pub(crate) fn report_due(&self) -> watch::Receiver<()> {
        self.replication.report_due.subscribe()
    }

    /// `asked` is when the heartbeat was sent that the grant answers.
    pub(crate) fn take_lease(&self, grant: LeaseGrant, asked: Instant) {
        self.replication.take_lease(grant, asked);
    }

    /// The transactions in this server's slots whose clients have long been silent.
    pub(crate) fn abandoned_txns(&self) -> Vec<TxnId> {
        let led = self.views.current().roles.led;
        self.prepared.lock().handle_tick(&led, Instant::now())
    }

    pub(crate) fn saver(&self) -> Saver<'_> {
        Saver { stripes: &self.stripes, graphs: &self.graphs, cores: self.workers.cores() }
    }

    /// Sweeps first, or a sweep that is under way would take the new rows with the old.
    pub(crate) fn loader(&self) -> Loader<'_> {
        self.sweep().run();
        let Self { stripes, graphs, budgets, workers, .. } = self;
        let cores = workers.cores().min(budgets.allowance.most_readers());
        Loader { stripes, graphs, budgets, cores }
    }

    fn tables(&self) -> Tables<'_> {
        Tables { stripes: &self.stripes, replication: &self.replication, clock: &self.clock }
    }

    fn txns(&self) -> Txns<'_> {
        let Self { stripes, graphs, prepared, replication, budgets, .. } = self;
        Txns { stripes, graphs, prepared, replication, budgets, tables: self.tables() }
    }

    fn sweep(&self) -> Sweep<'_> {
        let Self { sweeper, stripes, graphs, replication, .. } = self;
        Sweep { sweeper, stripes, graphs, report_due: &replication.report_due }
    }

    fn secondary(&self) -> Secondary<'_> {
        let Self { stripes, replication, .. } = self;
        Secondary { stripes, replication, applier: self.applier(), sweep: self.sweep() }
    }

    fn applier(&self) -> Applier<'_> {
        Applier { graphs: &self.graphs, prepared: &self.prepared, budgets: &self.budgets }
    }

    fn compactor(&self) -> Compactor<'_> {
        let Self { views, stripes, graphs, prepared, replication, .. } = self;
        Compactor { views, stripes, graphs, prepared, wal: &replication.wal }
    }

    pub(crate) fn replayer(&self) -> Replayer<'_> {
        let Self { stripes, workers, lifecycle, .. } = self;
        Replayer { stripes, workers, lifecycle, applier: self.applier() }
    }

    pub(crate) fn wal(&self) -> &Wal {
        &self.replication.wal
    }

    fn copier(&self) -> Copier<'_> {
        let Self { stripes, graphs, prepared, replication, .. } = self;
        Copier { stripes, graphs, prepared, replication }
    }

    fn adopter(&self) -> Adopter<'_> {
        let Self { views, stripes, graphs, prepared, replication, budgets, .. } = self;
        Adopter {
            views,
            stripes,
            graphs,
            prepared,
            replication,
            budgets,
            lifecycle: &self.lifecycle,
            sweep: self.sweep(),
            tables: self.tables(),
        }
    }

    /// Stops the node if a panic has left any part half changed.
    fn stop_if_torn(&self) {
        if self.stripes.is_poisoned()
            || self.graphs.is_poisoned()
            || self.prepared.is_poisoned()
            || self.replication.is_poisoned()
        {
            self.lifecycle.fail_after_panic();
        }
    }
}
