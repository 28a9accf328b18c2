//! Cuts a call's ids into chunks of bounded size, and those into each server's requests.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use shardwell_model::limits::{BLOCK_BYTES, MAX_TABLES};
use shardwell_model::{SlotSet, slot_of};

use super::{Distinct, TableMetadata};
use crate::routing::Routes;
use crate::{Error, Result};

/// Requests for dense tables are small, so that a server works on each in cache.
const DENSE_CHUNK_BYTES: usize = 2 << 20;

/// A call's chunks, and what is left of each.
pub(super) struct Chunks<'a> {
    tables: Vec<(&'a Distinct, &'a TableMetadata)>,
    chunks: Vec<Chunk>,
}

/// What one request carries, for as long as the map is the one that the ids were sorted by.
struct Chunk {
    server: usize,
    /// For each table of the call, some of its distinct ids. Every request names every table, so
    /// that all servers refuse a bad call alike and none applies half of it.
    ids: Vec<Range<usize>>,
    /// The slots in which it is not yet done.
    left: SlotSet,
}

/// The part of a chunk that one server holds now.
pub(crate) struct Piece {
    pub(super) chunk: usize,
    pub(super) server: usize,
    pub(super) runs: Runs,
    /// It is all of its chunk.
    pub(super) is_whole: bool,
}

/// For each table, stretches of its distinct ids in ascending order of slot.
pub(super) type Runs = Vec<Vec<Range<usize>>>;

impl<'a> Chunks<'a> {
    /// No ids make no chunks.
    pub(super) fn new(tables: Vec<(&'a Distinct, &'a TableMetadata)>) -> Self {
        let servers = tables.iter().map(|(distinct, _)| distinct.routes.slots.len()).max();
        let mut chunks = Vec::new();
        for server in 0..servers.unwrap_or(0) {
            let mut room = 0;
            for (table, &(distinct, metadata)) in tables.iter().enumerate() {
                let limit = match metadata.dense {
                    Some(_) => DENSE_CHUNK_BYTES,
                    None => distinct.routes.chunk_bytes,
                };
                // Tables with different limits share a chunk, so bytes count in proportion.
                let weight = BLOCK_BYTES / limit;
                let cost_per_id = weight * (size_of::<i64>() + metadata.dim() * size_of::<f32>());
                let mut ids = distinct.of_server(server);
                while !ids.is_empty() {
                    if room < cost_per_id {
                        chunks.push(Chunk::empty(server, tables.len()));
                        room = BLOCK_BYTES;
                    }
                    let count = ids.len().min(room / cost_per_id).max(1);
                    let chunk = chunks.last_mut().expect("pushed above");
                    chunk.ids[table] = ids.start..ids.start + count;
                    ids.start += count;
                    room = room.saturating_sub(count * cost_per_id);
                }
            }
        }
        Self { tables, chunks }
    }

    /// One chunk that names no ids, and goes to every server.
    pub(super) fn of_whole_tables(tables: Vec<(&'a Distinct, &'a TableMetadata)>) -> Self {
        Self { chunks: vec![Chunk::empty(0, tables.len())], tables }
    }

    pub(super) fn len(&self) -> usize {
        self.chunks.len()
    }

    /// The slots in which a chunk is not yet done.
    pub(super) fn left(&self, chunk: usize) -> &SlotSet {
        &self.chunks[chunk].left
    }

    pub(super) fn mark_done(&mut self, chunk: usize, slots: &SlotSet) {
        self.chunks[chunk].left = self.left(chunk).difference(slots);
    }

    /// What is left, by the servers that have it under `routes`.
    pub(super) fn route(&self, routes: &Arc<Routes>) -> Vec<Piece> {
        let is_sorted_for_routes =
            self.tables.iter().all(|(distinct, _)| Arc::ptr_eq(&distinct.routes, routes));
        let mut pieces = Vec::new();
        for (number, chunk) in self.chunks.iter().enumerate() {
            let is_whole = is_sorted_for_routes && chunk.left == SlotSet::all();
            let mut add =
                |server, runs| pieces.push(Piece { chunk: number, server, runs, is_whole });
            if chunk.ids.iter().all(Range::is_empty) {
                for (server, slots) in routes.slots.iter().enumerate() {
                    if slots.meets(&chunk.left) {
                        add(server, self.no_runs());
                    }
                }
            } else if is_whole {
                add(chunk.server, chunk.ids.iter().map(|ids| vec![ids.clone()]).collect());
            } else {
                self.route_by_id(chunk, routes).into_iter().for_each(|(to, runs)| add(to, runs));
            }
        }
        pieces
    }

    /// The slow way, for a chunk that is partly done or whose slots have moved.
    fn route_by_id(&self, chunk: &Chunk, routes: &Routes) -> BTreeMap<usize, Runs> {
        let owner = |id| {
            let slot = slot_of(id);
            chunk.left.contains(slot).then_some(routes.owners[slot] as usize)
        };
        let mut servers = BTreeMap::new();
        for (table, (range, (distinct, _))) in chunk.ids.iter().zip(&self.tables).enumerate() {
            let ids = &distinct.ids()[range.clone()];
            let mut start = range.start;
            for run in ids.chunk_by(|&left, &right| owner(left) == owner(right)) {
                if let Some(server) = owner(run[0]) {
                    let runs = servers.entry(server).or_insert_with(|| self.no_runs());
                    runs[table].push(start..start + run.len());
                }
                start += run.len();
            }
        }
        servers
    }

    fn no_runs(&self) -> Runs {
        vec![Vec::new(); self.tables.len()]
    }
}

impl Piece {
    /// The positions of the tables that it has ids of.
    pub(super) fn tables(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().enumerate().filter(|(_, runs)| count(runs) > 0).map(|(at, _)| at)
    }
}

impl Chunk {
    fn empty(server: usize, tables: usize) -> Self {
        Self { server, ids: vec![0..0; tables], left: SlotSet::all() }
    }
}

/// The ids in one table's runs.
pub(super) fn count(runs: &[Range<usize>]) -> usize {
    runs.iter().map(Range::len).sum()
}

pub(super) fn check_table_count(tables: usize) -> Result<()> {
    if tables <= MAX_TABLES {
        return Ok(());
    }
    Err(Error::invalid(format!("a call takes at most {MAX_TABLES} tables, not {tables}")))
}
