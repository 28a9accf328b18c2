//! A server's share of a graph. Every list is kept slot by slot, which bounds each change's work,
//! and the slots' arrays share an arena.

mod adjacency;
mod arena;
mod classes;
mod doomed;
mod draw;
mod journal;
mod labelled;
mod lists;
mod lookups;
mod nodes;
mod read;
mod removal;
mod sample;
mod short;
mod slab;
mod slot_edit;
mod slot_values;
mod spans;
mod sums;
#[cfg(test)]
mod tests;
mod transfer;
mod values;
mod write;

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwell_memory::{Budget, Charge};
use shardwell_model::SlotSet;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::list_key::Kind;

use self::adjacency::Adjacency;
use self::classes::Classes;
pub use self::classes::{Class, encode_value};
pub use self::doomed::Doomed;
pub use self::journal::Changes;
use self::journal::Journal;
use self::lists::Lists;
pub use self::nodes::Nodes;
pub use self::read::Page;
pub use self::sample::Chooser;
pub use self::slot_edit::SlotEdit;
use self::slot_values::SlotValues;
pub use self::transfer::Export;
pub use self::values::Values;
use crate::table::Tier;

pub struct Graph {
    nodes: Lists<Nodes>,
    edges: Lists<Adjacency>,
    /// A value is here or in a class.
    values: Lists<SlotValues>,
    classes: Classes,
    /// The next id of each edge type. They belong to the slot of node 0.
    counters: BTreeMap<ListKey, i64>,
    journal: Journal,
    /// What it holds on the heap. Memory is reserved before a change, so this only records it.
    charge: Charge,
}

impl Graph {
    pub fn new(budget: &Budget) -> Self {
        Self {
            nodes: Lists::default(),
            edges: Lists::default(),
            values: Lists::default(),
            classes: Classes::default(),
            counters: BTreeMap::new(),
            journal: Journal::new(budget),
            charge: budget.charge(),
        }
    }

    /// Lets the values that it gets from now on go to the disk. `seed` must be the same after a restart.
    pub fn set_tier(&mut self, tier: &Arc<Tier>, seed: u64) {
        self.classes.tier = Some((tier.clone(), seed, self.charge.budget().clone()));
    }

    /// The memory that it occupies.
    pub fn bytes(&self) -> usize {
        self.charge.bytes()
            + self.edges.page_bytes()
            + self.values.page_bytes()
            + self.classes.bytes()
            + self.journal.bytes()
    }

    /// The nodes and the edges in some slots.
    pub fn counts(&self, slots: &SlotSet) -> (usize, usize) {
        let sets = self.nodes.iter().filter(|(key, _)| key.is_node_set());
        let nodes = sets.flat_map(|(_, list)| slots.iter().map(|slot| list.parts[slot].len()));
        let outgoing = self.edges.iter().filter(|(key, _)| key.kind() == Kind::Out);
        let edges =
            outgoing.flat_map(|(_, list)| slots.iter().map(|slot| list.parts[slot].slab.count));
        (nodes.sum(), edges.sum())
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        self.nodes = Lists::default();
        self.edges = Lists::default();
        self.values = Lists::default();
        self.charge.budget().note_freed(self.charge.bytes());
    }
}
