//! Writes that wait, with their memory reserved, for their transaction to be decided. Secondaries
//! keep them too, so a transaction outlives a server.

use std::sync::{Arc, Mutex, MutexGuard, RwLock, RwLockReadGuard};

use bytemuck::cast_slice;
use shardwell_control::txn::{Prepared, PreparedWrites};
use shardwell_memory::{Buffer, Charge};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::graph::Bound;
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::{Change, Decision, GraphWrite, Part, Write};
use shardwell_wire::transport::frame;
use tokio::sync::OwnedMutexGuard;

use crate::shard::replication::record::{Record, Recorded};
use crate::shard::table::batch::{batches, pick};
use crate::sync::{lock, read_lock};

pub(crate) enum Header {
    Push(Write),
    /// With where each slot's records begin.
    Edit(GraphWrite, Vec<Bound>),
}

pub(crate) struct Held {
    pub(crate) header: Header,
    /// A large edit gives it back bit by bit.
    pub(crate) payload: RwLock<Buffer<u8>>,
    /// The ids that a removal names, indexed once for all slots.
    pub(crate) doomed: std::sync::OnceLock<shardwell_store::Doomed>,
    /// For itself, and for what it will add.
    _charges: Vec<Charge>,
}

#[derive(Clone)]
pub(crate) struct PreparedWrite(pub(crate) Arc<Held>);

impl PartialEq for PreparedWrite {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A write whose arrays fit its header.
pub(crate) struct Checked {
    pub(crate) header: Header,
    pub(crate) payload: Buffer<u8>,
}

impl Checked {
    pub(crate) fn push(write: &Write, payload: Buffer<u8>) -> Result<Self, Error> {
        batches(&write.parts, &payload)?;
        Ok(Self { header: Header::Push(write.clone()), payload })
    }

    pub(crate) fn edit(write: &GraphWrite, payload: Buffer<u8>) -> Result<Self, Error> {
        let edit = write.edit.as_ref().ok_or_else(|| Error::invalid("the write has no edit"))?;
        let bounds = edit.bounds(&payload).map_err(Error::invalid)?;
        Ok(Self { header: Header::Edit(write.clone(), bounds), payload })
    }

    /// The write, in no slots yet. It holds the charges until it has been applied or dropped.
    pub(crate) fn charged(self, charges: Vec<Charge>) -> Prepared<PreparedWrite> {
        let (member, txn, id) = match &self.header {
            Header::Push(push) => {
                (push.member, push.txn.unwrap_or_default(), (push.session, push.sequence))
            }
            Header::Edit(write, _) => {
                let txn = write.txn.unwrap_or_default();
                (0, txn, (txn.caller, write.sequence))
            }
        };
        let held = Held {
            header: self.header,
            payload: self.payload.into(),
            doomed: Default::default(),
            _charges: charges,
        };
        Prepared {
            member,
            txn,
            id,
            slots: SlotSet::default(),
            write: PreparedWrite(Arc::new(held)),
        }
    }
}

impl PreparedWrite {
    pub(crate) fn payload(&self) -> RwLockReadGuard<'_, Buffer<u8>> {
        read_lock(&self.0.payload)
    }

    /// The change, with the part of this write that is in `slots`.
    pub(crate) fn record(&self, change: Change, slots: &SlotSet) -> Recorded {
        let payload = self.payload();
        match &self.0.header {
            Header::Edit(write, bounds) => {
                let (edit, arrays) =
                    write.edit.as_ref().expect("checked").select(&payload, bounds, slots);
                let event =
                    Some(Event::GraphWrite(GraphWrite { edit: Some(edit), ..write.clone() }));
                Record::of(Change { event, ..change }, &arrays)
            }
            Header::Push(write) => {
                let mut parts = Vec::new();
                let mut arrays = [(); 3].map(|()| Vec::<&[u8]>::new());
                for (part, batch) in
                    write.parts.iter().zip(batches(&write.parts, &payload).expect("checked"))
                {
                    let mut count = 0;
                    for run in pick(batch, slots) {
                        count += run.ids.len() as u32;
                        let stretches =
                            [cast_slice(run.ids), cast_slice(run.values), cast_slice(run.tallies)];
                        arrays
                            .iter_mut()
                            .zip(stretches)
                            .for_each(|(array, stretch)| array.push(stretch));
                    }
                    parts.extend((count > 0).then(|| Part { count, ..part.clone() }));
                }
                let id_bytes = arrays[0].iter().map(|ids| ids.len()).sum();
                arrays[0].push(frame::padding(id_bytes));
                let event = Some(Event::Write(Write { parts, ..write.clone() }));
                Record::of(Change { event, ..change }, &arrays.concat())
            }
        }
    }
}

/// The prepared writes of all stripes.
#[derive(Default)]
pub(crate) struct SharedPrepared {
    writes: Mutex<PreparedWrites<PreparedWrite>>,
    /// By caller, so that a repeated decision is not answered while the first is being applied.
    turns: [Arc<tokio::sync::Mutex<()>>; 32],
}

impl SharedPrepared {
    pub(crate) fn lock(&self) -> MutexGuard<'_, PreparedWrites<PreparedWrite>> {
        lock(&self.writes)
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.writes.is_poisoned()
    }

    pub(crate) async fn turn_of(&self, decision: &Decision) -> OwnedMutexGuard<()> {
        let caller = decision.txns.first().map_or(0, |txn| txn.caller);
        self.turns[caller as usize % self.turns.len()].clone().lock_owned().await
    }

    /// Remembers how many nodes a graph's commit has added in some slots.
    pub(crate) fn note_added(&self, decision: &Decision, added: Vec<(usize, u64)>) {
        if let Some(&txn) = decision.txns.first()
            && !added.is_empty()
        {
            self.lock().handle_added(txn, added);
        }
    }
}
