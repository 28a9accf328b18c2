//! A slot on its way to a checkpoint or a follower: the edits that would make it again.

use std::collections::BTreeMap;

use bytemuck::cast_slice;
use shardwell_cold::Misses;
use shardwell_wire::graph::{COUNTER_SLOT, Form};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Edit, ListKey};

use super::classes::value_of;
use super::journal::Journal;
use super::{Changes, Graph};

/// An edit is ended once it has this much.
const EDIT_BYTES: usize = 1 << 20;

/// All that a slot held at one time, or its changes up to then.
#[derive(Default)]
pub struct Export {
    /// They make all but the cold values. Each has its payload.
    pub edits: Vec<(Edit, Vec<u8>)>,
    /// Each with the position of its class, and its feature. The caller reads them with no lock held.
    pub missed: Vec<(usize, ListKey, Misses)>,
}

impl Export {
    /// The edits, with those that add the cold values.
    pub fn finish(mut self) -> Vec<(Edit, Vec<u8>)> {
        for (_, key, misses) in &std::mem::take(&mut self.missed) {
            let values = misses.rows().map(|(miss, words)| (miss.id, value_of(words)));
            self.push_values(key, values);
        }
        self.edits
    }

    fn push(&mut self, mut edit: Edit, words: &[i64], values: &[u8]) {
        edit.count = (words.len() / edit.stride()) as u32;
        if !words.is_empty() {
            self.edits.push((edit, [cast_slice(words), values].concat()));
        }
    }

    fn push_all(&mut self, edit: &Edit, words: &[i64]) {
        for words in words.chunks(EDIT_BYTES / size_of::<i64>() / edit.stride() * edit.stride()) {
            self.push(edit.clone(), words, &[]);
        }
    }

    fn push_values<'a>(&mut self, key: &ListKey, all: impl Iterator<Item = (i64, &'a [u8])>) {
        let mut words = Vec::new();
        let mut values = Vec::new();
        for (id, value) in all {
            words.extend([id, value.len() as i64]);
            values.extend_from_slice(value);
            if size_of_val(&*words) + values.len() >= EDIT_BYTES {
                self.push(adding(key), &std::mem::take(&mut words), &std::mem::take(&mut values));
            }
        }
        self.push(adding(key), &words, &values);
    }
}

fn adding(key: &ListKey) -> Edit {
    Edit::new(key, Action::Add, Form::default())
}

impl Graph {
    /// Starts to note changes since `checkpoint`, and says what differs from `parent`.
    pub fn begin_epoch(&mut self, checkpoint: u64, parent: Option<u64>) -> Changes {
        self.journal.begin_epoch(checkpoint, parent)
    }

    /// Makes the next save a full one. A new primary needs that, since followers track no changes.
    pub fn forget_checkpoints(&mut self) {
        self.journal = Journal::new(self.charge.budget());
    }

    pub fn export(&self, slot: usize) -> Export {
        let mut export = Export::default();
        for (key, list) in self.nodes.iter() {
            export.push_all(&adding(key), &Vec::from_iter(list.parts[slot].iter_from(0)));
        }
        for (key, list) in self.edges.iter() {
            let adjacency = &list.parts[slot];
            let form = adjacency.all(&list.arena).form();
            let edit = || Edit::new(key, Action::Add, form);
            let mut words = Vec::new();
            for (id, edges) in adjacency.lists(&list.arena) {
                for at in 0..edges.items.len() {
                    form.push(edges.get(id, at), &mut words);
                    if size_of_val(&*words) >= EDIT_BYTES {
                        export.push(edit(), &std::mem::take(&mut words), &[]);
                    }
                }
            }
            export.push(edit(), &words, &[]);
        }
        for (key, list) in self.values.iter() {
            export.push_values(key, list.parts[slot].iter(&list.arena));
        }
        for (class, ids) in self.classes_in(slot).iter().enumerate() {
            self.export_rows(class, ids, &mut export);
        }
        for (key, &next) in self.counters.iter().filter(|_| slot == *COUNTER_SLOT) {
            export.push(adding(key), &[0, next], &[]);
        }
        export
    }

    /// The edits that take a slot from how it was when an epoch began to how it is.
    pub fn export_changes(&self, slot: usize, epoch: u64) -> Export {
        let mut export = Export::default();
        let mut touched = BTreeMap::<&ListKey, Vec<i64>>::new();
        for note in self.journal.since(slot, epoch) {
            if note.key.kind() == Kind::Feature {
                touched.entry(&note.key).or_default().extend(&note.words);
            } else {
                export.push_all(&Edit::new(&note.key, note.action, note.form), &note.words);
            }
        }
        for (key, mut ids) in touched {
            ids.sort_unstable();
            ids.dedup();
            let feature = self.feature(key);
            export.push_values(key, ids.iter().filter_map(|&id| Some((id, feature.resident(id)?))));
            feature.classes.iter().for_each(|&class| self.export_rows(class, &ids, &mut export));
            ids.retain(|&id| !feature.has(id));
            export.push_all(&Edit::new(key, Action::Erase, Form::default()), &ids);
        }
        export
    }

    /// The values that a class has of these ids.
    fn export_rows(&self, at: usize, ids: &[i64], export: &mut Export) {
        let class = &self.classes()[at];
        let mut misses = Misses::new(class.rows.layout());
        let hot = ids.iter().filter_map(|&id| {
            let words = class.rows.hot_words(id);
            misses.list.extend(words.is_none().then(|| class.rows.miss(id, 0)).flatten());
            Some((id, value_of(words?)))
        });
        export.push_values(&class.key, hot);
        export.missed.extend((!misses.is_empty()).then(|| (at, class.key.clone(), misses)));
    }
}
