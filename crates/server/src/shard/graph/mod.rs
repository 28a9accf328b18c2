//! A server's slots of each graph. They are written only by transactions.

pub(crate) mod read;
mod rows;
mod sample;

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard, RwLockWriteGuard};

use shardwell_memory::Budget;
use shardwell_model::SlotSet;
use shardwell_store::{Graph, Tier};
use shardwell_wire::messages::TableUsage;

use super::view::View;
use crate::sync::{lock, read_lock, write_lock};

pub(crate) struct SharedGraph {
    /// A large change holds the lock for one slot at a time.
    graph: RwLock<Graph>,
    claims: Mutex<()>,
}

impl SharedGraph {
    /// Held from reading a counter until a claim on it is prepared.
    pub(crate) fn lock_claims(&self) -> MutexGuard<'_, ()> {
        lock(&self.claims)
    }

    pub(crate) fn read(&self) -> RwLockReadGuard<'_, Graph> {
        read_lock(&self.graph)
    }

    pub(crate) fn write(&self) -> RwLockWriteGuard<'_, Graph> {
        write_lock(&self.graph)
    }
}

/// By table id. Clones share them.
#[derive(Clone, Default)]
pub(crate) struct Graphs(Arc<RwLock<HashMap<u64, Arc<SharedGraph>>>>);

impl Graphs {
    pub(crate) fn get(&self, id: u64) -> Option<Arc<SharedGraph>> {
        read_lock(&self.0).get(&id).cloned()
    }

    pub(crate) fn all(&self) -> Vec<Arc<SharedGraph>> {
        read_lock(&self.0).values().cloned().collect()
    }

    pub(crate) fn ids(&self) -> Vec<u64> {
        read_lock(&self.0).keys().copied().collect()
    }

    /// With a tier, its features can be cold.
    pub(crate) fn create_if_missing(
        &self,
        view: &View,
        id: u64,
        budget: &Budget,
        tier: Option<&Arc<Tier>>,
    ) {
        let new = || {
            let mut graph = Graph::new(budget);
            tier.into_iter().for_each(|tier| graph.set_tier(tier, view.state.seed_of(id)));
            Arc::new(SharedGraph { graph: graph.into(), claims: Mutex::default() })
        };
        write_lock(&self.0).entry(id).or_insert_with(new);
    }

    pub(crate) fn retain(&self, is_live: impl Fn(u64) -> bool) {
        let dropped: Vec<_> = write_lock(&self.0).extract_if(|&id, _| !is_live(id)).collect();
        // Returning gigabytes to the system takes a while, so it is done without the lock.
        drop(dropped);
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.0.read().map_or(true, |graphs| graphs.values().any(|it| it.graph.is_poisoned()))
    }

    /// `usages` go with the view's tables.
    pub(crate) fn add_usage(&self, view: &View, slots: &SlotSet, usages: &mut [TableUsage]) {
        for (usage, table) in usages.iter_mut().zip(&view.state.tables) {
            let Some(graph) = self.get(table.id) else { continue };
            let graph = graph.read();
            let (nodes, edges) = graph.counts(slots);
            usage.rows = nodes as u64;
            usage.edges = edges as u64;
            usage.bytes = graph.bytes() as u64;
            for class in graph.classes() {
                usage.cold_rows += class.rows.cold_count() as u64;
                usage.cold_bytes += class.rows.cold_bytes();
            }
        }
    }
}
