//! One slot's values of one feature, as far as they always stay in memory.

use super::arena::Arena;
use super::lists::Part;
use super::short::Short;
use super::slab::Slab;

/// A value is in one of the two.
#[derive(Default)]
pub(super) struct SlotValues {
    pub(super) short: Short,
    pub(super) slab: Slab<u8>,
}

impl SlotValues {
    pub(super) fn get<'a>(&'a self, arena: &'a Arena, id: i64) -> Option<&'a [u8]> {
        self.short.get(arena, id).or_else(|| self.slab.view(arena).items_of(id))
    }

    pub(super) fn iter<'a>(&'a self, arena: &'a Arena) -> impl Iterator<Item = (i64, &'a [u8])> {
        let slab = self.slab.view(arena);
        self.short.iter(arena).chain(slab.lists().map(move |(id, range)| (id, &slab.items[range])))
    }

    pub(super) fn data_bytes(&self, arena: &Arena) -> usize {
        self.short.data_bytes() + self.slab.data_bytes(arena)
    }

    /// Sets each id's value in turn, or removes it.
    pub(super) fn change<'a>(
        &mut self,
        arena: &mut Arena,
        values: impl Iterator<Item = (i64, Option<&'a [u8]>)> + Clone,
    ) {
        let given = values.clone().filter_map(|(id, value)| Some((id, value?)));
        let long = given.clone().filter(|&(id, value)| !self.short.takes(id, value));
        let (count, bytes) = long.fold((0, 0), |sum, (_, value)| (sum.0 + 1, sum.1 + value.len()));
        self.slab.expect(arena, count, bytes);
        let expected = (given.count() - count).max(1);
        for (id, value) in values {
            match value {
                Some(value) if self.short.takes(id, value) => {
                    self.slab.remove(arena, id);
                    self.short.set(arena, id, value, expected);
                }
                Some(value) => {
                    self.short.remove(arena, id);
                    let place = self.slab.resize(arena, id, |_| value.len());
                    self.slab.columns(arena).items()[place].copy_from_slice(value);
                }
                None => {
                    self.short.remove(arena, id);
                    self.slab.remove(arena, id);
                }
            }
        }
        self.short.tidy(arena);
        self.slab.tidy(arena);
    }
}

impl Part for SlotValues {
    fn heap_bytes(&self) -> usize {
        self.short.heap_bytes() + self.slab.heap_bytes()
    }

    fn shrink_to_fit(&mut self, arena: &mut Arena) {
        self.short.fit(arena, 0);
        self.slab.shrink_to_fit(arena);
    }

    fn clear(&mut self, arena: &mut Arena) {
        self.short.clear(arena);
        self.slab.clear(arena);
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use shardwell_memory::Budget;
    use shardwell_model::mix;

    use super::*;

    #[test]
    fn it_agrees_with_a_map() {
        let arena = &mut Arena::new(&Budget::new(usize::MAX));
        let mut values = SlotValues::default();
        let mut model = BTreeMap::new();
        for turn in 0..20_000u64 {
            let id = i64::MIN + (mix(turn) % (turn / 30 % 300 + 3)) as i64;
            let length = [0, 3, 16, 17, 5, 5, 5, 5][mix(turn + 1) as usize % 8];
            let value = (mix(!turn) % 16 > turn / 1250).then(|| vec![turn as u8; length]);
            values.change(arena, [(id, value.as_deref())].into_iter());
            assert_eq!(values.get(arena, id), value.as_deref());
            match value {
                Some(value) => model.insert(id, value),
                None => model.remove(&id),
            };
            if turn % 99 == 0 {
                values.shrink_to_fit(arena);
                let mut all = Vec::from_iter(values.iter(arena));
                all.sort_unstable();
                assert!(all.into_iter().eq(model.iter().map(|(&id, value)| (id, &value[..]))));
            }
        }
    }
}
