//! A dense table is stored as a sparse one, whose rows are blocks of its numbers in row-major
//! order. Stored data depends on the blocks' ids: they must never change.

use shardwell_model::limits::{MAX_AXES, MAX_DIM, MAX_IDS_PER_CALL};
use shardwell_model::mix;

use crate::table::settings::{Constant, Optimizer, SparseSettings};

/// Large enough that a block's overhead vanishes, and small enough to stay in cache.
const BLOCK_NUMBERS: u64 = 16 << 10;

/// Where a dense table's numbers are. The last block is padded with zeros.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocks {
    pub size: usize,
    pub dim: usize,
    /// It comes from the name, so that small tables spread over the servers.
    first_id: i64,
}

impl Blocks {
    pub fn new(name: &str, shape: &[u64], settings: &SparseSettings) -> Result<Self, String> {
        let size = size_of_shape(shape)?;
        let dim = settings.dim.max(1) as usize;
        if size.div_ceil(dim) > MAX_IDS_PER_CALL {
            return Err(format!("the shape {shape:?} is too large"));
        }
        let first_id = name.bytes().fold(0, |hash, byte| mix(hash ^ u64::from(byte))) as i64;
        Ok(Self { size, dim, first_id })
    }

    pub fn count(&self) -> usize {
        self.size.div_ceil(self.dim)
    }

    pub fn id(&self, block: usize) -> i64 {
        self.first_id.wrapping_add(block as i64)
    }

    pub fn block(&self, id: i64) -> usize {
        id.wrapping_sub(self.first_id) as usize
    }

    /// The positions of the numbers that a block holds: none, if it is not one of the table's.
    pub fn numbers(&self, id: i64) -> std::ops::Range<usize> {
        let start = self.block(id).saturating_mul(self.dim).min(self.size);
        start..(start + self.dim).min(self.size)
    }
}

fn size_of_shape(shape: &[u64]) -> Result<usize, String> {
    if shape.len() > MAX_AXES {
        return Err(format!("a dense table has at most {MAX_AXES} axes, not {}", shape.len()));
    }
    let size = shape.iter().try_fold(1u64, |size, &axis| size.checked_mul(axis));
    size.filter(|&size| size < 1 << 48)
        .map(|size| size as usize)
        .ok_or_else(|| format!("the shape {shape:?} is too large"))
}

/// The settings of the blocks of a new table.
pub fn settings(shape: &[u64], optimizer: Option<Optimizer>) -> Result<SparseSettings, String> {
    let size = size_of_shape(shape)?.max(1) as u64;
    let dim = match optimizer {
        // Here a block must be what the user calls a row.
        Some(Optimizer::RowwiseAdagrad(_)) => shape.last().map_or(1, |&last| last.max(1)),
        _ if size <= BLOCK_NUMBERS => size,
        _ => size.div_ceil(size.div_ceil(BLOCK_NUMBERS)).next_multiple_of(16),
    };
    if dim > MAX_DIM.into() {
        return Err(format!("RowwiseAdagrad takes a last axis of at most {MAX_DIM}, not {dim}"));
    }
    let mut settings = SparseSettings::new(dim as u32).with_init(Constant { value: 0.0 });
    settings.optimizer = optimizer;
    Ok(settings)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn blocks_cover_every_number_once() {
        for shape in [&[][..], &[0, 3], &[7], &[16_385], &[1000, 1001]] {
            let blocks = Blocks::new("w", shape, &settings(shape, None).unwrap()).unwrap();
            let numbers = (0..blocks.count()).flat_map(|block| blocks.numbers(blocks.id(block)));
            assert!(numbers.eq(0..shape.iter().product::<u64>() as usize));
        }
    }
}
