//! Deduplication. About a third of a typical batch is distinct, and only that third travels.

use std::ops::Range;
use std::sync::Arc;

use multiversion::multiversion;
use shardwell_memory::{Buffer, prefetch};
use shardwell_model::limits::MAX_IDS_PER_CALL;
use shardwell_model::{SLOTS, SlotSet, slot_of};
use shardwell_wire::table::dense::Blocks;

use crate::routing::Routes;
use crate::{Cluster, Error, Result};

/// The position of an id that is padding.
pub(crate) const PADDING: u32 = u32::MAX;
const EMPTY: u32 = u32::MAX;
const LOOKAHEAD: usize = 16;

/// A batch's distinct ids, by server and then by slot, and where each of the batch's ids went.
#[derive(Debug)]
pub struct Distinct {
    ids: Buffer<i64>,
    pub(super) positions: Buffer<u32>,
    /// Server `i` holds the ids from `bounds[i]` to `bounds[i + 1]`.
    bounds: Vec<usize>,
    /// What they were sorted by, which may no longer hold.
    pub(super) routes: Arc<Routes>,
}

impl Cluster {
    /// The distinct ids of a batch, sorted for the servers as they are now.
    pub(crate) fn deduplicate(&self, batch: &[i64], padding: Option<i64>) -> Result<Distinct> {
        Distinct::new(batch, padding, &self.client().topology()?.routes)
    }
}

impl Distinct {
    /// Leaves out `padding`, if it is among the ids.
    pub(crate) fn new(batch: &[i64], padding: Option<i64>, routes: &Arc<Routes>) -> Result<Self> {
        if batch.len() > MAX_IDS_PER_CALL {
            let why = format!("a call takes at most {MAX_IDS_PER_CALL} ids, not {}", batch.len());
            return Err(Error::invalid(why));
        }
        let mut positions = Buffer::dirty(batch.len())?;
        find_firsts(batch, &mut positions)?;
        let mut firsts = Buffer::<u32>::dirty(batch.len())?;
        let list = &mut firsts[..];
        let mut count = 0;
        for (at, &first) in positions.iter().enumerate() {
            list[count] = first;
            count += usize::from(first as usize == at);
        }
        let firsts = &list[..count];

        // A counting sort by place. Padding sorts last, and is cut off.
        let mut moves = Buffer::<u32>::dirty(batch.len())?;
        let moves = &mut moves[..];
        let mut starts = [0u32; SLOTS + 2];
        for &first in firsts {
            let id = batch[first as usize];
            let place = if Some(id) == padding { SLOTS } else { routes.places[slot_of(id)].into() };
            moves[first as usize] = place as u32;
            starts[place + 1] += 1;
        }
        let mut total = 0;
        for start in &mut starts {
            total += *start;
            *start = total;
        }
        let bounds = routes.bounds.iter().map(|&place| starts[place] as usize).collect();
        let mut ids = Buffer::dirty(starts[SLOTS] as usize)?;
        let sorted = &mut ids[..];
        for &first in firsts {
            let next = &mut starts[moves[first as usize] as usize];
            moves[first as usize] = sorted.get_mut(*next as usize).map_or(PADDING, |sorted| {
                *sorted = batch[first as usize];
                *next
            });
            *next += 1;
        }
        positions.iter_mut().for_each(|position| *position = moves[*position as usize]);
        Ok(Self { ids, positions, bounds, routes: routes.clone() })
    }

    pub(crate) fn of_blocks(blocks: &Blocks, routes: &Arc<Routes>) -> Result<Self> {
        let ids: Vec<_> = (0..blocks.count()).map(|block| blocks.id(block)).collect();
        Self::new(&ids, None, routes)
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
        self.bounds.get(server..server + 2).map_or(0..0, |bounds| bounds[0]..bounds[1])
    }

    /// All the slots of the servers that hold any of the ids.
    pub(crate) fn reach(&self) -> SlotSet {
        let servers = self.routes.slots.iter().enumerate();
        let involved = servers.filter(|(server, _)| !self.of_server(*server).is_empty());
        involved.fold(SlotSet::default(), |all, (_, slots)| all.union(slots))
    }
}

/// Sets, for each id, the position of its first appearance in the batch.
#[multiversion(targets = "simd")]
fn find_firsts(batch: &[i64], firsts: &mut [u32]) -> Result<()> {
    let size = (2 * batch.len()).next_power_of_two().max(2);
    let mut table = Buffer::dirty(size)?;
    let table = &mut table[..];
    table.fill(EMPTY);
    // The table's address differs from run to run, so no set of ids is slow in every one.
    let seed = shardwell_model::mix(table.as_ptr().addr() as u64);
    let shift = u64::BITS - size.ilog2();
    for (&id, home) in batch.iter().zip(&mut *firsts) {
        *home = (shardwell_model::mix(id as u64 ^ seed) >> shift) as u32;
    }
    for (at, &id) in batch.iter().enumerate() {
        if let Some(&home) = firsts.get(at + LOOKAHEAD) {
            prefetch(table, home as usize);
        }
        // Whether an id is new cannot be predicted, so an empty cell reads as the id's own
        // position, and both cases take one path. Only a collision branches.
        let mut cell = firsts[at] as usize;
        let first = loop {
            let first = table[cell].min(at as u32);
            if batch[first as usize] == id {
                break first;
            }
            cell = (cell + 1) & (size - 1);
        };
        table[cell] = first;
        firsts[at] = first;
    }
    Ok(())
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
            let routes = Arc::new(Routes::new(owners.clone(), servers as usize));
            let distinct = Distinct::new(&batch, padding, &routes).unwrap();

            let wanted = |&id: &i64| Some(id).filter(|_| Some(id) != padding);
            let expected: BTreeSet<i64> = batch.iter().filter_map(wanted).collect();
            prop_assert_eq!(distinct.ids().len(), expected.len());
            for (id, &position) in batch.iter().zip(distinct.positions()) {
                prop_assert_eq!(distinct.ids().get(position as usize).copied(), wanted(id));
            }
            let mut retry = 0;
            for server in 0..servers {
                let ids = &distinct.ids()[distinct.of_server(server as usize)];
                prop_assert!(ids.is_sorted_by_key(|&id| slot_of(id)));
                prop_assert!(ids.iter().all(|&id| owners[slot_of(id)] == server));
                retry += ids.len();
            }
            prop_assert_eq!(retry, expected.len());
        }
    }
}
