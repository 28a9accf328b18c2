//! A search of this server's rows. A stripe is locked only while a block of it is copied out.

use std::sync::Mutex;
use std::time::Instant;

use shardwell_model::limits::SEARCH_TURN;
use shardwell_model::{Error, SlotSet};
use shardwell_store::serving::{Queries, TopK};
use shardwell_store::{Walk, fill_weights};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Nearest, Search, Unsearched};

use crate::memory::no_buffer;
use crate::shard::cold::Owner;
use crate::shard::table::Tables;
use crate::shard::view::{View, overtaken};
use crate::shard::workers::spread;
use crate::sync::lock;
use crate::transport::reply::Outcome;

impl Tables<'_> {
    pub(crate) fn search(&self, view: &View, search: &Search, payload: &[u8]) -> Outcome {
        let held = view.table(&search.part.clone().unwrap_or_default())?;
        let split = |slots: &[u8]| Ok(self.stripes.split(&view.led(slots)?));
        take_turn(search, payload, split, |index, slots, walk, top| {
            let stripe = self.stripes.read(index);
            stripe.check_leads(slots)?;
            let rows = stripe.tables.get(&held.id).ok_or_else(overtaken)?;
            let (ids, weights) = rows.next_block(&held.table, walk);
            drop(stripe);
            top.feed(ids, weights);
            let mut misses = walk.take_misses();
            if !misses.is_empty() {
                self.stripes.read_cold(Owner::table(held.id, index), &mut misses)?;
                let mut weights = vec![0.0; misses.list.len() * held.table.dim()];
                fill_weights(&held.table, &misses, &mut weights);
                top.feed(&Vec::from_iter(misses.list.iter().map(|miss| miss.id)), &weights);
            }
            Ok(())
        })
    }
}

/// Searches for a while. `split` cuts some slots by stripe, and `feed` gives a stripe's next block
/// to the hits so far.
pub(crate) fn take_turn(
    search: &Search,
    payload: &[u8],
    split: impl Fn(&[u8]) -> Result<Vec<(usize, SlotSet)>, Error>,
    feed: impl Fn(usize, &SlotSet, &mut Walk, &mut TopK<'_>) -> Result<(), Error> + Sync,
) -> Outcome {
    let end = Instant::now() + SEARCH_TURN;
    let queries = Queries::new(search, payload)?;
    let mut named = SlotSet::default();
    let mut pieces = Vec::new();
    for stretch in &search.stretches {
        for (index, slots) in split(&stretch.slots)? {
            if slots.meets(&named) {
                return Err(Error::invalid("the search names a slot twice"));
            }
            named = named.union(&slots);
            pieces.push(((index, slots), stretch.position));
        }
    }

    // A stripe takes over from one that is done, whose hits rule most rows out at once.
    let idle = Mutex::new(Vec::new());
    let left = spread(pieces, |((index, slots), position)| {
        let mut top = lock(&idle).pop().unwrap_or_else(|| TopK::new(&queries));
        let mut walk = Walk::new(slots, position);
        while !walk.is_done() {
            feed(index, &slots, &mut walk, &mut top)?;
            if walk.position().is_some() && Instant::now() >= end {
                break;
            }
        }
        lock(&idle).push(top);
        Ok(walk.position().map(|position| Unsearched { slots: slots.to_bytes(), position }))
    });
    let left = left.into_iter().filter_map(Result::transpose).collect::<Result<_, Error>>()?;

    let mut tops = std::mem::take(&mut *lock(&idle));
    let mut top = tops.pop().unwrap_or_else(|| TopK::new(&queries));
    tops.into_iter().for_each(|other| top.merge(other));
    let (counts, arrays) = top.into_reply().map_err(no_buffer)?;
    Ok((Answer::Nearest(Nearest { counts, left }), arrays))
}
