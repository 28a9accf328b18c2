//! Writes that wait, with their memory reserved, for their txn to be committed. Followers keep
//! them too, so an txn outlives a server.

use std::sync::{Arc, PoisonError, RwLock, RwLockReadGuard};
use std::time::{Duration, Instant};

use bytemuck::cast_slice;
use shardwell_control::Staged;
use shardwell_memory::{Buffer, Charge};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::graph::Bound;
use shardwell_wire::messages::change::{Event, Mark};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Change, Decision, GraphWrite, Part, Write, Written};
use shardwell_wire::transport::frame;

use super::log::{Made, Record};
use super::steps::{batches, pick};
use super::{Shard, lock};
use crate::node::Outcome;

const EXPIRY_INTERVAL: Duration = Duration::from_secs(60);

pub(super) enum Header {
    Push(Write),
    Edit(GraphWrite, Vec<Bound>),
}

pub(super) struct Held {
    pub(super) header: Header,
    /// A large edit gives it back bit by bit.
    pub(super) payload: RwLock<Buffer<u8>>,
    pub(super) doomed: std::sync::OnceLock<shardwell_store::Doomed>,
    /// For itself, and for what it will add.
    _charges: Vec<Charge>,
}

#[derive(Clone)]
pub(super) struct Waiting(pub(super) Arc<Held>);

impl PartialEq for Waiting {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// A write whose arrays fit its header.
pub(super) struct Examined(pub(super) Header, pub(super) Buffer<u8>);

impl Examined {
    pub(super) fn charged(self, charges: Vec<Charge>) -> Staged<Waiting> {
        let (member, txn, id) = match &self.0 {
            Header::Push(it) => (it.member, it.txn.unwrap_or_default(), (it.session, it.sequence)),
            Header::Edit(it, _) => {
                let txn = it.txn.unwrap_or_default();
                (0, txn, (txn.caller, it.sequence))
            }
        };
        let held = Held {
            header: self.0,
            payload: self.1.into(),
            doomed: Default::default(),
            _charges: charges,
        };
        Staged { member, txn, id, slots: SlotSet::default(), write: Waiting(Arc::new(held)) }
    }
}

impl Waiting {
    pub(super) fn of_push(write: &Write, payload: Buffer<u8>) -> Result<Examined, Error> {
        batches(&write.parts, &payload)?;
        Ok(Examined(Header::Push(write.clone()), payload))
    }

    pub(super) fn of_edit(write: &GraphWrite, payload: Buffer<u8>) -> Result<Examined, Error> {
        let edit = write.edit.as_ref().ok_or_else(|| Error::invalid("the write has no edit"))?;
        Ok(Examined(
            Header::Edit(write.clone(), edit.bounds(&payload).map_err(Error::invalid)?),
            payload,
        ))
    }

    pub(super) fn payload(&self) -> RwLockReadGuard<'_, Buffer<u8>> {
        self.0.payload.read().unwrap_or_else(PoisonError::into_inner)
    }

    /// The change, with the part of this write that is in `slots`.
    pub(super) fn record(&self, change: Change, slots: &SlotSet) -> Made {
        let payload = self.payload();
        match &self.0.header {
            Header::Edit(write, bounds) => {
                let (edit, arrays) =
                    write.edit.as_ref().expect("examined").select(&payload, bounds, slots);
                let event =
                    Some(Event::GraphWrite(GraphWrite { edit: Some(edit), ..write.clone() }));
                Record::of(Change { event, ..change }, &arrays)
            }
            Header::Push(write) => {
                let (mut parts, mut arrays) = (Vec::new(), [(); 3].map(|()| Vec::<&[u8]>::new()));
                for (part, batch) in
                    write.parts.iter().zip(batches(&write.parts, &payload).expect("examined"))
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

impl Shard {
    /// Keeps a write in those of its slots that have not seen it. `growth` is what it will add.
    pub(super) fn keep(
        &self,
        write: Examined,
        slots: &SlotSet,
        growth: usize,
        what: &str,
    ) -> Outcome {
        let full = |_| {
            Error::new(
                ErrorKind::MemoryFull,
                format!("there is no memory for the {what}, so all of it was discarded"),
            )
        };
        let (mut charges, bytes) =
            (vec![self.budget.charge(), self.budget.charge()], write.1.len());
        charges[0].set(growth).map_err(full)?;
        if charges[1].set(bytes).is_err() {
            charges[1] = self.spare.charge();
            charges[1].set(bytes).map_err(full)?;
        }
        let (staged, now) = (write.charged(charges), Instant::now());
        let (session, sequence) = staged.id;
        for (index, slots) in self.by_stripe(slots) {
            let mut stripe = self.stripe_mut(index);
            stripe.check_leads(&slots)?;
            let mut stages = lock(&self.stages);
            stages.check(staged.member, staged.txn)?;
            let fresh = stripe.sessions.handle_write(session, sequence, &slots, now);
            (!fresh.is_empty())
                .then(|| stages.handle_stage(Staged { slots: fresh, ..staged.clone() }, now));
            drop(stages);
            let mark = || Some(Mark { session, sequence, ..Mark::default() });
            self.emit(&stripe, &fresh, 0, |slots| {
                staged.write.record(Change { mark: mark(), ..Change::default() }, slots)
            });
        }
        Ok((Answer::Written(Written::default()), Buffer::default()))
    }

    pub(crate) async fn expire_sessions(self: Arc<Self>) {
        loop {
            tokio::time::sleep(EXPIRY_INTERVAL).await;
            // Long work may hold the locks.
            let tick = |shard: &Self| {
                for index in 0..shard.stripes.len() {
                    shard.stripe_mut(index).sessions.handle_tick(Instant::now());
                }
                Ok(())
            };
            let _ = self.work(super::Effort::Bounded, tick).await;
            let led = self.view().roles.led;
            let txns = lock(&self.stages).handle_tick(&led, Instant::now());
            if !txns.is_empty() {
                let apply =
                    Decision { txns, slots: led.to_bytes(), expired: true, ..Decision::default() };
                let _ = self.answer(Call::Decision(apply), 0, Buffer::default(), false).await;
            }
        }
    }
}
