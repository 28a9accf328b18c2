//! Records for one list in one slot, put in order without the graph's lock.

use shardwell_wire::graph::{Edge, Form, Records};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;

use super::adjacency::{Plain, order};

pub struct SlotEdit<'a> {
    pub(super) action: Action,
    pub(super) form: Form,
    pub(super) sorted: Sorted<'a>,
}

pub(super) enum Sorted<'a> {
    /// Ascending and distinct.
    Ids(Vec<i64>),
    Plain(Vec<Plain>),
    Labelled(Vec<Edge>),
    Values(Vec<(i64, &'a [u8])>),
    Counter(i64),
}

impl<'a> SlotEdit<'a> {
    /// The records must be of checked edits with this kind and action, which is no broadcast.
    pub fn new(kind: Kind, action: Action, stretches: &[Records<'a>]) -> Self {
        let count = stretches.iter().map(|records| records.words.len() / records.stride).sum();
        let form = stretches.iter().fold(Form::default(), |all, records| all.union(records.form));
        let words = stretches.iter().flat_map(|records| records.words).copied();
        let sorted = match (kind, action) {
            (Kind::Nodes, _) | (_, Action::Erase) => {
                let mut ids = Vec::from_iter(words);
                ids.sort_unstable();
                ids.dedup();
                Sorted::Ids(ids)
            }
            (Kind::Out | Kind::In, _) if form.is_labelled() => {
                let mut edges = decode(stretches, count, |edge| edge);
                edges.sort_unstable_by_key(|&edge| (edge.near, order(edge, form.has_times)));
                Sorted::Labelled(edges)
            }
            (Kind::Out | Kind::In, _) => {
                let mut edges = decode(stretches, count, |edge| (edge.near, edge.far, edge.weight));
                edges.sort_unstable();
                Sorted::Plain(edges)
            }
            (Kind::Feature, _) => {
                let mut values = Vec::with_capacity(count);
                for &Records { words, values: mut rest, .. } in stretches {
                    for &[id, len] in words.as_chunks().0 {
                        let value = rest.split_off(..len as usize).expect("the edit was checked");
                        values.push((id, value));
                    }
                }
                Sorted::Values(values)
            }
            (Kind::Counter, _) => Sorted::Counter(words.max().unwrap_or(0)),
        };
        Self { action, form, sorted }
    }
}

fn decode<T>(stretches: &[Records<'_>], count: usize, shape: impl Fn(Edge) -> T) -> Vec<T> {
    let mut edges = Vec::with_capacity(count);
    for Records { stride, form, words, .. } in stretches {
        edges.extend(words.chunks_exact(*stride).map(|record| shape(form.decode(record))));
    }
    edges
}
