//! One version of the cluster's state, arranged for answering requests.

use std::collections::HashMap;

use shardwell_control::{quota_of_server, slots_of_server};
use shardwell_store::Table;
use shardwell_wire::SlotSet;
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::{self, Part, Refusal, Schema, State};

/// A table, as this server holds it.
pub(super) struct Entry {
    pub(super) id: u64,
    pub(super) table: Table,
    /// This server's part of `max_rows`.
    pub(super) most_rows: Option<usize>,
    /// Of a dense table.
    pub(super) size: Option<u64>,
    paused_micros: i64,
}

impl Entry {
    /// The table's clock at this time of day.
    pub(super) fn clock(&self, micros: u64) -> u64 {
        micros.saturating_add_signed(self.paused_micros.saturating_neg())
    }
}

#[derive(Default)]
pub(crate) struct View {
    pub(crate) state: State,
    /// This server's slots.
    pub(super) slots: SlotSet,
    pub(super) staged: Vec<Entry>,
    /// By name.
    tables: HashMap<String, Entry>,
}

impl View {
    pub(super) fn new(state: State, node_id: u64) -> Result<Self, Refusal> {
        let index = state.servers.iter().position(|server| server.node_id == node_id);
        let placed = state.map.as_ref().zip(index);
        let slots = placed.map(|(map, index)| slots_of_server(map, index));
        let entry = |it: &messages::Table| {
            let table =
                Table::new(&it.name, &it.settings.unwrap_or_default()).map_err(Refusal::invalid)?;
            let quota = |(total, (map, index))| quota_of_server(map, index, total) as usize;
            let most_rows = table.settings.max_rows.zip(placed).map(quota);
            Ok(Entry {
                id: it.id,
                table,
                most_rows,
                size: it.shape.as_ref().map(|shape| shape.sizes.iter().product()),
                paused_micros: it.paused_micros,
            })
        };
        let is_table = |it: &&messages::Table| it.schema.is_none();
        let tables =
            state.tables.iter().filter(is_table).map(|it| Ok((it.name.clone(), entry(it)?)));
        let tables = tables.collect::<Result<_, Refusal>>()?;
        let staged =
            state.staged.iter().filter(is_table).map(entry).collect::<Result<_, Refusal>>()?;
        Ok(Self { state, slots: slots.unwrap_or_default(), staged, tables })
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = &Entry> {
        self.tables.values()
    }

    pub(super) fn graph(&self, name: &str) -> Result<(u64, &Schema), Refusal> {
        let at = self.state.tables.binary_search_by(|table| table.name.as_str().cmp(name)).ok();
        let found = at.and_then(|at| {
            Some((self.state.tables[at].id, self.state.tables[at].schema.as_ref()?))
        });
        found.ok_or_else(|| Refusal::new(Reason::NotFound, format!("there is no graph {name:?}")))
    }

    pub(super) fn table_with_id(&self, name: &str, id: u64) -> Option<&Entry> {
        self.tables.get(name).filter(|entry| entry.id == id)
    }

    pub(super) fn table(&self, part: &Part) -> Result<&Entry, Refusal> {
        let name = &part.table;
        shardwell_wire::settings::check_name(name).map_err(Refusal::invalid)?;
        let entry @ Entry { table, .. } =
            self.tables.get(name).ok_or_else(|| Refusal::no_table(name))?;
        if table.dim() != part.dim as usize {
            let (now, then) = (table.dim(), part.dim);
            let why =
                format!("table {name:?} was made again with dim {now}, not {then}; open it again");
            return Err(Refusal::invalid(why));
        }
        if entry.size != part.size {
            return Err(Refusal::invalid(format!(
                "table {name:?} was made again in another shape; open it again"
            )));
        }
        Ok(entry)
    }

    pub(crate) fn check_map(&self, version: u64) -> Result<(), Refusal> {
        match self.state.map.as_ref().map_or(0, |map| map.version) {
            ours if ours == version && ours > 0 => Ok(()),
            ours => {
                let why = format!("the request follows map {version}, and the server map {ours}");
                Err(Refusal::new(Reason::WrongMap, why))
            }
        }
    }
}
