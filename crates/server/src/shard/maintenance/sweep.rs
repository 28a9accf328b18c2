//! Removes what is left of the slots that this server no longer holds, a little at a time.

use std::sync::Mutex;
use std::time::Duration;

use shardwell_model::{SlotSet, slot_of};
use shardwell_store::Rows;
use tokio::sync::watch;

use crate::shard::graph::Graphs;
use crate::shard::stripes::{Stripe, Stripes};
use crate::sync::lock;

/// Lets waiting requests have a lock that a sweep keeps taking.
const SWEEP_PAUSE: Duration = Duration::from_micros(200);

#[derive(Default)]
pub(crate) struct Sweeper {
    /// Held by the sweep that is under way.
    running: Mutex<()>,
    /// The unswept slots of all stripes, for heartbeats, which must not wait for their locks.
    unswept: Mutex<SlotSet>,
}

impl Sweeper {
    pub(crate) fn unswept(&self) -> SlotSet {
        *lock(&self.unswept)
    }

    pub(crate) fn set_unswept(&self, stripe: &mut Stripe, slots: SlotSet) {
        let mut all = lock(&self.unswept);
        *all = all.difference(&std::mem::replace(&mut stripe.unswept, slots)).union(&slots);
    }
}

pub(crate) struct Sweep<'a> {
    pub(crate) sweeper: &'a Sweeper,
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) report_due: &'a watch::Sender<()>,
}

impl Sweep<'_> {
    pub(crate) fn run(&self) {
        let _one_at_a_time = lock(&self.sweeper.running);
        for index in 0..self.stripes.count() {
            let stripe = self.stripes.read(index);
            let slots = stripe.unswept;
            if slots.is_empty() {
                continue;
            }
            let tables = Vec::from_iter(stripe.tables.keys().copied());
            drop(stripe);
            for id in tables {
                let sweep =
                    |from| sweep_some(self.stripes.write(index).tables.get_mut(&id)?, &slots, from);
                let mut next = sweep(0);
                while let Some(from) = next {
                    std::thread::sleep(SWEEP_PAUSE);
                    next = sweep(from);
                }
            }
            for graph in self.graphs.all() {
                slots.iter().for_each(|slot| graph.write().clear(None, slot));
            }
            let mut stripe = self.stripes.write(index);
            let unswept = stripe.unswept.difference(&slots);
            self.sweeper.set_unswept(&mut stripe, unswept);
        }
        self.report_due.send_replace(());
    }
}

/// Returns the position to go on from.
fn sweep_some(rows: &mut Rows, slots: &SlotSet, from: u64) -> Option<u64> {
    let mut ids = Vec::new();
    let next = match rows.count_in(slots) {
        0 => None,
        all if all == rows.count() => {
            rows.clear_slots(slots);
            return None;
        }
        _ => rows.visit(from, |id| ids.extend(slots.contains(slot_of(id)).then_some(id))),
    };
    if next.is_none() {
        ids.extend(slots.iter().flat_map(|slot| rows.waiting_in(slot)));
    }
    rows.remove(&ids);
    next
}
