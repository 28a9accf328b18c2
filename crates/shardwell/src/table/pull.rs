//! A pull: each id is asked for once, and the replies are read straight into an array of rows.

use std::collections::BTreeMap;
use std::ops::Range;
use std::time::{Duration, Instant};

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{self, Cursor, Part, Precision, request};
use shardwell_wire::table::dense::Blocks;

use super::chunks::{Chunks, Piece, check_table_count, count};
use super::kernels::place_flagged;
use super::{Distinct, SparseTable};
use crate::cluster::Shared;
use crate::routing::{Client, Request, Split, Topology};
use crate::transport::{Call, Deadline, Purpose, Response};
use crate::{Cluster, Error, Result};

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
    pub(crate) fn on_wire(self) -> messages::Missing {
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
pub(crate) struct Reading<'a, T> {
    pub(crate) table: &'a SparseTable,
    pub(crate) distinct: &'a Distinct,
    pub(crate) missing: Missing,
    /// Room for each distinct id's result, or for a dense table's numbers.
    pub(crate) out: &'a mut [T],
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
        let Some(cache) = shared.row_cache() else {
            return read_rows(&shared.client, readings, None, &shared.begin()?);
        };
        cache.revalidate(self)?;
        let name = |reading: &Reading<'_, f32>| reading.table.metadata().part(0);
        let remote = readings
            .iter_mut()
            .filter(|reading| !cache.holds_all(&name(reading), reading.distinct.ids()))
            .map(|reading| Reading { out: &mut *reading.out, ..*reading });
        read_rows(&shared.client, remote.collect(), None, &shared.begin()?)?;
        for reading in readings {
            cache.overlay(&name(&reading), reading.distinct.ids(), reading.out);
        }
        Ok(())
    }
}

impl Shared {
    /// In float32, whatever the connection's precision.
    pub(crate) fn pull_from_servers(&self, readings: Vec<Reading<'_, f32>>) -> Result<()> {
        let asking = Asking::Rows { precision: Precision::Float32, cursors: None };
        Read::new(readings, asking)?.run(&self.client, &self.begin()?)
    }

    /// Sets a byte for each distinct id, which is 0 unless the servers have a row for it.
    pub(crate) fn contains_on_servers(&self, readings: Vec<Reading<'_, u8>>) -> Result<()> {
        let mut read = Read::new(readings, Asking::Presence)?;
        self.client.scatter(&mut read, Purpose::Read, &self.begin()?)
    }
}

/// For each chunk of a read, how new its rows are. It is empty before the first read.
pub(crate) type Cursors = Vec<Option<Cursor>>;

/// Reads rows in the connection's precision. With the `cursors` of an earlier read of the same
/// ids into the same arrays, only the rows that may have changed since then travel.
pub(crate) fn read_rows(
    client: &Client,
    readings: Vec<Reading<'_, f32>>,
    cursors: Option<&mut Cursors>,
    deadline: &Deadline,
) -> Result<()> {
    Read::of_rows(client, readings, cursors)?.run(client, deadline)
}

enum Asking<'a> {
    Presence,
    Rows { precision: Precision, cursors: Option<&'a mut Cursors> },
}

impl Asking<'_> {
    /// The items in one id's result.
    fn width(&self, table: &SparseTable) -> usize {
        if let Self::Presence = self { 1 } else { table.dim() }
    }

    fn since(&self, piece: &Piece) -> Option<Cursor> {
        match self {
            Self::Rows { cursors: Some(cursors), .. } if piece.is_whole => cursors[piece.chunk],
            _ => None,
        }
    }

    /// Whether the reply is laid out as the caller's arrays are, and can be read into them.
    fn is_plain(&self, piece: &Piece) -> bool {
        let is_narrow =
            matches!(self, Self::Rows { precision, .. } if *precision != Precision::Float32);
        !is_narrow && self.since(piece).is_none()
    }

    fn call(&self, piece: &Piece, parts: Vec<Part>) -> request::Call {
        match self {
            Self::Presence => request::Call::Contains(messages::Contains { parts }),
            Self::Rows { precision, cursors } => request::Call::Pull(messages::Pull {
                parts,
                precision: (*precision).into(),
                watches: cursors.is_some(),
                since: self.since(piece),
            }),
        }
    }
}

/// A read on its way.
pub(crate) struct Read<'a, 'b, T> {
    readings: Vec<Reading<'a, T>>,
    /// For each reading, room for what a dense table's last block has beyond the table's end.
    paddings: Vec<Vec<T>>,
    chunks: Chunks<'a>,
    asking: Asking<'b>,
    /// The checkpoints that its replies came from, if they came from followers of checkpoints.
    checkpoint_ids: Vec<u64>,
}

impl<'a, 'b> Read<'a, 'b, f32> {
    /// See [`read_rows`].
    pub(crate) fn of_rows(
        client: &Client,
        readings: Vec<Reading<'a, f32>>,
        cursors: Option<&'b mut Cursors>,
    ) -> Result<Self> {
        let is_exact = readings.iter().any(|reading| reading.table.is_read_exactly());
        let precision = if is_exact { Precision::Float32 } else { client.options.precision };
        Self::new(readings, Asking::Rows { precision, cursors })
    }
}

impl<'a, 'b, T: Pod> Read<'a, 'b, T> {
    fn new(readings: Vec<Reading<'a, T>>, mut asking: Asking<'b>) -> Result<Self> {
        check_table_count(readings.len())?;
        let tables = readings.iter().map(|reading| (reading.distinct, &**reading.table.metadata()));
        let chunks = Chunks::new(tables.collect());
        if let Asking::Rows { cursors: Some(cursors), .. } = &mut asking {
            cursors.resize(chunks.len(), None);
        }
        let padding = |reading: &Reading<'_, T>| match reading.table.metadata().blocks() {
            Some(blocks) => vec![T::zeroed(); blocks.count() * blocks.dim - blocks.size],
            None => Vec::new(),
        };
        let paddings = readings.iter().map(padding).collect();
        Ok(Self { readings, paddings, chunks, asking, checkpoint_ids: Vec::new() })
    }

    /// Begins again if followers have switched to another checkpoint between its requests.
    fn run(mut self, client: &Client, deadline: &Deadline) -> Result<()> {
        let mut mixed_since = None;
        loop {
            client.scatter(&mut self, Purpose::Read, deadline)?;
            if self.checkpoint_ids.len() < 2 {
                return Ok(());
            }
            if mixed_since.get_or_insert_with(Instant::now).elapsed() > deadline.timeout {
                return Err(Error::unavailable("the followers serve different checkpoints"));
            }
            deadline.pause(Duration::from_millis(5))?;
            self = Self::new(self.readings, self.asking)?;
        }
    }

    pub(super) fn names(&self) -> Vec<&'a str> {
        self.readings.iter().map(|reading| reading.table.name()).collect()
    }
}

impl<T: Pod> Split for Read<'_, '_, T> {
    type Tag = Piece;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, Piece>>> {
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
                    Room::cut(reading.out, runs, self.asking.width(reading.table))
                }
            };
            tables.push((metadata, reading.distinct, reading.missing, room));
        }
        let request = |piece: Piece| {
            let mut parts = Vec::new();
            let mut ids = Vec::new();
            let mut out = Vec::new();
            for (runs, (metadata, distinct, missing, room)) in piece.runs.iter().zip(&mut tables) {
                parts
                    .push(Part { missing: missing.on_wire().into(), ..metadata.part(count(runs)) });
                for run in runs.iter().filter(|run| !run.is_empty()) {
                    let wanted = &distinct.ids()[run.clone()];
                    ids.push(cast_slice(wanted));
                    room.take(run, wanted, &mut out);
                }
            }
            let most_bytes = Part::total(&parts, |part| part.row_bytes() + 1);
            let call = Call::new(self.asking.call(&piece, parts)).with_ids(ids);
            let is_plain = self.asking.is_plain(&piece);
            let call = if is_plain { call.reading_into(out) } else { call.expecting(most_bytes) };
            Request { server: piece.server, tag: piece, call }
        };
        Ok(pieces.into_iter().map(request).collect())
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        piece: Piece,
        response: Response,
    ) -> Result<()> {
        if let Answer::Pulled(pulled) = response.answer {
            if pulled.checkpoint_id != 0 && !self.checkpoint_ids.contains(&pulled.checkpoint_id) {
                self.checkpoint_ids.push(pulled.checkpoint_id);
            }
            if !self.asking.is_plain(&piece) {
                self.decode(&piece, pulled.precision(), &response.arrays)?;
            }
            if let Asking::Rows { cursors: Some(cursors), .. } = &mut self.asking {
                cursors[piece.chunk] = if piece.is_whole { pulled.cursor } else { None };
            }
        } else if !self.asking.is_plain(&piece) {
            return Err(Error::unexpected("rows"));
        }
        self.chunks.mark_done(piece.chunk, &topology.routes.slots[server]);
        Ok(())
    }
}

impl<T: Pod> Read<'_, '_, T> {
    /// Puts rows in their places that came in 16 bits, or without those that have not changed.
    fn decode(&mut self, piece: &Piece, precision: Precision, mut bytes: &[u8]) -> Result<()> {
        let malformed = || Error::unexpected("a row for each id");
        let mut flags = None;
        if self.asking.since(piece).is_some() {
            let ids = piece.runs.iter().map(|runs| count(runs)).sum();
            let start = bytes.len().checked_sub(ids).ok_or_else(malformed)?;
            flags = bytes.split_off(start..);
        }
        for (reading, runs) in self.readings.iter_mut().zip(&piece.runs) {
            let dim = reading.table.dim();
            for run in runs {
                let out = &mut cast_slice_mut(reading.out)[run.start * dim..run.end * dim];
                let flags = flags.as_mut().and_then(|flags| flags.split_off(..run.len()));
                let rows =
                    flags.map_or(run.len(), |flags| flags.iter().filter(|&&it| it != 0).count());
                let came =
                    bytes.split_off(..rows * dim * precision.bytes()).ok_or_else(malformed)?;
                match flags {
                    Some(flags) if precision == Precision::Float32 => {
                        place_flagged(flags, dim, cast_slice(came), out)?;
                    }
                    Some(flags) => {
                        let mut wide = Buffer::dirty(rows * dim)?;
                        precision.widen(came, 0, &mut wide);
                        place_flagged(flags, dim, &wide, out)?;
                    }
                    None => precision.widen(came, 0, out),
                }
            }
        }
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
