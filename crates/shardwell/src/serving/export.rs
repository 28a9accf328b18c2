//! A table's weights in a file, which needs no cluster.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use shardwell_export::Writer;
use shardwell_model::Error as Refusal;
use shardwell_model::limits::BLOCK_BYTES;
use shardwell_store::Table;
use shardwell_store::serving::RowFormat;

use crate::{Error, Missing, Result, SparseSettings, SparseTable, memory};

impl SparseTable {
    /// Writes the ids, weights and settings to a `.safetensors` file on this machine, and gives the
    /// number of rows. The file appears whole or not at all. It has the rows that `items` gives.
    pub fn export(&self, path: impl AsRef<Path>, format: RowFormat) -> Result<u64> {
        let path = path.as_ref();
        if path.extension().is_none_or(|extension| extension != "safetensors") {
            return Err(Error::invalid(format!("{path:?} must end in .safetensors")));
        }
        let name = self.name();
        // A restore may have changed the settings since this handle was made.
        let current = self.cluster().open_sparse_table(name)?;
        let table = Table::new(name, current.settings()).map_err(Error::invalid)?;
        let mut writer = Writer::new(path, name, &table, format)?;
        for batch in current.items(BLOCK_BYTES / (8 + 4 * table.dim()))? {
            let (ids, weights) = batch?;
            writer.add(&ids, &weights)?;
        }
        if self.cluster().open_sparse_table(name)?.metadata().id() != current.metadata().id() {
            let why = format!("table {name:?} was replaced meanwhile; nothing was exported");
            return Err(Refusal::unavailable(why).into());
        }
        let rows = writer.rows();
        let deadline = self.cluster().client().deadline();
        writer.finish(|| deadline.check_interrupt())?.publish()?;
        Ok(rows)
    }
}

/// A sparse table's export, mapped into memory. Clones share it, and processes share its pages.
///
/// Each page is checked when it is first read, and damage is an error of the kind
/// [`CorruptCheckpoint`](crate::ErrorKind::CorruptCheckpoint).
#[derive(Clone)]
pub struct Export(Arc<shardwell_export::Export>);

impl Export {
    /// Opens what [`SparseTable::export`] or `shardwell checkpoint export` wrote.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Ok(Self(Arc::new(shardwell_export::Export::open(path.as_ref())?)))
    }

    /// Opens one table in a folder that has all the tables of a checkpoint.
    pub fn open_in(folder: impl AsRef<Path>, table: &str) -> Result<Self> {
        Self::open(folder.as_ref().join(shardwell_export::file_name(table)))
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        self.0.name()
    }

    /// The numbers in a row.
    pub fn dim(&self) -> usize {
        self.0.dim()
    }

    /// How the file keeps its weights.
    pub fn format(&self) -> RowFormat {
        self.0.format()
    }

    /// The table's settings, unless the export is too old to have them.
    pub fn settings(&self) -> Option<&SparseSettings> {
        self.0.settings()
    }

    /// The number of rows.
    pub fn len(&self) -> u64 {
        self.0.rows() as u64
    }

    /// Whether it has no rows.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Each id's row, as [`SparseTable::pull`] gives it.
    pub fn pull(&self, ids: &[i64], missing: Missing) -> Result<Vec<f32>> {
        let mut rows = memory::zeroed(ids.len() * self.dim())?;
        self.pull_into(ids, missing, &mut rows).map(|()| rows)
    }

    /// The same, into an array of the right length.
    pub fn pull_into(&self, ids: &[i64], missing: Missing, out: &mut [f32]) -> Result<()> {
        let needed = ids.len() * self.dim();
        if out.len() != needed {
            let why = format!("these ids need {needed} numbers, not {}", out.len());
            return Err(Error::invalid(why));
        }
        Ok(self.0.pull(ids, missing.on_wire(), out)?)
    }

    /// Whether each id has a row.
    pub fn contains(&self, ids: &[i64]) -> Result<Vec<bool>> {
        let mut found = memory::zeroed(ids.len())?;
        self.0.contains(ids, &mut found)?;
        Ok(found)
    }

    /// At most `most` ids and their rows, in the file's order, after the first `skipped`.
    pub fn rows(&self, skipped: usize, most: usize) -> Result<(Vec<i64>, Vec<f32>)> {
        let first = skipped.min(self.0.rows());
        let count = most.min(self.0.rows() - first);
        let mut ids = memory::zeroed(count)?;
        let mut rows = memory::zeroed(count * self.dim())?;
        self.0.read(first, &mut ids, &mut rows)?;
        Ok((ids, rows))
    }

    /// Reads and checks all of the file now.
    pub fn verify(&self) -> Result<()> {
        self.verify_while(|| Ok(()))
    }

    /// The same, until `go_on` fails.
    #[doc(hidden)]
    pub fn verify_while(&self, go_on: impl FnMut() -> Result<()>) -> Result<()> {
        self.0.verify(go_on)
    }
}

impl fmt::Debug for Export {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_tuple("Export").field(&self.0.path()).finish()
    }
}
