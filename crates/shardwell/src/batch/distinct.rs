//! Deduplication. About a third of a typical batch is distinct, and only that third travels.

use std::ops::Range;

use shardwell_memory::{Buffer, prefetch};
use shardwell_wire::limits::MAX_IDS_PER_CALL;
use shardwell_wire::{SLOTS, slot_of};

use crate::topology::Routes;
use crate::{Error, Result};

/// The position of an id that is padding.
pub(super) const PADDING: u32 = u32::MAX;
const EMPTY: u32 = u32::MAX;
const LOOKAHEAD: usize = 16;

/// A batch's distinct ids, by server and then by slot, and where each of the batch's ids went.
#[derive(Debug)]
pub struct Distinct {
    ids: Buffer<i64>,
    pub(super) positions: Buffer<u32>,
    /// Server `i` holds the ids from `bounds[i]` to `bounds[i + 1]`.
    bounds: Vec<usize>,
}

impl Distinct {
    /// Leaves out `padding`, if it is among the ids.
    pub(crate) fn new(batch: &[i64], padding: Option<i64>, routes: &Routes) -> Result<Self> {
        if batch.len() > MAX_IDS_PER_CALL {
            let why = format!("a call takes at most {MAX_IDS_PER_CALL} ids, not {}", batch.len());
            return Err(Error::invalid(why));
        }
        let mut positions = Buffer::dirty(batch.len())?;
        let mut firsts = Buffer::dirty(batch.len())?;
        let count = number(batch, &mut firsts, &mut positions)?;
        let firsts = &firsts[..count];

        // A counting sort by place. Padding sorts last, and is cut off.
        let mut moves = Buffer::<u32>::dirty(count)?;
        let mut starts = [0u32; SLOTS + 2];
        for (&id, place) in firsts.iter().zip(&mut *moves) {
            *place =
                if Some(id) == padding { SLOTS as u32 } else { routes.places[slot_of(id)].into() };
            starts[*place as usize + 1] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let bounds = routes.bounds.iter().map(|&place| starts[place] as usize).collect();
        let mut ids = Buffer::dirty(starts[SLOTS] as usize)?;
        let sorted = &mut ids[..];
        for (&id, place) in firsts.iter().zip(&mut *moves) {
            let next = &mut starts[*place as usize];
            *place = sorted.get_mut(*next as usize).map_or(PADDING, |sorted| {
                *sorted = id;
                *next
            });
            *next += 1;
        }
        let moves = &moves[..];
        positions.iter_mut().for_each(|position| *position = moves[*position as usize]);
        Ok(Self { ids, positions, bounds })
    }

    /// The distinct ids.
    pub fn ids(&self) -> &[i64] {
        &self.ids
    }

    /// For each id of the batch, its position in [`ids`](Self::ids), or `u32::MAX` for padding.
    pub fn positions(&self) -> &[u32] {
        &self.positions
    }

    pub(super) fn of_server(&self, server: usize) -> Range<usize> {
        self.bounds[server]..self.bounds[server + 1]
    }
}

/// Numbers the ids in order of first appearance, and gives how many there are.
fn number(batch: &[i64], firsts: &mut [i64], numbers: &mut [u32]) -> Result<usize> {
    let size = (2 * batch.len()).next_power_of_two().max(2);
    let mut table = Buffer::dirty(size)?;
    let table = &mut table[..];
    table.fill(EMPTY);
    // The table's address differs from run to run, so no set of ids is slow in every one.
    let seed = shardwell_wire::mix(table.as_ptr().addr() as u64);
    let shift = u64::BITS - size.ilog2();
    for (&id, home) in batch.iter().zip(&mut *numbers) {
        *home = (shardwell_wire::mix(id as u64 ^ seed) >> shift) as u32;
    }

    let mut count = 0;
    for (at, &id) in batch.iter().enumerate() {
        if let Some(&home) = numbers.get(at + LOOKAHEAD) {
            prefetch(table, home as usize);
        }
        // Whether an id is new cannot be predicted, so it is written down as if it were, and
        // both cases take one path. Only a collision branches.
        firsts[count as usize] = id;
        let mut cell = numbers[at] as usize;
        let number = loop {
            let number = table[cell].min(count);
            if firsts[number as usize] == id {
                break number;
            }
            cell = (cell + 1) & (size - 1);
        };
        table[cell] = number;
        numbers[at] = number;
        count += u32::from(number == count);
    }
    Ok(count as usize)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn each_id_goes_once_to_its_server_in_order_of_slot(
            batch in prop::collection::vec(prop_oneof![-20..20i64, any::<i64>()], 0..300),
            padding in prop::option::of(-20..20i64),
            servers in 1..5u32,
        ) {
            let owners: Vec<u32> = (0..SLOTS as u32).map(|slot| slot % servers).collect();
            let routes = Routes::new(1, &owners, servers as usize).unwrap();
            let distinct = Distinct::new(&batch, padding, &routes).unwrap();

            let wanted = |&id: &i64| Some(id).filter(|_| Some(id) != padding);
            let expected: BTreeSet<i64> = batch.iter().filter_map(wanted).collect();
            prop_assert_eq!(distinct.ids().len(), expected.len());
            for (id, &position) in batch.iter().zip(distinct.positions()) {
                prop_assert_eq!(distinct.ids().get(position as usize).copied(), wanted(id));
            }
            let mut routed = 0;
            for server in 0..servers {
                let ids = &distinct.ids()[distinct.of_server(server as usize)];
                prop_assert!(ids.is_sorted_by_key(|&id| slot_of(id)));
                prop_assert!(ids.iter().all(|&id| owners[slot_of(id)] == server));
                routed += ids.len();
            }
            prop_assert_eq!(routed, expected.len());
        }
    }
}
