//! Named byte strings that slot 0 keeps for the coordinator. They are replicated and logged like rows.

use std::collections::BTreeMap;

use shardwell_memory::{Budget, Charge, OutOfMemory};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::Blob;
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::reply::Answer;

use super::replication::Replication;
use super::replication::record::{Record, Recorded, event};
use super::stripes::Stripes;
use crate::memory::no_buffer;
use crate::transport::reply::{DONE, Outcome, bare, copy};

#[derive(Default)]
pub(crate) struct Blobs {
    /// The term and the serial of the last step.
    stamp: (u64, u64),
    /// Each as the record that puts it, so that a learner or the log gets it without a copy.
    kept: BTreeMap<String, (Record, Charge)>,
}

fn record(step: Blob, bytes: &[u8]) -> Recorded {
    Record::of(event(Event::Blob(step)), &[bytes])
}

impl Blobs {
    pub(crate) fn apply(
        &mut self,
        step: &Blob,
        bytes: &[u8],
        budget: &Budget,
    ) -> Result<(), OutOfMemory> {
        let mut put = None;
        if !step.key.is_empty() {
            let mut charge = budget.charge();
            charge.force(bytes.len());
            put = Some((record(Blob { key: step.key.clone(), ..Blob::default() }, bytes)?, charge));
        }
        if step.remove_from < step.remove_to {
            self.kept.retain(|key, _| !(&step.remove_from..&step.remove_to).contains(&key));
        }
        self.kept.extend(put.map(|put| (step.key.clone(), put)));
        self.stamp = self.stamp.max((step.term, step.serial));
        Ok(())
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.kept.values().map(|(record, _)| record.arrays().len() as u64).sum()
    }

    /// What gives them to a server that has none.
    pub(crate) fn records(&self) -> impl Iterator<Item = Recorded> {
        let (term, serial) = self.stamp;
        let stamp = (term > 0).then(|| record(Blob { term, serial, ..Blob::default() }, &[]));
        stamp.into_iter().chain(self.kept.values().map(|(record, _)| Ok(record.clone())))
    }
}

/// A read counts as a step too, so that no earlier coordinator can change what it has found.
pub(crate) fn answer(
    stripes: &Stripes,
    replication: &Replication,
    budget: &Budget,
    mut step: Blob,
    bytes: &[u8],
) -> Outcome {
    let slots = SlotSet::from_iter([0]);
    let mut stripe = stripes.write(0);
    stripe.check_leads(&slots)?;
    if step.term < stripe.blobs.stamp.0 {
        return Err(Error::moved("a later coordinator has taken over"));
    }
    let wanted = step.reads.then(|| std::mem::take(&mut step.key));
    if (step.term, step.serial) > stripe.blobs.stamp {
        if !bytes.is_empty() && budget.charge().set(bytes.len()).is_err() {
            let why = "its --max-memory has no room for the cluster's copy";
            return Err(Error::new(ErrorKind::MemoryFull, why));
        }
        stripe.blobs.apply(&step, bytes, budget).map_err(no_buffer)?;
        replication.emit(&stripe, &slots, 0, |_| record(step.clone(), bytes));
    }
    match wanted.and_then(|key| stripe.blobs.kept.get(&key)) {
        Some((record, _)) => Ok((Answer::Blob(Blob::default()), copy(record.arrays())?)),
        None => bare(DONE),
    }
}
