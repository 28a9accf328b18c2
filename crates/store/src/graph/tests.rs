//! The work of a small change, and the memory of any.

use bytemuck::cast_slice;
use shardwell_memory::Budget;
use shardwell_model::{SLOTS, SlotSet, mix, slot_of};
use shardwell_wire::graph::gather::Ragged;
use shardwell_wire::graph::{Form, ONE};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::graph_read::Sample;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Edit, ListKey};

use super::adjacency::{Adjacency, Plain};
use super::arena::Arena;
use super::{Doomed, Graph, Page, SlotEdit};
use crate::work;

/// The store does not check which slot an id is in, so most tests use this one.
const SLOT: usize = 0;
const WEIGHTED: Form = Form { weighted: true, has_ids: false, has_times: false };

fn edit(kind: Kind, weighted: bool, words: &[i64]) -> Edit {
    let list = Some(ListKey { kind: kind.into(), ..ListKey::default() });
    let mut edit = Edit { list, weighted, ..Edit::default() };
    edit.count = (words.len() / edit.stride()) as u32;
    edit
}

/// Returns the memory that a server would have reserved.
fn apply(graph: &mut Graph, edit: &Edit, payload: &[u8]) -> usize {
    let reserved = graph.bytes_needed(edit, payload.len(), &SlotSet::from_iter([SLOT]));
    let sorted = SlotEdit::new(edit.kind(), edit.action(), &[edit.records(payload).unwrap()]);
    graph.apply(edit.list.as_ref().unwrap(), SLOT, sorted);
    reserved
}

fn add(graph: &mut Graph, kind: Kind, weighted: bool, words: &[i64]) -> usize {
    apply(graph, &edit(kind, weighted, words), cast_slice(words))
}

#[test]
fn a_node_comes_without_a_pass_over_its_slot() {
    let mut graph = Graph::new(&Budget::new(usize::MAX));
    add(&mut graph, Kind::Nodes, false, &Vec::from_iter((0..100_000).map(|id| 2 * id)));
    for id in (1..200_000).step_by(202) {
        assert!(work::of(|| add(&mut graph, Kind::Nodes, false, &[id])) <= 1025);
    }
}

#[test]
fn a_growing_hub_does_not_pack_its_slot_each_time() {
    let arena = &mut Arena::new(&Budget::new(usize::MAX));
    let mut adjacency = Adjacency::default();
    let edge = |far| (7, far, 2f32.to_bits());
    adjacency.add(arena, &Vec::from_iter((0..50_000).map(edge)), WEIGHTED);
    adjacency.add(arena, &[edge(50_000)], WEIGHTED);
    for far in 50_001..51_000 {
        assert!(work::of(|| adjacency.add(arena, &[edge(far)], WEIGHTED)) < 50);
        let pairs = [edge(far - 1), edge(far + 1)];
        assert!(work::of(|| adjacency.remove(arena, &pairs, false, &mut Vec::new())) < 50);
    }
}

#[test]
fn empty_values_do_not_rebuild_their_index_each_time() {
    let mut graph = Graph::new(&Budget::new(usize::MAX));
    let steps =
        work::of(|| (0..5000).for_each(|id| _ = add(&mut graph, Kind::Feature, false, &[id, 0])));
    assert!(steps < 10 * 5000);
}

#[test]
fn edges_and_sums_are_as_if_added_at_once() {
    let arena = &mut Arena::new(&Budget::new(usize::MAX));
    let mut adjacency = Adjacency::default();
    let mut model = Vec::<Plain>::new();
    for turn in 0..300 {
        let edge = |at: u64| {
            let bits = mix(turn << 32 | at);
            let weight = if turn < 5 { ONE } else { ((bits >> 40) as f32 / 7.0).to_bits() };
            ((bits % 3) as i64, (bits >> 8) as i64 % 400, weight)
        };
        let mut edges = Vec::from_iter((0..mix(turn) % 200).map(edge));
        edges.sort_unstable();
        if turn % 3 == 2 {
            adjacency.remove(arena, &edges, false, &mut Vec::new());
            model.retain(|old| !edges.iter().any(|gone| (gone.0, gone.1) == (old.0, old.1)));
        } else {
            adjacency.add(arena, &edges, WEIGHTED);
            model.extend(edges);
            model.sort_unstable();
        }
        let mut fresh = Adjacency::default();
        fresh.add(&mut Arena::new(&Budget::new(0)), &model, WEIGHTED);
        assert_eq!(adjacency.sums, fresh.sums);
        let edges_of = |id| {
            let edges = adjacency.of(arena, id);
            (0..edges.items.len()).map(move |at| (id, edges.items[at], edges.get(id, at).weight))
        };
        assert!((0..3).flat_map(edges_of).eq(model.iter().copied()));
    }
}

#[test]
fn a_full_server_grows_by_no_more_than_it_reserved() {
    let budget = Budget::new(0);
    let mut graph = Graph::new(&budget);
    for turn in 0..40 {
        let before = budget.used();
        let count = if turn % 4 == 0 { 20_000 } else { 3 };
        let sources = Vec::from_iter((0..count).map(|at| (mix(turn << 32 | at) % 500) as i64));
        let weighted = turn == 30;
        let records = sources.iter().map(|&id| [id, turn as i64, 2f32.to_bits().into()]);
        let words = Vec::from_iter(
            records.flat_map(|record| record.into_iter().take(2 + usize::from(weighted))),
        );
        let mut nodes = sources;
        nodes.sort_unstable();
        nodes.dedup();
        let reserved = add(&mut graph, Kind::Nodes, false, &nodes)
            + add(&mut graph, Kind::Out, weighted, &words);
        assert!(budget.used() <= before + reserved, "in turn {turn}");
    }
    drop(graph);
    assert_eq!(budget.used(), 0);
}

#[test]
fn a_restored_slot_is_no_larger_than_the_saved_one() {
    let mut saved = Graph::new(&Budget::new(0));
    let words = Vec::from_iter((0..300_000).flat_map(|far| [far % 9000, far]));
    add(&mut saved, Kind::Out, false, &words);
    let mut restored = Graph::new(&Budget::new(usize::MAX));
    for (edit, payload) in saved.export(SLOT).finish() {
        apply(&mut restored, &edit, &payload);
    }
    restored.shrink_to_fit(SLOT);
    // The rest of the arena's last page is there for other slots.
    let arena = &restored.edges.iter().next().unwrap().1.arena;
    let unused = arena.page_bytes() - arena.used_bytes();
    assert!(restored.bytes() - unused - arena.heap_bytes() <= saved.bytes());
}

/// Adds or removes edges of some nodes, each in its own slot. A record is two ends and a weight.
fn change(graph: &mut Graph, records: &[[i64; 3]], is_removal: bool) {
    for records in records.chunk_by(|left, right| slot_of(left[0]) == slot_of(right[0])) {
        let edit = edit(Kind::Out, true, records.as_flattened());
        let key = edit.list.as_ref().unwrap();
        let action = if is_removal { Action::Remove } else { Action::Add };
        let sorted =
            SlotEdit::new(Kind::Out, action, &[edit.records(cast_slice(records)).unwrap()]);
        graph.apply(key, slot_of(records[0][0]), sorted);
    }
}

#[test]
fn a_graph_in_an_arena_samples_as_one_on_the_heap() {
    // Without a budget to spare, nothing is in the arena.
    let budgets = [0, 1 << 20, usize::MAX].map(Budget::new);
    let mut graphs = budgets.each_ref().map(Graph::new);
    let ids = Vec::from_iter((0..500_000).filter(|&id| slot_of(id) < 8));
    let inputs = Vec::from_iter(ids.iter().zip(0..).map(|(&id, position)| [id, position]));
    let key = edit(Kind::Out, false, &[]).list.unwrap();
    for turn in 0..12 {
        let record = |at: u64| {
            let bits = mix(turn << 32 | at);
            let weight = if turn < 3 { ONE } else { ((bits >> 50) as f32).to_bits() };
            // Nodes near the start are hubs.
            let near = ids[bits as usize % (1 + mix(bits) as usize % ids.len())];
            [near, ids[(bits >> 32) as usize % 50], weight.into()]
        };
        let mut records = Vec::from_iter((0..15_000).map(record));
        records.sort_by_key(|record| slot_of(record[0]));
        let doomed = Doomed::new(ids[..35].iter().copied());
        let samples = graphs.each_mut().map(|graph| {
            match turn {
                4 | 10 => change(graph, &records, true),
                6 => graph.clear(None, 3),
                8 => (0..8).for_each(|slot| graph.remove_nodes("", slot, &doomed)),
                _ => change(graph, &records, false),
            }
            [(None, false), (Some(5), false), (Some(5), true)].map(|(k, weighted)| {
                let mut page = Page { skip: 0, most: usize::MAX, unfinished: false };
                let mut out = Ragged::default();
                let sample = Sample { k, weighted, seed: turn, ..Sample::default() };
                graph.sample(&key, sample, &inputs, &mut page, &mut out);
                (out.counts, out.items, out.weights)
            })
        });
        assert!(samples[0] == samples[1] && samples[0] == samples[2], "in turn {turn}");
        assert_eq!(graphs.each_ref().map(Graph::bytes), budgets.each_ref().map(Budget::used));
    }
    assert_eq!(graphs.each_ref().map(|graph| graph.edges.page_bytes() > 0), [false, true, true]);
    for mut graph in graphs {
        (0..8).for_each(|slot| graph.clear(None, slot));
        assert!(graph.edges.page_bytes() == 0 && graph.bytes() < 256 << 10);
    }
}

#[test]
fn a_small_graph_takes_no_pages() {
    let mut graph = Graph::new(&Budget::new(usize::MAX));
    let records = Vec::from_iter((0..5 * SLOTS as i64).map(|id| [id, id, 2f32.to_bits().into()]));
    change(&mut graph, &records, false);
    assert!(graph.edges.page_bytes() == 0 && graph.bytes() < 1 << 20);
}
