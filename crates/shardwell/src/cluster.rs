//! The handle to a cluster.

use std::fmt;
use std::sync::Arc;

use prost::Message;
use shardwell_memory::Buffer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{self, DropTable, Open, request};

use crate::about::About;
use crate::backlog::Backlog;
use crate::batch::{self, Distinct, Order, Prepared, Reading, Writing};
use crate::client::Client;
use crate::leases::Leases;
use crate::net::{Patience, Purpose};
use crate::per_process::PerProcess;
use crate::{Error, Options, Pull, Push, Result, SparseSettings, SparseTable, Status, survey};

/// A connection to a cluster. Clones share it.
///
/// When the last handle to it or to one of its tables is dropped, queued pushes are sent. Call
/// [`close`](Self::close) or [`flush`](Self::flush) to hear of their errors.
#[derive(Clone)]
pub struct Cluster {
    id: u64,
    client: Arc<PerProcess<Closing>>,
}

struct Closing(Arc<Client>);

impl Drop for Closing {
    fn drop(&mut self) {
        let _ = self.0.close();
    }
}

impl Cluster {
    /// Connects through any node at `address`, which is `HOST:PORT` or several with commas, and
    /// waits until the cluster has all its servers.
    pub fn connect(address: &str, options: Options) -> Result<Self> {
        let client = Client::new(address, options, None)?;
        Ok(Self::new(client.topology()?.state.cluster_id, client))
    }

    fn new(id: u64, client: Client) -> Self {
        Self { id, client: Arc::new(PerProcess::new(Closing(Arc::new(client)))) }
    }

    /// Creates a table, or opens it if it exists.
    ///
    /// Another dim, init or kind of optimizer is an error. A new learning rate takes effect.
    pub fn sparse_table(&self, name: &str, settings: SparseSettings) -> Result<SparseTable> {
        SparseTable::new(
            self,
            self.open(Open { name: name.into(), settings: Some(settings), ..Open::default() })?,
        )
    }

    /// Opens a table that exists.
    pub fn open_sparse_table(&self, name: &str) -> Result<SparseTable> {
        match self.find(name)? {
            table if table.schema.is_some() => {
                Err(Error::invalid(format!("table {name:?} exists as a graph")))
            }
            table if table.shape.is_some() => {
                Err(Error::invalid(format!("table {name:?} exists as a dense table")))
            }
            table => SparseTable::new(self, table),
        }
    }

    /// The tables' names, in ascending order.
    pub fn tables(&self) -> Result<Vec<String>> {
        let client = self.client();
        let patience = client.begin()?;
        client.leases.settle(client, &patience)?;
        let state = client.state(&patience)?;
        Ok(state
            .tables
            .into_iter()
            .filter(|table| table.filler == 0)
            .map(|table| table.name)
            .collect())
    }

    /// Removes a table and frees its rows.
    pub fn drop_table(&self, name: &str) -> Result<()> {
        let call = request::Call::DropTable(DropTable { id: self.find(name)?.id });
        self.client().coordinate(call, Purpose::Write, &self.client().patience()).map(drop)
    }

    /// Reads from several tables, in one round trip to each server.
    pub fn pull(&self, pulls: &mut [Pull<'_>]) -> Result<()> {
        let mut distinct_rows = Vec::new();
        for Pull { table, ids, out, .. } in &*pulls {
            table.about().check_length(ids.len() * table.dim(), out.len())?;
            let distinct = self.distinct(ids, None)?;
            let rows = Buffer::dirty(distinct.ids().len() * table.dim())?;
            distinct_rows.push((distinct, rows));
        }
        let readings = pulls.iter().zip(&mut distinct_rows).map(|(pull, (distinct, out))| {
            Reading { table: pull.table, distinct, missing: pull.missing, out }
        });
        self.pull_distinct(readings.collect())?;
        let total = pulls.iter().map(|pull| pull.out.len()).sum();
        for (pull, (distinct, rows)) in pulls.iter_mut().zip(distinct_rows) {
            distinct.expand(pull.table.dim(), &rows, pull.out, total);
        }
        Ok(())
    }

    /// Pushes to several tables, in one round trip to each server. If one push is refused, all are.
    pub fn push(&self, pushes: &[Push<'_>]) -> Result<()> {
        self.write(Order::new(Action::Push), pushes).map(drop)
    }

    /// Like [`push`](Self::push), but returns once the gradients are copied. Later calls on this
    /// connection see the push. If it fails, the next of them gives its error and does nothing.
    pub fn push_without_waiting(&self, pushes: &[Push<'_>]) -> Result<()> {
        let client = self.client();
        client.check_open()?;
        self.check_tables(pushes.iter().map(|push| &**push.table.about()))?;
        match Prepared::new(client, Order::new(Action::Push), pushes) {
            Err(error) if error.kind() == crate::ErrorKind::Interrupted => Err(error),
            prepared => Backlog::submit(client, prepared),
        }
    }

    /// Waits until the pushes made without waiting have been applied.
    pub fn flush(&self) -> Result<()> {
        self.client().begin().map(drop)
    }

    /// The cluster's servers and tables. A server that does not answer is reported, not an error.
    pub fn status(&self) -> Result<Status> {
        let client = self.client();
        // A status is most needed when the coordinator does not answer.
        let _ = client.leases.settle(client, &Patience::brief(&client.options));
        client.begin()?;
        let topology = client.topology()?;
        // Servers keep a copy of the state, and outlive their coordinator.
        let nodes = std::iter::once(&topology.coordinator)
            .chain(&topology.servers)
            .chain([&client.atlas.entrance]);
        survey::survey(client, nodes)
    }

    /// Flushes, and closes the connection for all its handles in this process.
    pub fn close(&self) -> Result<()> {
        self.client().close()
    }

    pub(crate) fn client(&self) -> &Arc<Client> {
        &self.client.get(|parent| Closing(Arc::new(parent.0.after_fork()))).0
    }

    pub(crate) fn write(&self, order: Order, writes: &[Push<'_>]) -> Result<u64> {
        let client = self.client();
        self.check_tables(writes.iter().map(|write| &**write.table.about()))?;
        // Merging first lets it overlap with the pushes that are still queued.
        Prepared::new(client, order, writes)?.send(client, &client.begin()?)
    }

    pub(crate) fn find(&self, name: &str) -> Result<messages::Table> {
        self.open(Open { name: name.into(), ..Open::default() })
    }

    pub(crate) fn open(&self, open: Open) -> Result<messages::Table> {
        shardwell_wire::table::settings::check_name(&open.name).map_err(Error::invalid)?;
        let purpose = if open.settings.is_some() || open.schema.is_some() {
            Purpose::Write
        } else {
            Purpose::Read
        };
        let call = request::Call::Open(open);
        let client = self.client();
        let patience = client.begin()?;
        client.leases.settle(client, &patience)?;
        client
            .coordinate(call, purpose, &patience)?
            .table
            .ok_or_else(|| Error::unexpected("a table"))
    }

    pub(crate) fn check_tables<'a>(
        &self,
        mut tables: impl Iterator<Item = &'a About>,
    ) -> Result<()> {
        match tables.find(|table| table.cluster_id != self.id) {
            Some(table) => {
                Err(Error::invalid(format!("table {:?} is in another cluster", table.name)))
            }
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Cluster").field(&self.client().atlas.entrance.addresses).finish()
    }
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
    /// The status of a cluster that need not be ready.
    fn status_at(address: &str, options: Options) -> Result<Status>;
    /// Stops every node of a cluster, and gives an error for each that could not be reached.
    fn stop_at(address: &str, options: Options) -> Result<Vec<Error>>;
    /// Returns once the server with this number or address has handed over its slots and left.
    fn drain(&self, server: &str) -> Result<()>;
    fn id(&self) -> u64;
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
    fn copy_tables(&self, copies: Vec<messages::copy_tables::Copy>) -> Result<()>;
    /// What another process needs to use a table. A dense one is given as its blocks.
    fn describe_table(table: &SparseTable) -> Vec<u8>;
    fn resume_table(&self, description: &[u8]) -> Result<SparseTable>;
    fn distinct(&self, ids: &[i64], padding: Option<i64>) -> Result<Distinct>;
    fn pull_distinct(&self, readings: Vec<Reading<'_, f32>>) -> Result<()>;
    fn push_distinct(&self, writings: &[Writing<'_>]) -> Result<()>;
}

impl Internal for Cluster {
    fn resume(address: &str, options: Options, cluster_id: u64) -> Result<Self> {
        Ok(Self::new(cluster_id, Client::new(address, options, Some(cluster_id))?))
    }

    fn status_at(address: &str, options: Options) -> Result<Status> {
        let client = Client::new(address, options, None)?;
        survey::survey(&client, [&client.atlas.entrance])
    }

    fn stop_at(address: &str, options: Options) -> Result<Vec<Error>> {
        survey::stop(&Client::new(address, options, None)?)
    }

    fn drain(&self, server: &str) -> Result<()> {
        crate::drain::drain(self.client(), server)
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
        Leases::hold(self.client(), name)
    }

    fn release(&self, name: &str) {
        self.client().leases.release(name);
    }

    fn copy_tables(&self, copies: Vec<messages::copy_tables::Copy>) -> Result<()> {
        crate::checkpoint::copy_tables(self.client(), copies)
    }

    fn describe_table(table: &SparseTable) -> Vec<u8> {
        table.about().describe()
    }

    fn resume_table(&self, description: &[u8]) -> Result<SparseTable> {
        SparseTable::new(
            self,
            messages::Table::decode(description).map_err(|it| Error::invalid(it.to_string()))?,
        )
    }

    fn distinct(&self, ids: &[i64], padding: Option<i64>) -> Result<Distinct> {
        Distinct::new(ids, padding, &self.client().topology()?.routes)
    }

    fn pull_distinct(&self, readings: Vec<Reading<'_, f32>>) -> Result<()> {
        self.check_tables(readings.iter().map(|reading| &**reading.table.about()))?;
        batch::pull(self.client(), readings)
    }

    fn push_distinct(&self, writings: &[Writing<'_>]) -> Result<()> {
        self.check_tables(writings.iter().map(|writing| writing.table))?;
        batch::send_checked(self.client(), Order::new(Action::Push), writings)
    }
}
