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
        assert_eq!(self.count() + self.arena.holes(), self.arena.end(), "a row has leaked");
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

    fn is_worth_packing(&self) -> bool {
        let holes = self.arena.holes();
        let bytes = holes * self.arena.width() * size_of::<f32>();
        3 * holes >= self.count() && bytes >= LEAST_PACKED_BYTES
    }

    /// Visits at most `most` buckets from `first` on, and returns how many.
    fn move_rows(&mut self, first: usize, most: usize) -> usize {
        let count = self.count();
        let Self { index, arena, recency, scores, changes, .. } = self;
        let visited = index.renumber(first, most, |from| {
            // A row beyond the count implies a hole below it.
            if (from as usize) < count {
                return from;
            }
            let to = arena.move_to_lowest_hole(from);
            if let Some(recency) = recency {
                recency.renumber(from, to);
            }
            if let Some(scores) = scores {
                scores[to as usize] = scores[from as usize];
            }
            if let Some(epochs) = &mut changes.written {
                epochs[to as usize] = epochs[from as usize];
            }
            to
        });
        self.packing =
            if visited < most { Packing::Trimming } else { Packing::Moving(first + visited) };
        visited
    }

    /// Returns the pages beyond the arena's end to the system, in every column.
    pub(super) fn release_pages(&mut self) {
        let end = self.arena.end();
        self.arena.release_pages();
        if let Some(recency) = &mut self.recency {
            recency.links.shrink(end);
        }
        if let Some(scores) = &mut self.scores {
            scores.shrink(end);
        }
        if let Some(epochs) = &mut self.changes.written {
            epochs.shrink(end);
        }
    }
}
