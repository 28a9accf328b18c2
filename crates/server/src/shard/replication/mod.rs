//! A primary's side of replication: what it appends to its log, and what a reply waits for.
//!
//! The decisions are those of `shardwell_control::replication`. This gives them a lock and a clock.

pub(crate) mod apply;
pub(crate) mod catch_up;
pub(crate) mod copy;
pub(crate) mod record;
pub(crate) mod secondary;
pub(crate) mod sender;

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use shardwell_control::replication::{Primary, ReadCheck, ReadLease, Roles, Tenure};
use shardwell_model::limits::{BLOCK_BYTES, STALL_TIMEOUT};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::{Change, Heartbeat, LeaseGrant, RowCount};
use tokio::sync::watch;
use tokio::time::timeout;

use self::record::{Record, Recorded};
use super::stripes::{Stripe, Stripes, moved};
use super::view::{View, Views};
use super::wal::Wal;
use crate::lifecycle::Lifecycle;
use crate::sync::lock;

pub(crate) struct Replication {
    pub(crate) node_id: u64,
    /// It gets every change too.
    pub(crate) wal: Wal,
    primary: Mutex<Primary<Record>>,
    lease: Mutex<ReadLease>,
    /// What the times in `primary` and `lease` are counted from.
    start: Instant,
    /// Signalled when a secondary may have more to be sent.
    sendable: watch::Sender<()>,
    /// Signalled when a barrier may have been reached.
    acknowledged: watch::Sender<()>,
    /// Signalled when new roles are in effect.
    pub(crate) adopted: watch::Sender<()>,
    /// Signalled when the coordinator should get a heartbeat at once.
    pub(crate) report_due: watch::Sender<()>,
    lifecycle: Arc<Lifecycle>,
}

impl Replication {
    pub(crate) fn new(node_id: u64, lifecycle: Arc<Lifecycle>) -> Self {
        Self {
            node_id,
            wal: Wal::new(lifecycle.clone()),
            primary: Mutex::default(),
            lease: Mutex::default(),
            start: Instant::now(),
            sendable: watch::Sender::default(),
            acknowledged: watch::Sender::default(),
            adopted: watch::Sender::default(),
            report_due: watch::Sender::default(),
            lifecycle,
        }
    }

    pub(crate) fn primary(&self) -> MutexGuard<'_, Primary<Record>> {
        lock(&self.primary)
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.primary.is_poisoned()
    }

    fn now(&self) -> Duration {
        self.start.elapsed()
    }

    /// Whether a secondary or the disk takes this stripe's changes.
    pub(crate) fn has_consumers(&self, stripe: &Stripe) -> bool {
        !stripe.roles.chains.is_empty() || self.wal.is_on()
    }

    /// Passes a change of about `bytes` in some of a locked stripe's slots on to all consumers.
    pub(crate) fn emit(
        &self,
        stripe: &Stripe,
        slots: &SlotSet,
        bytes: usize,
        record: impl Fn(&SlotSet) -> Recorded,
    ) {
        self.wal.append(slots, || record(slots));
        self.emit_to_secondaries(stripe, slots, bytes, record);
    }

    pub(crate) fn emit_to_secondaries(
        &self,
        stripe: &Stripe,
        slots: &SlotSet,
        bytes: usize,
        record: impl Fn(&SlotSet) -> Recorded,
    ) {
        for (chain, theirs) in stripe.roles.chains_of(*slots) {
            let parts = if bytes > BLOCK_BYTES {
                theirs.chunks(slots.len() * BLOCK_BYTES / bytes)
            } else {
                vec![theirs]
            };
            parts.into_iter().for_each(|slots| self.append(stripe, chain, slots, record(&slots)));
        }
    }

    fn append(&self, stripe: &Stripe, chain: &[u64], slots: SlotSet, record: Recorded) {
        match record {
            Ok(record) => self.primary().log.append(&stripe.roles, chain, slots, record),
            Err(shardwell_memory::OutOfMemory) => self.fail_for_memory(),
        }
        self.sendable.send_replace(());
    }

    /// A change that is applied here but cannot be passed on, or the reverse, leaves the copies unlike.
    fn fail_for_memory(&self) {
        self.lifecycle.fail("there is no memory to keep the copies of its slots alike");
    }

    /// Waits until the secondaries have all that is in the log now.
    pub(crate) async fn flush(&self, tenure: Tenure, views: &Views) -> Result<(), Error> {
        let current = views.current();
        // A learner that comes later is copied the rows as they are then.
        if current.roles.chains.is_empty() && current.tenure == tenure {
            return self.lifecycle.check();
        }
        drop(current);
        let mut acknowledged = self.acknowledged.subscribe();
        let barrier = self.primary().log.barrier(tenure);
        let reached = async {
            loop {
                self.lifecycle.check()?;
                let outcome = self.primary().log.outcome(barrier);
                match outcome {
                    Some(outcome) => return outcome,
                    None => drop(acknowledged.changed().await),
                }
            }
        };
        timeout(STALL_TIMEOUT, reached)
            .await
            .unwrap_or_else(|_| Err(Error::moved("a backup does not answer")))
    }

    /// Makes sure that a read which `began` under a view was not of slots that another server leads.
    pub(crate) async fn confirm_read(
        &self,
        stripes: &Stripes,
        began: &View,
        views: &Views,
    ) -> Result<(), Error> {
        let lease = *lock(&self.lease);
        match lease.check(&began.roles, &views.current().roles, self.now()) {
            ReadCheck::Answer => self.lifecycle.check(),
            ReadCheck::Refuse => Err(moved()),
            ReadCheck::AskBackups => {
                for (index, slots) in stripes.split(&began.roles.led) {
                    let stripe = stripes.read(index);
                    stripe.check_leads(&slots)?;
                    self.emit_to_secondaries(&stripe, &slots, 0, |_| {
                        Record::of(Change::default(), &[])
                    });
                }
                self.flush(began.tenure, views).await
            }
        }
    }

    pub(crate) fn take_lease(&self, grant: LeaseGrant, asked: Instant) {
        *lock(&self.lease) = ReadLease::new(grant, asked - self.start);
    }

    pub(crate) fn handle_adopted(&self, roles: Arc<Roles>, row_counts: Vec<RowCount>) {
        self.primary().handle_adopted(roles, row_counts);
        self.adopted.send_replace(());
    }

    pub(crate) fn wake_for_new_view(&self) {
        for signal in [&self.acknowledged, &self.sendable, &self.adopted] {
            signal.send_replace(());
        }
    }

    pub(crate) fn heartbeat(&self) -> Heartbeat {
        Heartbeat { node_id: self.node_id, ..self.primary().heartbeat() }
    }
}
