//! A secondary's side of replication: applies a primary's changes, in order.

use std::sync::Arc;

use shardwell_control::replication::Entry;
use shardwell_control::txn::Prepared;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Replicate, Replicated, replicate};
use shardwell_wire::transport::frame;

use super::Replication;
use super::apply::{Applier, malformed};
use super::record::Record;
use crate::shard::maintenance::sweep::Sweep;
use crate::shard::stripes::{Stripes, moved};
use crate::shard::txn::prepared::PreparedWrite;
use crate::shard::view::View;
use crate::shard::workers::spread;
use crate::transport::reply::{Outcome, bare};

/// Whether it may apply a graph's edits, a clear or a shrink.
pub(crate) fn is_long(batch: &Replicate) -> bool {
    batch.entries.iter().flat_map(|entry| &entry.change).any(|change| match &change.event {
        Some(Event::Decision(_)) => change.rows.is_empty(),
        Some(Event::Write(write)) => write.action().is_whole_table(),
        _ => false,
    })
}

/// Whether a power cut must not undo it: it is part of a transaction, which other servers may keep,
/// or of a copy, for which another will be given up.
pub(crate) fn must_sync(batch: &Replicate, view: &View) -> bool {
    batch.entries.iter().any(|entry| {
        let is_of_txn = match entry.change.as_ref().and_then(|change| change.event.as_ref()) {
            Some(Event::Write(write)) => write.txn.is_some(),
            Some(Event::GraphWrite(_) | Event::Decision(_) | Event::JobSnapshot(_)) => true,
            Some(Event::Blob(_)) => true,
            Some(Event::Discard(_)) | None => false,
        };
        is_of_txn || SlotSet::from_bytes(&entry.slots).meets(&view.roles.learning)
    })
}

pub(crate) struct Secondary<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) applier: Applier<'a>,
    pub(crate) replication: &'a Replication,
    pub(crate) sweep: Sweep<'a>,
}

/// A log entry whose arrays fit its header, with the write that it prepares, if any.
type Received = (Entry<Record>, Option<Prepared<PreparedWrite>>);

impl Secondary<'_> {
    pub(crate) fn follow(&self, view: &View, batch: Replicate, payload: Buffer<u8>) -> Outcome {
        let is_full = self.applier.budgets.is_exceeded()
            || self.replication.wal.check_copy_room(payload.len()).is_err();
        if is_full && !payload.is_empty() {
            // The primary then has the coordinator drop this copy.
            return bare(Answer::Replicated(Replicated { full: true }));
        }
        let entries = self.unpack(batch.entries, Arc::new(payload))?;
        let slots =
            entries.iter().fold(SlotSet::default(), |all, (entry, _)| all.union(&entry.slots));
        let stripes = self.stripes.split(&slots);
        // A late change to a slot that is gone is refused below, and must not wait for its sweep.
        let has_old_rows = |&(index, slots): &(usize, SlotSet)| {
            let stripe = self.stripes.read(index);
            stripe.unswept.intersection(&stripe.roles.held).meets(&slots)
        };
        if stripes.iter().any(has_old_rows) {
            self.sweep.run();
        }
        let followed = spread(stripes, |(index, slots)| {
            for (entry, prepared) in entries.iter().filter(|(entry, _)| entry.slots.meets(&slots)) {
                let mut stripe = self.stripes.write(index);
                if stripe.unswept.meets(&slots) {
                    return Err(moved());
                }
                let fresh = self.replication.primary().log.handle_entry(
                    &stripe.roles,
                    batch.primary,
                    entry,
                    &slots,
                )?;
                if !fresh.is_empty() {
                    match self.applier.apply(view, &mut stripe, &entry.record, prepared, &fresh) {
                        Ok(()) => self.replication.wal.append(&fresh, || Ok(entry.record.clone())),
                        Err(_) => self.replication.fail_for_memory(),
                    }
                }
                self.replication.lifecycle.check()?;
            }
            Ok(())
        });
        followed.into_iter().collect::<Result<(), _>>()?;
        self.replication.primary().log.handle_stable(batch.primary, batch.stable);
        bare(Answer::Replicated(Replicated { full: false }))
    }

    fn unpack(
        &self,
        headers: Vec<replicate::Entry>,
        payload: Arc<Buffer<u8>>,
    ) -> Result<Vec<Received>, Error> {
        let mut start = 0usize;
        let mut entries = Vec::new();
        for header in headers {
            let range = start..start.saturating_add(header.bytes as usize);
            let arrays = payload.get(range.clone()).ok_or_else(malformed)?;
            start = range.end + frame::padding(arrays.len()).len();
            let change = Arc::new(header.change.unwrap_or_default());
            let record = Record { change, payload: payload.clone(), range };
            let prepared = self.applier.check(&record)?;
            let stamp = (header.version, header.number);
            let slots = SlotSet::from_bytes(&header.slots);
            entries.push((Entry { index: header.index, stamp, slots, record }, prepared));
        }
        Ok(entries)
    }
}
