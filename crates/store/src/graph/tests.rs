//! The work of a small change, and the memory of any.

use bytemuck::cast_slice;
use shardwell_memory::Budget;
use shardwell_model::{SlotSet, mix};
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Edit, ListKey};

use super::adjacency::{Adjacency, Edge, ONE};
use super::{Addition, Graph};
use crate::work;

/// The store does not check which slot an id is in, so every test uses this one.
const SLOT: usize = 0;

fn edit(kind: Kind, weighted: bool, words: &[i64]) -> Edit {
    let list = Some(ListKey { kind: kind.into(), ..ListKey::default() });
    let mut edit = Edit { list, weighted, ..Edit::default() };
    edit.count = (words.len() / edit.stride()) as u32;
    edit
}

/// Returns the memory that a server would have reserved.
fn apply(graph: &mut Graph, edit: &Edit, payload: &[u8]) -> usize {
    let reserved = graph.bytes_needed(edit, payload.len(), &SlotSet::from_iter([SLOT]));
    let addition = Addition::new(edit.kind(), &[edit.records(payload).unwrap()]);
    graph.add(edit.list.as_ref().unwrap(), SLOT, addition);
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
    let mut adjacency = Adjacency::default();
    let edge = |far| (7, far, 2f32.to_bits());
    adjacency.add(&Vec::from_iter((0..50_000).map(edge)));
    adjacency.add(&[edge(50_000)]);
    for far in 50_001..51_000 {
        assert!(work::of(|| adjacency.add(&[edge(far)])) < 50);
        assert!(work::of(|| adjacency.remove(&[edge(far - 1), edge(far + 1)])) < 50);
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
    let mut adjacency = Adjacency::default();
    let mut model = Vec::<Edge>::new();
    for turn in 0..300 {
        let edge = |at: u64| {
            let bits = mix(turn << 32 | at);
            let weight = if turn < 5 { ONE } else { ((bits >> 40) as f32 / 7.0).to_bits() };
            ((bits % 3) as i64, (bits >> 8) as i64 % 400, weight)
        };
        let mut edges = Vec::from_iter((0..mix(turn) % 200).map(edge));
        edges.sort_unstable();
        if turn % 3 == 2 {
            adjacency.remove(&edges);
            model.retain(|old| !edges.iter().any(|gone| (gone.0, gone.1) == (old.0, old.1)));
        } else {
            adjacency.add(&edges);
            model.extend(edges);
            model.sort_unstable();
        }
        let mut fresh = Adjacency::default();
        fresh.add(&model);
        assert_eq!(adjacency.sums, fresh.sums);
        let slab = &adjacency.slab;
        let weight = |at: usize| slab.weights.get(at).map_or(ONE, |weight| weight.to_bits());
        let edges_of =
            |id| slab.find(id).unwrap_or_default().map(move |at| (id, slab.items[at], weight(at)));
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
    for (edit, payload) in saved.export(SLOT) {
        apply(&mut restored, &edit, &payload);
    }
    restored.shrink_to_fit(SLOT);
    assert_eq!(restored.bytes(), saved.bytes());
}
