//! Rows of one width, side by side, addressed by number.

use shardwell_memory::{Budget, Column, OutOfMemory};

use super::holes::Holes;
use crate::work;

/// Stands for no row. It is never a row's number.
pub(crate) const NO_ROW: u32 = u32::MAX;

/// The numbers from this one on are those of cold rows.
pub(crate) const COLD: u32 = 1 << 31;

pub(crate) struct Arena {
    numbers: Column<f32>,
    width: usize,
    /// Each row below this number is in use, or is a hole.
    end: u32,
    /// The rows below `end` that are free.
    holes: Holes,
}

impl Arena {
    pub(crate) fn new(width: usize, budget: &Budget) -> Self {
        Self { numbers: Column::new(budget), width, end: 0, holes: Holes::new(budget) }
    }

    /// The lowest free row. Its contents are arbitrary.
    #[inline(always)]
    pub(crate) fn allocate(&mut self) -> Result<u32, OutOfMemory> {
        if let Some(row) = self.holes.take_lowest() {
            return Ok(row as u32);
        }
        if self.end == COLD {
            return Err(OutOfMemory);
        }
        self.numbers.grow((self.end as usize + 1) * self.width)?;
        self.end += 1;
        Ok(self.end - 1)
    }

    pub(crate) fn release(&mut self, row: u32) {
        self.holes.insert(row as usize);
    }

    /// All rows in use have lower numbers than this.
    pub(crate) fn end(&self) -> usize {
        self.end as usize
    }

    /// How many rows can be allocated without a new number.
    #[inline(always)]
    pub(crate) fn holes(&self) -> usize {
        self.holes.len()
    }

    /// Returns the row's new number. There must be a hole below it.
    pub(crate) fn move_to_lowest_hole(&mut self, row: u32) -> u32 {
        let row = row as usize;
        let hole = self.holes.take_lowest().expect("there is a hole");
        assert!(hole < row, "a row moves only down");
        self.numbers.copy_within(row * self.width..(row + 1) * self.width, hole * self.width);
        self.holes.insert(row);
        hole as u32
    }

    /// Gives up at most `most` free numbers at the end, and returns how many.
    pub(crate) fn trim(&mut self, most: usize) -> usize {
        let mut trimmed = 0;
        while trimmed < most && self.end > 0 && self.holes.contains(self.end() - 1) {
            self.end -= 1;
            self.holes.remove(self.end());
            trimmed += 1;
        }
        work::count(trimmed);
        trimmed
    }

    /// Returns the pages beyond the end to the system.
    pub(crate) fn release_pages(&mut self) {
        self.numbers.shrink(self.end() * self.width);
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: u32) -> &[f32] {
        &self.numbers[row as usize * self.width..][..self.width]
    }

    #[inline(always)]
    pub(crate) fn row_mut(&mut self, row: u32) -> &mut [f32] {
        &mut self.numbers[row as usize * self.width..][..self.width]
    }

    /// Starts loading the first `count` numbers of a row.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: u32, count: usize) {
        // `NO_ROW` would cost a walk of the page tables.
        let start = (row as usize * self.width).min(self.numbers.len().saturating_sub(count));
        shardwell_memory::prefetch_all(&self.numbers, start, count);
    }

    /// What it would take from the budget to hold this many rows.
    pub(crate) fn cost_of(&self, rows: usize) -> usize {
        self.numbers.cost_of(rows * self.width)
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    pub(crate) fn bytes(&self) -> usize {
        self.numbers.bytes() + self.holes.bytes()
    }
}
