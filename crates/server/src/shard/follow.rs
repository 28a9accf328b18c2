//! A follower's side of replication: takes over a primary's changes, in order.

use std::sync::Arc;
use std::time::Instant;

use shardwell_control::{Entry, Staged};
use shardwell_memory::{Buffer, OutOfMemory};
use shardwell_model::{Error, SLOTS, SlotSet, wall_micros};
use shardwell_store::{Addition, RowImages};
use shardwell_wire::messages::change::{self, Event};
use shardwell_wire::messages::edit::Action as EditAction;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{GraphWrite, Replicate, Replicated, Write};
use shardwell_wire::transport::frame;

use super::log::Record;
use super::staging::Waiting;
use super::view::View;
use super::write::Effect;
use super::{Shard, Stripe, lock, moved};
use crate::node::{Outcome, copy};

fn images(rows: &change::Rows) -> RowImages {
    RowImages {
        count: rows.count as usize,
        width: rows.width as usize,
        timed: rows.timed,
        scored: rows.scored,
    }
}

/// Whether it may apply a graph's edits, a clear or a shrink.
pub(super) fn is_long(feed: &Replicate) -> bool {
    feed.entries.iter().flat_map(|entry| &entry.change).any(|change| match &change.event {
        Some(Event::Decision(_)) => change.rows.is_empty(),
        Some(Event::Write(write)) => write.action().is_whole_table(),
        _ => false,
    })
}

fn malformed() -> Error {
    Error::invalid("the feed is malformed")
}

impl Shard {
    pub(super) fn follow(&self, view: &View, feed: Replicate, payload: Buffer<u8>) -> Outcome {
        let (payload, mut start, mut all) = (Arc::new(payload), 0usize, SlotSet::default());
        let mut entries = Vec::new();
        for entry in feed.entries {
            let range = start..start.saturating_add(entry.bytes as usize);
            start = payload
                .get(range.clone())
                .map(|it| range.end + frame::padding(it.len()).len())
                .ok_or_else(malformed)?;
            let record = Record {
                change: Arc::new(entry.change.unwrap_or_default()),
                payload: payload.clone(),
                range,
            };
            let (staged, slots) = (self.examine(&record)?, SlotSet::from_bytes(&entry.slots));
            entries.push((
                Entry { index: entry.index, stamp: (entry.version, entry.number), slots, record },
                staged,
            ));
            all = all.union(&slots);
        }
        let stripes = self.by_stripe(&all);
        // A late change to a slot that is gone is refused below, and must not wait for its sweep.
        let is_early =
            |stripe: &Stripe, slots| stripe.unswept.intersection(&stripe.roles.held).meets(slots);
        if stripes.iter().any(|(index, slots)| is_early(&self.stripe(*index), slots)) {
            self.sweep();
        }
        let followed = self.spread(stripes, |(index, slots)| {
            entries.iter().filter(|(entry, _)| entry.slots.meets(&slots)).try_for_each(
                |(entry, staged)| {
                    let mut stripe = self.stripe_mut(index);
                    if stripe.unswept.meets(&slots) {
                        return Err(moved());
                    }
                    let fresh =
                        lock(&self.log).handle_entry(&stripe.roles, feed.primary, entry, &slots)?;
                    if !fresh.is_empty()
                        && self.take_over(view, &mut stripe, &entry.record, staged, &fresh).is_err()
                    {
                        self.fatal.send_replace(true);
                    }
                    if *self.fatal.borrow() { Err(moved()) } else { Ok(()) }
                },
            )
        });
        followed.into_iter().collect::<Result<(), _>>()?;
        lock(&self.log).handle_stable(feed.primary, feed.stable);
        let full =
            self.budget.used() > self.budget.limit().saturating_add(self.allowance.overdraft);
        Ok((Answer::Replicated(Replicated { full }), Buffer::default()))
    }

    /// Checks a record's arrays, and gives the write that it stages, if any.
    fn examine(&self, record: &Record) -> Result<Option<Staged<Waiting>>, Error> {
        let (change, arrays) = (&record.change, record.arrays());
        let image_bytes =
            change.rows.iter().map(|rows| images(rows).bytes()).fold(0, usize::saturating_add);
        let staged = match &change.event {
            _ if image_bytes > arrays.len() => return Err(malformed()),
            Some(Event::Write(write @ Write { txn: Some(_), .. })) => {
                Waiting::of_push(write, copy(arrays)?)?
            }
            Some(Event::GraphWrite(write @ GraphWrite { txn: Some(_), .. })) => {
                Waiting::of_edit(write, copy(arrays)?)?
            }
            Some(Event::GraphWrite(GraphWrite { edit, .. })) => {
                return edit
                    .clone()
                    .unwrap_or_default()
                    .bounds(arrays)
                    .map(|_| None)
                    .map_err(Error::invalid);
            }
            _ => return Ok(None),
        };
        let mut charge = self.budget.charge();
        charge.force(arrays.len());
        Ok(Some(staged.charged(vec![charge])))
    }

    fn take_over(
        &self,
        view: &View,
        stripe: &mut Stripe,
        record: &Record,
        staged: &Option<Staged<Waiting>>,
        slots: &SlotSet,
    ) -> Result<(), OutOfMemory> {
        let (change, mut arrays, now) = (&*record.change, record.arrays(), Instant::now());
        for session in &change.sessions {
            for &[slot, sequence] in session
                .applied
                .as_chunks()
                .0
                .iter()
                .filter(|it| it[0] < SLOTS as u64 && slots.contains(it[0] as usize))
            {
                stripe.sessions.handle_write(
                    session.session,
                    sequence,
                    &SlotSet::from_iter([slot as usize]),
                    now,
                );
            }
        }
        let (mut effect, mut parts) =
            (Effect::default(), change.mark.iter().flat_map(|mark| &mark.parts));
        for header in &change.rows {
            let bytes = arrays.split_off(..images(header).bytes()).expect("examined");
            // A table that was dropped meanwhile took its rows with it.
            if let Some((entry, rows)) =
                view.with_id(header.table_id).zip(stripe.tables.get_mut(&header.table_id))
            {
                let gone = rows.unpack_images(
                    &entry.table,
                    images(header),
                    bytes,
                    slots,
                    entry.clock(wall_micros()),
                )?;
                let part = parts.next().filter(|_| !entry.table.settings.drop_when_full);
                effect.refused.extend(part.map(|&part| (part as usize, gone)));
            }
        }
        if let Some(mark) = &change.mark {
            stripe.sessions.handle_write(mark.session, mark.sequence, slots, now);
            let effect = (!effect.refused.is_empty()).then_some(effect);
            drop(stripe.sessions.handle_outcome(
                mark.session,
                mark.sequence,
                mark.first_unanswered,
                effect,
            ));
        }
        match (&change.event, staged) {
            (_, Some(staged)) => {
                lock(&self.stages).handle_stage(Staged { slots: *slots, ..staged.clone() }, now)
            }
            (Some(Event::Write(write)), _) => {
                for part in &write.parts {
                    match (stripe.tables.get_mut(&part.table_id), write.action()) {
                        (Some(rows), Action::Clear) => rows.clear_slots(slots),
                        (Some(rows), Action::Shrink) => {
                            _ = rows.shrink(slots, write.decay, write.min_score)
                        }
                        _ => {}
                    }
                }
            }
            (Some(Event::GraphWrite(GraphWrite { graph_id, edit: Some(edit), .. })), _) => {
                let Some(graph) = self.graph(*graph_id) else { return Ok(()) };
                match (&edit.list, edit.records(arrays), slots.iter().next()) {
                    (Some(key), Some(records), Some(slot)) if edit.action() == EditAction::Add => {
                        let sorted = Addition::new(key.kind(), &[records]);
                        graph.write().add(key, slot, sorted);
                    }
                    _ => slots.iter().for_each(|slot| graph.write().clear(None, slot)),
                }
            }
            (Some(Event::Decision(apply)), _) => {
                let (writes, _) = lock(&self.stages).handle_apply(apply, slots, now);
                self.with_edits(&writes, |edit| edit());
            }
            (Some(Event::JobSnapshot(memo)), _) if slots.contains(0) => {
                stripe.memo = (*memo, arrays.into())
            }
            _ => {}
        }
        Ok(())
    }
}
