//! Reads the values of features, some of which may be on the disk.

use shardwell_cold::Misses;
use shardwell_model::slot_of;
use shardwell_wire::graph::gather::{ABSENT, Input, Ragged};
use shardwell_wire::messages::ListKey;

use super::classes::{Class, value_of};
use super::{Graph, Page};
use crate::table::Rows;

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
    /// A value is never cut, since it could change between two replies.
    pub fn values(&self, keys: &[ListKey], inputs: &[Input], page: &Page) -> Values {
        let lists =
            Vec::from_iter(keys.iter().map(|key| (self.values.get(key), self.classes.of(key))));
        let mut missed =
            Vec::from_iter(self.classes().iter().map(|it| Misses::new(it.rows.layout())));
        let mut hot = Ragged::default();
        let mut cold_bytes = 0;
        for (at, &[id, list]) in inputs.iter().enumerate() {
            if hot.items.len() + cold_bytes >= page.most {
                break;
            }
            let (list, classes) =
                lists.get(list as usize).map_or((None, &[][..]), |it| (it.0, &it.1));
            let rows = |&class: &usize| &self.classes()[class].rows;
            let in_slab = || list.and_then(|it| it.parts[slot_of(id)].view(&it.arena).items_of(id));
            let value =
                classes.iter().find_map(|it| rows(it).hot_words(id)).map(value_of).or_else(in_slab);
            if value.is_none()
                && let Some((class, miss)) =
                    classes.iter().find_map(|it| Some((*it, rows(it).miss(id, at)?)))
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

    /// For each class by position, the nodes of a slot that have values in it.
    pub fn classes_in(&self, slot: usize) -> Vec<Vec<i64>> {
        let nodes = |class: &Class| self.nodes_in_slot(&ListKey::nodes(&class.key.node_type), slot);
        self.classes().iter().map(|class| class.ids_in(slot, nodes(class))).collect()
    }
}
