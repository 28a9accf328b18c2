//! Additions and removals, one slot at a time.

use std::collections::BTreeSet;

use shardwell_model::SlotSet;
use shardwell_wire::graph::{COUNTER_SLOT, Edge, Form};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Edit, ListKey};

use super::adjacency::{Adjacency, AsEdge};
use super::arena::Arena;
use super::lists::Part;
use super::slab::WEIGHTS;
use super::slot_edit::Sorted;
use super::{Doomed, Graph, SlotEdit};

/// A node's place in its set, and in the index of its edges in each direction. A write of edges
/// names their ends as nodes too, and so reserves this for them.
const NODE_BYTES: usize = 72;
/// An id's place in the index of one feature, and among its holders.
const VALUE_BYTES: usize = 44;
/// An edge's weight, and its share of a hub's running sums.
const WEIGHT_BYTES: usize = 6;

impl Graph {
    /// The memory to reserve for an edit of `slots`, whose arrays have `payload` bytes.
    pub fn bytes_needed(&self, edit: &Edit, payload: usize, slots: &SlotSet) -> usize {
        let (Some(key), Action::Add) = (&edit.list, edit.action()) else { return 0 };
        let count = edit.count as usize;
        match key.kind() {
            Kind::Nodes => self.nodes.bytes_to_create(key) + count * NODE_BYTES,
            Kind::Feature => self.values.bytes_to_create(key) + payload + count * VALUE_BYTES,
            Kind::Counter => 0,
            Kind::Out | Kind::In => {
                let list = self.edges.get(key);
                let mut slabs = slots.iter().filter_map(|slot| {
                    let slab = &list?.parts[slot].slab;
                    Some((slab.count, slab.has_column(&list?.arena, WEIGHTS)))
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
                let words = 1 + usize::from(edit.has_ids) + usize::from(edit.has_times);
                self.edges.bytes_to_create(key)
                    + count * words * size_of::<i64>()
                    + weights * WEIGHT_BYTES
            }
        }
    }

    /// Returns the number of nodes that were new.
    pub fn apply(&mut self, key: &ListKey, slot: usize, edit: SlotEdit<'_>) -> usize {
        let SlotEdit { action, form, sorted } = edit;
        match sorted {
            Sorted::Ids(ids) if action == Action::Add => return self.add_nodes(key, slot, &ids),
            Sorted::Ids(ids) if key.kind() == Kind::Nodes => self.erase_nodes(key, slot, &ids),
            Sorted::Ids(ids) => self.erase_values(key, slot, &ids),
            Sorted::Plain(edges) => self.change_edges(key, slot, action, form, &edges),
            Sorted::Labelled(edges) => self.change_edges(key, slot, action, form, &edges),
            Sorted::Values(values) => self.set_values(key, slot, &values),
            Sorted::Counter(least) => {
                let next = self.counters.entry(key.clone()).or_default();
                *next = least.max(*next);
                self.note(slot, key, Action::Add, &[0, least]);
            }
        }
        0
    }

    /// Applies to one slot an edit that every server gets. `doomed` has its ids.
    pub fn apply_broadcast(&mut self, edit: &Edit, words: &[i64], doomed: &Doomed, slot: usize) {
        match (&edit.list, edit.action()) {
            (Some(key), Action::Remove) => self.remove_nodes(&key.node_type, slot, doomed),
            (Some(key), Action::RemoveIds) => self.cut_edges(key, slot, |edges, arena, gone| {
                edges.remove_doomed(arena, |edges| edges.ids, doomed, gone);
            }),
            (Some(key), Action::Expire) => {
                self.cut_edges(key, slot, |edges, arena, gone| edges.expire(arena, words[0], gone));
            }
            (list, _) => self.clear(list.as_ref(), slot),
        }
    }

    fn add_nodes(&mut self, key: &ListKey, slot: usize, ids: &[i64]) -> usize {
        let mut new = Vec::new();
        self.nodes.change(&mut self.charge, key, slot, |nodes, _| nodes.add(ids, &mut new));
        self.note(slot, key, Action::Add, &new);
        if key.is_node_set() { new.len() } else { 0 }
    }

    fn erase_nodes(&mut self, key: &ListKey, slot: usize, ids: &[i64]) {
        if self.nodes.get(key).is_some() {
            self.nodes.change(&mut self.charge, key, slot, |nodes, _| nodes.remove(ids));
            self.note(slot, key, Action::Erase, ids);
        }
    }

    fn change_edges<E: AsEdge>(
        &mut self,
        key: &ListKey,
        slot: usize,
        action: Action,
        form: Form,
        edges: &[E],
    ) {
        if action == Action::Add {
            self.edges.change(&mut self.charge, key, slot, |it, arena| it.add(arena, edges, form));
            self.note_edges(slot, key, action, form, edges);
        } else {
            let exact = form.is_labelled();
            self.cut_edges(key, slot, |it, arena, gone| it.remove(arena, edges, exact, gone));
        }
    }

    /// Has `cut` remove edges from a list, if that exists.
    fn cut_edges(
        &mut self,
        key: &ListKey,
        slot: usize,
        cut: impl FnOnce(&mut Adjacency, &mut Arena, &mut Vec<Edge>),
    ) {
        let Some(list) = self.edges.get(key) else { return };
        let form = Form { weighted: false, ..list.parts[slot].all(&list.arena).form() };
        let mut gone = Vec::new();
        self.edges.change(&mut self.charge, key, slot, |edges, arena| cut(edges, arena, &mut gone));
        self.note_edges(slot, key, Action::Remove, form, &gone);
    }

    fn set_values(&mut self, key: &ListKey, slot: usize, values: &[(i64, &[u8])]) {
        let are_rows = self.classes.set(key, values);
        let kept = values
            .iter()
            .zip(&are_rows)
            .map(|(&(id, value), is_row)| (id, (!is_row).then_some(value)));
        self.values.change(&mut self.charge, key, slot, |part, arena| part.change(arena, kept));
        let mut ids = Vec::from_iter(values.iter().map(|&(id, _)| id));
        self.note(slot, key, Action::Add, &ids);
        if !key.is_node_feature() && are_rows.contains(&true) {
            ids.sort_unstable();
            ids.dedup();
            self.add_nodes(&key.holders(), slot, &ids);
        }
    }

    /// `ids` must be ascending.
    fn erase_values(&mut self, key: &ListKey, slot: usize, ids: &[i64]) {
        let classes = self.classes.all.iter_mut().filter(|class| class.key == *key);
        classes.for_each(|class| class.rows.remove(ids));
        if self.values.get(key).is_some() {
            let gone = ids.iter().map(|&id| (id, None));
            self.values.change(&mut self.charge, key, slot, |part, arena| part.change(arena, gone));
        }
        self.note(slot, key, Action::Add, ids);
        if !key.is_node_feature() {
            self.erase_nodes(&key.holders(), slot, ids);
        }
    }

    /// Removes one slot's part of some nodes: themselves, their values, and edges from or to them.
    /// Nothing leads from a node to the edges that end there, so it passes over all of them.
    pub(super) fn remove_nodes(&mut self, node_type: &str, slot: usize, doomed: &Doomed) {
        let here = doomed.in_slot(slot);
        let set = ListKey::nodes(node_type);
        let touched = self
            .edges
            .iter()
            .filter(|(key, list)| set.covers(key) && list.parts[slot].slab.count > 0);
        for key in Vec::from_iter(touched.map(|(key, _)| key.clone())) {
            self.cut_edges(&key, slot, |edges, arena, gone| {
                if key.node_type == node_type {
                    edges.remove_from(arena, here, gone);
                }
                if key.far_type == node_type {
                    edges.remove_doomed(arena, |edges| edges.items, doomed, gone);
                }
            });
        }
        if !here.is_empty() {
            let in_classes = self.classes.all.iter().map(|class| &class.key);
            let keys = self.values.iter().map(|(key, _)| key).chain(in_classes);
            let own = keys.filter(|key| key.is_node_feature() && key.node_type == node_type);
            for key in BTreeSet::from_iter(own.cloned()) {
                self.erase_values(&key, slot, here);
            }
            self.erase_nodes(&set, slot, here);
        }
    }

    /// Empties one slot of all that a list covers, or of everything.
    pub fn clear(&mut self, what: Option<&ListKey>, slot: usize) {
        fn is_cleared(what: Option<&ListKey>, key: &ListKey) -> bool {
            what.is_none_or(|what| what.covers(key))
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
        if slot == *COUNTER_SLOT {
            self.counters.retain(|key, _| !is_cleared(what, key));
        }
        self.journal.give_up(slot);
    }

    /// Gives up the room that a slot keeps for growth. A slot that is restored piece by piece then
    /// takes no more memory than it had when it was saved.
    pub fn shrink_to_fit(&mut self, slot: usize) {
        self.edges.change_all(&mut self.charge, slot, |_, part, arena| part.shrink_to_fit(arena));
        self.values.change_all(&mut self.charge, slot, |_, part, arena| part.shrink_to_fit(arena));
    }

    fn note(&mut self, slot: usize, key: &ListKey, action: Action, words: &[i64]) {
        if self.admits(slot, words.len()) {
            self.journal.note(slot, key, action, Form::default(), words);
        }
    }

    fn note_edges<E: AsEdge>(
        &mut self,
        slot: usize,
        key: &ListKey,
        action: Action,
        form: Form,
        edges: &[E],
    ) {
        if self.admits(slot, edges.len() * form.stride()) {
            let mut words = Vec::with_capacity(edges.len() * form.stride());
            edges.iter().for_each(|it| form.push(it.edge(), &mut words));
            self.journal.note(slot, key, action, form, &words);
        }
    }

    fn admits(&mut self, slot: usize, words: usize) -> bool {
        let slot_bytes = || {
            let nodes = self.nodes.iter().map(|(_, it)| it.parts[slot].heap_bytes());
            let edges = self.edges.iter().map(|(_, it)| it.parts[slot].slab.data_bytes(&it.arena));
            let values = self.values.iter().map(|(_, it)| it.parts[slot].data_bytes(&it.arena));
            nodes.chain(edges).chain(values).sum()
        };
        words > 0 && self.journal.admits(slot, words, slot_bytes)
    }
}
