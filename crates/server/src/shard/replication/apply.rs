//! Does to a stripe what a change says, for a secondary or a replay.

use std::time::Instant;

use shardwell_control::txn::Prepared;
use shardwell_memory::OutOfMemory;
use shardwell_model::{Error, SLOTS, SlotSet, wall_micros};
use shardwell_store::{RowImages, SlotEdit};
use shardwell_wire::messages::change::{self, Event, Mark};
use shardwell_wire::messages::edit::Action as EditAction;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{GraphWrite, Write};

use super::record::Record;
use crate::memory::Budgets;
use crate::shard::graph::Graphs;
use crate::shard::stripes::{Stripe, WriteEffect};
use crate::shard::table::write::shrink;
use crate::shard::txn::edits::with_edits;
use crate::shard::txn::prepared::{Checked, PreparedWrite, SharedPrepared};
use crate::shard::view::View;
use crate::transport::reply::copy;

fn images(rows: &change::Rows) -> RowImages {
    RowImages {
        count: rows.count as usize,
        width: rows.width as usize,
        timed: rows.timed,
        scored: rows.scored,
    }
}

pub(super) fn malformed() -> Error {
    Error::invalid("the batch of changes is malformed")
}

pub(crate) struct Applier<'a> {
    pub(crate) graphs: &'a Graphs,
    pub(crate) prepared: &'a SharedPrepared,
    pub(crate) budgets: &'a Budgets,
}

impl Applier<'_> {
    /// Checks a record's arrays, and returns the write that it prepares, if any.
    pub(crate) fn check(&self, record: &Record) -> Result<Option<Prepared<PreparedWrite>>, Error> {
        let arrays = record.arrays();
        let image_bytes = record.change.rows.iter().map(|rows| images(rows).bytes());
        if image_bytes.fold(0, usize::saturating_add) > arrays.len() {
            return Err(malformed());
        }
        let checked = match &record.change.event {
            Some(Event::Write(write @ Write { txn: Some(_), .. })) => {
                Checked::push(write, copy(arrays)?)?
            }
            Some(Event::GraphWrite(write @ GraphWrite { txn: Some(_), .. })) => {
                Checked::edit(write, copy(arrays)?)?
            }
            Some(Event::GraphWrite(GraphWrite { edit, .. })) => {
                edit.clone().unwrap_or_default().bounds(arrays).map_err(Error::invalid)?;
                return Ok(None);
            }
            _ => return Ok(None),
        };
        let mut charge = self.budgets.tables.charge();
        charge.force(arrays.len());
        Ok(Some(checked.charged(vec![charge])))
    }

    /// Does to `slots` what the primary has done to them.
    pub(crate) fn apply(
        &self,
        view: &View,
        stripe: &mut Stripe,
        record: &Record,
        prepared: &Option<Prepared<PreparedWrite>>,
        slots: &SlotSet,
    ) -> Result<(), OutOfMemory> {
        let change = &*record.change;
        let now = Instant::now();
        for session in &change.sessions {
            for &[slot, sequence] in session.applied.as_chunks().0 {
                if slot < SLOTS as u64 && slots.contains(slot as usize) {
                    let slot = SlotSet::from_iter([slot as usize]);
                    stripe.sessions.handle_write(session.session, sequence, &slot, now);
                }
            }
        }
        let mut arrays = record.arrays();
        let mut effect = WriteEffect::default();
        let mut positions = change.mark.iter().flat_map(|mark| &mark.parts);
        for header in &change.rows {
            let bytes = arrays.split_off(..images(header).bytes()).expect("checked");
            // A table that was dropped meanwhile took its rows with it.
            let table = view.with_id(header.table_id).zip(stripe.tables.get_mut(&header.table_id));
            let Some((entry, rows)) = table else { continue };
            let absent = rows.unpack_images(
                &entry.table,
                images(header),
                bytes,
                slots,
                entry.clock(wall_micros()),
            )?;
            if let Some(&position) = positions.next()
                && !entry.table.settings.drop_when_full
            {
                effect.refused.push((position as usize, absent));
            }
        }
        match (&change.event, prepared) {
            (_, Some(prepared)) => self
                .prepared
                .lock()
                .handle_prepare(Prepared { slots: *slots, ..prepared.clone() }, now),
            (Some(Event::Write(write)), _) => {
                for part in &write.parts {
                    match (stripe.tables.get_mut(&part.table_id), write.action()) {
                        (Some(rows), Action::Clear) => rows.clear_slots(slots),
                        (Some(rows), Action::Shrink) => {
                            effect.removed.extend(shrink(rows, slots, write))
                        }
                        _ => {}
                    }
                }
            }
            (Some(Event::GraphWrite(write)), _) => self.copy_into_graph(write, arrays, slots),
            (Some(Event::Decision(decision)), _) => {
                let (writes, _) = self.prepared.lock().handle_decision(decision, slots, now);
                let added = with_edits(self.graphs, &writes, |apply| apply());
                self.prepared.note_added(decision, added);
            }
            (Some(Event::JobSnapshot(header)), _) if slots.contains(0) => {
                stripe.job_snapshot = (*header, arrays.into())
            }
            (Some(Event::Blob(step)), _) if slots.contains(0) => {
                stripe.blobs.apply(step, arrays, &self.budgets.tables)?
            }
            _ => {}
        }
        if let Some(&Mark { session, sequence, first_unanswered, .. }) = change.mark.as_ref() {
            stripe.sessions.handle_write(session, sequence, slots, now);
            drop(stripe.sessions.handle_outcome(
                session,
                sequence,
                first_unanswered,
                effect.into_option(),
            ));
        }
        Ok(())
    }

    /// A learner's copy of a slot begins with a clear, and goes on with additions.
    fn copy_into_graph(&self, write: &GraphWrite, arrays: &[u8], slots: &SlotSet) {
        let Some((graph, edit)) = self.graphs.get(write.graph_id).zip(write.edit.as_ref()) else {
            return;
        };
        match (&edit.list, edit.records(arrays), slots.iter().next()) {
            (Some(key), Some(records), Some(slot)) if edit.action() == EditAction::Add => {
                let sorted = SlotEdit::new(key.kind(), EditAction::Add, &[records]);
                graph.write().apply(key, slot, sorted);
            }
            _ => slots.iter().for_each(|slot| graph.write().clear(None, slot)),
        }
    }
}
