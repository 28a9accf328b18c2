//! One version of the cluster's state, arranged for answering requests.

use std::collections::HashMap;
use std::sync::Arc;

use shardwell_control::{Roles, quota_of_server};
use shardwell_model::{Error, ErrorKind};
use shardwell_store::Table;
use shardwell_wire::messages::{self, Part, Schema, State};

/// A table, as this server holds it.
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) table: Table,
    /// This server's part of `max_rows`.
    pub(super) most_rows: Option<usize>,
    /// Of a dense table.
    pub(super) size: Option<u64>,
    /// It is being copied into its replacement, which would miss a write.
    pub(super) is_fenced: bool,
    paused_micros: i64,
    lost: u32,
}

impl Entry {
    /// The table's clock at this time of day.
    pub(super) fn clock(&self, micros: u64) -> u64 {
        micros.saturating_add_signed(self.paused_micros.saturating_neg())
    }

    /// The table, with the optimizer's settings that a push asks for.
    pub(super) fn tuned(&self, part: &Part) -> Result<Table, Error> {
        let Some(tuned) = part.tuned else { return Ok(self.table) };
        self.table
            .tuned(tuned.optimizer)
            .map_err(|why| Error::invalid(format!("table {:?} exists with {why}", part.table)))
    }
}

#[derive(Default)]
pub(crate) struct View {
    pub(crate) state: State,
    pub(crate) roles: Arc<Roles>,
    /// All that was written under earlier views is in the log up to here.
    pub(super) log_index: u64,
    pub(super) staged: Vec<Entry>,
    /// By id, and their ids by name.
    tables: HashMap<u64, Entry>,
    ids: HashMap<String, u64>,
}

impl View {
    pub(super) fn new(state: State, node_id: u64) -> Result<Self, Error> {
        let (roles, owners) = (Arc::new(Roles::new(&state, node_id)), state.owners());
        let placed = owners.as_deref().zip(state.position(node_id));
        let entry = |it: &messages::Table| {
            let table =
                Table::new(&it.name, &it.settings.unwrap_or_default()).map_err(Error::invalid)?;
            let quota = |(total, (map, index))| quota_of_server(map, index, total) as usize;
            let most_rows = table.settings.max_rows.zip(placed).map(quota);
            Ok(Entry {
                id: it.id,
                table,
                most_rows,
                size: it.shape.as_ref().map(|shape| shape.sizes.iter().product()),
                is_fenced: state.staged.iter().any(|new| new.fences && new.name == it.name),
                paused_micros: it.paused_micros,
                lost: it.lost,
            })
        };
        let is_table = |it: &&messages::Table| it.schema.is_none();
        let tables = state.tables.iter().filter(is_table).map(|it| Ok((it.id, entry(it)?)));
        let tables = tables.collect::<Result<_, Error>>()?;
        let staged =
            state.staged.iter().filter(is_table).map(entry).collect::<Result<_, Error>>()?;
        let ids = state.tables.iter().map(|it| (it.name.clone(), it.id)).collect();
        Ok(Self { state, roles, log_index: 0, staged, tables, ids })
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &Entry> {
        self.tables.values()
    }

    pub(super) fn graph(&self, name: &str) -> Result<(u64, &Schema), Error> {
        let at = self.state.tables.binary_search_by(|table| table.name.as_str().cmp(name)).ok();
        if let Some(lost @ 1..) = at.map(|at| self.state.tables[at].lost) {
            return Err(Error::lost(name, lost));
        }
        let found = at.and_then(|at| {
            Some((self.state.tables[at].id, self.state.tables[at].schema.as_ref()?))
        });
        found.ok_or_else(|| Error::new(ErrorKind::NotFound, format!("there is no graph {name:?}")))
    }

    pub(super) fn with_id(&self, id: u64) -> Option<&Entry> {
        self.tables.get(&id)
    }

    pub(super) fn table(&self, part: &Part) -> Result<&Entry, Error> {
        let name = &part.table;
        shardwell_wire::table::settings::check_name(name).map_err(Error::invalid)?;
        let entry @ Entry { table, .. } = self
            .ids
            .get(name)
            .and_then(|&id| self.with_id(id))
            .ok_or_else(|| Error::no_table(name))?;
        if entry.lost > 0 {
            return Err(Error::lost(name, entry.lost));
        }
        if part.state {
            if part.dim == 0 || table.state_words().len() != part.dim as usize {
                let why = format!("table {name:?} has another optimizer now; open it again");
                return Err(Error::invalid(why));
            }
        } else if table.dim() != part.dim as usize {
            let (now, then) = (table.dim(), part.dim);
            let why =
                format!("table {name:?} was made again with dim {now}, not {then}; open it again");
            return Err(Error::invalid(why));
        }
        if entry.size != part.size {
            return Err(Error::invalid(format!(
                "table {name:?} was made again in another shape; open it again"
            )));
        }
        Ok(entry)
    }
}
