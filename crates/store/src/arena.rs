//! Rows of one width, side by side, addressed by number.

use shardwell_memory::{OutOfMemory, Region};

/// Stands for no row. It is never a row's number.
pub(crate) const NO_ROW: u32 = u32::MAX;

pub(crate) struct Arena {
    region: Region,
    width: usize,
    /// Rows below this number have been handed out at some time.
    end: u32,
    /// The head of a list of freed rows, each of which holds the next one's number.
    free: u32,
}

impl Arena {
    pub(crate) fn new(width: usize) -> Self {
        Self { region: Region::not_inherited(), width, end: 0, free: NO_ROW }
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
        self.region.extend(self.bytes(), self.width * size_of::<f32>())?;
        self.end += 1;
        Ok(self.end - 1)
    }

    pub(crate) fn release(&mut self, row: u32) {
        self.row_mut(row)[0] = f32::from_bits(self.free);
        self.free = row;
    }

    #[inline(always)]
    pub(crate) fn row(&self, row: u32) -> &[f32] {
        &self.region.items()[row as usize * self.width..][..self.width]
    }

    #[inline(always)]
    pub(crate) fn row_mut(&mut self, row: u32) -> &mut [f32] {
        &mut self.region.items_mut()[row as usize * self.width..][..self.width]
    }

    /// Starts loading the first `count` numbers of a row.
    #[inline(always)]
    pub(crate) fn prefetch(&self, row: u32, count: usize) {
        shardwell_memory::prefetch_all(
            self.region.items::<f32>(),
            row as usize * self.width,
            count,
        );
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    /// The bytes that have been touched.
    pub(crate) fn bytes(&self) -> usize {
        self.end as usize * self.width * size_of::<f32>()
    }
}
