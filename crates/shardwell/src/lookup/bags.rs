//! How a lookup's ids fall into bags.

use shardwell_memory::Buffer;

use crate::{Error, Result};

/// It has its own copy of the offsets and weights, which the caller may change before the gradient.
#[derive(Debug)]
pub struct Bags {
    pub(super) count: usize,
    pub(super) bounds: Bounds,
    /// A factor for each id.
    pub(super) weights: Option<Buffer<f32>>,
    /// Whether to divide by the number of ids that are not padding.
    pub(super) is_mean: bool,
}

#[derive(Debug)]
pub(super) enum Bounds {
    /// Every bag has this many ids.
    Even(usize),
    /// Bag `i` holds the ids from `[i]` to `[i + 1]`.
    Ragged(Buffer<u32>),
}

impl Bags {
    /// `count` bags of `size` ids each, which are summed.
    pub fn even(count: usize, size: usize) -> Self {
        Self { count, bounds: Bounds::Even(size), weights: None, is_mean: false }
    }

    /// Bags that begin at `starts`, of ids that are numbered from `first` to `end`.
    pub fn ragged(starts: &[i64], first: i64, end: i64) -> Result<Self> {
        let ids = end.checked_sub(first).and_then(|ids| u32::try_from(ids).ok());
        let invalid = || Error::invalid(format!("offsets must rise from {first} to at most {end}"));
        let ids = ids.ok_or_else(invalid)? as usize;
        if *starts.first().unwrap_or(&end) != first {
            return Err(invalid());
        }
        // Folds without an early exit, which vectorize.
        let size = ids / starts.len().max(1);
        let steps = || starts.iter().zip(starts.iter().skip(1));
        let is_even = steps()
            .fold(true, |all, (start, next)| all & (next.wrapping_sub(*start) == size as i64));
        if is_even && size * starts.len() == ids {
            return Ok(Self::even(starts.len(), size));
        }
        let rises = steps().fold(true, |all, (start, next)| all & (start <= next));
        if !rises || starts.last().is_some_and(|&last| last > end) {
            return Err(invalid());
        }
        let mut bounds = Buffer::dirty(starts.len() + 1)?;
        bounds.iter_mut().zip(starts).for_each(|(bound, start)| *bound = (start - first) as u32);
        bounds[starts.len()] = ids as u32;
        Ok(Self { bounds: Bounds::Ragged(bounds), ..Self::even(starts.len(), 0) })
    }

    /// Takes each bag's mean in place of its sum.
    pub fn with_mean(self, is_mean: bool) -> Self {
        Self { is_mean, ..self }
    }

    /// Multiplies each id's row by its weight.
    pub fn with_weights(self, weights: Option<&[f32]>) -> Result<Self> {
        match weights {
            Some(weights) if weights.len() != self.ids() => {
                Err(Error::invalid(format!("{} weights for {} ids", weights.len(), self.ids())))
            }
            Some(weights) => Ok(Self { weights: Some(Buffer::concat(&[weights])?), ..self }),
            None => Ok(self),
        }
    }

    /// The number of bags.
    pub fn count(&self) -> usize {
        self.count
    }

    /// The ids in all bags together.
    pub(super) fn ids(&self) -> usize {
        self.start(self.count)
    }

    #[inline(always)]
    pub(super) fn start(&self, bag: usize) -> usize {
        match &self.bounds {
            Bounds::Even(size) => bag * size,
            Bounds::Ragged(bounds) => bounds[bag] as usize,
        }
    }

    /// Whether each output is just one id's row.
    pub(super) fn are_single(&self) -> bool {
        matches!(self.bounds, Bounds::Even(1)) && self.weights.is_none()
    }
}
