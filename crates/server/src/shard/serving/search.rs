//! A search of this server's rows. A stripe is locked only while a block of it is copied out.

use std::sync::Mutex;
use std::time::Instant;

use shardwell_model::limits::SEARCH_TURN;
use shardwell_model::{Error, SlotSet};
use shardwell_store::Walk;
use shardwell_store::serving::{Queries, TopK};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Nearest, Search, Unsearched};

use crate::memory::no_buffer;
use crate::shard::table::Tables;
use crate::shard::view::{View, overtaken};
use crate::shard::workers::spread;
use crate::sync::lock;
use crate::transport::reply::Outcome;

impl Tables<'_> {
    pub(crate) fn search(&self, view: &View, search: &Search, payload: &[u8]) -> Outcome {
        let end = Instant::now() + SEARCH_TURN;
        let held = view.table(&search.part.clone().unwrap_or_default())?;
        let queries = Queries::new(search, payload)?;
        let mut named = SlotSet::default();
        let mut pieces = Vec::new();
        for stretch in &search.stretches {
            let slots = view.led(&stretch.slots)?;
            if slots.meets(&named) {
                return Err(Error::invalid("the search names a slot twice"));
            }
            named = named.union(&slots);
            pieces.extend(self.stripes.split(&slots).into_iter().map(|it| (it, stretch.position)));
        }

        // A stripe takes over from one that is done, whose hits rule most rows out at once.
        let idle = Mutex::new(Vec::new());
        let left = spread(pieces, |((index, slots), position)| {
            let mut top = lock(&idle).pop().unwrap_or_else(|| TopK::new(&queries));
            let mut walk = Walk::new(slots, position);
            while !walk.is_done() {
                let stripe = self.stripes.read(index);
                stripe.check_leads(&slots)?;
                let rows = stripe.tables.get(&held.id).ok_or_else(overtaken)?;
                let (ids, weights) = rows.next_block(&held.table, &mut walk);
                drop(stripe);
                top.feed(ids, weights);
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
}
