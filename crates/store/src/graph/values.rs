//! Reads the values of features, some of which may be on the disk.

use std::ops::Range;

use shardwell_cold::Misses;
use shardwell_memory::{prefetch, prefetch_all};
use shardwell_model::slot_of;
use shardwell_wire::graph::gather::{ABSENT, Input, Ragged};
use shardwell_wire::messages::ListKey;

use super::classes::{Class, value_of};
use super::lists::List;
use super::short::MOST_SHORT_BYTES;
use super::slot_values::SlotValues;
use super::{Graph, Page, lookups};
use crate::table::Rows;

/// The values between the one that is being copied and the one that starts to load.
const AHEAD: usize = 8;

/// Where one feature's values are.
pub(super) struct Feature<'a> {
    graph: &'a Graph,
    list: Option<&'a List<SlotValues>>,
    pub(super) classes: Vec<usize>,
}

impl<'a> Feature<'a> {
    pub(super) fn resident(&self, id: i64) -> Option<&'a [u8]> {
        self.list.and_then(|list| list.parts[slot_of(id)].get(&list.arena, id))
    }

    fn rows(&self) -> impl Iterator<Item = (usize, &'a Rows)> {
        self.classes.iter().map(|&class| (class, &self.graph.classes()[class].rows))
    }

    pub(super) fn has(&self, id: i64) -> bool {
        self.resident(id).is_some() || self.rows().any(|(_, rows)| rows.has(id))
    }
}

/// Values as they were when they were asked for. The caller reads the misses, with no lock held.
#[derive(Default)]
pub struct Values {
    hot: Ragged<u8>,
    /// Each with the position of its class.
    pub missed: Vec<(usize, Misses)>,
}

impl Values {
    pub fn finish(self) -> Ragged<u8> {
        let mut cold = Vec::from_iter(self.missed.iter().flat_map(|(_, misses)| misses.rows()));
        if cold.is_empty() {
            return self.hot;
        }
        cold.sort_unstable_by_key(|(miss, _)| miss.at);
        let mut cold = cold.into_iter().peekable();
        let mut hot = &self.hot.items[..];
        let mut all = Ragged::default();
        for (at, &count) in self.hot.counts.iter().enumerate() {
            let value = match cold.next_if(|(miss, _)| miss.at == at) {
                Some((_, words)) => Some(value_of(words)),
                None => hot.split_off(..count as usize).filter(|_| count != ABSENT),
            };
            all.counts.push(value.map_or(ABSENT, |value| value.len() as u32));
            all.items.extend_from_slice(value.unwrap_or_default());
        }
        all
    }
}

impl Graph {
    pub(super) fn feature(&self, key: &ListKey) -> Feature<'_> {
        Feature { graph: self, list: self.values.get(key), classes: self.classes.of(key) }
    }

    /// Fills a row of `out` with each input's value, and its entry in `present` with whether it has
    /// one of that size. Returns false, with the rows unfinished, if any value is on the disk.
    pub fn hot_rows(
        &self,
        key: &ListKey,
        inputs: &[Input],
        out: &mut [u8],
        present: &mut [u8],
    ) -> bool {
        let feature = self.feature(key);
        let width = out.len() / inputs.len().max(1);
        present.fill(0);
        let mut take = |at: usize, value: &[u8]| {
            if value.len() == width {
                out[at * width..][..width].copy_from_slice(value);
                present[at] = 1;
            }
        };
        for (_, rows) in feature.rows() {
            rows.visit_hot(inputs.iter().map(|input| input[0]), |at, it| take(at, value_of(it)));
        }
        if let Some(list) = feature.list
            && width <= MOST_SHORT_BYTES
        {
            for (at, &[id, _]) in inputs.iter().enumerate() {
                if let Some(&[ahead, _]) = inputs.get(at + 2 * AHEAD) {
                    list.parts[slot_of(ahead)].short.prefetch(&list.arena, ahead);
                }
                feature.resident(id).inspect(|value| take(at, value));
            }
        } else if let Some(list) = feature.list {
            let mut values = Vec::with_capacity(inputs.len());
            let fetch = |_, range: Range<usize>, [id, _]: Input| {
                &list.parts[slot_of(id)].slab.view(&list.arena).items[range]
            };
            lookups::for_each(
                list,
                |part| &part.slab,
                inputs,
                fetch,
                |_, value| {
                    prefetch(value, 0);
                    values.push(value);
                    Some(())
                },
            );
            for (at, value) in values.iter().enumerate() {
                values.get(at + AHEAD).inspect(|ahead| prefetch_all(ahead, 0, ahead.len()));
                take(at, value);
            }
        }
        for (at, &[id, _]) in inputs.iter().enumerate().filter(|&(at, _)| present[at] == 0) {
            if feature.rows().any(|(_, rows)| rows.miss(id, 0).is_some()) {
                return false;
            }
            out[at * width..][..width].fill(0);
        }
        true
    }

    /// A value is never cut, since it could change between two replies.
    pub fn values(&self, keys: &[ListKey], inputs: &[Input], page: &Page) -> Values {
        let features = Vec::from_iter(keys.iter().map(|key| self.feature(key)));
        let mut missed =
            Vec::from_iter(self.classes().iter().map(|it| Misses::new(it.rows.layout())));
        let mut hot = Ragged::default();
        let mut cold_bytes = 0;
        for (at, &[id, list]) in inputs.iter().enumerate() {
            if hot.items.len() + cold_bytes >= page.most {
                break;
            }
            let feature = features.get(list as usize);
            let rows = || feature.into_iter().flat_map(Feature::rows);
            let in_class = rows().find_map(|(_, rows)| rows.hot_words(id)).map(value_of);
            let value = in_class.or_else(|| feature?.resident(id));
            if value.is_none()
                && let Some((class, miss)) =
                    rows().find_map(|(class, rows)| Some((class, rows.miss(id, at)?)))
            {
                cold_bytes += missed[class].layout.record_bytes();
                missed[class].list.push(miss);
            }
            hot.counts.push(value.map_or(ABSENT, |value| value.len() as u32));
            hot.items.extend_from_slice(value.unwrap_or_default());
        }
        Values {
            hot,
            missed: missed.into_iter().enumerate().filter(|it| !it.1.is_empty()).collect(),
        }
    }

    /// For each class by position, the nodes whose values `values` would take from it, up to about
    /// `most` bytes in all.
    pub fn classes_of(&self, keys: &[ListKey], inputs: &[Input], mut most: usize) -> Vec<Vec<i64>> {
        let lists = Vec::from_iter(keys.iter().map(|key| self.classes.of(key)));
        let mut found = vec![Vec::new(); self.classes().len()];
        for &[id, list] in inputs {
            let class = match lists.get(list as usize).map_or(&[][..], Vec::as_slice) {
                [only] => Some(only),
                several => several.iter().find(|&&class| self.classes()[class].rows.has(id)),
            };
            if let (Some(&class), 1..) = (class, most) {
                most = most.saturating_sub(self.classes()[class].width() * size_of::<f32>());
                found[class].push(id);
            }
        }
        found
    }

    pub fn classes(&self) -> &[Class] {
        &self.classes.all
    }

    pub fn class_rows(&mut self, class: usize) -> Option<&mut Rows> {
        self.classes.all.get_mut(class).map(|class| &mut class.rows)
    }

    /// The rows of a class that the log names, if there can be one like it.
    pub fn open_class(&mut self, key: &ListKey, width: usize) -> Option<&mut Rows> {
        let class = self.classes.open(key, width)?;
        self.class_rows(class)
    }

    /// For each class by position, the ids of a slot that have values in it.
    pub fn classes_in(&self, slot: usize) -> Vec<Vec<i64>> {
        let nodes = |class: &Class| self.nodes_in_slot(&class.key.holders(), slot);
        self.classes().iter().map(|class| class.ids_in(slot, nodes(class))).collect()
    }
}
