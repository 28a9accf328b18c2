//! A slot on its way to a checkpoint or a follower: the edits that would make it again.

use bytemuck::cast_slice;
use shardwell_cold::Misses;
use shardwell_model::SlotSet;
use shardwell_wire::messages::{Edit, ListKey};

use super::Graph;
use super::classes::value_of;

const MOST_MARKS: usize = 8;
/// An edit is ended once it has this much.
const EDIT_BYTES: usize = 1 << 20;

/// All that a slot held at one time.
pub struct Export {
    /// They add all but the cold values. Each has its payload.
    pub edits: Vec<(Edit, Vec<u8>)>,
    /// Each with the position of its class, and its feature. The caller reads them with no lock held.
    pub missed: Vec<(usize, ListKey, Misses)>,
}

impl Export {
    /// The edits, with those that add the cold values.
    pub fn finish(mut self) -> Vec<(Edit, Vec<u8>)> {
        for (_, key, misses) in &self.missed {
            let values = misses.rows().map(|(miss, words)| (miss.id, value_of(words)));
            push_values(&mut self.edits, key, values);
        }
        self.edits
    }
}

fn push(
    edits: &mut Vec<(Edit, Vec<u8>)>,
    key: &ListKey,
    weighted: bool,
    words: &[i64],
    values: &[u8],
) {
    let mut edit = Edit { list: Some(key.clone()), weighted, ..Edit::default() };
    edit.count = (words.len() / edit.stride()) as u32;
    if !words.is_empty() {
        edits.push((edit, [cast_slice(words), values].concat()));
    }
}

fn push_values<'a>(
    edits: &mut Vec<(Edit, Vec<u8>)>,
    key: &ListKey,
    all: impl Iterator<Item = (i64, &'a [u8])>,
) {
    let mut words = Vec::new();
    let mut values = Vec::new();
    for (id, value) in all {
        words.extend([id, value.len() as i64]);
        values.extend_from_slice(value);
        if size_of_val(&*words) + values.len() >= EDIT_BYTES {
            push(edits, key, false, &std::mem::take(&mut words), &std::mem::take(&mut values));
        }
    }
    push(edits, key, false, &words, &values);
}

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

    pub fn export(&self, slot: usize) -> Export {
        let mut edits = Vec::new();
        for (key, list) in self.nodes.iter() {
            let ids = Vec::from_iter(list.parts[slot].iter_from(0));
            ids.chunks(EDIT_BYTES / 8).for_each(|ids| push(&mut edits, key, false, ids, &[]));
        }
        for (key, list) in self.edges.iter() {
            let slab = list.parts[slot].slab.view(&list.arena);
            let mut words = Vec::new();
            for (id, at) in slab.lists().flat_map(|(id, range)| range.map(move |at| (id, at))) {
                words.extend([id, slab.items[at]]);
                words.extend(slab.weights.get(at).map(|weight| i64::from(weight.to_bits())));
                if size_of_val(&*words) >= EDIT_BYTES {
                    push(
                        &mut edits,
                        key,
                        !slab.weights.is_empty(),
                        &std::mem::take(&mut words),
                        &[],
                    );
                }
            }
            push(&mut edits, key, !slab.weights.is_empty(), &words, &[]);
        }
        for (key, list) in self.values.iter() {
            let slab = list.parts[slot].view(&list.arena);
            push_values(&mut edits, key, slab.lists().map(|(id, range)| (id, &slab.items[range])));
        }
        let mut missed = Vec::new();
        for (at, (ids, class)) in self.classes_in(slot).iter().zip(self.classes()).enumerate() {
            let mut misses = Misses::new(class.rows.layout());
            let hot = ids.iter().filter_map(|&id| {
                let words = class.rows.hot_words(id);
                misses.list.extend(words.is_none().then(|| class.rows.miss(id, 0)).flatten());
                Some((id, value_of(words?)))
            });
            push_values(&mut edits, &class.key, hot);
            missed.extend((!misses.is_empty()).then(|| (at, class.key.clone(), misses)));
        }
        Export { edits, missed }
    }
}
