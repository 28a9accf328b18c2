//! Rows of one width, side by side, addressed by number.

use shardwell_memory::{Budget, Column, OutOfMemory};

/// Stands for no row. It is never a row's number.
pub(crate) const NO_ROW: u32 = u32::MAX;

pub(crate) struct Arena {
    numbers: Column<f32>,
    width: usize,
    /// Rows below this number have been handed out at some time.
    end: u32,
    /// The head of a list of freed rows, each of which holds the next one's number.
    free: u32,
}

impl Arena {
    pub(crate) fn new(width: usize, budget: &Budget) -> Self {
        Self { numbers: Column::new(budget), width, end: 0, free: NO_ROW }
    }

    /// A row with arbitrary contents.
    #[inline(always)]
    pub(crate) fn allocate(&mut self) -> Result<u32, OutOfMemory> {
        if self.free != NO_ROW {
            let row = self.free;
            self.free = self.row_mut(row)[0].to_bits();
            return Ok(row);
        }
        if self.end == NO_ROW {
            return Err(OutOfMemory);
        }
        self.numbers.grow((self.end as usize + 1) * self.width)?;
        self.end += 1;
        Ok(self.end - 1)
    }

    pub(crate) fn release(&mut self, row: u32) {
        self.row_mut(row)[0] = f32::from_bits(self.free);
        self.free = row;
    }

    /// One more than the highest row number in use.
    pub(crate) fn end(&self) -> usize {
        self.end as usize
    }

    /// Whether the next row needs a new number.
    #[inline(always)]
    pub(crate) fn is_packed(&self) -> bool {
        self.free == NO_ROW
    }

    /// Moves a row to a free number below `end`, of which there must be one.
    pub(crate) fn move_below(&mut self, row: u32, end: usize) -> u32 {
        loop {
            let hole = self.free;
            self.free = self.row(hole)[0].to_bits();
            if (hole as usize) < end {
                let from = row as usize * self.width;
                self.numbers.copy_within(from..from + self.width, hole as usize * self.width);
                return hole;
            }
        }
    }

    /// Gives up the numbers from `end` on. All below it must be in use.
    pub(crate) fn truncate(&mut self, end: usize) {
        (self.end, self.free) = (end as u32, NO_ROW);
        self.numbers.shrink(end * self.width);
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
        self.numbers.bytes()
    }
}
