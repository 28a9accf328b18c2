//! Finds the lists of many ids. Each takes two misses, of which the first leads to the second, so
//! both are asked for some ids ahead and overlap with the work on others.

use std::ops::Range;

use bytemuck::Pod;
use shardwell_memory::{prefetch, prefetch_all};
use shardwell_model::{Random, slot_of};
use shardwell_wire::graph::gather::Input;
use shardwell_wire::messages::graph_read::Sample;

use super::adjacency::Adjacency;
use super::lists::List;
use super::slab::{EDGE_COLUMNS, ITEMS, Slab, WEIGHTS};
use super::spans::{Cells, Span};
use super::sums::HUB_EDGES;

/// The nodes between one stage and the next.
const AHEAD: usize = 8;
/// So many edges lie in the cache lines of the first, the middle and the last of them.
const SHORT_EDGES: usize = 17;
/// The most edges of a node that are asked for without knowing which will be drawn.
const FETCHED_EDGES: usize = 48;

/// Gives `visit` each input with what `fetch` has made of its list's place, until that returns
/// `None`. An input's first word is the id. `fetch` should start to load what `visit` will read.
#[inline(always)]
pub(super) fn for_each<'a, P, T: Pod, E: Default, const COLUMNS: usize, const N: usize>(
    list: &'a List<P>,
    slab_of: impl Fn(&'a P) -> &'a Slab<T, COLUMNS>,
    inputs: &[[i64; N]],
    fetch: impl Fn(&'a P, Range<usize>, [i64; N]) -> E,
    mut visit: impl FnMut([i64; N], E) -> Option<()>,
) -> Option<()> {
    let mut homes = [(&list.parts[0], Cells::default(), 0); AHEAD];
    let mut found: [E; AHEAD] = Default::default();
    for turn in 0..inputs.len() + 3 * AHEAD {
        let input_at = |stage: usize| inputs.get(turn.wrapping_sub(stage * AHEAD)).copied();
        let (part, cells, home) = homes[turn % AHEAD];
        let fetched = std::mem::take(&mut found[turn % AHEAD]);
        if let Some(input) = input_at(0) {
            prefetch_all(&list.parts, slot_of(input[0]), 1);
        }
        if let Some(input) = input_at(1) {
            let part = &list.parts[slot_of(input[0])];
            let cells = slab_of(part).cells(&list.arena);
            homes[turn % AHEAD] = (part, cells, cells.prefetch(input[0]));
        }
        if let Some(input) = input_at(2) {
            let range = cells.find_from(home, input[0]).map_or(0..0, Span::range);
            found[turn % AHEAD] = fetch(part, range, input);
        }
        if let Some(input) = input_at(3) {
            visit(input, fetched)?;
        }
    }
    Some(())
}

pub(super) fn slab_of(adjacency: &Adjacency) -> &Slab<i64, EDGE_COLUMNS> {
    &adjacency.slab
}

/// Gives `visit` each input with its edges' far ends, and their weights unless all are 1.
#[inline(always)]
pub(super) fn for_each_plain<'a>(
    list: &'a List<Adjacency>,
    sample: Sample,
    inputs: &[Input],
    mut visit: impl FnMut(Input, &'a [i64], &'a [f32]) -> Option<()>,
) {
    let fetch = |adjacency: &'a Adjacency, range: Range<usize>, [_, position]: Input| {
        let items = &adjacency.slab.column(&list.arena, ITEMS)[range.clone()];
        let weights = adjacency.slab.column(&list.arena, WEIGHTS).get(range).unwrap_or_default();
        prefetch_edges(items, weights, sample, position);
        (items, weights)
    };
    for_each(list, slab_of, inputs, fetch, |input, (items, weights)| visit(input, items, weights));
}

#[inline(always)]
fn prefetch_edges(items: &[i64], weights: &[f32], sample: Sample, position: i64) {
    let degree = items.len();
    let prefetch_edge = |at: usize| {
        prefetch(items, at);
        if !weights.is_empty() {
            prefetch(weights, at);
        }
    };
    match sample.k.map(|k| k as usize) {
        _ if degree == 0 => {}
        // A loop over the lines would end unpredictably.
        _ if degree <= SHORT_EDGES => {
            prefetch_edge(0);
            prefetch(items, degree / 2);
            prefetch_edge(degree - 1);
        }
        // Uniform draws depend only on the degree, and making them twice costs less than a miss.
        Some(k) if !sample.weighted && degree > FETCHED_EDGES.max(k) => {
            let mut random = Random::new(sample.seed, position as u64);
            for turn in 0..k.min(FETCHED_EDGES) {
                let bound = if sample.replace { degree } else { degree - k + turn + 1 };
                prefetch_edge(random.below(bound as u64) as usize);
            }
        }
        _ => {
            prefetch_all(items, 0, degree.min(FETCHED_EDGES));
            if !weights.is_empty() {
                prefetch_all(weights, 0, degree.min(HUB_EDGES));
            }
        }
    }
}
