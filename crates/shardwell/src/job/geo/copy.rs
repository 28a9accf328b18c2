//! One table's local rows. Nothing here makes a request.

use std::time::Instant;

use shardwell_memory::{Budget, Buffer, OutOfMemory};
use shardwell_model::{SlotSet, random_u64};
use shardwell_store::{Absent, Batch, Change, RecordBuffer, Rows, Table};
use shardwell_wire::messages::{self, Part};

use super::renewal::Renewals;
use crate::table::{TableMetadata, Writing};
use crate::{Cluster, Constant, Error, Result, SparseSettings, SparseTable, memory};

/// The optimizer's state stays here between exchanges, for a table's most recently trained rows.
const KEPT_BYTES: usize = 512 << 20;
/// Rows are looked at about this many numbers at a time, which bounds the scratch memory.
const CHUNK_NUMBERS: usize = 64 << 10;
/// The most that the store takes for each id when it sums several batches.
const MERGE_BYTES_PER_ID: usize = 48;

pub(super) struct LocalCopy {
    /// The table that this is a copy of, as it was at `state_version`.
    table: messages::Table,
    pub(super) state_version: u64,
    metadata: TableMetadata,
    /// Weights and the optimizer's state. The weights count only for ids that are in `base`.
    trained: Store,
    /// The rows trained since the last exchange, as the servers had them, with their tallies.
    base: Store,
    /// Always empty, so it reads as the servers do for an id without a row.
    initial: Store,
    renewals: Renewals,
    /// Orders the rows in `trained` by their last step.
    steps: u64,
}

/// What an exchange adds to some rows.
pub(super) struct Changes {
    pub(super) deltas: Buffer<f32>,
    /// Each id's occurrences and clicks.
    pub(super) tallies: Buffer<f32>,
}

/// A step's gradients for one table, with all the memory that applying them takes.
pub(super) struct PreparedStep<'a> {
    writings: &'a [Writing<'a>],
    /// Beside `writings`.
    derived: Vec<Derived>,
    zeros: Buffer<f32>,
}

struct Derived {
    /// A dense table's gradient.
    dense_rows: Option<Buffer<f32>>,
    /// Tallies, if the table needs them and the caller gave none.
    counted: Option<Buffer<f32>>,
}

struct Store {
    table: Table,
    rows: Rows,
}

impl Store {
    fn new(name: &str, settings: &SparseSettings) -> Result<Self> {
        let table = Table::new(name, settings).map_err(Error::invalid)?;
        Ok(Self { table, rows: Rows::new(&table, random_u64(), &Budget::new(usize::MAX)) })
    }

    fn read(&self, ids: &[i64]) -> Vec<f32> {
        let mut rows = vec![0.0; ids.len() * self.table.dim()];
        self.rows.read(&self.table, ids, Absent::Initial, &mut rows);
        rows
    }

    fn contains(&self, ids: &[i64]) -> impl Iterator<Item = bool> + use<> {
        let mut found = vec![0; ids.len()];
        self.rows.contains(ids, &mut found);
        found.into_iter().map(|found| found != 0)
    }
}

/// The settings of `LocalCopy::trained`. The limit makes its rows keep their order of use.
fn settings_for_training(settings: &SparseSettings) -> SparseSettings {
    let mut local = SparseSettings::new(settings.dim).with_init(Constant { value: 0.0 });
    local.optimizer = settings.optimizer;
    local.max_rows = Some(u64::MAX);
    local
}

impl LocalCopy {
    pub(super) fn new(table: messages::Table, state_version: u64) -> Result<Self> {
        let metadata = TableMetadata::new(0, table.clone())?;
        let TableMetadata { name, settings, .. } = &metadata;
        if settings.optimizer.is_none() {
            return Err(Error::invalid(format!(
                "table {name:?} has no optimizer, so it takes only assign and add"
            )));
        }
        let mut scored = SparseSettings::new(settings.dim).with_init(Constant { value: 0.0 });
        scored.track_scores = true;
        let mut renewals = Renewals::default();
        renewals.configure(settings);
        Ok(Self {
            trained: Store::new(name, &settings_for_training(settings))?,
            base: Store::new(name, &scored)?,
            initial: Store::new(name, settings)?,
            table,
            state_version,
            metadata,
            renewals,
            steps: 0,
        })
    }

    /// Takes up the settings of the table that has the name now. Returns false if that is another.
    pub(super) fn follow(&mut self, table: &messages::Table, state_version: u64) -> bool {
        if table.id != self.table.id {
            return false;
        }
        if table.settings != self.table.settings {
            let Ok(new) = Self::new(table.clone(), state_version) else { return false };
            assert_eq!(new.trained.table.width(), self.trained.table.width(), "it is one table");
            self.renewals.configure(&new.metadata.settings);
            self.trained.table = new.trained.table;
            self.initial = new.initial;
            self.metadata = new.metadata;
            self.table = new.table;
        }
        self.state_version = state_version;
        true
    }

    pub(super) fn name(&self) -> &str {
        &self.table.name
    }

    /// A new handle each time, since one that has met a successor of the table would write to that.
    pub(super) fn handle(&self, cluster: &Cluster) -> Result<SparseTable> {
        SparseTable::new(cluster, self.table.clone())
    }

    /// Whether a caller's handle has this table's shape.
    pub(super) fn fits(&self, table: &Part) -> bool {
        self.metadata.part(0) == *table
    }

    /// Refuses gradients that the servers would refuse.
    pub(super) fn check(&self, writings: &[Writing<'_>]) -> Result<()> {
        let refuse = |why: &str| Err(Error::invalid(format!("table {:?} {why}", self.name())));
        for writing in writings {
            if !self.fits(&writing.table.part(0)) {
                return refuse("was made again in another shape; open it again");
            }
            if writing.has_clicks && !self.metadata.has_scores() {
                return refuse("counts no clicks; make it with track_scores");
            }
            if let Err(why) = self.tuned(writing) {
                return refuse(&format!("exists with {why}"));
            }
        }
        Ok(())
    }

    pub(super) fn holds_all(&self, ids: &[i64]) -> bool {
        ids.chunks(CHUNK_NUMBERS).all(|ids| self.base.contains(ids).all(|is_held| is_held))
    }

    pub(super) fn holds_any(&self, ids: &[i64]) -> bool {
        ids.chunks(CHUNK_NUMBERS).any(|ids| self.base.contains(ids).any(|is_held| is_held))
    }

    /// The ids that have been trained since the last exchange.
    pub(super) fn changed_ids(&self) -> Result<Vec<i64>> {
        let mut ids = memory::with_capacity(self.base.rows.count())?;
        let mut next = Some(0);
        while let Some(position) = next {
            let page;
            (page, next) = self.base.rows.scan(position, CHUNK_NUMBERS);
            ids.extend(page);
        }
        Ok(ids)
    }

    /// The ids of a step that have no local row yet.
    pub(super) fn lacking(&self, writings: &[Writing<'_>]) -> Result<Vec<i64>> {
        let mut lacking = Vec::new();
        for ids in writings.iter().flat_map(|writing| writing.distinct.ids().chunks(CHUNK_NUMBERS))
        {
            append_where(&mut lacking, ids, self.base.contains(ids).map(|is_held| !is_held))?;
        }
        Ok(lacking)
    }

    /// The local rows of a step that the servers must be told are in use.
    pub(super) fn due_for_renewal(&self, writings: &[Writing<'_>]) -> Result<Vec<i64>> {
        let mut due = Vec::new();
        if !self.renewals.is_needed() {
            return Ok(due);
        }
        let now = Instant::now();
        for ids in writings.iter().flat_map(|writing| self.chunks(writing.distinct.ids())) {
            let is_stored = self.base.contains(ids).zip(self.was_stored(ids));
            let is_due = ids.iter().zip(is_stored).map(|(&id, (is_held, was_stored))| {
                is_held && was_stored && self.renewals.is_due(id, now)
            });
            append_where(&mut due, ids, is_due)?;
        }
        Ok(due)
    }

    /// Those of some local rows that are gone for good if the servers do not have them. Any other
    /// row is new, and the exchange creates it.
    pub(super) fn may_have_vanished(&self, ids: Vec<i64>) -> Result<Vec<i64>> {
        let mut suspects = Vec::new();
        if self.metadata.dense.is_some() {
            return Ok(suspects);
        }
        let now = Instant::now();
        for ids in self.chunks(&ids) {
            let is_suspect = ids
                .iter()
                .zip(self.was_stored(ids))
                .map(|(&id, was_stored)| was_stored || self.renewals.is_idle(id, now));
            append_where(&mut suspects, ids, is_suspect)?;
        }
        Ok(suspects)
    }

    /// The local rows that have expired, unless someone else has written them.
    pub(super) fn expired_ids(&self) -> Result<Vec<i64>> {
        self.renewals.idle_ids(Instant::now())
    }

    /// Those of some fetched rows that have optimizer state here, and read as if they were new.
    pub(super) fn may_have_stale_state(&self, ids: &[i64], rows: &[f32]) -> Result<Vec<i64>> {
        let mut suspects = Vec::new();
        if self.metadata.dense.is_some() || self.trained.table.state_words().is_empty() {
            return Ok(suspects);
        }
        let dim = self.metadata.dim();
        for (ids, rows) in self.chunks(ids).zip(rows.chunks(self.chunk_ids() * dim)) {
            let kept = self.trained.contains(ids).zip(self.differs_from_initial(ids, rows));
            append_where(&mut suspects, ids, kept.map(|(is_kept, differs)| is_kept && !differs))?;
        }
        Ok(suspects)
    }

    /// Writes the local rows over those of a pull's result.
    pub(super) fn overlay(&self, ids: &[i64], out: &mut [f32]) {
        let dim = self.metadata.dim();
        for (start, chunk) in (0..).step_by(self.chunk_ids()).zip(self.chunks(ids)) {
            let held = (start..).zip(self.base.contains(chunk)).filter(|&(_, is_held)| is_held);
            let held: Vec<usize> = held.map(|(at, _)| at).collect();
            let rows = self.trained.read(&held.iter().map(|&at| ids[at]).collect::<Vec<_>>());
            for (&at, row) in held.iter().zip(rows.chunks(dim)) {
                self.place(at, ids[at], row, out);
            }
        }
    }

    /// Starts rows from a pull's result. They keep whatever optimizer state they have here.
    pub(super) fn insert(&mut self, ids: &[i64], pulled: &[f32]) -> Result<()> {
        let dense_rows = self.dense_rows(ids, pulled)?;
        let values = dense_rows.as_deref().unwrap_or(pulled);
        let dim = self.metadata.dim();
        for (ids, values) in self.chunks(ids).zip(values.chunks(self.chunk_ids() * dim)) {
            let batch = Batch { ids, values, tallies: &[], micros: self.steps };
            for Store { table, rows } in [&mut self.trained, &mut self.base] {
                if !rows.write(table, Change::Assign, batch).is_empty() {
                    return Err(OutOfMemory.into());
                }
            }
        }
        Ok(())
    }

    /// Forgets rows, with their changes and their optimizer state.
    pub(super) fn remove(&mut self, ids: &[i64]) {
        self.trained.rows.remove(ids);
        self.base.rows.remove(ids);
        self.renewals.remove(ids);
    }

    pub(super) fn note_renewal(&mut self, ids: &[i64]) -> Result<()> {
        self.renewals.reserve(ids.len())?;
        self.renewals.note_renewal(ids, Instant::now());
        Ok(())
    }

    pub(super) fn prepare_step<'a>(
        &mut self,
        writings: &'a [Writing<'a>],
    ) -> Result<PreparedStep<'a>> {
        // Another thread may have changed the settings since the step began.
        self.check(writings)?;
        let needs_tallies = self.metadata.needs_tallies();
        let mut derived = Vec::new();
        for Writing { distinct, values, tallies, .. } in writings {
            let counted = match tallies {
                None if needs_tallies => Some(distinct.tallies(None)?),
                _ => None,
            };
            derived.push(Derived { dense_rows: self.dense_rows(distinct.ids(), values)?, counted });
        }
        let counts = writings.iter().map(|writing| writing.distinct.ids().len());
        let longest = if needs_tallies { counts.clone().max().unwrap_or(0) } else { 0 };
        let zeros = Buffer::zeroed(longest * self.metadata.dim())?;
        self.renewals.reserve(counts.clone().sum())?;
        if writings.len() > 1 {
            memory::check((counts.sum::<usize>() * MERGE_BYTES_PER_ID) as u64)?;
        }
        Ok(PreparedStep { writings, derived, zeros })
    }

    /// Takes one step of the optimizer. All its rows must be here.
    pub(super) fn apply(&mut self, step: PreparedStep<'_>) {
        let Some(first) = step.writings.first() else { return };
        self.steps += 1;
        let micros = self.steps;
        let now = Instant::now();
        let mut batches = Vec::new();
        for (writing, Derived { dense_rows, counted }) in step.writings.iter().zip(&step.derived) {
            let ids = writing.distinct.ids();
            let values = dense_rows.as_deref().unwrap_or(writing.values);
            batches.push(Batch { ids, values, tallies: &[], micros });
            self.renewals.note_training(ids, now);
            if self.metadata.needs_tallies() {
                let tallies = counted.as_deref().or(writing.tallies).expect("one is there");
                let values = &step.zeros[..values.len()];
                let batch = Batch { ids, values, tallies: tallies.as_chunks().0, micros };
                self.base.rows.write(&self.base.table, Change::Add, batch);
            }
        }
        let table = self.tuned(first).expect("the step was checked");
        self.trained.rows.push_mean(&table, first.lr, &batches, 1);
    }

    /// How far some local rows have moved since they were fetched, divided by `ranks`.
    pub(super) fn changes(&self, ids: &[i64], ranks: u32) -> Result<Changes> {
        let dim = self.metadata.dim();
        let length = self.metadata.blocks().map_or(ids.len() * dim, |blocks| blocks.size);
        let mut deltas = Buffer::zeroed(length)?;
        let mut tallies = Buffer::dirty(2 * ids.len())?;
        let mut before = RecordBuffer::default();
        for (start, ids) in (0..).step_by(self.chunk_ids()).zip(self.chunks(ids)) {
            before.clear();
            self.base.rows.export(&self.base.table, ids, &mut before);
            let mut rows = self.trained.read(ids);
            for (now, then) in rows.iter_mut().zip(&before.words) {
                *now = (*now - then) / ranks as f32;
            }
            for ((at, &id), row) in (start..).zip(ids).zip(rows.chunks(dim)) {
                self.place(at, id, row, &mut deltas);
            }
            tallies[2 * start..][..2 * ids.len()].copy_from_slice(before.scores.as_flattened());
        }
        Ok(Changes { deltas, tallies })
    }

    /// Follows an exchange: the weights no longer count, and only recent rows keep their state.
    pub(super) fn end_period(&mut self) {
        self.base.rows.clear();
        self.renewals.clear();
        let rows = &mut self.trained.rows;
        let most = KEPT_BYTES / Rows::bytes_for(&self.trained.table, 1);
        while self.metadata.dense.is_none() && rows.count() > most {
            // Eviction lists the ids that go, so a little at a time needs little memory.
            let next = most.max(rows.count().saturating_sub(CHUNK_NUMBERS));
            shardwell_store::evict(&mut [&mut *rows], &SlotSet::all(), next);
        }
    }

    /// The table under the optimizer's settings that a step asks for.
    fn tuned(&self, writing: &Writing<'_>) -> Result<Table, String> {
        match writing.optimizer {
            Some(optimizer) => self.trained.table.tuned(Some(optimizer)),
            None => Ok(self.trained.table),
        }
    }

    /// Whether each of some local rows is known to have been on the servers when it was fetched.
    fn was_stored(&self, ids: &[i64]) -> Vec<bool> {
        self.differs_from_initial(ids, &self.base.read(ids))
    }

    fn differs_from_initial(&self, ids: &[i64], rows: &[f32]) -> Vec<bool> {
        let dim = self.metadata.dim();
        let initial = self.initial.read(ids);
        rows.chunks(dim).zip(initial.chunks(dim)).map(|(row, initial)| row != initial).collect()
    }

    /// A dense table's numbers as a padded row for each id, or `None` for a sparse table.
    fn dense_rows(&self, ids: &[i64], numbers: &[f32]) -> Result<Option<Buffer<f32>>> {
        let Some(blocks) = self.metadata.blocks() else { return Ok(None) };
        Ok(Some(Buffer::concat(&self.metadata.stretches(numbers, ids, 0, blocks.dim))?))
    }

    /// Copies the row of a call's distinct id `at` to where pulls and writes have it.
    fn place(&self, at: usize, id: i64, row: &[f32], out: &mut [f32]) {
        let place = match self.metadata.blocks() {
            Some(blocks) => blocks.numbers(id),
            None => at * row.len()..(at + 1) * row.len(),
        };
        out[place.clone()].copy_from_slice(&row[..place.len()]);
    }

    fn chunk_ids(&self) -> usize {
        CHUNK_NUMBERS.div_ceil(self.metadata.dim())
    }

    fn chunks<'a>(&self, ids: &'a [i64]) -> std::slice::Chunks<'a, i64> {
        ids.chunks(self.chunk_ids())
    }
}

fn append_where(out: &mut Vec<i64>, ids: &[i64], wanted: impl Iterator<Item = bool>) -> Result<()> {
    out.try_reserve(ids.len())?;
    out.extend(ids.iter().zip(wanted).filter(|&(_, is_wanted)| is_wanted).map(|(&id, _)| id));
    Ok(())
}
