//! Finds the edges of a sample's nodes. Each node takes two misses, of which the first leads to the
//! second, so both are asked for some nodes ahead and overlap with the draws for others.

use shardwell_memory::{prefetch, prefetch_all};
use shardwell_model::{Random, slot_of};
use shardwell_wire::graph::gather::Input;
use shardwell_wire::messages::graph_read::Sample;

use super::adjacency::{Adjacency, HUB_EDGES};
use super::lists::List;
use super::slab::View;
use super::spans::Span;

/// The nodes between one stage and the next.
const AHEAD: usize = 4;
/// So many edges lie in the cache lines of the first, the middle and the last of them.
const SHORT_EDGES: usize = 17;
/// The most edges of a node that are asked for without knowing which will be drawn.
const FETCHED_EDGES: usize = 48;

/// One node's edges.
#[derive(Clone, Copy, Default)]
pub(super) struct Edges<'a> {
    pub(super) items: &'a [i64],
    /// Empty if all are 1.
    pub(super) weights: &'a [f32],
}

/// Gives `visit` each input with its edges, until that returns `None`.
#[inline(always)]
pub(super) fn for_each<'a>(
    list: &'a List<Adjacency>,
    sample: Sample,
    inputs: &[Input],
    mut visit: impl FnMut(Input, Edges<'a>) -> Option<()>,
) -> Option<()> {
    let mut homes = [(View::default(), 0); AHEAD];
    let mut found = [Edges::default(); AHEAD];
    for turn in 0..inputs.len() + 3 * AHEAD {
        let input_at = |stage: usize| inputs.get(turn.wrapping_sub(stage * AHEAD)).copied();
        let (slab, home) = homes[turn % AHEAD];
        let edges = found[turn % AHEAD];
        if let Some([id, _]) = input_at(0) {
            prefetch_all(&list.parts, slot_of(id), 1);
        }
        if let Some([id, _]) = input_at(1) {
            let slab = list.parts[slot_of(id)].slab.view(&list.arena);
            homes[turn % AHEAD] = (slab, slab.cells.prefetch(id));
        }
        if let Some([id, position]) = input_at(2) {
            let range = slab.cells.find_from(home, id).map_or(0..0, Span::range);
            let items = &slab.items[range.clone()];
            let edges = Edges { items, weights: slab.weights.get(range).unwrap_or_default() };
            prefetch_edges(edges, sample, position);
            found[turn % AHEAD] = edges;
        }
        if let Some(input) = input_at(3) {
            visit(input, edges)?;
        }
    }
    Some(())
}

#[inline(always)]
fn prefetch_edges(Edges { items, weights }: Edges<'_>, sample: Sample, position: i64) {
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
