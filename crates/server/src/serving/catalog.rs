//! The tables that a follower serves at one moment. A request reads from one catalog throughout.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwell_checkpoint::Stamp;
use shardwell_memory::Budget;
use shardwell_model::Error;
use shardwell_store::serving::RowFormat;
use shardwell_store::{Absent, Rows, Table};
use shardwell_wire::messages::{self, Part, SharedTable, TableKind};
use shardwell_wire::table::settings::Dtype;

use super::copy::TableCopy;

#[derive(Clone, Default)]
pub(super) struct Catalog {
    pub(super) tables: BTreeMap<String, Arc<Served>>,
    pub(super) checkpoint: Option<Stamp>,
}

pub(super) struct Served {
    /// As clients see it.
    pub(super) description: SharedTable,
    pub(super) copy: Arc<TableCopy>,
    /// The cluster that it comes from.
    pub(super) cluster_id: u64,
    table: Table,
    /// Reading these gives initial values.
    no_rows: Rows,
}

/// The format in which a follower keeps a table, if `asked` is its `--dtype`.
pub(super) fn format_of(table: &messages::Table, asked: Option<RowFormat>) -> RowFormat {
    let settings = table.settings.unwrap_or_default();
    let dim = settings.dim as usize;
    let is_half = settings.dtype() == Dtype::Float16;
    let exact = if is_half { RowFormat::Float16 } else { RowFormat::Float32 };
    let exact = table.served_dtype.parse().unwrap_or(exact);
    // A dense table's rows are long blocks, of weights that have no scale in common.
    let is_sparse = table.kind() == TableKind::Sparse;
    asked.filter(|asked| is_sparse && asked.words(dim) < exact.words(dim)).unwrap_or(exact)
}

impl Served {
    pub(super) fn new(
        source: &messages::Table,
        cluster_id: u64,
        copy: impl FnOnce(&Table) -> Arc<TableCopy>,
    ) -> Result<Self, Error> {
        let settings = source.settings.unwrap_or_default();
        let table = Table::new(&source.name, &settings).map_err(Error::invalid)?;
        let copy = copy(&table);
        let description = messages::Table {
            name: source.name.clone(),
            id: copy.id,
            settings: Some(settings),
            shape: source.shape.clone(),
            origin: source.origin,
            served_dtype: copy.layout.format.name().into(),
            ..Default::default()
        };
        let no_rows = Rows::new(&table, 0, &Budget::new(0));
        Ok(Self { description: description.into(), copy, cluster_id, table, no_rows })
    }

    /// Gives the ids that were not `found` their initial values.
    pub(super) fn initialize(&self, ids: &[i64], found: &[u8], out: &mut [f32]) {
        let dim = self.table.dim();
        let absent = || (0..ids.len()).filter(|&at| found[at] == 0);
        let absent_ids: Vec<_> = absent().map(|at| ids[at]).collect();
        let mut initial = vec![0.0; absent_ids.len() * dim];
        self.no_rows.read(&self.table, &absent_ids, Absent::Initial, &mut initial);
        for (at, row) in absent().zip(initial.chunks(dim)) {
            out[at * dim..][..dim].copy_from_slice(row);
        }
    }
}

impl Catalog {
    /// A table that is to be read.
    pub(super) fn named(&self, name: &str) -> Result<&Arc<Served>, Error> {
        let served = self.tables.get(name).ok_or_else(|| Error::no_table(name))?;
        served.copy.check_whole().map(|()| served)
    }

    /// The table that a part of a request means, if it is still as the client thinks.
    pub(super) fn table(&self, part: &Part) -> Result<&Served, Error> {
        let name = &part.table;
        let served = self.named(name)?;
        let size = served.description.shape.as_ref().map(|shape| shape.sizes.iter().product());
        if part.state {
            Err(Error::invalid(format!("a follower has no optimizer state of table {name:?}")))
        } else if served.table.dim() != part.dim as usize || size != part.size {
            let why = format!("table {name:?} was made again in another shape; open it again");
            Err(Error::invalid(why))
        } else {
            Ok(served)
        }
    }
}
