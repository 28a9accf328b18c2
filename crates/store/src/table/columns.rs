//! What only some tables keep of each row, so that the others pay nothing for it.

use shardwell_memory::OutOfMemory;

use super::Tally;
use super::by_row::{ByRow, Ends};
use super::changes::Epoch;
use super::recency::Recency;

pub(crate) struct Columns {
    pub(crate) recency: Option<Recency>,
    pub(crate) scores: Option<ByRow<Tally>>,
    /// The epoch of each row's last write, once there has been a checkpoint.
    pub(crate) written: Option<ByRow<Epoch>>,
}

impl Columns {
    /// Makes room for so many hot rows.
    #[inline(always)]
    pub(crate) fn grow(&mut self, hot: usize) -> Result<(), OutOfMemory> {
        self.recency.as_mut().map_or(Ok(()), |recency| recency.links.grow(hot))?;
        self.scores.as_mut().map_or(Ok(()), |scores| scores.grow(hot))?;
        self.written.as_mut().map_or(Ok(()), |written| written.grow(hot))
    }

    /// Makes room even past the budget.
    pub(crate) fn insist(&mut self, ends: Ends) -> Result<(), OutOfMemory> {
        self.recency.as_mut().map_or(Ok(()), |recency| recency.links.insist(ends))?;
        self.scores.as_mut().map_or(Ok(()), |scores| scores.insist(ends))?;
        self.written.as_mut().map_or(Ok(()), |written| written.insist(ends))
    }

    pub(crate) fn shrink(&mut self, ends: Ends) {
        self.recency.iter_mut().for_each(|recency| recency.links.shrink(ends));
        self.scores.iter_mut().for_each(|scores| scores.shrink(ends));
        self.written.iter_mut().for_each(|written| written.shrink(ends));
    }

    pub(crate) fn cost_of(&self, ends: Ends) -> usize {
        self.recency.as_ref().map_or(0, |recency| recency.links.cost_of(ends))
            + self.scores.as_ref().map_or(0, |scores| scores.cost_of(ends))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.recency.as_ref().map_or(0, Recency::bytes)
            + self.scores.as_ref().map_or(0, ByRow::bytes)
            + self.written.as_ref().map_or(0, ByRow::bytes)
    }

    /// Follows a row to another number.
    #[inline]
    pub(crate) fn renumber(&mut self, from: u32, to: u32) {
        if let Some(recency) = &mut self.recency {
            recency.renumber(from, to);
        }
        if let Some(scores) = &mut self.scores {
            scores[to] = scores[from];
        }
        if let Some(written) = &mut self.written {
            written[to] = written[from];
        }
    }

    #[inline(always)]
    pub(crate) fn micros(&self, row: u32) -> Option<u64> {
        self.recency.as_ref().map(|recency| recency.links[row].micros)
    }

    #[inline(always)]
    pub(crate) fn score(&self, row: u32) -> Option<Tally> {
        self.scores.as_ref().map(|scores| scores[row])
    }

    /// Gives a copied row what its original had, as far as both keep it.
    #[inline(always)]
    pub(crate) fn restore(&mut self, row: u32, micros: Option<u64>, score: Option<Tally>) {
        if let (Some(recency), Some(micros)) = (&mut self.recency, micros) {
            recency.set_time(row, micros);
        }
        if let (Some(scores), Some(score)) = (&mut self.scores, score) {
            scores[row] = score;
        }
    }
}
