//! One version of the cluster's state, arranged for answering requests.

use std::collections::HashMap;

use shardwell_store::Table;
use shardwell_wire::SlotSet;
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::{Part, Refusal, State};

#[derive(Default)]
pub(crate) struct View {
    pub(crate) state: State,
    /// This server's slots.
    pub(super) slots: SlotSet,
    /// By name, each with its id.
    tables: HashMap<String, (u64, Table)>,
}

impl View {
    pub(super) fn new(state: State, node_id: u64) -> Result<Self, Refusal> {
        let index = state.servers.iter().position(|server| server.node_id == node_id);
        let placed = state.map.as_ref().zip(index);
        let slots = placed.map(|(map, index)| shardwell_control::slots_of_server(map, index));
        let mut tables = HashMap::new();
        for entry in &state.tables {
            let table = Table::new(&entry.name, &entry.settings.unwrap_or_default());
            tables.insert(entry.name.clone(), (entry.id, table.map_err(Refusal::invalid)?));
        }
        Ok(Self { state, slots: slots.unwrap_or_default(), tables })
    }

    pub(super) fn tables(&self) -> impl Iterator<Item = (u64, &Table)> {
        self.tables.values().map(|(id, table)| (*id, table))
    }

    /// The id and settings of a part's table.
    pub(super) fn table(&self, part: &Part) -> Result<(u64, &Table), Refusal> {
        let name = &part.table;
        shardwell_wire::settings::check_name(name).map_err(Refusal::invalid)?;
        let (id, table) = self.tables.get(name).ok_or_else(|| Refusal::no_table(name))?;
        if table.dim() != part.dim as usize {
            let (now, then) = (table.dim(), part.dim);
            let why =
                format!("table {name:?} was made again with dim {now}, not {then}; open it again");
            return Err(Refusal::invalid(why));
        }
        Ok((*id, table))
    }

    pub(super) fn check_map(&self, version: u64) -> Result<(), Refusal> {
        match self.state.map.as_ref().map_or(0, |map| map.version) {
            ours if ours == version && ours > 0 => Ok(()),
            ours => {
                let why = format!("the request follows map {version}, and the server map {ours}");
                Err(Refusal::new(Reason::WrongMap, why))
            }
        }
    }
}
