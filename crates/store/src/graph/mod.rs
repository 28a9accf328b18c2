//! A server's share of a graph. Every list is kept slot by slot, which bounds each change's work.

mod adjacency;
mod draw;
mod read;
mod slab;
mod spans;
mod transfer;

use std::collections::{BTreeMap, HashSet};

use shardwell_memory::{Budget, Charge};
use shardwell_model::{SLOTS, SlotSet, mix, slot_of};
use shardwell_wire::graph::Records;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::list_key::Kind;

use self::adjacency::{Adjacency, Edge, ONE};
pub use self::read::Page;
use self::slab::Slab;

type Lists<T> = BTreeMap<ListKey, Vec<T>>;

pub struct Graph {
    /// Ascending within each slot.
    nodes: Lists<Vec<i64>>,
    edges: Lists<Adjacency>,
    values: Lists<Slab<u8>>,
    /// For each slot, how many checkpoints had begun when it last changed.
    changed: Vec<u64>,
    /// The last few checkpoints, each with that number.
    marks: Vec<(u64, u64)>,
    epoch: u64,
    /// Memory is reserved before a change, so this only records it.
    charge: Charge,
}

/// Records for one list in one slot, put in order without the graph's lock.
pub struct Addition<'a>(Sorted<'a>);

enum Sorted<'a> {
    Nodes(Vec<i64>),
    Edges(Vec<Edge>),
    Values(Vec<(i64, &'a [u8])>),
}

impl<'a> Addition<'a> {
    pub fn new(kind: Kind, stretches: &[Records<'a>]) -> Self {
        let count = stretches.iter().map(|it| it.words.len() / it.stride).sum();
        Self(match kind {
            Kind::Nodes => {
                let mut ids: Vec<i64> = stretches.iter().flat_map(|it| it.words).copied().collect();
                ids.sort_unstable();
                ids.dedup();
                Sorted::Nodes(ids)
            }
            Kind::Out | Kind::In => {
                let mut edges = Vec::with_capacity(count);
                for Records { stride, words, .. } in stretches {
                    edges.extend(
                        words
                            .chunks_exact(*stride)
                            .map(|it| (it[0], it[1], it.get(2).map_or(ONE, |&bits| bits as u32))),
                    );
                }
                edges.sort_unstable();
                Sorted::Edges(edges)
            }
            Kind::Feature => {
                let mut values = Vec::with_capacity(count);
                for &Records { words, values: mut rest, .. } in stretches {
                    values.extend(
                        words
                            .chunks_exact(2)
                            .map(|it| (it[0], rest.split_off(..it[1] as usize).expect("checked"))),
                    );
                }
                Sorted::Values(values)
            }
        })
    }
}

/// Changes one slot of a list, and the charge by what that did to its `bytes`.
fn change<T: Default, R>(
    lists: &mut Lists<T>,
    charge: &mut Charge,
    key: &ListKey,
    slot: usize,
    bytes: fn(&T) -> usize,
    work: impl FnOnce(&mut T) -> R,
) -> R {
    if !lists.contains_key(key) {
        lists.insert(key.clone(), (0..SLOTS).map(|_| T::default()).collect());
        charge.force(charge.bytes() + SLOTS * size_of::<T>());
    }
    let list = &mut lists.get_mut(key).expect("made above")[slot];
    let (others, result) = (charge.bytes() - bytes(list), work(list));
    charge.force(others + bytes(list));
    result
}

#[allow(clippy::ptr_arg, reason = "it is the capacity that counts")]
fn node_bytes(ids: &Vec<i64>) -> usize {
    ids.capacity() * size_of::<i64>()
}

impl Graph {
    pub fn new(budget: &Budget) -> Self {
        let (nodes, edges, values) = Default::default();
        Self {
            nodes,
            edges,
            values,
            changed: vec![0; SLOTS],
            marks: Vec::new(),
            epoch: 0,
            charge: budget.charge(),
        }
    }

    pub fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// The nodes and the edges in some slots.
    pub fn counts(&self, slots: &SlotSet) -> (usize, usize) {
        let outgoing = self.edges.iter().filter(|(key, _)| key.kind() == Kind::Out);
        (
            self.nodes.values().flat_map(|list| slots.iter().map(|slot| list[slot].len())).sum(),
            outgoing.flat_map(|(_, list)| slots.iter().map(|slot| list[slot].slab.count)).sum(),
        )
    }

    /// Gives the number of nodes that were new.
    pub fn add(&mut self, key: &ListKey, slot: usize, Addition(sorted): Addition<'_>) -> usize {
        let (charge, mut added) = (&mut self.charge, 0);
        match sorted {
            Sorted::Nodes(mut new) => {
                change(&mut self.nodes, charge, key, slot, node_bytes, |ids| {
                    new.retain(|id| ids.binary_search(id).is_err());
                    ids.extend_from_slice(&new);
                    // It finds the two runs, and merges them.
                    (!new.is_empty()).then(|| ids.sort());
                });
                added = new.len();
                if added == 0 {
                    return 0;
                }
            }
            Sorted::Edges(edges) => {
                change(&mut self.edges, charge, key, slot, Adjacency::bytes, |it| it.add(&edges))
            }
            Sorted::Values(values) => {
                change(&mut self.values, charge, key, slot, Slab::bytes, |slab| {
                    slab.expect(values.len(), values.iter().map(|(_, value)| value.len()).sum());
                    for (id, value) in values {
                        let place = slab.resize(id, value.len(), false);
                        slab.items[place].copy_from_slice(value);
                    }
                    slab.tidy();
                })
            }
        }
        self.changed[slot] = self.epoch;
        added
    }

    /// Removes every edge between each pair of ends.
    pub fn remove_edges(&mut self, key: &ListKey, slot: usize, Addition(sorted): Addition<'_>) {
        let Sorted::Edges(edges) = sorted else { return };
        change(&mut self.edges, &mut self.charge, key, slot, Adjacency::bytes, |adjacency| {
            for run in edges.chunk_by(|left, right| left.0 == right.0) {
                adjacency
                    .cut(run[0].0, |far| run.binary_search_by_key(&far, |edge| edge.1).is_ok());
            }
            adjacency.slab.tidy();
        });
        self.changed[slot] = self.epoch;
    }

    /// What [`remove_nodes`](Self::remove_nodes) needs for every slot.
    pub fn doom(ids: impl Iterator<Item = i64>) -> Doomed {
        let mut doomed =
            Doomed { ids: HashSet::new(), by_slot: vec![Vec::new(); SLOTS], sieve: [0; 1024] };
        for id in ids.filter(|&id| doomed.ids.insert(id)).collect::<Vec<_>>() {
            doomed.by_slot[slot_of(id)].push(id);
            doomed.sieve[mix(id as u64) as usize / 64 % 1024] |= 1 << (mix(id as u64) % 64);
        }
        doomed
    }

    /// Removes one slot's part of some nodes: themselves, their values, and edges from or to them.
    /// Nothing leads from a node to the edges that end there, so it passes over all of them.
    pub fn remove_nodes(&mut self, node_type: &str, slot: usize, doomed: &Doomed) {
        let (charge, here, mut changed) = (&mut self.charge, &doomed.by_slot[slot], false);
        let keys = |keys: Vec<&ListKey>| {
            keys.into_iter()
                .filter(|it| it.node_type == node_type || it.far_type == node_type)
                .cloned()
                .collect::<Vec<_>>()
        };
        for key in keys(self.edges.keys().collect()) {
            change(&mut self.edges, charge, &key, slot, Adjacency::bytes, |adjacency| {
                for &id in here.iter().filter(|_| key.node_type == node_type) {
                    changed |= adjacency.cut(id, |_| true);
                }
                let slab = &adjacency.slab;
                let lists = slab.lists().take_while(|_| key.far_type == node_type);
                let hit: Vec<_> = lists
                    .filter(|(_, range)| {
                        slab.items[range.clone()].iter().any(|&far| doomed.contains(far))
                    })
                    .collect();
                hit.into_iter()
                    .for_each(|(id, _)| changed |= adjacency.cut(id, |far| doomed.contains(far)));
                adjacency.slab.tidy();
            });
        }
        if !here.is_empty() {
            for key in keys(self.values.keys().collect()) {
                change(&mut self.values, charge, &key, slot, Slab::bytes, |slab| {
                    here.iter().for_each(|&id| _ = slab.remove(id));
                    slab.tidy();
                });
            }
            change(&mut self.nodes, charge, &ListKey::nodes(node_type), slot, node_bytes, |ids| {
                ids.retain(|&id| !doomed.contains(id))
            });
        }
        if changed || !here.is_empty() {
            self.changed[slot] = self.epoch;
        }
    }

    /// Empties one slot of one list, of all that concerns a node type, or of everything.
    pub fn clear(&mut self, what: Option<&ListKey>, slot: usize) {
        let doomed = |key: &ListKey| match what {
            Some(it) if it.kind() == Kind::Nodes => {
                key.node_type == it.node_type || key.far_type == it.node_type
            }
            it => it.is_none_or(|it| it == key),
        };
        fn free<T: Default>(
            lists: &mut Lists<T>,
            doomed: impl Fn(&ListKey) -> bool,
            slot: usize,
            bytes: fn(&T) -> usize,
        ) -> usize {
            let lists = lists.iter_mut().filter(|(key, _)| doomed(key));
            lists.map(|(_, list)| bytes(&std::mem::take(&mut list[slot]))).sum()
        }
        let freed = free(&mut self.nodes, doomed, slot, node_bytes)
            + free(&mut self.edges, doomed, slot, Adjacency::bytes)
            + free(&mut self.values, doomed, slot, Slab::bytes);
        self.charge.force(self.charge.bytes() - freed);
        self.changed[slot] = self.epoch;
    }
}

/// Nodes that are being removed.
pub struct Doomed {
    ids: HashSet<i64>,
    by_slot: Vec<Vec<i64>>,
    /// A bit for each id's hash, which spares most lookups.
    sieve: [u64; 1024],
}

impl Doomed {
    #[inline(always)]
    fn contains(&self, id: i64) -> bool {
        let hash = mix(id as u64);
        self.sieve[hash as usize / 64 % 1024] >> (hash % 64) & 1 == 1 && self.ids.contains(&id)
    }
}
