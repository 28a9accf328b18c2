//! Additions and removals, one slot at a time.

use shardwell_model::SlotSet;
use shardwell_wire::graph::Records;
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Edit, ListKey};

use super::adjacency::{Edge, ONE};
use super::arena::Arena;
use super::lists::Part;
use super::{Doomed, Graph};

/// A node's place in its set, and in the index of its edges in each direction. A write of edges
/// names their ends as nodes too, and so reserves this for them.
const NODE_BYTES: usize = 72;
/// A node's place in the index of one feature.
const VALUE_BYTES: usize = 36;
const EDGE_BYTES: usize = size_of::<i64>();
/// An edge's weight, and its share of a hub's running sums.
const WEIGHT_BYTES: usize = 6;

/// Records for one list in one slot, put in order without the graph's lock.
pub struct Addition<'a>(Sorted<'a>);

enum Sorted<'a> {
    Nodes(Vec<i64>),
    Edges(Vec<Edge>),
    Values(Vec<(i64, &'a [u8])>),
}

impl<'a> Addition<'a> {
    pub fn new(kind: Kind, stretches: &[Records<'a>]) -> Self {
        let count = stretches.iter().map(|records| records.words.len() / records.stride).sum();
        Self(match kind {
            Kind::Nodes => {
                let mut ids: Vec<i64> =
                    stretches.iter().flat_map(|records| records.words).copied().collect();
                ids.sort_unstable();
                ids.dedup();
                Sorted::Nodes(ids)
            }
            Kind::Out | Kind::In => {
                let mut edges = Vec::with_capacity(count);
                for Records { stride, words, .. } in stretches {
                    edges.extend(words.chunks_exact(*stride).map(|record| {
                        (record[0], record[1], record.get(2).map_or(ONE, |&bits| bits as u32))
                    }));
                }
                edges.sort_unstable();
                Sorted::Edges(edges)
            }
            Kind::Feature => {
                let mut values = Vec::with_capacity(count);
                for &Records { words, values: mut rest, .. } in stretches {
                    for &[id, len] in words.as_chunks().0 {
                        values.push((
                            id,
                            rest.split_off(..len as usize).expect("the edit was checked"),
                        ));
                    }
                }
                Sorted::Values(values)
            }
        })
    }
}

impl Graph {
    /// The memory to reserve for an edit of `slots`, whose arrays have `payload` bytes.
    pub fn bytes_needed(&self, edit: &Edit, payload: usize, slots: &SlotSet) -> usize {
        let (Some(key), Action::Add) = (&edit.list, edit.action()) else { return 0 };
        let count = edit.count as usize;
        match key.kind() {
            Kind::Nodes => self.nodes.bytes_to_create(key) + count * NODE_BYTES,
            Kind::Feature => self.values.bytes_to_create(key) + payload + count * VALUE_BYTES,
            Kind::Out | Kind::In => {
                let list = self.edges.get(key);
                let mut slabs = slots.iter().filter_map(|slot| {
                    let slab = &list?.parts[slot].slab;
                    Some((slab.count, slab.is_weighted(&list?.arena)))
                });
                let weights = if edit.weighted {
                    // A slot's first weighted edge gives all of its edges weights.
                    let unweighted = slabs.filter(|&(_, is_weighted)| !is_weighted);
                    count + unweighted.map(|(edges, _)| edges).sum::<usize>()
                } else if slabs.any(|(_, is_weighted)| is_weighted) {
                    count
                } else {
                    0
                };
                self.edges.bytes_to_create(key) + count * EDGE_BYTES + weights * WEIGHT_BYTES
            }
        }
    }

    /// Returns the number of nodes that were new.
    pub fn add(&mut self, key: &ListKey, slot: usize, Addition(sorted): Addition<'_>) -> usize {
        let charge = &mut self.charge;
        let mut added = 0;
        match sorted {
            Sorted::Nodes(ids) => {
                added = self.nodes.change(charge, key, slot, |nodes, _| nodes.add(&ids));
                if added == 0 {
                    return 0;
                }
            }
            Sorted::Edges(edges) => {
                self.edges
                    .change(charge, key, slot, |adjacency, arena| adjacency.add(arena, &edges));
            }
            Sorted::Values(values) => self.values.change(charge, key, slot, |slab, arena| {
                let are_rows = self.classes.set(key, &values);
                let kept =
                    || values.iter().zip(&are_rows).filter(|it| !it.1).map(|((_, it), _)| it.len());
                slab.expect(arena, kept().count(), kept().sum());
                for (&(id, value), &is_row) in values.iter().zip(&are_rows) {
                    if is_row {
                        slab.remove(arena, id);
                    } else {
                        let place = slab.resize(arena, id, |_| value.len());
                        slab.columns(arena).items()[place].copy_from_slice(value);
                    }
                }
                slab.tidy(arena);
            }),
        }
        self.changed[slot] = self.epoch;
        added
    }

    /// Removes every edge between each pair of ends.
    pub fn remove_edges(&mut self, key: &ListKey, slot: usize, Addition(sorted): Addition<'_>) {
        let (Sorted::Edges(edges), Some(_)) = (sorted, self.edges.get(key)) else { return };
        self.edges.change(&mut self.charge, key, slot, |adjacency, arena| {
            adjacency.remove(arena, &edges)
        });
        self.changed[slot] = self.epoch;
    }

    /// What [`remove_nodes`](Self::remove_nodes) needs for every slot.
    pub fn doom(ids: impl Iterator<Item = i64>) -> Doomed {
        Doomed::new(ids)
    }

    /// Removes one slot's part of some nodes: themselves, their values, and edges from or to them.
    /// Nothing leads from a node to the edges that end there, so it passes over all of them.
    pub fn remove_nodes(&mut self, node_type: &str, slot: usize, doomed: &Doomed) {
        let charge = &mut self.charge;
        let here = doomed.in_slot(slot);
        let mut changed = !here.is_empty();
        self.edges.change_all(charge, slot, |key, adjacency, arena| {
            if key.node_type == node_type {
                adjacency.remove_from(arena, here);
            }
            if key.far_type == node_type {
                changed |= adjacency.remove_to(arena, doomed);
            }
        });
        if !here.is_empty() {
            let classes = self.classes.all.iter_mut();
            classes.filter(|it| it.key.node_type == node_type).for_each(|it| it.rows.remove(here));
            self.values.change_all(charge, slot, |key, slab, arena| {
                if key.node_type == node_type {
                    here.iter().for_each(|&id| slab.remove(arena, id));
                    slab.tidy(arena);
                }
            });
            self.nodes.change_all(charge, slot, |key, nodes, _| {
                if key.node_type == node_type {
                    nodes.remove(here);
                }
            });
        }
        if changed {
            self.changed[slot] = self.epoch;
        }
    }

    /// Empties one slot of one list, of all that concerns a node type, or of everything.
    pub fn clear(&mut self, what: Option<&ListKey>, slot: usize) {
        fn is_cleared(what: Option<&ListKey>, key: &ListKey) -> bool {
            what.is_none_or(|what| match what.kind() {
                Kind::Nodes => key.node_type == what.node_type || key.far_type == what.node_type,
                _ => key == what,
            })
        }
        fn clear<T: Part>(what: Option<&ListKey>) -> impl Fn(&ListKey, &mut T, &mut Arena) {
            move |key, part, arena| {
                if is_cleared(what, key) {
                    part.clear(arena);
                }
            }
        }
        for (ids, class) in self.classes_in(slot).iter().zip(&mut self.classes.all) {
            match is_cleared(what, &class.key) {
                true if ids.len() == class.rows.count() => class.rows.clear(),
                true => class.rows.remove(ids),
                false => {}
            }
        }
        self.nodes.change_all(&mut self.charge, slot, clear(what));
        self.edges.change_all(&mut self.charge, slot, clear(what));
        self.values.change_all(&mut self.charge, slot, clear(what));
        self.changed[slot] = self.epoch;
    }

    /// Gives up the room that a slot keeps for growth. A slot that is restored piece by piece then
    /// takes no more memory than it had when it was saved.
    pub fn shrink_to_fit(&mut self, slot: usize) {
        self.edges.change_all(&mut self.charge, slot, |_, part, arena| part.shrink_to_fit(arena));
        self.values.change_all(&mut self.charge, slot, |_, part, arena| part.shrink_to_fit(arena));
    }
}
