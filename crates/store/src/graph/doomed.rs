//! The ids of the nodes or the edges that one write removes.

use std::collections::HashSet;

use shardwell_model::{mix, slot_of};

const SIEVE_WORDS: usize = 1024;

/// Ids, arranged to be looked for among many edges.
pub struct Doomed {
    ids: HashSet<i64>,
    /// In ascending order of slot, and then of id.
    sorted: Vec<i64>,
    /// A bit for each id's hash, which spares most lookups.
    sieve: [u64; SIEVE_WORDS],
}

#[inline(always)]
fn sieve_bit(id: i64) -> (usize, u64) {
    let hash = mix(id as u64);
    (hash as usize / 64 % SIEVE_WORDS, 1 << (hash % 64))
}

impl Doomed {
    pub fn new(ids: impl Iterator<Item = i64>) -> Self {
        let ids: HashSet<_> = ids.collect();
        let mut sorted = Vec::from_iter(ids.iter().copied());
        sorted.sort_unstable_by_key(|&id| (slot_of(id), id));
        let mut sieve = [0; SIEVE_WORDS];
        for (word, bit) in sorted.iter().copied().map(sieve_bit) {
            sieve[word] |= bit;
        }
        Self { ids, sorted, sieve }
    }

    /// Ascending.
    pub(super) fn in_slot(&self, slot: usize) -> &[i64] {
        let onward = &self.sorted[self.sorted.partition_point(|&id| slot_of(id) < slot)..];
        &onward[..onward.partition_point(|&id| slot_of(id) == slot)]
    }

    #[inline(always)]
    pub(super) fn contains(&self, id: i64) -> bool {
        let (word, bit) = sieve_bit(id);
        self.sieve[word] & bit != 0 && self.ids.contains(&id)
    }
}
