//! A job's step: gradients are checked and kept with their memory reserved, and applied together
//! once the step is committed. Applying cannot fail.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use shardwell_control::txn::Prepared;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::{Batch, Rows};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Decision, Write};

use super::Txns;
use super::prepared::{Checked, Header, PreparedWrite};
use crate::shard::replication::record::{Touched, event};
use crate::shard::stripes::Stripe;
use crate::shard::table::batch::{StripeBatch, batches, pick};
use crate::shard::view::View;
use crate::shard::workers::spread;
use crate::transport::reply::Outcome;

impl Txns<'_> {
    pub(crate) fn prepare_push(&self, view: &View, write: &Write, payload: Buffer<u8>) -> Outcome {
        let by_stripe = self.tables.check(view, write, &payload)?;
        if write.action() != Action::Push {
            return Err(Error::invalid("a step is made of pushes"));
        }
        let slots =
            by_stripe.iter().fold(SlotSet::default(), |all, in_stripe| all.union(&in_stripe.slots));
        let growth = self.growth(&by_stripe);
        self.prepare(Checked::push(write, payload)?, &slots, growth, "step")
    }

    /// The memory to reserve for new rows. Ids are looked up only when memory is short.
    fn growth(&self, by_stripe: &[StripeBatch<'_, Batch<'_>>]) -> usize {
        let pieces = || {
            let all = by_stripe.iter().flat_map(|in_stripe| {
                in_stripe.pieces.iter().map(|piece| (in_stripe.stripe, piece))
            });
            all.filter(|(_, it)| it.entry.size.is_none() && !it.entry.table.settings.drop_when_full)
        };
        // A server with a disk makes room when the step is applied.
        let is_full = self.stripes.cold.as_ref().map(|cold| cold.tier.is_full.load(Relaxed));
        if is_full == Some(false) {
            return 0;
        }
        let most =
            pieces().map(|(_, it)| Rows::bytes_for(&it.entry.table, it.ids.len())).sum::<usize>();
        // A table grows by whole huge pages, of its rows and of its index.
        if is_full.is_none()
            && self.budgets.tables.used() + most + pieces().count() * (4 << 20)
                < self.budgets.tables.limit()
        {
            return most;
        }
        let needed = pieces().map(|(stripe, it)| {
            self.stripes
                .read(stripe)
                .tables
                .get(&it.entry.id)
                .map_or(0, |rows| rows.bytes_needed(it.ids))
        });
        needed.fold(0, usize::saturating_add)
    }

    /// Also drops what a graph's write has prepared, if that is the decision.
    pub(crate) fn decide_pushes(
        &self,
        view: &View,
        decision: &Decision,
        slots: &SlotSet,
    ) -> Result<(), Error> {
        let micros = self.tables.clock.tick();
        let committed = spread(self.stripes.split(slots), |(index, slots)| {
            let mut stripe = self.stripes.write(index);
            stripe.check_leads(&slots)?;
            let (writes, ended) =
                self.prepared.lock().handle_decision(decision, &slots, Instant::now());
            // The writes go once the lock is free.
            Ok(ended.then(|| {
                (self.push_means(view, &mut stripe, decision, &writes, &slots, micros), writes)
            }))
        });
        let committed = committed.into_iter().collect::<Result<Vec<_>, Error>>()?;
        let mut tables: Vec<_> =
            committed.into_iter().flatten().flat_map(|(tables, _)| tables).collect();
        tables.sort_unstable();
        tables.dedup();
        tables
            .into_iter()
            .filter_map(|id| view.with_id(id))
            .for_each(|entry| self.tables.evict(view, entry));
        Ok(())
    }

    /// Steps each row once, by the mean of the ranks' gradients. Returns the tables' ids.
    fn push_means(
        &self,
        view: &View,
        stripe: &mut Stripe,
        decision: &Decision,
        writes: &[Prepared<PreparedWrite>],
        slots: &SlotSet,
        micros: u64,
    ) -> Vec<u64> {
        let payloads: Vec<_> = writes.iter().map(|prepared| prepared.write.payload()).collect();
        let mut tables = BTreeMap::new();
        for (prepared, payload) in writes.iter().zip(&payloads) {
            let Header::Push(write) = &prepared.write.0.header else { continue };
            for (part, batch) in
                write.parts.iter().zip(batches(&write.parts, payload).expect("checked"))
            {
                // A table that was dropped meanwhile took its in_stripe of the step with it.
                let entry =
                    view.with_id(part.table_id).filter(|it| it.table.dim() == part.dim as usize);
                let Some(entry) = entry.filter(|it| it.table.settings.optimizer.is_some()) else {
                    continue;
                };
                let Ok(tuned) = entry.tuned(part) else { continue };
                let runs = pick(Batch { micros: entry.clock(micros), ..batch }, &prepared.slots);
                tables
                    .entry(entry.id)
                    .or_insert((entry, (tuned, part.lr), Vec::new()))
                    .2
                    .extend(runs);
            }
        }
        tables.retain(|_, (.., batches)| !batches.is_empty());
        for (entry, (tuned, lr), batches) in tables.values() {
            if let Some(rows) = stripe.tables.get_mut(&entry.id) {
                rows.push_mean(tuned, *lr, batches, decision.ranks);
            }
        }
        if self.replication.has_consumers(stripe) {
            let distinct = |batches: &Vec<Batch<'_>>| {
                let mut ids: Vec<_> =
                    batches.iter().flat_map(|it| it.ids).map(|&id| (slot_of(id), id)).collect();
                ids.sort_unstable();
                ids.dedup();
                ids.into_iter().map(|(_, id)| id).collect::<Vec<_>>()
            };
            let ids: Vec<_> =
                tables.values().map(|(entry, _, batches)| (*entry, distinct(batches))).collect();
            let touched: Vec<_> =
                ids.iter().map(|(entry, ids)| Touched { entry, ids, removed: false }).collect();
            let record = |slots: &SlotSet| {
                stripe.record(event(Event::Decision(decision.clone())), &touched, slots)
            };
            self.replication.emit(stripe, slots, Touched::bytes(&touched), record);
        }
        tables.into_keys().collect()
    }
}
