//! Whole rows on their way to a checkpoint, and back.

use shardwell_memory::OutOfMemory;
use shardwell_model::SlotSet;

use super::Rows;
use crate::table::arena::NO_ROW;
use crate::table::block::{BLOCK_IDS, Block};
use crate::table::changes::Epoch;
use crate::table::{Cut, Overtaken, RecordBuffer, Records, Table};

impl Rows {
    /// Starts to note changes since `checkpoint`, and gives the cut for a save on top of `parent`.
    pub fn begin_epoch(&mut self, checkpoint: u64, parent: Option<u64>) -> Cut {
        if self.changes.epoch == Epoch::MAX {
            self.waiting.reset_epochs();
        }
        self.changes.begin(checkpoint, parent, self.arena.end(), self.count() + self.waiting())
    }

    /// Names some of the ids that the save needs, from position 0 or one that this returned. A row
    /// that exists throughout is named once.
    pub fn list(&self, cut: &Cut, from: u64, mut name: impl FnMut(i64)) -> Option<u64> {
        match self.changes.written.as_ref().filter(|_| !cut.is_whole()) {
            None => self.index.visit(from, |id, _| name(id)),
            Some(epochs) => self.index.visit(from, |id, row| {
                if epochs[row as usize] >= cut.since {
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
    pub fn export(&self, table: &Table, ids: &[i64], out: &mut RecordBuffer) {
        let mut block = Block::new();
        for ids in ids.chunks(BLOCK_IDS) {
            block.find(&self.index, ids);
            for turn in 0..block.present {
                let (at, row) = block.present(turn, &self.arena, self.arena.width());
                out.ids.push(ids[at]);
                out.words.extend_from_slice(self.arena.row(row));
                if table.is_timed() {
                    // A row that has just lost its time counts as written when it is restored.
                    let link = self.recency.as_ref().map(|recency| recency.links[row as usize]);
                    out.micros.push(link.map_or(u64::MAX, |link| link.micros));
                }
                if table.settings.track_scores {
                    out.scores.push(self.scores.as_ref().map_or([0.0; 2], |it| it[row as usize]));
                }
            }
        }
    }

    /// Creates or replaces rows. No time becomes later than `micros`, the table's clock.
    /// [`end_import`](Self::end_import) must follow the last call.
    pub fn import(&mut self, records: Records<'_>, micros: u64) -> Result<(), OutOfMemory> {
        let width = self.arena.width();
        assert_eq!(records.words.len(), records.ids.len() * width);
        self.stamps.stamp_all();
        self.recent.note(records.ids, self.count());
        // Where rows came and went, the saved table had a denser index. It must fit again.
        let budget = self.index.budget();
        if self.recency.is_some() && budget.used() > budget.limit() / 4 {
            self.index.fill_densely(self.count() + records.ids.len());
        }
        let mut block = Block::new();
        for (start, ids) in (0..).step_by(BLOCK_IDS).zip(records.ids.chunks(BLOCK_IDS)) {
            // This brings the buckets into cache together.
            block.find(&self.index, ids);
            for (at, &id) in (start..).zip(ids) {
                let row = match self.index.find(id) {
                    NO_ROW => self.insert(id, micros)?,
                    row => row,
                };
                self.arena.row_mut(row).copy_from_slice(&records.words[at * width..][..width]);
                if let (Some(recency), Some(&then)) = (&mut self.recency, records.micros.get(at)) {
                    recency.set_time(row, then.min(micros));
                }
                if let (Some(scores), Some(&tally)) = (&mut self.scores, records.scores.get(at)) {
                    scores[row as usize] = tally;
                }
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
