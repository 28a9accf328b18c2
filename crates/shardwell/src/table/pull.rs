//! A pull: each id is asked for once, and the replies are read straight into an array of rows.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_wire::messages::{self, Part, request};
use shardwell_wire::table::dense::Blocks;

use super::chunks::{Chunks, Runs, check_table_count, count};
use super::{Distinct, SparseTable};
use crate::cluster::Shared;
use crate::routing::{Request, Split, Topology};
use crate::transport::{Call, Purpose, Response};
use crate::{Cluster, Result};

/// What an id without a row reads as.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Missing {
    /// The value that its row would start from.
    #[default]
    Init,
    /// Zeros.
    Zeros,
    /// Nothing: the pull fails, and names the id.
    Error,
}

impl Missing {
    fn on_wire(self) -> messages::Missing {
        match self {
            Self::Init => messages::Missing::Init,
            Self::Zeros => messages::Missing::Zeros,
            Self::Error => messages::Missing::Error,
        }
    }
}

/// One table's part of [`Cluster::pull`].
#[derive(Debug)]
pub struct Pull<'a> {
    table: &'a SparseTable,
    ids: &'a [i64],
    missing: Missing,
    out: &'a mut [f32],
}

impl<'a> Pull<'a> {
    /// Reads the rows of `ids` into `out`, one after another.
    pub fn new(
        table: &'a SparseTable,
        ids: &'a [i64],
        missing: Missing,
        out: &'a mut [f32],
    ) -> Self {
        Self { table, ids, missing, out }
    }
}

/// One table's part of a read whose ids are already distinct.
pub struct Reading<'a, T> {
    /// The table to read.
    pub table: &'a SparseTable,
    /// The ids to read.
    pub distinct: &'a Distinct,
    /// What an id without a row reads as.
    pub missing: Missing,
    /// Room for each distinct id's result, or for a dense table's numbers.
    pub out: &'a mut [T],
}

impl Cluster {
    /// Reads from several tables, in one round trip to each server.
    pub fn pull(&self, pulls: &mut [Pull<'_>]) -> Result<()> {
        let mut distinct_rows = Vec::new();
        for Pull { table, ids, out, .. } in &*pulls {
            table.metadata().check_length(ids.len() * table.dim(), out.len())?;
            let distinct = self.deduplicate(ids, None)?;
            let rows = Buffer::dirty(distinct.ids().len() * table.dim())?;
            distinct_rows.push((distinct, rows));
        }
        let readings = pulls.iter().zip(&mut distinct_rows).map(|(pull, (distinct, out))| {
            Reading { table: pull.table, distinct, missing: pull.missing, out }
        });
        self.pull_rows(readings.collect())?;
        let total = pulls.iter().map(|pull| pull.out.len()).sum();
        for (pull, (distinct, rows)) in pulls.iter_mut().zip(distinct_rows) {
            distinct.expand(pull.table.dim(), &rows, pull.out, total);
        }
        Ok(())
    }

    /// Reads a row for each distinct id: a geo job's local one where there is one.
    pub(crate) fn pull_rows(&self, mut readings: Vec<Reading<'_, f32>>) -> Result<()> {
        self.check_tables(readings.iter().map(|reading| &**reading.table.metadata()))?;
        let shared = self.shared();
        let Some(cache) = shared.row_cache() else { return shared.pull_from_servers(readings) };
        cache.revalidate(self)?;
        let name = |reading: &Reading<'_, f32>| reading.table.metadata().part(0);
        let remote = readings
            .iter_mut()
            .filter(|reading| !cache.holds_all(&name(reading), reading.distinct.ids()))
            .map(|reading| Reading { out: &mut *reading.out, ..*reading });
        shared.pull_from_servers(remote.collect())?;
        for reading in readings {
            cache.overlay(&name(&reading), reading.distinct.ids(), reading.out);
        }
        Ok(())
    }
}

impl Shared {
    pub(crate) fn pull_from_servers(&self, readings: Vec<Reading<'_, f32>>) -> Result<()> {
        self.read(readings, SparseTable::dim, |parts| request::Call::Pull(messages::Pull { parts }))
    }

    /// Sets a byte for each distinct id, which is 0 unless the servers have a row for it.
    pub(crate) fn contains_on_servers(&self, readings: Vec<Reading<'_, u8>>) -> Result<()> {
        self.read(readings, |_| 1, |parts| request::Call::Contains(messages::Contains { parts }))
    }

    fn read<T: Pod>(
        &self,
        readings: Vec<Reading<'_, T>>,
        width: fn(&SparseTable) -> usize,
        call: fn(Vec<Part>) -> request::Call,
    ) -> Result<()> {
        check_table_count(readings.len())?;
        let tables = readings.iter().map(|reading| (reading.distinct, &**reading.table.metadata()));
        let chunks = Chunks::new(tables.collect());
        let padding = |reading: &Reading<'_, T>| match reading.table.metadata().blocks() {
            Some(blocks) => vec![T::zeroed(); blocks.count() * blocks.dim - blocks.size],
            None => Vec::new(),
        };
        let paddings = readings.iter().map(padding).collect();
        let mut read = Read { readings, paddings, chunks, width, call };
        self.client.scatter(&mut read, Purpose::Read, &self.begin()?)
    }
}

/// A read on its way.
struct Read<'a, T> {
    readings: Vec<Reading<'a, T>>,
    /// For each reading, room for what a dense table's last block has beyond the table's end.
    paddings: Vec<Vec<T>>,
    chunks: Chunks<'a>,
    /// The items in one id's result.
    width: fn(&SparseTable) -> usize,
    call: fn(Vec<Part>) -> request::Call,
}

impl<T: Pod> Split for Read<'_, T> {
    /// The chunk.
    type Tag = usize;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, usize>>> {
        let pieces = self.chunks.route(&topology.routes);
        let mut tables = Vec::new();
        for (at, (reading, padding)) in self.readings.iter_mut().zip(&mut self.paddings).enumerate()
        {
            let metadata = reading.table.metadata();
            let room = match metadata.blocks() {
                Some(blocks) => {
                    Room::Blocks(blocks, reading.out.chunks_mut(blocks.dim).collect(), padding)
                }
                None => {
                    let runs = pieces.iter().flat_map(|piece| &piece.runs[at]);
                    Room::cut(reading.out, runs, (self.width)(reading.table))
                }
            };
            tables.push((metadata, reading.distinct, reading.missing, room));
        }
        let mut call_for = |runs: &Runs| {
            let mut parts = Vec::new();
            let mut ids = Vec::new();
            let mut out = Vec::new();
            for (runs, (metadata, distinct, missing, room)) in runs.iter().zip(&mut tables) {
                parts
                    .push(Part { missing: missing.on_wire().into(), ..metadata.part(count(runs)) });
                for run in runs.iter().filter(|run| !run.is_empty()) {
                    let wanted = &distinct.ids()[run.clone()];
                    ids.push(cast_slice(wanted));
                    room.take(run, wanted, &mut out);
                }
            }
            Call::new((self.call)(parts)).with_ids(ids).reading_into(out)
        };
        let requests = pieces.iter().map(|piece| Request {
            server: piece.server,
            tag: piece.chunk,
            call: call_for(&piece.runs),
        });
        Ok(requests.collect())
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        chunk: usize,
        _: Response,
    ) -> Result<()> {
        self.chunks.mark_done(chunk, &topology.routes.slots[server]);
        Ok(())
    }
}

/// One reading's output, cut into the slices that replies are read into.
enum Room<'a, T> {
    /// By the position of each run's first id.
    Runs(BTreeMap<usize, &'a mut [T]>),
    /// A dense table's blocks, and its padding.
    Blocks(&'a Blocks, Vec<&'a mut [T]>, &'a mut [T]),
}

impl<'a, T: Pod> Room<'a, T> {
    fn cut<'r>(
        mut out: &'a mut [T],
        runs: impl Iterator<Item = &'r Range<usize>>,
        width: usize,
    ) -> Self {
        let mut runs: Vec<_> = runs.filter(|run| !run.is_empty()).collect();
        runs.sort_unstable_by_key(|run| std::cmp::Reverse(run.start));
        let cut_off = |run: &Range<usize>| {
            let tail = out.split_off_mut(run.start * width..).expect("room for every distinct id");
            (run.start, &mut tail[..run.len() * width])
        };
        Self::Runs(runs.into_iter().map(cut_off).collect())
    }

    /// Moves the slices for a run, whose ids are `ids`, to `out`.
    fn take(&mut self, run: &Range<usize>, ids: &[i64], out: &mut Vec<&'a mut [u8]>) {
        match self {
            Self::Runs(runs) => out.extend(runs.remove(&run.start).map(cast_slice_mut)),
            Self::Blocks(blocks, places, padding) => {
                for block in ids.iter().map(|&id| blocks.block(id)) {
                    out.push(cast_slice_mut(std::mem::take(&mut places[block])));
                    if block + 1 == blocks.count() {
                        out.push(cast_slice_mut(std::mem::take(padding)));
                    }
                }
            }
        }
    }
}
