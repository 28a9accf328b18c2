//! What has changed since recent checkpoints, so that an incremental save can write only that.
//!
//! A slot's changes are noted while they are small beside the slot. Otherwise it is saved whole,
//! which then costs no more than a few times the change.

use std::collections::BTreeSet;
use std::sync::Arc;

use shardwell_memory::{Budget, Charge};
use shardwell_model::{SLOTS, SlotSet};
use shardwell_wire::graph::Form;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::edit::Action;

use super::lists::heap_bytes;

const MOST_MARKS: usize = 8;
/// A slot's notes may take one byte for this many of its own.
const BYTES_PER_NOTED: usize = 8;
/// They may take this much however small it is.
const LEAST_BYTES: usize = 2 << 10;

/// Records for one list. For a feature they are only ids, whose values are read at the save.
pub(super) struct Note {
    epoch: u64,
    pub(super) key: Arc<ListKey>,
    pub(super) action: Action,
    pub(super) form: Form,
    pub(super) words: Vec<i64>,
}

#[derive(Default)]
struct Notes {
    /// Those of one list are in the order of its changes.
    list: Vec<Note>,
    bytes: usize,
    /// What `bytes` may be, from the slot's size when that was last asked for.
    allowance: usize,
    /// The last epoch of which some change is not in the list.
    unnoted: u64,
}

/// What an incremental save writes.
pub struct Changes {
    pub whole: SlotSet,
    /// The slots of which it writes the changes since `epoch`.
    pub noted: SlotSet,
    pub epoch: u64,
}

pub(super) struct Journal {
    /// The number of checkpoints that have begun.
    epoch: u64,
    /// The last few checkpoints, each with the epoch that it began.
    marks: Vec<(u64, u64)>,
    /// By slot, or empty while there are no marks.
    slots: Vec<Notes>,
    keys: BTreeSet<Arc<ListKey>>,
    charge: Charge,
}

impl Journal {
    pub(super) fn new(budget: &Budget) -> Self {
        let charge = budget.charge();
        Self { epoch: 0, marks: Vec::new(), slots: Vec::new(), keys: BTreeSet::new(), charge }
    }

    pub(super) fn bytes(&self) -> usize {
        self.charge.bytes()
    }

    /// Starts to note changes since `checkpoint`, and gives those since `parent`.
    pub(super) fn begin_epoch(&mut self, checkpoint: u64, parent: Option<u64>) -> Changes {
        if self.slots.is_empty() {
            self.slots.resize_with(SLOTS, Notes::default);
            self.charge.force(size_of_val(&*self.slots));
        }
        // An earlier try at this checkpoint saw less than this one does.
        self.marks.retain(|mark| mark.0 != checkpoint);
        let base = self.marks.iter().find(|mark| Some(mark.0) == parent).copied();
        self.epoch += 1;
        if self.marks.len() == MOST_MARKS {
            self.marks.remove(usize::from(Some(self.marks[0]) == base));
        }
        self.marks.push((checkpoint, self.epoch));
        let oldest = self.marks[0].1;
        (0..SLOTS).for_each(|slot| self.drop_notes(slot, oldest - 1));
        let epoch = base.map_or(0, |(_, epoch)| epoch);
        let whole: SlotSet = (0..SLOTS).filter(|&slot| self.slots[slot].unnoted >= epoch).collect();
        let noted = (0..SLOTS).filter(|&slot| self.since(slot, epoch).next().is_some());
        Changes { whole, noted: SlotSet::from_iter(noted).difference(&whole), epoch }
    }

    pub(super) fn since(&self, slot: usize, epoch: u64) -> impl Iterator<Item = &Note> {
        let notes = self.slots.get(slot).into_iter().flat_map(|notes| &notes.list);
        notes.filter(move |note| note.epoch >= epoch)
    }

    /// Has the next save write the slot whole.
    pub(super) fn give_up(&mut self, slot: usize) {
        if !self.slots.is_empty() {
            self.drop_notes(slot, self.epoch);
            self.slots[slot].unnoted = self.epoch;
            self.slots[slot].allowance = 0;
        }
    }

    /// Whether `words` more can be noted. If not, it gives the slot up. `slot_bytes` is its size.
    pub(super) fn admits(
        &mut self,
        slot: usize,
        words: usize,
        slot_bytes: impl FnOnce() -> usize,
    ) -> bool {
        let Some(notes) = self.slots.get_mut(slot).filter(|notes| notes.unnoted < self.epoch)
        else {
            return false;
        };
        let more = words * size_of::<i64>();
        if notes.bytes + more > notes.allowance {
            notes.allowance = LEAST_BYTES.max(slot_bytes() / BYTES_PER_NOTED);
        }
        // Only a save that builds on an older checkpoint than the last needs the earlier epochs.
        if notes.bytes + more > notes.allowance {
            self.drop_notes(slot, self.epoch - 1);
        }
        let budget = self.charge.budget();
        let fits = self.slots[slot].bytes + more <= self.slots[slot].allowance
            && budget.used().saturating_add(more) <= budget.limit();
        if !fits {
            self.give_up(slot);
        }
        fits
    }

    /// Notes records that it has admitted.
    pub(super) fn note(
        &mut self,
        slot: usize,
        key: &ListKey,
        action: Action,
        form: Form,
        words: &[i64],
    ) {
        let epoch = self.epoch;
        let list = &mut self.slots[slot].list;
        let last = list.iter_mut().rfind(|note| (*note.key).cmp(key).is_eq());
        match last.filter(|note| (note.epoch, note.action, note.form) == (epoch, action, form)) {
            Some(note) => {
                if note.words.capacity() - note.words.len() < words.len() {
                    note.words.reserve_exact(words.len() + note.words.len() / 8);
                }
                note.words.extend_from_slice(words);
            }
            None => {
                let key = self.keys.get(key).cloned().unwrap_or_else(|| key.clone().into());
                self.keys.insert(key.clone());
                list.push(Note { epoch, key, action, form, words: words.into() });
            }
        }
        self.recount(slot);
    }

    /// Drops a slot's notes up to an epoch.
    fn drop_notes(&mut self, slot: usize, last: u64) {
        let notes = &mut self.slots[slot];
        for note in notes.list.extract_if(.., |note| note.epoch <= last) {
            notes.unnoted = notes.unnoted.max(note.epoch);
        }
        notes.list.shrink_to_fit();
        self.recount(slot);
    }

    fn recount(&mut self, slot: usize) {
        let notes = &mut self.slots[slot];
        let words = notes.list.iter().map(|note| heap_bytes::<i64>(note.words.capacity()));
        let bytes = heap_bytes::<Note>(notes.list.capacity()) + words.sum::<usize>();
        self.charge.force(self.charge.bytes() + bytes - std::mem::replace(&mut notes.bytes, bytes));
    }
}
