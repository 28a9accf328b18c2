//! Cuts a call into blocks of bounded size, and those into each server's requests.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shardwell_model::limits::{BLOCK_BYTES, MAX_TABLES};
use shardwell_model::{SlotSet, slot_of};

use super::Distinct;
use crate::about::About;
use crate::topology::Routes;
use crate::{Error, Result};

/// Requests for dense tables are small, so that a server works on each in cache.
const DENSE_BLOCK_BYTES: usize = 2 << 20;

/// What one request carries, for as long as the map is the one that its ids were sorted by.
pub(super) struct Block {
    server: usize,
    /// For each table of the call, some of its distinct ids. Every request names every table, so
    /// that all servers refuse a bad call alike and none applies half of it.
    ids: Vec<Range<usize>>,
    /// The slots in which it is not yet done.
    pub(super) left: SlotSet,
}

/// For each table, stretches of its distinct ids in ascending order of slot.
pub(super) type Runs = Vec<Vec<Range<usize>>>;

/// No ids make no blocks.
pub(super) fn blocks(tables: &[(&Distinct, &About)]) -> Vec<Block> {
    let mut blocks = Vec::new();
    for server in 0..tables.iter().map(|(it, _)| it.routes.shares.len()).max().unwrap_or(0) {
        let mut room = 0;
        for (table, &(distinct, about)) in tables.iter().enumerate() {
            // Bytes count for more where requests are to be smaller.
            let most =
                if about.dense.is_some() { DENSE_BLOCK_BYTES } else { distinct.routes.block_bytes };
            let weight = BLOCK_BYTES / most;
            let bytes_per_id = weight * (size_of::<i64>() + about.dim() * size_of::<f32>());
            let mut ids = distinct.of_server(server);
            while !ids.is_empty() {
                if room < bytes_per_id {
                    blocks.push(Block { server, ..Block::without_ids(tables.len()) });
                    room = BLOCK_BYTES;
                }
                let count = ids.len().min(room / bytes_per_id).max(1);
                blocks.last_mut().expect("pushed above").ids[table] = ids.start..ids.start + count;
                ids.start += count;
                room = room.saturating_sub(count * bytes_per_id);
            }
        }
    }
    blocks
}

impl Block {
    pub(super) fn without_ids(tables: usize) -> Self {
        Self { server: 0, ids: vec![0..0; tables], left: SlotSet::all() }
    }

    /// What is left of it, by the servers that have it now.
    pub(super) fn route(
        &self,
        tables: &[(&Distinct, &About)],
        routes: &Arc<Routes>,
    ) -> Vec<(usize, Runs)> {
        let none = || vec![Vec::new(); self.ids.len()];
        if self.ids.iter().all(Range::is_empty) {
            let servers = routes.shares.iter().enumerate().filter(|(_, it)| it.meets(&self.left));
            return servers.map(|(server, _)| (server, none())).collect();
        }
        if self.left == SlotSet::all()
            && tables.iter().all(|(it, _)| Arc::ptr_eq(&it.routes, routes))
        {
            return vec![(self.server, self.ids.iter().map(|ids| vec![ids.clone()]).collect())];
        }
        let owner =
            |id| self.left.contains(slot_of(id)).then(|| routes.owners[slot_of(id)] as usize);
        let mut servers = BTreeMap::new();
        for (table, (range, (distinct, _))) in self.ids.iter().zip(tables).enumerate() {
            let mut start = range.start;
            for run in
                distinct.ids()[range.clone()].chunk_by(|&left, &right| owner(left) == owner(right))
            {
                if let Some(server) = owner(run[0]) {
                    servers.entry(server).or_insert_with(none)[table]
                        .push(start..start + run.len());
                }
                start += run.len();
            }
        }
        servers.into_iter().collect()
    }
}

pub(super) fn count(runs: &[Range<usize>]) -> usize {
    runs.iter().map(Range::len).sum()
}

pub(super) fn check_count(tables: usize) -> Result<()> {
    if tables <= MAX_TABLES {
        return Ok(());
    }
    Err(Error::invalid(format!("a call takes at most {MAX_TABLES} tables, not {tables}")))
}
