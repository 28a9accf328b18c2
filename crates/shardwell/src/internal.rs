//! For the Python package and the command line, which are released with this crate. Anything here
//! may change in any release.

use shardwell_memory::Buffer;
use shardwell_wire::messages::Open;
pub use shardwell_wire::messages::{Target, copy_tables::Copy};
pub use xxhash_rust::xxh3::xxh3_64;

pub use crate::lookup::{Ahead, Bags, Fetched, Gradient, Lookup, Prefetcher, Strided, Wanted};
pub use crate::memory::{collect, copied};
pub use crate::table::{Distinct, Writing};
use crate::{Cluster, Error, Options, Result, SparseSettings, SparseTable, Status, admin};

/// What a process does at its end, for one that ends in ways of its own.
pub mod exit {
    pub use crate::exit::{conclude, end_failed, hand_over, report_loss, settle};
}

/// How [`Internal::sparse_table_with`] treats a table.
#[derive(Debug, Default)]
pub struct Opening {
    /// The settings that one which exists keeps, by their names in JSON.
    pub kept: Vec<String>,
    /// One that exists gives way to an empty one.
    pub replace: bool,
    /// A new one goes once no connection holds it. This one must hold it first.
    pub temporary: bool,
}

/// What the Python package and the command line need beyond the public methods.
#[allow(missing_docs)]
pub trait Internal: Sized {
    /// A handle to the cluster with this id, which connects when it is first used.
    fn resume(address: &str, options: Options, cluster_id: u64) -> Result<Self>;
    /// Like `connect`, but an address where nothing listens is soon given up.
    fn connect_running(address: &str, options: Options) -> Result<Self>;
    /// The status of a cluster that need not be ready.
    fn status_at(address: &str, options: Options) -> Result<Status>;
    /// Stops every node of a cluster, and gives an error for each that could not be reached.
    fn stop_at(address: &str, options: Options) -> Result<Vec<Error>>;
    /// Returns once the server with this number or address has handed over its slots and left.
    /// With `force`, one that is down is given up.
    fn drain(&self, server: &str, force: bool) -> Result<()>;
    fn id(&self) -> u64;
    /// Closes it as dropping its last handle would, for a garbage collector.
    fn close_unattended(&self);
    fn sparse_table_with(
        &self,
        name: &str,
        settings: SparseSettings,
        how: Opening,
    ) -> Result<SparseTable>;
    /// Keeps a temporary table until it has been released as often, or this connection ends.
    fn hold(&self, name: &str) -> Result<()>;
    fn release(&self, name: &str);
    /// Copies tables on the servers. This connection must hold the names of new ones.
    fn copy_tables(&self, copies: Vec<Copy>) -> Result<()>;
    fn of_table(table: &SparseTable) -> &Self;
    /// What another process needs to use a table. A dense one is given as its blocks.
    fn describe_table(table: &SparseTable) -> Vec<u8>;
    fn resume_table(&self, description: &[u8]) -> Result<SparseTable>;
    fn distinct(&self, ids: &[i64], padding: Option<i64>) -> Result<Distinct>;
    /// Each lookup's distinct ids and their rows, in one round trip to each server.
    fn fetch(&self, wanted: &[Wanted<'_>]) -> Result<Vec<Fetched>>;
    /// Each lookup's output, from the rows of its distinct ids.
    fn pool(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Vec<Buffer<f32>>>;
    /// The same outputs as the columns of one. They must have equally many rows.
    fn pool_together(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Buffer<f32>>;
    /// From the gradient of each lookup's output to that of its distinct rows.
    fn unpool(&self, lookups: Vec<(&Lookup, Strided<&[f32]>)>) -> Result<Vec<Gradient>>;
    fn push_distinct(&self, writings: &[Writing<'_>]) -> Result<()>;
}

impl Internal for Cluster {
    fn resume(address: &str, options: Options, cluster_id: u64) -> Result<Self> {
        Self::lazy(address, options, cluster_id)
    }

    fn connect_running(address: &str, options: Options) -> Result<Self> {
        Self::connect_if_running(address, options)
    }

    fn status_at(address: &str, options: Options) -> Result<Status> {
        admin::status_at(address, options)
    }

    fn stop_at(address: &str, options: Options) -> Result<Vec<Error>> {
        admin::stop_at(address, options)
    }

    fn drain(&self, server: &str, force: bool) -> Result<()> {
        admin::drain(self, server, force)
    }

    fn close_unattended(&self) {
        crate::exit::report(self.close());
    }

    fn id(&self) -> u64 {
        self.id
    }

    fn sparse_table_with(
        &self,
        name: &str,
        settings: SparseSettings,
        how: Opening,
    ) -> Result<SparseTable> {
        let Opening { kept, replace, temporary } = how;
        let settings = Some(settings);
        let open =
            Open { name: name.into(), settings, kept, replace, temporary, ..Open::default() };
        SparseTable::new(self, self.open(open)?)
    }

    fn hold(&self, name: &str) -> Result<()> {
        self.leases().hold(name)?;
        self.shared().close_at_exit();
        Ok(())
    }

    fn release(&self, name: &str) {
        self.leases().release(name);
    }

    fn copy_tables(&self, copies: Vec<Copy>) -> Result<()> {
        self.copy(copies)
    }

    fn of_table(table: &SparseTable) -> &Self {
        table.cluster()
    }

    fn describe_table(table: &SparseTable) -> Vec<u8> {
        table.metadata().describe()
    }

    fn resume_table(&self, description: &[u8]) -> Result<SparseTable> {
        SparseTable::resume(self, description)
    }

    fn distinct(&self, ids: &[i64], padding: Option<i64>) -> Result<Distinct> {
        self.deduplicate(ids, padding)
    }

    fn fetch(&self, wanted: &[Wanted<'_>]) -> Result<Vec<Fetched>> {
        self.mend_rows(wanted)
    }

    fn pool(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Vec<Buffer<f32>>> {
        self.pool_each(lookups)
    }

    fn pool_together(&self, lookups: &[(&Lookup, &[f32])]) -> Result<Buffer<f32>> {
        self.pool_side_by_side(lookups)
    }

    fn unpool(&self, lookups: Vec<(&Lookup, Strided<&[f32]>)>) -> Result<Vec<Gradient>> {
        self.unpool_each(lookups)
    }

    fn push_distinct(&self, writings: &[Writing<'_>]) -> Result<()> {
        self.push_step(writings)
    }
}
