//! Whole rows on their way to a checkpoint, and back.

use shardwell_cold::Misses;
use shardwell_memory::OutOfMemory;
use shardwell_model::SlotSet;

use super::{NOT_PINNED, Rows};
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::changes::Epoch;
use crate::table::{Cut, Overtaken, RecordBuffer, Records, Table};

impl Rows {
    /// Starts to note changes since `checkpoint`, and gives the cut for a save on top of `parent`.
    pub fn begin_epoch(&mut self, checkpoint: u64, parent: Option<u64>) -> Cut {
        if self.changes.epoch == Epoch::MAX {
            self.waiting.reset_epochs();
        }
        let (ends, ids) = (self.ends(), self.count() + self.waiting());
        self.changes.begin(checkpoint, parent, &mut self.columns.written, ends, ids)
    }

    /// Names some of the ids that the save needs, from position 0 or one that this returned. A row
    /// that exists throughout is named once.
    pub fn list(&self, cut: &Cut, from: u64, mut name: impl FnMut(i64)) -> Option<u64> {
        match self.columns.written.as_ref().filter(|_| !cut.is_whole()) {
            None => self.visit_rows(from, |id, _| name(id)),
            Some(epochs) => self.visit_rows(from, |id, row| {
                if epochs[row] >= cut.since {
                    name(id);
                }
            }),
        }
    }

    /// The ids that were removed since the save's parent.
    pub fn removals(&self, cut: &Cut) -> Result<&[i64], Overtaken> {
        self.changes.removals(cut)
    }

    /// The counts towards admission that the save needs of a slot, and whether they are all of them.
    pub fn export_waiting(&self, cut: &Cut, slot: usize) -> (Vec<(i64, u32)>, bool) {
        self.waiting.changed(slot, cut.since)
    }

    /// All of a slot's counts towards admission.
    pub fn counts_in(&self, slot: usize) -> Vec<(i64, u32)> {
        self.waiting.changed(slot, 0).0
    }

    /// Appends the rows of those ids that have one to `out`, with the columns that `table` asks for.
    /// None may be cold.
    pub fn export(&self, table: &Table, ids: &[i64], out: &mut RecordBuffer) {
        assert!(self.begin_export(table, ids, out).is_empty(), "{NOT_PINNED}");
    }

    /// The same, but it leaves the cold rows' words to [`RecordBuffer::fill`].
    pub fn begin_export(&self, table: &Table, ids: &[i64], out: &mut RecordBuffer) -> Misses {
        let width = self.arena.width();
        let begin = |out: &mut RecordBuffer, id: i64, row: u32| {
            out.ids.push(id);
            if table.is_timed() {
                // A row that has just lost its time counts as written when it is restored.
                out.micros.push(self.columns.micros(row).unwrap_or(u64::MAX));
            }
            if table.settings.track_scores {
                out.scores.push(self.columns.score(row).unwrap_or_default());
            }
        };
        let mut misses = Misses::new(self.cold.layout);
        let mut block = Block::new();
        for ids in ids.chunks(BLOCK_IDS) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, width);
                begin(out, ids[at], row);
                out.words.extend_from_slice(self.arena.row(row));
            }
            for id in (0..block.absentees()).map(|turn| ids[block.absent(turn)]) {
                let Some(row) = self.cold.index.find(id) else { continue };
                misses.list.push(self.cold.miss(id, out.ids.len(), row));
                begin(out, id, row);
                out.words.resize(out.words.len() + width, 0.0);
            }
        }
        misses
    }

    /// Creates or replaces rows. No time becomes later than `micros`, the table's clock.
    /// [`end_import`](Self::end_import) must follow the last call.
    pub fn import(&mut self, records: Records<'_>, micros: u64) -> Result<(), OutOfMemory> {
        match self.tier {
            Some(_) => self.unlimited(|rows| rows.store_records(records, micros)),
            None => self.store_records(records, micros),
        }
    }

    fn store_records(&mut self, records: Records<'_>, micros: u64) -> Result<(), OutOfMemory> {
        let width = self.arena.width();
        assert_eq!(records.words.len(), records.ids.len() * width);
        self.stamps.stamp_all();
        self.recent.note(records.ids, self.count());
        // Where rows came and went, the saved table had a denser index. It must fit again.
        let budget = self.index.budget();
        if self.columns.recency.is_some() && budget.used() > budget.limit() / 4 {
            self.index.fill_densely(self.index.len() + records.ids.len());
        }
        let mut block = Block::new();
        for (start, ids) in (0..).step_by(BLOCK_IDS).zip(records.ids.chunks(BLOCK_IDS)) {
            // This brings the buckets into cache together.
            block.find(&self.index, ids);
            for (at, &id) in (start..).zip(ids) {
                let row = self.row_to_overwrite(id, micros)?;
                self.touch(row, 0);
                self.arena.row_mut(row).copy_from_slice(&records.words[at * width..][..width]);
                let then = records.micros.get(at).map(|&then| then.min(micros));
                self.columns.restore(row, then, records.scores.get(at).copied());
            }
        }
        Ok(())
    }

    /// Sets counts towards admission.
    pub fn import_waiting(
        &mut self,
        table: &Table,
        counts: &[(i64, u32)],
    ) -> Result<(), OutOfMemory> {
        // A slot may hold more than a limit that was lowered since.
        let mut settings = table.settings;
        settings.max_waiting = u64::MAX;
        counts.iter().try_for_each(|&(id, count)| self.waiting.set(&settings, id, count, 0))
    }

    /// If the rows are just those of a `checkpoint`, an incremental save can follow it.
    pub fn end_import(&mut self, checkpoint: Option<u64>) {
        while self.sort_next_slot(&SlotSet::all()) {}
        // Pages that were made ready for more rows may be what the next table needs.
        self.index.trim();
        self.release_pages();
        self.index.budget().set_overdraft(0);
        if let Some(checkpoint) = checkpoint {
            self.begin_epoch(checkpoint, None);
        }
    }
}
