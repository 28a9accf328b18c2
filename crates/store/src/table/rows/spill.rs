//! Rows on their way to the disk, or from one extent to another. They are copied into runs under
//! the lock, written without it, and then moved under it unless they have been used meanwhile.

use std::sync::Arc;

use shardwell_cold::{ColdFile, Extent, Layout, Run};
use shardwell_memory::OutOfMemory;
use shardwell_model::slot_of;

use super::Rows;
use crate::table::Pins;
use crate::table::arena::NO_ROW;

/// One pass of the clock over some hot rows.
#[derive(Clone, Copy)]
pub struct Pass {
    pub pins: Pins,
    /// What it takes from each row's uses. A row that has fewer leaves.
    pub uses: u8,
    /// About the most bytes of rows that are to leave.
    pub most_bytes: usize,
}

impl Rows {
    /// The memory that spilling all hot rows would free.
    pub fn spillable_bytes(&self) -> usize {
        if self.may_spill { self.arena.bytes() + self.index.bytes() } else { 0 }
    }

    /// The bytes of the cold rows' records.
    pub fn cold_bytes(&self) -> u64 {
        (self.cold_count() * self.cold.layout.record_bytes()) as u64
    }

    /// Moves the clock on from position 0 or one that this returned. Gives runs of the rows that are
    /// to leave, and the position to go on from.
    pub fn begin_spill(
        &mut self,
        file: &ColdFile,
        from: u64,
        pass: Pass,
    ) -> Result<(Vec<Run>, Option<u64>), OutOfMemory> {
        if !self.may_spill || !self.cold.has_numbers() {
            return Ok((Vec::new(), None));
        }
        self.track_heat()?;
        let Self { index, arena, heat: Some(heat), cold, .. } = self else { unreachable!() };
        let most = pass.most_bytes.div_ceil(cold.layout.record_bytes());
        let mut leaving = Vec::new();
        let next = index.visit_until(from, most, |id, row| {
            let leaves = heat[row as usize].cool(pass.pins, pass.uses);
            leaving.extend(leaves.then_some((id, row)));
            leaves
        });
        // A save goes slot by slot, and then finds its rows together.
        leaving.sort_by_cached_key(|&(id, _)| slot_of(id) as u16);
        Ok((cold.runs(file, &leaving, |run, &(id, row)| run.push(id, arena.row(row))), next))
    }

    /// The run is on the disk. Returns how many of its rows have left memory.
    pub fn end_spill(&mut self, run: &Run) -> Result<usize, OutOfMemory> {
        let mut count = 0;
        for (record, &id) in (run.first..).zip(&run.ids) {
            let from = self.index.find(id);
            if from != NO_ROW && self.heat.as_ref().is_some_and(|it| it[from as usize].is_leaving())
            {
                self.move_to(id, from, &run.extent, record)?;
                self.index.remove(id);
                self.arena.release(from);
                count += 1;
            }
        }
        Ok(count)
    }

    /// What the extents that have current rows take.
    pub fn extent_bytes(&self) -> u64 {
        self.cold.extents().map(|(extent, _)| extent.bytes() as u64).sum()
    }

    /// The extents in which current rows take less than `share` of the bytes, each with its own share.
    pub fn sparse_extents(&self, share: f32) -> impl Iterator<Item = (f32, Arc<Extent>)> {
        let record_bytes = self.cold.layout.record_bytes();
        self.cold.extents().filter_map(move |(extent, live)| {
            // A run's last block is not full, however often its rows move.
            let own = (live * record_bytes + (8 << 10)) as f32 / extent.bytes() as f32;
            (own < share).then(|| (own, extent.clone()))
        })
    }

    /// Runs of the current rows among an extent's `records`.
    pub fn begin_move(&mut self, file: &ColdFile, from: &Arc<Extent>, records: &[u8]) -> Vec<Run> {
        let cold = &mut self.cold;
        cold.close(from);
        let bytes = cold.layout.record_bytes();
        let record_of =
            |row| Some(cold.place(row)).filter(|it| Arc::ptr_eq(it.0, from)).map(|it| it.1);
        let claimed = records.chunks_exact(bytes).map(Layout::id).zip(0..);
        let mut current = Vec::from_iter(
            claimed.filter(|&(id, record)| cold.index.find(id).and_then(record_of) == Some(record)),
        );
        if current.len() < cold.live_in(from) {
            // Some record's id is damaged, so only the index knows whose it is.
            current =
                cold.index.entries().filter_map(|(id, row)| Some((id, record_of(row)?))).collect();
        }
        cold.runs(file, &current, |run, &(id, at)| {
            run.push_record(id, &records[at * bytes..][..bytes])
        })
    }

    /// The run is on the disk. No spill may have ended since it was begun.
    pub fn end_move(&mut self, run: &Run) -> Result<(), OutOfMemory> {
        for (record, &id) in (run.first..).zip(&run.ids) {
            if let Some(from) = self.cold.index.find(id) {
                self.move_to(id, from, &run.extent, record)?;
                self.cold.release(from);
            }
        }
        Ok(())
    }

    /// Whether the columns have much room for cold rows that have gone.
    pub fn is_worth_packing_cold(&self) -> bool {
        self.cold.has_spare_numbers() && self.columns.bytes() > 0
    }

    /// Gives that room back.
    pub fn pack_cold(&mut self) {
        self.cold.pack(|from, to| self.columns.renumber(from, to));
        self.release_pages();
    }

    /// The caller frees the row `from`.
    fn move_to(
        &mut self,
        id: i64,
        from: u32,
        extent: &Arc<Extent>,
        record: usize,
    ) -> Result<(), OutOfMemory> {
        let to = self.hold(extent, record)?;
        self.cold.index.set(id, to);
        self.columns.renumber(from, to);
        Ok(())
    }

    /// The number of a cold row, which the columns have room for.
    pub(super) fn hold(&mut self, extent: &Arc<Extent>, record: usize) -> Result<u32, OutOfMemory> {
        let end = self.cold.end();
        let row = self.cold.hold(extent, record);
        if self.cold.end() > end {
            self.columns.insist(self.ends()).inspect_err(|_| self.cold.release(row))?;
        }
        Ok(row)
    }
}
