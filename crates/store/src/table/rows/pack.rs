//! Returns the memory of removed rows, a little with each removal.
//!
//! Freed rows serve the table's next new ones. Once they are a quarter of the arena, the last rows
//! move into the holes, so that other tables and stripes can have the memory too. Only the index
//! knows whose a row is, so that takes a pass over the index, which removals share among them.

use super::Rows;

/// Less free room than this is not worth a pass over the index.
const LEAST_PACKED_BYTES: usize = 64 << 10;
/// The steps that each removal pays for. A step visits one bucket, or gives up one row number.
/// A pass so ends before another thirtieth of the rows has gone.
const STEPS_PER_REMOVAL: usize = 32;

/// The steps under one hold of a lock, after a spill.
const SPILLED_STEPS: usize = 4096;

/// How far the packing of an arena has come.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Packing {
    Idle,
    /// The rows of the index's buckets before this one have moved.
    Moving(usize),
    /// The holes are at the end of the arena, and are being given up.
    Trimming,
}

impl Rows {
    /// Does the share of the packing that `removed` removals pay for.
    pub(super) fn pack(&mut self, removed: usize) {
        assert_eq!(self.index.len() + self.arena.holes(), self.arena.end(), "a row has leaked");
        let mut steps = removed * STEPS_PER_REMOVAL;
        while steps > 0 {
            match self.packing {
                Packing::Idle if self.is_worth_packing() => self.packing = Packing::Moving(0),
                Packing::Idle => return,
                Packing::Moving(bucket) => steps -= self.move_rows(bucket, steps),
                Packing::Trimming => {
                    steps -= self.arena.trim(steps);
                    self.release_pages();
                    if steps > 0 {
                        self.packing = Packing::Idle;
                    }
                }
            }
        }
    }

    /// Does some of the packing that spilled rows call for, and says whether there is more. They
    /// leave in order to free memory, so fewer holes are worth it, and so is a smaller index.
    pub fn pack_spilled(&mut self) -> bool {
        if self.packing == Packing::Idle && 16 * self.arena.holes() > self.index.len() {
            self.packing = Packing::Moving(0);
        }
        self.pack(SPILLED_STEPS / STEPS_PER_REMOVAL);
        if self.packing == Packing::Idle && self.index.is_sparse() {
            // If the system has no memory for the new one, the old one serves.
            let _ = self.unlimited(|rows| rows.index.rebuild());
        }
        self.packing != Packing::Idle
    }

    fn is_worth_packing(&self) -> bool {
        let holes = self.arena.holes();
        let bytes = holes * self.arena.width() * size_of::<f32>();
        3 * holes >= self.index.len() && bytes >= LEAST_PACKED_BYTES
    }

    /// Visits at most `most` buckets from `first` on, and returns how many.
    fn move_rows(&mut self, first: usize, most: usize) -> usize {
        let count = self.index.len();
        let Self { index, arena, columns, heat, .. } = self;
        let visited = index.renumber(first, most, |from| {
            // A row beyond the count implies a hole below it.
            if (from as usize) < count {
                return from;
            }
            let to = arena.move_to_lowest_hole(from);
            columns.renumber(from, to);
            if let Some(heat) = heat {
                heat[to as usize] = heat[from as usize];
            }
            to
        });
        self.packing =
            if visited < most { Packing::Trimming } else { Packing::Moving(first + visited) };
        visited
    }

    /// Returns the pages beyond the arena's end to the system, in every column.
    pub(super) fn release_pages(&mut self) {
        self.arena.release_pages();
        self.columns.shrink(self.ends());
        if let Some(heat) = &mut self.heat {
            heat.shrink(self.arena.end());
        }
    }
}
