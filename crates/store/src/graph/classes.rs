//! The values of features on a server with a disk. Those of about one size are a **class**, and are
//! kept as the rows of a table are, so they go to the disk and come back in the same way.
//!
//! A value's row is its length, and then its bytes and zeros.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::Budget;
use shardwell_model::limits::MAX_DIM;
use shardwell_model::{SlotSet, slot_of};
use shardwell_wire::messages::ListKey;
use shardwell_wire::table::settings::SparseSettings;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Nodes;
use crate::table::{Rows, Table, Tier};

/// A shorter value takes hardly more memory than its place on the disk would.
const LEAST_BYTES: usize = 32;
/// Sizes are rounded up to so many leading bits, which wastes at most an eighth.
const SIZE_BITS: u32 = 4;

pub struct Class {
    pub key: ListKey,
    pub rows: Rows,
}

/// The words in the row of a value, unless it always stays in memory.
fn width_of(bytes: usize) -> Option<usize> {
    let words = bytes.div_ceil(size_of::<f32>());
    let step = 1 << (usize::BITS - words.leading_zeros()).saturating_sub(SIZE_BITS);
    Some(1 + words.next_multiple_of(step))
        .filter(|&it| bytes >= LEAST_BYTES && it <= MAX_DIM as usize)
}

pub(super) fn value_of(words: &[f32]) -> &[u8] {
    &cast_slice(&words[1..])[..words[0].to_bits() as usize]
}

/// Sets a row to a value. Says whether the value belongs in a row of that width.
pub fn encode_value(value: &[u8], words: &mut [f32]) -> bool {
    let fits = width_of(value.len()) == Some(words.len());
    if fits {
        words[0] = f32::from_bits(value.len() as u32);
        let (bytes, rest) = cast_slice_mut(&mut words[1..]).split_at_mut(value.len());
        bytes.copy_from_slice(value);
        rest.fill(0);
    }
    fits
}

impl Class {
    pub fn width(&self) -> usize {
        self.rows.layout().width
    }

    /// The ids that have a value in it, among one slot's holders.
    pub(super) fn ids_in(&self, slot: usize, nodes: &Nodes) -> Vec<i64> {
        let count = self.rows.count_in(&SlotSet::from_iter([slot]));
        let mut ids =
            Vec::from_iter(nodes.iter_from(0).filter(|&id| self.rows.has(id)).take(count));
        if ids.len() < count {
            // A client adds the nodes with their values, but nothing makes it.
            ids.clear();
            let mut next = Some(0);
            while let Some(from) = next {
                next = self.rows.visit(from, |id| ids.extend((slot_of(id) == slot).then_some(id)));
            }
        }
        ids
    }
}

#[derive(Default)]
pub(super) struct Classes {
    /// With the graph's seed. Without it there are no classes.
    pub(super) tier: Option<(Arc<Tier>, u64, Budget)>,
    /// A class keeps its position for as long as the graph lives.
    pub(super) all: Vec<Class>,
}

impl Classes {
    pub(super) fn of(&self, key: &ListKey) -> Vec<usize> {
        (0..self.all.len()).filter(|&at| self.all[at].key == *key).collect()
    }

    /// The class is made if need be, and if there can be one of that width.
    pub(super) fn open(&mut self, key: &ListKey, width: usize) -> Option<usize> {
        let (tier, seed, budget) = self.tier.as_ref()?;
        let found = self.all.iter().position(|class| class.width() == width && class.key == *key);
        if found.is_some() {
            return found;
        }
        let table = Table::new("feature", &SparseSettings::new(width.try_into().ok()?)).ok()?;
        // The checksums on the disk depend on this.
        let edges = [&key.relation, &key.far_type].into_iter().filter(|name| !name.is_empty());
        let names = [&key.node_type, &key.name].into_iter().chain(edges);
        let seed = names.fold(*seed, |seed, name| xxh3_64_with_seed(name.as_bytes(), seed));
        let mut rows = Rows::new(&table, seed, budget);
        rows.set_tier(tier, true);
        self.all.push(Class { key: key.clone(), rows });
        Some(self.all.len() - 1)
    }

    /// Sets the values that belong in a class, and takes the others' nodes out of all classes. Says
    /// of each whether it was set.
    pub(super) fn set(&mut self, key: &ListKey, values: &[(i64, &[u8])]) -> Vec<bool> {
        let mut own = self.of(key);
        let set = |&(id, value): &(i64, &[u8])| {
            let class = width_of(value.len()).and_then(|width| {
                let known = own.iter().copied().find(|&at| self.all[at].width() == width);
                known.or_else(|| self.open(key, width).inspect(|&new| own.push(new)))
            });
            for &at in &own {
                let rows = &mut self.all[at].rows;
                if class == Some(at) {
                    encode_value(
                        value,
                        rows.words_to_overwrite(id).expect("the system has memory"),
                    );
                } else if rows.has(id) {
                    rows.remove(&[id]);
                }
            }
            class.is_some()
        };
        values.iter().map(set).collect()
    }

    pub(super) fn bytes(&self) -> usize {
        self.all.iter().map(|class| class.rows.bytes()).sum()
    }
}
