//! A primary's side of replication: what it appends to its log, and what it waits for.

use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use prost::Message;
use shardwell_control::Ticket;
use shardwell_memory::{Buffer, OutOfMemory};
use shardwell_model::limits::{BLOCK_BYTES, STALL_TIMEOUT};
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::{RowImages, stretch_of};
use shardwell_wire::messages::change::{self, Event};
use shardwell_wire::messages::{Change, Heartbeat, JobSnapshot, Replicate};
use tokio::time::timeout;

use super::view::{Entry, View};
use super::{Shard, Stripe, lock, moved};
use crate::node::{DONE, Outcome, copy};

/// A feed takes no more entries once it has this much. A follower works on it while it is in cache.
const FEED_BYTES: usize = 2 << 20;
const FEED_ENTRIES: usize = 256;

#[derive(Clone)]
pub(crate) struct Record {
    pub(super) change: Arc<Change>,
    pub(super) payload: Arc<Buffer<u8>>,
    pub(super) range: Range<usize>,
}

pub(super) type Made = Result<Record, OutOfMemory>;

impl Record {
    pub(crate) fn arrays(&self) -> &[u8] {
        &self.payload[self.range.clone()]
    }

    fn new(change: Change, payload: Buffer<u8>) -> Self {
        Self { change: Arc::new(change), range: 0..payload.len(), payload: Arc::new(payload) }
    }

    pub(super) fn of(change: Change, arrays: &[&[u8]]) -> Made {
        Ok(Self::new(change, Buffer::concat(arrays)?))
    }
}

pub(super) fn event(event: Event) -> Change {
    Change { event: Some(event), ..Change::default() }
}

/// Some ids of one table, in ascending order of slot.
pub(super) struct Touched<'a> {
    pub(super) entry: &'a Entry,
    pub(super) ids: &'a [i64],
    pub(super) removed: bool,
}

impl Touched<'_> {
    pub(super) fn bytes(all: &[Self]) -> usize {
        all.iter().map(|it| it.images(it.ids.len()).bytes()).sum()
    }

    fn images(&self, count: usize) -> RowImages {
        if self.removed {
            RowImages::of_removed(count)
        } else {
            RowImages::new(&self.entry.table, count)
        }
    }
}

impl Stripe {
    /// The change, with what the ids in `slots` are now.
    pub(super) fn record(&self, mut change: Change, all: &[Touched<'_>], slots: &SlotSet) -> Made {
        let (mut parts, keeps_places) =
            (Vec::new(), change.mark.as_ref().is_some_and(|it| !it.parts.is_empty()));
        for touched in all {
            let ids = touched.ids[stretch_of(touched.ids, slots)].iter().copied();
            let ids: Vec<_> = ids.filter(|&id| slots.contains(slot_of(id))).collect();
            let rows =
                self.tables.get(&touched.entry.id).filter(|_| !ids.is_empty() || keeps_places);
            parts.extend(rows.map(|rows| (touched.entry.id, rows, touched.images(ids.len()), ids)));
        }
        let mut payload = Buffer::dirty(parts.iter().map(|it| it.2.bytes()).sum())?;
        let mut rest = &mut payload[..];
        for (table_id, rows, images @ RowImages { count, width, timed, scored }, ids) in parts {
            rows.pack_images(
                images,
                &ids,
                rest.split_off_mut(..images.bytes()).expect("sized above"),
            );
            change.rows.push(change::Rows {
                table_id,
                count: count as u32,
                width: width as u32,
                timed,
                scored,
            });
        }
        Ok(Record::new(change, payload))
    }
}

impl Shard {
    /// Passes a change of about `bytes` in some of a stripe's slots on to their followers.
    pub(super) fn emit(
        &self,
        stripe: &Stripe,
        slots: &SlotSet,
        bytes: usize,
        make: impl Fn(&SlotSet) -> Made,
    ) {
        for (chain, theirs) in stripe.roles.chains.iter().filter(|(_, theirs)| theirs.meets(slots))
        {
            let theirs = theirs.intersection(slots);
            let parts = if bytes > BLOCK_BYTES {
                theirs.chunks(slots.len() * BLOCK_BYTES / bytes)
            } else {
                vec![theirs]
            };
            parts.into_iter().for_each(|slots| self.append(stripe, chain, slots, make(&slots)));
        }
    }

    pub(super) fn append(&self, stripe: &Stripe, chain: &[u64], slots: SlotSet, record: Made) {
        match record {
            Ok(record) => lock(&self.log).append(&stripe.roles, chain, slots, record),
            Err(OutOfMemory) => _ = self.fatal.send_replace(true),
        }
        self.stirred.send_replace(());
    }

    /// Waits until the followers have all that is in the log now.
    pub(super) async fn flush(&self, ticket: Ticket) -> Result<(), Error> {
        let index = lock(&self.log).index();
        let outcome = || {
            if *self.fatal.borrow() {
                Some(Err(moved()))
            } else {
                lock(&self.log).outcome(ticket, index)
            }
        };
        if let Some(outcome) = outcome() {
            return outcome;
        }
        let mut acknowledged = self.acknowledged.subscribe();
        let flushed =
            timeout(STALL_TIMEOUT, acknowledged.wait_for(|()| outcome().is_some())).await.is_ok();
        outcome()
            .filter(|_| flushed)
            .unwrap_or_else(|| Err(Error::moved("a backup does not answer")))
    }

    /// Makes sure that a read under `view` was not of slots that another server has taken over.
    pub(super) async fn confirm(&self, view: &View, ticket: Ticket) -> Result<(), Error> {
        if !view.roles.led.is_subset(&self.view.borrow().roles.led) {
            return Err(moved());
        }
        let (version, until) = *lock(&self.lease);
        if view.roles.chains.is_empty() || view.state.version >= version && Instant::now() < until {
            return Ok(());
        }
        for (index, slots) in self.by_stripe(&view.roles.led) {
            let stripe = self.stripe(index);
            stripe.check_leads(&slots)?;
            self.emit(&stripe, &slots, 0, |_| Record::of(Change::default(), &[]));
        }
        self.flush(ticket).await
    }

    pub(crate) fn grant_lease(&self, version: u64, until: Instant) {
        *lock(&self.lease) = (version, until);
    }

    /// What to send a follower, the state's version that it needs, and the entries' records.
    pub(crate) fn next_feed(&self, follower: u64) -> Option<(Replicate, u64, Vec<Record>)> {
        let (mut version, log) = (self.view.borrow().state.version, lock(&self.log));
        let (mut entries, mut records, mut bytes) = (Vec::new(), Vec::new(), 0);
        for entry in log.ready(follower).take(FEED_ENTRIES) {
            if bytes >= FEED_BYTES {
                break;
            }
            let (Record { change, range, .. }, index) = (&entry.record, entry.index);
            (bytes, version) =
                (bytes + range.len() + change.encoded_len(), version.max(entry.stamp.0));
            entries.push(shardwell_wire::messages::replicate::Entry {
                index,
                version: entry.stamp.0,
                number: entry.stamp.1,
                slots: entry.slots.to_bytes(),
                change: Some((**change).clone()),
                bytes: range.len() as u64,
            });
            records.push(entry.record.clone());
        }
        (!entries.is_empty()).then(|| {
            (Replicate { primary: self.node_id, stable: log.stable(), entries }, version, records)
        })
    }

    pub(crate) fn acknowledge(&self, follower: u64, index: u64) {
        lock(&self.log).handle_ack(follower, index);
        self.acknowledged.send_replace(());
        self.stirred.send_replace(());
    }

    /// Says whether that is news.
    pub(crate) fn set_failing(&self, follower: u64, is_failing: bool) -> bool {
        let mut failing = lock(&self.failing);
        let changed = if is_failing { failing.insert(follower) } else { failing.remove(&follower) };
        changed.then(|| self.news.send_replace(())).is_some()
    }

    pub(crate) fn report(&self) -> Heartbeat {
        let (view, copied) = (self.view(), lock(&self.copied));
        let done = view
            .roles
            .learners()
            .filter(|&(slot, learner, since)| copied.get(&slot) == Some(&(learner, since)));
        Heartbeat {
            node_id: self.node_id,
            version: view.state.version,
            known: None,
            flushed: lock(&self.log).stable() >= view.log_index && !*self.fatal.borrow(),
            copied: done.map(|(slot, ..)| slot).collect::<SlotSet>().to_bytes(),
            unswept: lock(&self.unswept).to_bytes(),
            failing: lock(&self.failing).iter().copied().collect(),
        }
    }

    pub(super) fn keep_memo(&self, memo: JobSnapshot, payload: &[u8]) -> Outcome {
        let (mut stripe, slots) = (self.stripe_mut(0), SlotSet::from_iter([0]));
        stripe.check_leads(&slots)?;
        let (known, kept) = &mut stripe.memo;
        if memo.term < known.term {
            return Err(Error::invalid("a later coordinator has taken over the jobs"));
        }
        if (memo.term, memo.serial) > (known.term, known.serial) {
            *known = memo;
            (memo.serial > 0).then(|| *kept = payload.into());
        }
        self.emit(&stripe, &slots, 0, |_| stripe.record_memo());
        Ok((DONE, copy(if memo.serial == 0 { &stripe.memo.1 } else { &[] })?))
    }
}

impl Stripe {
    pub(super) fn record_memo(&self) -> Made {
        Record::of(event(Event::JobSnapshot(self.memo.0)), &[&self.memo.1])
    }
}
