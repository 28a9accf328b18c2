//! Samples the neighbours of nodes, as far as a page holds them.

use shardwell_model::{Random, slot_of};
use shardwell_wire::graph::gather::{Input, Ragged};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::Sample;

use super::adjacency::{Adjacency, HUB_EDGES};
use super::draw::{Draw, Line};
use super::lists::List;
use super::lookups::{self, Edges};
use super::{Graph, Page};

/// Up to this `k`, it costs little to make room for as many neighbours of every node.
const SMALL_K: usize = 64;

impl Graph {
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
    lookups::for_each(list, sample, inputs, |[_, position], Edges { items, weights }| {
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
    let mut ends = [0.0; HUB_EDGES];
    let expected = (inputs.len() * SMALL_K.min(sample.k.unwrap_or(16) as usize)).min(page.most);
    out.items.reserve(expected);
    lookups::for_each(list, sample, inputs, |[id, position], edges| {
        let Edges { items, weights } = edges;
        if !weights.is_empty() && out.weights.capacity() == 0 {
            out.weights.reserve(expected);
        }
        let mut random = Random::new(sample.seed, position as u64);
        draw.picks.clear();
        let degree = items.len();
        match draws(sample, degree) {
            None if sample.weighted && weights.contains(&0.0) => {
                draw.picks.extend((0..degree as u32).filter(|&at| weights[at as usize] > 0.0));
            }
            None => {
                let taken = page.take(degree, out)?;
                out.extend(&items[taken.clone()], weights.get(taken).unwrap_or_default());
                return Some(());
            }
            Some(k) if sample.weighted => {
                let line = line(&list.parts[slot_of(id)], id, edges, &mut ends);
                if sample.replace {
                    draw.weighted_with_replacement(&mut random, line, k);
                } else {
                    draw.weighted(&mut random, line, weights, k);
                }
            }
            Some(k) => draw.uniform(&mut random, degree, k, sample.replace),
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

#[inline(always)]
fn line<'a>(adjacency: &'a Adjacency, id: i64, edges: Edges<'a>, ends: &'a mut [f64]) -> Line<'a> {
    let Edges { items, weights } = edges;
    match ends.get_mut(..items.len()) {
        _ if weights.is_empty() => Line::Ones(items.len()),
        None => Line::Sums(weights, &adjacency.sums[&id]),
        Some(ends) => {
            let mut total = 0.0;
            for (end, &weight) in ends.iter_mut().zip(weights) {
                total += f64::from(weight);
                *end = total;
            }
            Line::Ends(ends)
        }
    }
}
