//! Running sums of the weights of a slot's hubs, so that a weighted draw is a search.

use std::collections::HashMap;

use crate::work;

/// A node with more edges keeps running sums of their weights.
pub(super) const HUB_EDGES: usize = 64;
/// The edges between two such sums.
pub(super) const SUM_EDGES: usize = 16;
/// A hub's place in the map, and the header of its allocation.
const HUB_BYTES: usize = 80;

#[derive(Debug, Default, PartialEq)]
struct Hubs {
    sums: HashMap<i64, Vec<f64>>,
    bytes: usize,
}

/// Most slots have no weighted hub, and take only a word for that.
#[derive(Debug, Default, PartialEq)]
pub(super) struct Sums(Option<Box<Hubs>>);

impl Sums {
    #[inline(always)]
    pub(super) fn of(&self, hub: i64) -> &[f64] {
        &self.0.as_ref().expect("a weighted hub has sums").sums[&hub]
    }

    /// A node now has these weights, of which the first `unchanged` are as they were.
    pub(super) fn update(&mut self, id: i64, weights: &[f32], unchanged: usize) {
        let is_hub = weights.len() > HUB_EDGES;
        if !is_hub && self.0.is_none() {
            return;
        }
        let hubs = self.0.get_or_insert_default();
        let bytes = |sums: &Vec<f64>| sums.capacity() * size_of::<f64>() + HUB_BYTES;
        let old = hubs.sums.remove(&id);
        hubs.bytes -= old.as_ref().map_or(0, bytes);
        if !is_hub {
            self.0.take_if(|hubs| hubs.sums.is_empty());
            return;
        }
        let mut sums = old.unwrap_or_default();
        sums.truncate(unchanged / SUM_EDGES);
        let rest = &weights[sums.len() * SUM_EDGES..];
        work::count(rest.len());
        sums.reserve_exact(rest.len().div_ceil(SUM_EDGES));
        let mut total = sums.last().copied().unwrap_or(0.0);
        for chunk in rest.chunks(SUM_EDGES) {
            total = chunk.iter().fold(total, |sum, &weight| sum + f64::from(weight));
            sums.push(total);
        }
        sums.shrink_to_fit();
        hubs.bytes += bytes(&sums);
        hubs.sums.insert(id, sums);
    }

    pub(super) fn heap_bytes(&self) -> usize {
        self.0.as_ref().map_or(0, |hubs| size_of::<Hubs>() + hubs.bytes)
    }

    pub(super) fn shrink_to_fit(&mut self) {
        self.0.iter_mut().for_each(|hubs| hubs.sums.shrink_to_fit());
    }
}
