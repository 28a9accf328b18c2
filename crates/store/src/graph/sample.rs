//! Samples the neighbours of nodes, as far as a page holds them.

use shardwell_model::{Random, slot_of};
use shardwell_wire::graph::gather::{Input, Ragged};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::Sample;

use super::adjacency::Adjacency;
use super::draw::{Draw, Line};
use super::lists::List;
use super::sums::HUB_EDGES;
use super::{Graph, Page, lookups};

/// Up to this `k`, it costs little to make room for as many neighbours of every node.
const SMALL_K: usize = 64;

impl Graph {
    /// Gives only far ends and weights, and takes no heed of time.
    pub fn sample(
        &self,
        key: &ListKey,
        sample: Sample,
        inputs: &[Input],
        page: &mut Page,
        out: &mut Ragged<i64>,
    ) {
        let Some(list) = self.edges.get(key) else { return out.counts.resize(inputs.len(), 0) };
        out.counts.reserve(inputs.len());
        match sample.k.map(|k| k as usize) {
            Some(k @ ..=SMALL_K) if !sample.weighted && page.holds(inputs.len() * k, out) => {
                sample_uniformly(list, sample, k, inputs, out);
            }
            _ => sample_page(list, sample, inputs, page, out),
        }
    }
}

/// The usual case of [`sample_page`], in which each draw goes straight to its place.
#[inline(never)]
fn sample_uniformly(
    list: &List<Adjacency>,
    sample: Sample,
    k: usize,
    inputs: &[Input],
    out: &mut Ragged<i64>,
) {
    let mut draw = Draw::default();
    let mut end = out.items.len();
    out.items.resize(end + inputs.len() * k, 0);
    lookups::for_each_plain(list, sample, inputs, |[_, position], items, weights| {
        if !weights.is_empty() && out.weights.len() < out.items.len() {
            out.weights.resize(out.items.len(), 1.0);
        }
        let degree = items.len();
        let Some(k) = draws(sample, degree) else {
            out.items[end..end + degree].copy_from_slice(items);
            if !weights.is_empty() {
                out.weights[end..end + degree].copy_from_slice(weights);
            }
            out.counts.push(degree as u32);
            end += degree;
            return Some(());
        };
        let mut random = Random::new(sample.seed, position as u64);
        let new_items = &mut out.items[end..end + k];
        if weights.is_empty() {
            draw.each_uniform(&mut random, degree, k, sample.replace, |turn, pick| {
                new_items[turn] = items[pick];
            });
        } else {
            let new_weights = &mut out.weights[end..end + k];
            let weights = &weights[..degree];
            draw.each_uniform(&mut random, degree, k, sample.replace, |turn, pick| {
                new_items[turn] = items[pick];
                new_weights[turn] = weights[pick];
            });
        }
        out.counts.push(k as u32);
        end += k;
        Some(())
    });
    out.items.truncate(end);
    out.weights.truncate(end);
}

#[inline(never)]
fn sample_page(
    list: &List<Adjacency>,
    sample: Sample,
    inputs: &[Input],
    page: &mut Page,
    out: &mut Ragged<i64>,
) {
    let mut draw = Draw::default();
    let mut ends = Vec::new();
    let expected = (inputs.len() * SMALL_K.min(sample.k.unwrap_or(16) as usize)).min(page.most);
    out.items.reserve(expected);
    lookups::for_each_plain(list, sample, inputs, |[id, position], items, weights| {
        if !weights.is_empty() && out.weights.capacity() == 0 {
            out.weights.reserve(expected);
        }
        let sums = || list.parts[slot_of(id)].sums.of(id);
        if !draw.choose(sample, position, items.len(), weights, Some(sums), &mut ends) {
            let taken = page.take(items.len(), out)?;
            out.extend(&items[taken.clone()], weights.get(taken).unwrap_or_default());
            return Some(());
        }
        let taken = page.take(draw.picks.len(), out)?;
        let picks = draw.picks[taken].iter().map(|&pick| pick as usize);
        if !weights.is_empty() {
            out.weights.resize(out.items.len(), 1.0);
            out.weights.extend(picks.clone().map(|at| weights[at]));
        }
        out.items.extend(picks.map(|at| items[at]));
        Some(())
    });
}

/// How many of a node's edges are drawn, unless it gives them all.
#[inline(always)]
fn draws(sample: Sample, degree: usize) -> Option<usize> {
    sample.k.map(|k| k as usize).filter(|&k| degree > 0 && (sample.replace || k < degree))
}

impl Draw {
    /// Sets the picks among `degree` edges, or returns false if all are to be given. `sums` gives
    /// the running sums that a hub with these weights keeps. `ends` is scratch.
    #[inline(always)]
    pub(super) fn choose<'a>(
        &mut self,
        sample: Sample,
        position: i64,
        degree: usize,
        weights: &[f32],
        sums: Option<impl FnOnce() -> &'a [f64]>,
        ends: &mut Vec<f64>,
    ) -> bool {
        let mut random = Random::new(sample.seed, position as u64);
        self.picks.clear();
        match draws(sample, degree) {
            None if sample.weighted && !sample.keeps_zeros && weights.contains(&0.0) => {
                self.picks.extend((0..degree as u32).filter(|&at| weights[at as usize] > 0.0));
            }
            None => return false,
            Some(k) if sample.weighted => {
                let line = match sums {
                    _ if weights.is_empty() => Line::Ones(degree),
                    Some(sums) if degree > HUB_EDGES => Line::Sums(weights, sums()),
                    _ => line_of(weights, ends),
                };
                if sample.replace {
                    self.weighted_with_replacement(&mut random, line, k);
                } else {
                    self.weighted(&mut random, line, weights, k);
                }
            }
            Some(k) => self.uniform(&mut random, degree, k, sample.replace),
        }
        true
    }
}

/// Weights that are all 1 may or may not be stored, and must give the same picks.
#[inline(always)]
fn line_of<'a>(weights: &[f32], ends: &'a mut Vec<f64>) -> Line<'a> {
    if weights.len() > HUB_EDGES && weights.iter().all(|&weight| weight == 1.0) {
        return Line::Ones(weights.len());
    }
    let mut total = 0.0;
    ends.clear();
    ends.extend(weights.iter().map(|&weight| {
        total += f64::from(weight);
        total
    }));
    Line::Ends(ends)
}

/// Chooses among edges that are not in a graph as a server does among those that are.
#[derive(Default)]
pub struct Chooser {
    draw: Draw,
    ends: Vec<f64>,
}

impl Chooser {
    /// Positions among `count` edges in the order of time. Without `weights`, all are 1.
    pub fn choose(
        &mut self,
        sample: Sample,
        position: i64,
        count: usize,
        weights: &[f32],
    ) -> &[u32] {
        let first = first_of_latest(sample, count);
        let weights = weights.get(first..).unwrap_or_default();
        let sums = None::<fn() -> &'static [f64]>;
        if !self.draw.choose(sample, position, count - first, weights, sums, &mut self.ends) {
            self.draw.picks.extend(0..(count - first) as u32);
        }
        self.draw.picks.iter_mut().for_each(|pick| *pick += first as u32);
        &self.draw.picks
    }
}

/// How many of `count` edges in the order of time are too early for a sample of the latest.
#[inline(always)]
pub(super) fn first_of_latest(sample: Sample, count: usize) -> usize {
    match (sample.temporal, sample.k) {
        (Some(temporal), Some(k)) if temporal.latest => count.saturating_sub(k as usize),
        _ => 0,
    }
}
