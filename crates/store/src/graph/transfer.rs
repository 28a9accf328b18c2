//! A slot on its way to a checkpoint or a follower: the edits that would make it again.

use bytemuck::cast_slice;
use shardwell_model::SlotSet;
use shardwell_wire::messages::{Edit, ListKey};

use super::Graph;

const MOST_MARKS: usize = 8;
/// An edit is ended once it has this much.
const EDIT_BYTES: usize = 1 << 20;

impl Graph {
    /// Starts to note changes since `checkpoint`, and gives the slots that differ from `parent`.
    pub fn begin_epoch(&mut self, checkpoint: u64, parent: Option<u64>) -> SlotSet {
        let base = self.marks.iter().find(|mark| Some(mark.0) == parent).copied();
        self.epoch += 1;
        if self.marks.len() == MOST_MARKS {
            self.marks.remove(usize::from(Some(self.marks[0]) == base));
        }
        self.marks.push((checkpoint, self.epoch));
        (0..self.changed.len())
            .filter(|&slot| base.is_none_or(|(_, epoch)| self.changed[slot] >= epoch))
            .collect()
    }

    /// Makes the next save a full one. A new primary needs that, since followers track no changes.
    pub fn forget_checkpoints(&mut self) {
        self.marks.clear();
    }

    /// The edits that add all that a slot holds, each with its payload.
    pub fn export(&self, slot: usize) -> Vec<(Edit, Vec<u8>)> {
        let mut edits = Vec::new();
        let mut end = |key: &ListKey, weighted: bool, words: &[i64], values: &[u8]| {
            let mut edit = Edit { list: Some(key.clone()), weighted, ..Edit::default() };
            edit.count = (words.len() / edit.stride()) as u32;
            if !words.is_empty() {
                edits.push((edit, [cast_slice(words), values].concat()));
            }
        };
        for (key, list) in self.nodes.iter() {
            let ids = Vec::from_iter(list.parts[slot].iter_from(0));
            ids.chunks(EDIT_BYTES / 8).for_each(|ids| end(key, false, ids, &[]));
        }
        for (key, list) in self.edges.iter() {
            let slab = list.parts[slot].slab.view(&list.arena);
            let mut words = Vec::new();
            for (id, at) in slab.lists().flat_map(|(id, range)| range.map(move |at| (id, at))) {
                words.extend([id, slab.items[at]]);
                words.extend(slab.weights.get(at).map(|weight| i64::from(weight.to_bits())));
                if size_of_val(&*words) >= EDIT_BYTES {
                    end(key, !slab.weights.is_empty(), &std::mem::take(&mut words), &[]);
                }
            }
            end(key, !slab.weights.is_empty(), &words, &[]);
        }
        for (key, list) in self.values.iter() {
            let slab = list.parts[slot].view(&list.arena);
            let mut words = Vec::new();
            let mut values = Vec::new();
            for (id, range) in slab.lists() {
                words.extend([id, range.len() as i64]);
                values.extend_from_slice(&slab.items[range]);
                if size_of_val(&*words) + values.len() >= EDIT_BYTES {
                    end(key, false, &std::mem::take(&mut words), &std::mem::take(&mut values));
                }
            }
            end(key, false, &words, &values);
        }
        edits
    }
}
