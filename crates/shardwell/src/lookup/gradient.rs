//! The gradient of some of a table's rows, between a backward pass and a step.

use std::sync::Arc;

use shardwell_memory::Buffer;

use crate::table::{Distinct, Writing};
use crate::{Result, SparseTable};

/// A sum for each distinct id.
pub struct Gradient {
    /// The ids.
    pub distinct: Arc<Distinct>,
    /// Their rows' gradients.
    pub sums: Buffer<f32>,
    /// As [`Distinct::tallies`] gives them. They are absent if `distinct` itself tells all.
    pub tallies: Option<Buffer<f32>>,
    pub(super) is_finite: bool,
}

impl Gradient {
    /// Adds up gradients of one table, in their order.
    pub fn merge(table: &SparseTable, parts: &[&Self]) -> Result<Self> {
        let ids = Buffer::concat(&Vec::from_iter(parts.iter().map(|part| part.distinct.ids())))?;
        let distinct = table.cluster().deduplicate(&ids, None)?;
        let sum = |width, arrays: Vec<&[f32]>| -> Result<Buffer<f32>> {
            let mut sums = Buffer::dirty(distinct.ids().len() * width)?;
            distinct.reduce(width, &Buffer::concat(&arrays)?, &mut sums);
            Ok(sums)
        };
        let sums = sum(table.dim(), parts.iter().map(|part| &*part.sums).collect())?;
        let counted = parts.iter().map(|part| part.distinct.tallies(None));
        let counted = counted.collect::<Result<Vec<_>>>()?;
        let tallies =
            parts.iter().zip(&counted).map(|(part, own)| &**part.tallies.as_ref().unwrap_or(own));
        let tallies = Some(sum(2, tallies.collect())?);
        Ok(Self { distinct: distinct.into(), sums, tallies, is_finite: false })
    }

    /// Its part in a push to `table`.
    pub fn writing<'a>(&'a self, table: &'a SparseTable, lr: f64) -> Writing<'a> {
        let writing = Writing::new(table, &self.distinct, &self.sums, Some(lr));
        Writing { tallies: self.tallies.as_deref(), is_finite: self.is_finite, ..writing }
    }
}
