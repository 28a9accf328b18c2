//! Samples that heed time or leave edges out, or that give the edges' ids and times.
//!
//! Nearly every step is a miss. So each stage is done for all inputs, and starts to load what the
//! next will read: finding the lists, searching their times, picking, and gathering each column.

use std::hint::select_unpredictable;
use std::ops::Range;

use shardwell_memory::{prefetch, prefetch_all};
use shardwell_model::slot_of;
use shardwell_wire::graph::gather::{IDS, Ragged, TIMES};
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::Sample;

use super::adjacency::{Adjacency, Edges};
use super::draw::Draw;
use super::sample::{Chooser, first_of_latest};
use super::sums::HUB_EDGES;
use super::{Graph, Page, lookups};

/// One node's part of the picks, and the edges that they are positions in.
type Picked<'a> = (Edges<'a>, Range<usize>);

#[derive(Default)]
struct Picker {
    draw: Draw,
    ends: Vec<f64>,
    chooser: Chooser,
}

impl Picker {
    /// Sets the draw's picks. `whole` is the node's slot, if the edges are all that it has.
    #[inline(always)]
    fn pick(&mut self, sample: Sample, input: &[i64], edges: Edges<'_>, whole: Option<&Adjacency>) {
        let degree = edges.items.len();
        let sums = whole.map(|adjacency| || adjacency.sums.of(input[0]));
        if !self.draw.choose(sample, input[1], degree, edges.weights, sums, &mut self.ends) {
            self.draw.picks.extend(0..degree as u32);
        }
    }

    /// The same among the edges whose far end is not in `excluded`.
    #[cold]
    fn pick_but(&mut self, sample: Sample, position: i64, edges: Edges<'_>, excluded: &[[i64; 2]]) {
        let is_allowed = |far: &i64| excluded.binary_search_by_key(far, |pair| pair[1]).is_err();
        let positions = (0..).zip(edges.items).filter(|(_, far)| is_allowed(far));
        let allowed = Vec::<u32>::from_iter(positions.map(|(at, _)| at));
        let weights = Vec::from_iter(
            allowed.iter().filter_map(|&at| edges.weights.get(at as usize).copied()),
        );
        let picks = self.chooser.choose(sample, position, allowed.len(), &weights);
        self.draw.picks.clear();
        self.draw.picks.extend(picks.iter().map(|&pick| allowed[pick as usize]));
    }
}

impl Graph {
    /// An input's third word is its time, if the sample is temporal. `excluded` has near and far
    /// ends, ascending. `wanted` says whether to give the edges' ids, and their times.
    #[allow(clippy::too_many_arguments)]
    pub fn sample_labelled<const N: usize>(
        &self,
        key: &ListKey,
        sample: Sample,
        excluded: &[[i64; 2]],
        wanted: [bool; 2],
        inputs: &[[i64; N]],
        page: &mut Page,
        out: &mut Ragged<i64>,
    ) {
        let Some(list) = self.edges.get(key) else { return out.counts.resize(inputs.len(), 0) };
        let mut picker = Picker::default();
        let mut picks =
            Vec::<u32>::with_capacity(inputs.len() * sample.k.unwrap_or(16).min(16) as usize);
        let mut picked = Vec::<Picked<'_>>::with_capacity(inputs.len());
        out.counts.reserve(inputs.len());
        let mut lists = Vec::with_capacity(inputs.len());
        let fetch = |adjacency, range, _| Adjacency::all(adjacency, &list.arena).slice(range);
        lookups::for_each(list, lookups::slab_of, inputs, fetch, |_, edges| {
            prefetch_choice(edges, sample);
            lists.push((edges, edges.items.len()));
            Some(())
        });
        if let (Some(temporal), 3) = (sample.temporal, N) {
            let bounds = |at: usize| temporal.bounds(inputs[at][N - 1]);
            let ends = search_times(&lists, |at, time| time <= bounds(at).1);
            lists.iter_mut().zip(ends).for_each(|((edges, _), end)| *edges = edges.slice(0..end));
            if temporal.forward || temporal.window.is_some() {
                let starts = search_times(&lists, |at, time| time < bounds(at).0);
                for ((edges, _), start) in lists.iter_mut().zip(starts) {
                    *edges = edges.slice(start..edges.items.len());
                }
            }
        }
        for (input, (mut edges, whole)) in inputs.iter().zip(lists) {
            let own = excluded_at(input[0], excluded);
            if own.is_empty() {
                let degree = edges.items.len();
                edges = edges.slice(first_of_latest(sample, degree)..degree);
                let is_whole = sample.weighted && edges.items.len() == whole;
                picker.pick(sample, input, edges, is_whole.then(|| &list.parts[slot_of(input[0])]));
            } else {
                picker.pick_but(sample, input[1], edges, own);
            }
            let chosen = &mut picker.draw.picks;
            // PyG gives all of a node's edges in the order in which they were added.
            let gives_all = sample.k.is_none() || !sample.replace && chosen.len() == whole;
            if gives_all && sample.temporal.is_none() && !edges.ids.is_empty() {
                chosen.sort_unstable_by_key(|&pick| (edges.ids[pick as usize], pick));
            }
            let Some(taken) = page.take_after(picks.len(), chosen.len(), &mut out.counts) else {
                break;
            };
            for &pick in &chosen[taken.clone()] {
                prefetch_edge(edges, pick as usize);
            }
            picked.push((edges, picks.len()..picks.len() + taken.len()));
            picks.extend_from_slice(&chosen[taken]);
        }
        out.items = gather(&picked, &picks, 0, |edges| edges.items);
        if picked.iter().any(|(edges, _)| !edges.weights.is_empty()) {
            out.weights = gather(&picked, &picks, 1.0, |edges| edges.weights);
        }
        if wanted[0] {
            out.columns[IDS] = gather(&picked, &picks, 0, |edges| edges.ids);
        }
        if wanted[1] {
            out.columns[TIMES] = gather(&picked, &picks, 0, |edges| edges.times);
        }
    }
}

#[inline(always)]
fn excluded_at(near: i64, excluded: &[[i64; 2]]) -> &[[i64; 2]] {
    let onward = &excluded[excluded.partition_point(|pair| pair[0] < near)..];
    &onward[..onward.iter().take_while(|pair| pair[0] == near).count()]
}

/// For each list, how many of its times are `early`, which also gets the list's position. The
/// searches take their steps in turn, so that their misses overlap.
fn search_times(lists: &[(Edges<'_>, usize)], early: impl Fn(usize, i64) -> bool) -> Vec<usize> {
    let mut counts = vec![0; lists.len()];
    // A list's position, and the times that are still in question.
    let mut open = Vec::from_iter(lists.iter().map(|(edges, _)| edges.times).enumerate());
    open.retain(|(_, times)| !times.is_empty());
    while !open.is_empty() {
        let mut kept = 0;
        for turn in 0..open.len() {
            let (at, times) = open[turn];
            let half = times.len() / 2;
            let is_early = early(at, times[half]);
            let rest = select_unpredictable(is_early, &times[half + 1..], &times[..half]);
            counts[at] += select_unpredictable(is_early, half + 1, 0);
            prefetch(rest, rest.len() / 2);
            open[kept] = (at, rest);
            kept += usize::from(!rest.is_empty());
        }
        open.truncate(kept);
    }
    counts
}

/// Starts to load what choosing among the edges will read first.
#[inline(always)]
fn prefetch_choice(edges: Edges<'_>, sample: Sample) {
    let degree = edges.items.len();
    if sample.temporal.is_some() && !edges.times.is_empty() {
        prefetch(edges.times, degree / 2);
    } else if !edges.ids.is_empty() && sample.k.is_none_or(|k| degree <= k as usize) {
        prefetch_all(edges.ids, 0, degree);
    }
    if sample.weighted && !edges.weights.is_empty() {
        prefetch_all(edges.weights, 0, degree.min(HUB_EDGES));
    }
}

#[inline(always)]
fn prefetch_edge(edges: Edges<'_>, at: usize) {
    prefetch(edges.items, at);
    if !edges.ids.is_empty() {
        prefetch(edges.ids, at);
    }
    if !edges.times.is_empty() {
        prefetch(edges.times, at);
    }
    if !edges.weights.is_empty() {
        prefetch(edges.weights, at);
    }
}

/// One column's entries at the picks, and `absent` for edges that lack it.
fn gather<'a, T: Copy + 'a>(
    picked: &[Picked<'a>],
    picks: &[u32],
    absent: T,
    column: impl Fn(Edges<'a>) -> &'a [T],
) -> Vec<T> {
    let mut entries = Vec::with_capacity(picks.len());
    for (edges, range) in picked {
        let column = column(*edges);
        let entry = |&pick: &u32| column.get(pick as usize).copied().unwrap_or(absent);
        entries.extend(picks[range.clone()].iter().map(entry));
    }
    entries
}
