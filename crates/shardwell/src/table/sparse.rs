//! The handle to a sparse table.

use std::sync::Arc;

use prost::Message;
use shardwell_model::{Error as Refusal, SlotSet};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{self, Measure, Open, TableKind, request};

use super::{Items, Missing, Pull, Push, Reading, TableMetadata, WriteOp};
use crate::transport::Purpose;
use crate::{Cluster, Error, Result, SparseSettings, memory};

impl Cluster {
    /// Creates a table, or opens it if it exists.
    ///
    /// Another dim, init or kind of optimizer is an error. A new learning rate takes effect.
    pub fn sparse_table(&self, name: &str, settings: SparseSettings) -> Result<SparseTable> {
        let open = Open { name: name.into(), settings: Some(settings), ..Open::default() };
        SparseTable::new(self, self.open(open)?)
    }

    /// Opens a table that exists.
    pub fn open_sparse_table(&self, name: &str) -> Result<SparseTable> {
        let table = self.find(name)?;
        match table.kind() {
            TableKind::Sparse => SparseTable::new(self, table),
            other => Err(Error::invalid(format!("table {name:?} exists as {other}"))),
        }
    }
}

/// Rows of `dim` numbers, keyed by any 64-bit id. Arrays of rows are flat, one row after another.
///
/// A write is applied once, however often it is resent. A NaN, an infinity or a wrong length
/// refuses all of it.
#[derive(Clone, Debug)]
pub struct SparseTable {
    pub(super) cluster: Cluster,
    metadata: Arc<TableMetadata>,
    /// It reads float32, whatever the connection's precision.
    is_exact: bool,
}

impl SparseTable {
    pub(crate) fn new(cluster: &Cluster, table: messages::Table) -> Result<Self> {
        let metadata = TableMetadata::new(cluster.id, table)?.into();
        Ok(Self { cluster: cluster.clone(), metadata, is_exact: false })
    }

    /// A handle from what [`TableMetadata::describe`] gave.
    pub(crate) fn resume(cluster: &Cluster, description: &[u8]) -> Result<Self> {
        let table = messages::Table::decode(description);
        Self::new(cluster, table.map_err(|error| Error::invalid(error.to_string()))?)
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        &self.metadata.name
    }

    /// The numbers in a row.
    pub fn dim(&self) -> usize {
        self.metadata.dim()
    }

    /// The settings, as they were when this handle was made.
    pub fn settings(&self) -> &SparseSettings {
        &self.metadata.settings
    }

    /// Each id's row. Changes nothing.
    pub fn pull(&self, ids: &[i64], missing: Missing) -> Result<Vec<f32>> {
        let mut rows = memory::zeroed(ids.len() * self.dim())?;
        self.cluster.pull(&mut [Pull::new(self, ids, missing, &mut rows)])?;
        Ok(rows)
    }

    /// Sums the gradients of each repeated id, then moves each row by one step of the optimizer.
    pub fn push(&self, ids: &[i64], gradients: &[f32]) -> Result<()> {
        self.write(Action::Push, ids, gradients)
    }

    /// Sets rows, and leaves the optimizer's state as it is. Of a repeated id, the last row counts.
    pub fn assign(&self, ids: &[i64], rows: &[f32]) -> Result<()> {
        self.write(Action::Assign, ids, rows)
    }

    /// Adds to rows. One that does not exist starts from its initial value.
    pub fn add(&self, ids: &[i64], deltas: &[f32]) -> Result<()> {
        self.write(Action::Add, ids, deltas)
    }

    /// Removes rows, with their optimizer state. An id without a row is no error.
    pub fn remove(&self, ids: &[i64]) -> Result<()> {
        self.write(Action::Remove, ids, &[])
    }

    /// Removes every row.
    pub fn clear(&self) -> Result<()> {
        self.write(Action::Clear, &[], &[])
    }

    /// Multiplies every row's occurrences and clicks by `decay`, and then removes the rows whose
    /// score, `0.1 * (occurrences - clicks) + clicks`, is below `min_score`. Gives their number.
    pub fn shrink(&self, decay: f32, min_score: f32) -> Result<u64> {
        let op = WriteOp { decay, min_score, ..WriteOp::new(Action::Shrink) };
        self.cluster.write(op, &[Push::new(self, &[], &[])])
    }

    /// Whether each id has a row.
    pub fn contains(&self, ids: &[i64]) -> Result<Vec<bool>> {
        let distinct = self.cluster.deduplicate(ids, None)?;
        let mut found = memory::zeroed(distinct.ids().len())?;
        let reading =
            Reading { table: self, distinct: &distinct, missing: Missing::Init, out: &mut found };
        self.cluster.shared().contains_on_servers(vec![reading])?;
        memory::collect(distinct.positions().iter().map(|&position| found[position as usize] != 0))
    }

    /// The number of rows.
    #[allow(clippy::len_without_is_empty, reason = "it is a request, not a field")]
    pub fn len(&self) -> Result<u64> {
        let client = self.cluster.client();
        let measure = |slots| request::Call::Measure(Measure { slots });
        let deadline = self.cluster.begin()?;
        let mut rows = 0;
        for (_, answer) in client.ask_slots(SlotSet::all(), measure, Purpose::Read, &deadline)? {
            let Answer::Usage(usage) = answer else { return Err(Error::unexpected("a count")) };
            let table = usage.tables.iter().find(|table| table.name == self.name());
            let table = table.ok_or_else(|| Refusal::no_table(self.name()))?;
            if table.lost > 0 {
                return Err(Refusal::lost(self.name(), table.lost).into());
            }
            rows += table.rows;
        }
        Ok(rows)
    }

    /// All ids and their rows, at most `batch` at a time, in no particular order. A row that
    /// exists throughout appears exactly once, whatever is written meanwhile.
    pub fn items(&self, batch: usize) -> Result<Items> {
        Items::new(self.clone(), batch)
    }

    /// A handle whose `items` and `assign` read and write the rows' optimizer state.
    #[doc(hidden)]
    pub fn optimizer_state(&self) -> Result<Self> {
        Ok(Self { metadata: Arc::new(self.metadata.of_state()?), ..self.exact() })
    }

    /// A handle whose pulls are never rounded, for rows that are to be saved or written back.
    #[doc(hidden)]
    pub fn exact(&self) -> Self {
        Self { is_exact: true, ..self.clone() }
    }

    /// So is a dense table, whose numbers are all pulled, changed and assigned again.
    pub(crate) fn is_read_exactly(&self) -> bool {
        self.is_exact || self.metadata.dense.is_some()
    }

    /// The `init_key` that gives a table of another name this one's initial values.
    #[doc(hidden)]
    pub fn init_key(&self) -> Result<Option<u64>> {
        let table = shardwell_store::Table::new(self.name(), self.settings());
        Ok(table.map_err(Error::invalid)?.settings_for_copy().init_key)
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    pub(crate) fn metadata(&self) -> &Arc<TableMetadata> {
        &self.metadata
    }

    fn write(&self, action: Action, ids: &[i64], values: &[f32]) -> Result<()> {
        self.cluster.write(WriteOp::new(action), &[Push::new(self, ids, values)]).map(drop)
    }
}
