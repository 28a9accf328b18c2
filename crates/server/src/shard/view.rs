//! One version of the cluster's state, arranged for answering requests.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use shardwell_control::cluster::quota_of_server;
use shardwell_control::replication::{Roles, Tenure};
use shardwell_memory::Budget;
use shardwell_model::limits::CATCH_UP_TIMEOUT;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_store::{RowImages, Rows, Table};
use shardwell_wire::messages::{self, Part, RowCount, Schema, SharedTable, State, TableKind};
use tokio::sync::watch;

use super::stripes::moved;

/// A table, as this server holds it.
pub(crate) struct HeldTable {
    pub(crate) id: u64,
    pub(crate) table: Table,
    /// This server's part of `max_rows`. It is set when the view is put into effect.
    pub(crate) quota: Option<usize>,
    /// The numbers in a dense table.
    pub(crate) size: Option<u64>,
    /// It is being copied into its replacement, which would miss a write.
    pub(crate) is_fenced: bool,
    paused_micros: i64,
    lost: u32,
}

impl HeldTable {
    /// The table's clock at this time of day.
    pub(crate) fn clock(&self, micros: u64) -> u64 {
        micros.saturating_add_signed(self.paused_micros.saturating_neg())
    }

    /// The size of so many rows in a log.
    pub(crate) fn image_bytes(&self, rows: usize) -> u64 {
        RowImages::new(&self.table, rows).bytes() as u64
    }

    /// The table, with the optimizer's settings that a push asks for.
    pub(crate) fn tuned(&self, part: &Part) -> Result<Table, Error> {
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
    /// The log's, when the view was put into effect.
    pub(crate) tenure: Tenure,
    /// The tables that a restore or a copy is filling.
    pub(crate) staged: Vec<HeldTable>,
    /// By id. Graphs are not among them.
    tables: HashMap<u64, Arc<HeldTable>>,
    /// The tables' ids, by name.
    ids: HashMap<Arc<str>, u64>,
    /// By id: the rows that each table had when its quota was set, unless it had none.
    row_counts: BTreeMap<u64, u64>,
    /// The tables and graphs that the view before lacked, or had otherwise. After a change of the
    /// servers, the map or the staged tables, that is all of them.
    pub(crate) changed: Vec<SharedTable>,
    /// The ids of the tables and graphs, staged or not, that only the view before had.
    pub(crate) dropped: HashSet<u64>,
}

impl View {
    /// The view that follows this one. It shares the tables that the new state leaves alone.
    pub(crate) fn next(&self, state: State, node_id: u64) -> Result<Self, Error> {
        let old = &self.state;
        let (mut changed, gone) = state.tables_since(old);
        let names = gone.iter().chain(changed.iter().map(|table| &table.name));
        let replaced: Vec<_> = names.filter_map(|name| old.table(name)).collect();
        let mut dropped: HashSet<_> =
            replaced.iter().copied().chain(&old.staged).map(|table| table.id).collect();
        for table in changed.iter().map(|table| &**table).chain(&state.staged) {
            dropped.remove(&table.id);
        }
        let mut view = Self { roles: Arc::new(Roles::new(&state, node_id)), ..Self::default() };
        if state.servers == old.servers && state.map == old.map && state.staged == old.staged {
            view.tables = self.tables.clone();
            view.ids = self.ids.clone();
            view.row_counts = self.row_counts.clone();
            for table in replaced {
                view.tables.remove(&table.id);
                view.ids.remove(table.name.as_str());
                view.row_counts.remove(&table.id);
            }
        } else {
            changed = state.tables.clone();
        }
        let fencing = state.staged.iter().filter(|table| table.fences);
        let fenced: HashSet<_> = fencing.map(|table| &table.name).collect();
        let held = |table: &messages::Table| {
            let settings = table.settings.unwrap_or_default();
            Ok(HeldTable {
                id: table.id,
                table: Table::new(&table.name, &settings).map_err(Error::invalid)?,
                quota: None,
                size: table.shape.as_ref().map(|shape| shape.sizes.iter().product()),
                is_fenced: fenced.contains(&table.name),
                paused_micros: table.paused_micros,
                lost: table.lost,
            })
        };
        let staged = state.staged.iter().filter(|table| !table.is_graph());
        view.staged = staged.map(held).collect::<Result<_, Error>>()?;
        for table in changed.iter().filter(|table| !table.is_graph()) {
            view.tables.insert(table.id, Arc::new(held(table)?));
            view.ids.insert(table.name.as_str().into(), table.id);
        }
        Ok(Self { state, changed, dropped, ..view })
    }

    /// Sets the quota of each changed table with `max_rows`, from the number of rows that `count`
    /// finds. Returns the counts behind all quotas.
    pub(crate) fn set_quotas(&mut self, node_id: u64, count: impl Fn(u64) -> u64) -> Vec<RowCount> {
        for table in &self.changed {
            if let Some(held) = self.tables.get_mut(&table.id)
                && held.table.settings.max_rows.is_some()
            {
                let rows = count(table.id);
                let quota = quota_of_server(&self.state, table, node_id, rows);
                let held = Arc::get_mut(held).expect("no other view has a changed table");
                held.quota = quota.map(|quota| quota as usize);
                if rows > 0 {
                    self.row_counts.insert(table.id, rows);
                }
            }
        }
        self.row_counts.iter().map(|(&table_id, &rows)| RowCount { table_id, rows }).collect()
    }

    pub(crate) fn tables(&self) -> impl Iterator<Item = &HeldTable> {
        self.tables.values().map(|held| &**held)
    }

    pub(crate) fn changed_tables(&self) -> impl Iterator<Item = &HeldTable> {
        self.changed.iter().filter_map(|table| self.with_id(table.id))
    }

    /// The slots that a request names, which must all be led by this server.
    pub(crate) fn led(&self, slots: &[u8]) -> Result<SlotSet, Error> {
        let slots = SlotSet::from_bytes(slots);
        if slots.is_subset(&self.roles.led) { Ok(slots) } else { Err(moved()) }
    }

    /// A graph's id and schema.
    pub(crate) fn graph(&self, name: &str) -> Result<(u64, &Schema), Error> {
        match self.state.table(name).map(|table| (table, table.kind())) {
            Some((table, _)) if table.lost > 0 => Err(Error::lost(name, table.lost)),
            Some((table, TableKind::Graph(schema))) => Ok((table.id, schema)),
            _ => Err(Error::new(ErrorKind::NotFound, format!("there is no graph {name:?}"))),
        }
    }

    pub(crate) fn with_id(&self, id: u64) -> Option<&HeldTable> {
        self.tables.get(&id).map(|held| &**held)
    }

    pub(crate) fn new_rows(&self, held: &HeldTable, budget: &Budget) -> Rows {
        // The same seed on every server, and after a restart, lets a scan or a copy go on there.
        Rows::new(&held.table, self.state.seed_of(held.id), budget)
    }

    pub(crate) fn live_or_staged(&self, id: u64) -> Option<&HeldTable> {
        self.with_id(id).or_else(|| self.staged.iter().find(|held| held.id == id))
    }

    /// The table that a part of a request means, if it is still as the client thinks.
    pub(crate) fn table(&self, part: &Part) -> Result<&HeldTable, Error> {
        let name = &part.table;
        shardwell_wire::table::settings::check_name(name).map_err(Error::invalid)?;
        let entry @ HeldTable { table, .. } = self
            .ids
            .get(name.as_str())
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
            let now = table.dim();
            let then = part.dim;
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

/// The table was dropped or replaced under a read, which starts again with the newer view.
pub(crate) fn overtaken() -> Error {
    Error::new(ErrorKind::Overtaken, "a table keeps being replaced")
}

/// The view that is in effect.
#[derive(Default)]
pub(crate) struct Views {
    current: watch::Sender<Arc<View>>,
    /// No newer one will come.
    is_last: AtomicBool,
}

impl Views {
    pub(crate) fn current(&self) -> Arc<View> {
        self.current.borrow().clone()
    }

    /// Waits until the view is at least as new as the state that a client has seen.
    pub(crate) async fn at(&self, version: u64) -> Result<Arc<View>, Error> {
        let current = self.current();
        if current.state.version >= version {
            return Ok(current);
        }
        let mut views = self.current.subscribe();
        let caught_up =
            views.wait_for(|view| view.state.version >= version || self.is_last.load(SeqCst));
        match tokio::time::timeout(CATCH_UP_TIMEOUT, caught_up).await {
            Ok(Ok(view)) if view.state.version >= version => Ok(view.clone()),
            _ => Err(Error::moved("the server has lost touch with its coordinator")),
        }
    }

    pub(crate) fn publish(&self, view: Arc<View>) {
        self.current.send_replace(view);
    }

    /// Refuses the requests that wait for a newer view, which would hold up a server that leaves.
    pub(crate) fn end(&self) {
        self.is_last.store(true, SeqCst);
        self.current.send_modify(|_| {});
    }
}
