//! A job's step: gradients are checked and kept with their memory reserved, and applied together
//! once the step is committed. Applying cannot fail.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Instant;

use shardwell_control::Staged;
use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind, SlotSet, slot_of};
use shardwell_store::{Batch, Rows, stretch_of};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Decision, Part, Write, Written};

use super::batch::{Share, arrays, total};
use super::log::{Touched, event};
use super::pools::Effort;
use super::staging::{Header, Waiting};
use super::view::View;
use super::{Shard, Stripe, lock};
use crate::node::Outcome;

/// Each part's arrays in a push.
pub(super) fn batches<'a>(parts: &[Part], payload: &'a [u8]) -> Result<Vec<Batch<'a>>, Error> {
    let (dim, tallied) =
        (|part: &Part| part.dim as usize, |part: &Part| 2 * usize::from(part.tallied));
    let (mut ids, numbers) = arrays(parts, payload, |part| dim(part) + tallied(part))?;
    let (mut values, mut tallies) = numbers.split_at(total(parts, dim));
    let batch = |part: &Part| {
        let count = part.count as usize;
        Some(Batch {
            ids: ids.split_off(..count)?,
            values: values.split_off(..count * dim(part))?,
            tallies: tallies.split_off(..count * tallied(part))?.as_chunks().0,
            micros: 0,
        })
    };
    Ok(parts.iter().map_while(batch).collect())
}

/// The stretches of a batch that are in `slots`.
pub(super) fn pick<'a>(batch: Batch<'a>, slots: &SlotSet) -> Vec<Batch<'a>> {
    let (width, mut runs) = (batch.values.len() / batch.ids.len().max(1), Vec::new());
    let mut rest = stretch_of(batch.ids, slots);
    while !rest.is_empty() {
        let is_in = |at: &usize| slots.contains(slot_of(batch.ids[*at]));
        let start = rest.clone().find(is_in).unwrap_or(rest.end);
        rest.start = (start..rest.end).find(|at| !is_in(at)).unwrap_or(rest.end);
        let (ids, values) =
            (&batch.ids[start..rest.start], &batch.values[start * width..rest.start * width]);
        runs.push(Batch {
            ids,
            values,
            tallies: batch.tallies.get(start..rest.start).unwrap_or_default(),
            ..batch
        });
    }
    runs
}

impl Shard {
    pub(super) fn stage(&self, view: &View, write: &Write, payload: Buffer<u8>) -> Outcome {
        let shares = self.check(view, write, &payload)?;
        if write.action() != Action::Push {
            return Err(Error::invalid("a step is made of pushes"));
        }
        let slots = shares.iter().fold(SlotSet::default(), |all, share| all.union(&share.slots));
        let growth = self.room_for(&shares);
        self.keep(Waiting::of_push(write, payload)?, &slots, growth, "step")
    }

    /// The memory to reserve for new rows. Ids are looked up only when memory is short.
    fn room_for(&self, shares: &[Share<'_, Batch<'_>>]) -> usize {
        let pieces = || {
            let all = shares
                .iter()
                .flat_map(|share| share.pieces.iter().map(|piece| (share.stripe, piece)));
            all.filter(|(_, it)| it.entry.size.is_none() && !it.entry.table.settings.drop_when_full)
        };
        let most =
            pieces().map(|(_, it)| Rows::bytes_for(&it.entry.table, it.ids.len())).sum::<usize>();
        // A table grows by whole huge pages, of its rows and of its index.
        if self.budget.used() + most + pieces().count() * (4 << 20) < self.budget.limit() {
            return most;
        }
        let needed = pieces().map(|(stripe, it)| {
            self.stripe(stripe).tables.get(&it.entry.id).map_or(0, |rows| rows.bytes_needed(it.ids))
        });
        needed.sum()
    }

    /// Applies txns or drops them, and tells the number of nodes that were new.
    pub(super) async fn commit(self: &Arc<Self>, view: Arc<View>, apply: Decision) -> Outcome {
        let (first, slots) =
            (apply.txns.first().copied().unwrap_or_default(), SlotSet::from_bytes(&apply.slots));
        let turn =
            self.applying[first.caller as usize % self.applying.len()].clone().lock_owned().await;
        let mut waiting = Vec::new();
        if apply.ranks > 0 {
            let stages = lock(&self.stages);
            stages
                .check(u64::MAX, first)
                .map_err(|it| Error::new(ErrorKind::OutcomeUnknown, it.message))?;
            waiting = stages.waiting_in(Some(&apply.txns), &slots);
        }
        let has_edits = waiting.iter().any(|it| matches!(it.write.0.header, Header::Edit(..)));
        let bytes: usize = waiting.into_iter().map(|it| it.write.payload().len()).sum();
        let work = move |shard: &Self| {
            let _turn = turn;
            let added = match has_edits {
                true => shard.commit_edits(&apply, &slots, bytes)?,
                false => shard.commit_pushes(&view, &apply, &slots).map(|()| 0)?,
            };
            let added = lock(&shard.stages).handle_outcome(first, added);
            Ok((Answer::Written(Written { added, ..Written::default() }), Buffer::default()))
        };
        self.work(if has_edits { Effort::Long } else { Effort::of(bytes) }, work).await
    }

    fn commit_pushes(&self, view: &View, apply: &Decision, slots: &SlotSet) -> Result<(), Error> {
        let micros = self.tick();
        let committed = self.spread(self.by_stripe(slots), |(index, slots)| {
            let mut stripe = self.stripe_mut(index);
            stripe.check_leads(&slots)?;
            let (writes, ended) = lock(&self.stages).handle_apply(apply, &slots, Instant::now());
            // The writes go once the lock is free.
            Ok(ended.then(|| {
                (self.push_means(view, &mut stripe, apply, &writes, &slots, micros), writes)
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
            .for_each(|entry| self.evict(view, entry));
        Ok(())
    }

    /// Gives the tables' ids.
    fn push_means(
        &self,
        view: &View,
        stripe: &mut Stripe,
        apply: &Decision,
        writes: &[Staged<Waiting>],
        slots: &SlotSet,
        micros: u64,
    ) -> Vec<u64> {
        let (payloads, mut tables): (Vec<_>, _) =
            (writes.iter().map(|it| it.write.payload()).collect(), BTreeMap::new());
        for (staged, payload) in writes.iter().zip(&payloads) {
            let Header::Push(write) = &staged.write.0.header else { continue };
            for (part, batch) in
                write.parts.iter().zip(batches(&write.parts, payload).expect("examined"))
            {
                // A table that was dropped meanwhile took its share of the step with it.
                let entry =
                    view.with_id(part.table_id).filter(|it| it.table.dim() == part.dim as usize);
                let Some(entry) = entry.filter(|it| it.table.settings.optimizer.is_some()) else {
                    continue;
                };
                let Ok(tuned) = entry.tuned(part) else { continue };
                let runs = pick(Batch { micros: entry.clock(micros), ..batch }, &staged.slots);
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
                rows.push_mean(tuned, *lr, batches, apply.ranks);
            }
        }
        if !stripe.roles.chains.is_empty() {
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
                stripe.record(event(Event::Decision(apply.clone())), &touched, slots)
            };
            self.emit(stripe, slots, Touched::bytes(&touched), record);
        }
        tables.into_keys().collect()
    }
}
