//! Which server holds which slot.

use shardwell_wire::messages::SlotMap;
use shardwell_wire::{SLOTS, SlotSet};

/// Deals the slots in turn, so that every server has some in each of its stripes.
pub(crate) fn first_map(servers: usize) -> SlotMap {
    SlotMap { version: 1, owners: (0..SLOTS).map(|slot| (slot % servers) as u32).collect() }
}

/// The slots that `map` gives to the server at this position.
pub fn slots_of_server(map: &SlotMap, server: usize) -> SlotSet {
    let owners = map.owners.iter().take(SLOTS).enumerate();
    owners.filter(|&(_, &owner)| owner as usize == server).map(|(slot, _)| slot).collect()
}

/// This server's part of `total`, by its slots. All servers' parts add up to `total`.
pub fn quota_of_server(map: &SlotMap, server: usize, total: u64) -> u64 {
    let below = |server: usize| {
        let slots = map.owners.iter().filter(|&&owner| (owner as usize) < server).count();
        (u128::from(total) * slots as u128 / SLOTS as u128) as u64
    };
    below(server + 1) - below(server)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn shares_differ_by_at_most_one_slot() {
        for servers in [1, 3, 7, SLOTS] {
            let map = first_map(servers);
            let shares = (0..servers).map(|server| slots_of_server(&map, server).iter().count());
            assert!(shares.clone().all(|share| share - SLOTS / servers <= 1));
            assert_eq!(shares.sum::<usize>(), SLOTS);
            assert_eq!((0..servers).map(|it| quota_of_server(&map, it, 1000)).sum::<u64>(), 1000);
        }
    }
}
