//! Prepares and applies the edits of a graph's write.

use std::collections::BTreeMap;
use std::time::Instant;

use shardwell_control::txn::Prepared;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SLOTS, SlotSet};
use shardwell_store::{Doomed, SlotEdit};
use shardwell_wire::graph::{Bound, Records};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Decision, Edit, GraphWrite};

use super::Txns;
use super::prepared::{Checked, Header, PreparedWrite};
use crate::shard::graph::Graphs;
use crate::shard::replication::record::{Record, event};
use crate::shard::stripes::moved;
use crate::shard::view::View;
use crate::shard::workers::spread;
use crate::sync::write_lock;
use crate::transport::reply::{DONE, Outcome, bare};

/// A large write is applied this many slots at a time, and their records are freed in between.
const WAVE_SLOTS: usize = 128;
const LARGE_BYTES: usize = 4 << 20;
/// Of a write this small, so many slots' edits are applied under one lock.
const SMALL_BYTES: usize = 1 << 20;
const SMALL_EDITS: usize = 128;

fn of_slot<'a>(
    edit: &Edit,
    bounds: &[Bound],
    payload: &'a [u8],
    slot: usize,
) -> Option<Records<'a>> {
    let [(first, start), (last, end)] =
        [slot, slot + 1].map(|at| (bounds[at].0 as usize, bounds[at].1 as usize));
    let values = 8 * bounds[SLOTS].0 as usize;
    (first < last).then(|| Records {
        stride: edit.stride(),
        form: edit.form(),
        words: bytemuck::cast_slice(&payload[8 * first..8 * last]),
        values: payload.get(values + start..values + end).unwrap_or_default(),
    })
}

impl Txns<'_> {
    pub(crate) fn prepare_edit(
        &self,
        view: &View,
        write: &GraphWrite,
        payload: Buffer<u8>,
    ) -> Outcome {
        let Some(edit) = &write.edit else {
            // A client that is still reading its files shows that it lives.
            self.prepared.lock().handle_alive(write.txn.unwrap_or_default().caller, Instant::now());
            return bare(DONE);
        };
        let table = view.state.tables.iter().find(|table| table.id == write.graph_id);
        let Some(table) = table.filter(|_| write.sequence > 0) else {
            return Err(Error::invalid("the graph was dropped or restored after this write began"));
        };
        view.graph(&table.name)?;
        let checked = Checked::edit(write, payload)?;
        if edit.action() == Action::Claim {
            return self.prepare_claim(write, &checked.payload);
        }
        let slots = match &checked.header {
            Header::Edit(_, bounds) if !edit.is_broadcast() => {
                (0..SLOTS).filter(|&slot| bounds[slot] != bounds[slot + 1]).collect()
            }
            _ => SlotSet::from_bytes(&write.slots),
        };
        let graph = self.graphs.get(write.graph_id);
        let growth =
            graph.map_or(0, |graph| graph.read().bytes_needed(edit, checked.payload.len(), &slots));
        // Values that could not go to the disk would take the memory that updates of cold rows need.
        let has_values = edit.action() == Action::Add && edit.kind() == Kind::Feature;
        let cold = self.stripes.cold.as_ref().filter(|cold| has_values && cold.is_active());
        let is_full = cold.is_some_and(|cold| cold.assess(self.stripes, growth, 0));
        self.prepare(checked, &slots, if is_full { usize::MAX } else { growth }, "graph's write")
    }

    /// `bytes` is the size of all that it applies.
    pub(crate) fn commit_edits(
        &self,
        decision: &Decision,
        slots: &SlotSet,
        bytes: usize,
    ) -> Result<(), Error> {
        let is_large = bytes >= LARGE_BYTES;
        let commit =
            |(index, slots): (usize, SlotSet)| self.commit_in_stripe(decision, index, &slots);
        for start in (0..SLOTS).step_by(WAVE_SLOTS).rev() {
            let wave = SlotSet::range(start..start + WAVE_SLOTS).intersection(slots);
            let mut parts = Vec::new();
            for (index, slots) in self.stripes.split(&wave) {
                let chunks = slots.chunks(if is_large { 4 } else { 32 });
                parts.extend(chunks.into_iter().map(|slots| (index, slots)));
            }
            if is_large {
                spread(parts, commit).into_iter().collect::<Result<(), _>>()?;
                self.free_applied(decision);
            } else {
                parts.into_iter().try_for_each(commit)?;
            }
        }
        Ok(())
    }

    fn commit_in_stripe(
        &self,
        decision: &Decision,
        index: usize,
        slots: &SlotSet,
    ) -> Result<(), Error> {
        let waiting = || self.prepared.lock().waiting_in(Some(&decision.txns), slots);
        let writes = waiting();
        with_edits(self.graphs, &writes, |apply| {
            let stripe = self.stripes.write(index);
            stripe.check_leads(slots)?;
            // The slots may have left and come back while their edits were being sorted.
            if !waiting().iter().map(|it| it.slots).eq(writes.iter().map(|it| it.slots)) {
                return Err(moved());
            }
            let (_, has_ended) =
                self.prepared.lock().handle_decision(decision, slots, Instant::now());
            if has_ended {
                let record =
                    |_: &SlotSet| Record::of(event(Event::Decision(decision.clone())), &[]);
                self.replication.emit(&stripe, slots, 0, record);
            }
            self.prepared.note_added(decision, apply());
            Ok(())
        })
    }

    /// Frees the records of the highest slots, which are applied first.
    fn free_applied(&self, decision: &Decision) {
        let waiting = self.prepared.lock().waiting_in(Some(&decision.txns), &SlotSet::all());
        for Prepared { write, slots, .. } in waiting {
            if let Header::Edit(GraphWrite { edit: Some(edit), .. }, bounds) = &write.0.header
                && !edit.is_broadcast()
                && edit.kind() != Kind::Feature
            {
                write_lock(&write.0.payload).release_from(8 * bounds[slots.span().end].0 as usize);
            }
        }
    }
}

/// Sorts the edits among `writes`, which needs no lock, and gives `then` a function that applies
/// them. That function returns the number of new nodes in each slot.
pub(crate) fn with_edits<T>(
    graphs: &Graphs,
    writes: &[Prepared<PreparedWrite>],
    then: impl FnOnce(&mut dyn FnMut() -> Vec<(usize, u64)>) -> T,
) -> T {
    let payloads: Vec<_> = writes.iter().map(|prepared| prepared.write.payload()).collect();
    let mut groups = BTreeMap::<_, Vec<_>>::new();
    let mut broadcasts = Vec::new();
    for (Prepared { write, slots, .. }, payload) in writes.iter().zip(&payloads) {
        let Header::Edit(GraphWrite { graph_id, edit: Some(edit), .. }, bounds) = &write.0.header
        else {
            continue;
        };
        match &edit.list {
            Some(key) if !edit.is_broadcast() => {
                for slot in slots.iter() {
                    if let Some(records) = of_slot(edit, bounds, payload, slot) {
                        groups
                            .entry((*graph_id, key, edit.action(), slot))
                            .or_default()
                            .push(records);
                    }
                }
            }
            _ => {
                let words = edit.records(payload).map_or(&[][..], |records| records.words);
                let doomed = write.0.doomed.get_or_init(|| Doomed::new(words.iter().copied()));
                broadcasts.push((*graph_id, edit, words, doomed, slots));
            }
        }
    }
    let mut sorted: Vec<_> = groups
        .into_iter()
        .map(|(group, records)| (group, SlotEdit::new(group.1.kind(), group.2, &records)))
        .collect();
    let is_small = payloads.iter().map(|payload| payload.len()).sum::<usize>() < SMALL_BYTES;
    then(&mut || {
        // They go first, so that one write can replace edges.
        for &(graph_id, edit, words, doomed, slots) in &broadcasts {
            let Some(graph) = graphs.get(graph_id) else { continue };
            slots.iter().for_each(|slot| graph.write().apply_broadcast(edit, words, doomed, slot));
        }
        let mut added = Vec::new();
        let mut sorted = sorted.drain(..).peekable();
        while let Some(&((graph_id, ..), _)) = sorted.peek() {
            let graph = graphs.get(graph_id);
            let mut graph = graph.as_ref().map(|graph| graph.write());
            // Taking the lock waits for the readers, which takes longer than a small edit does.
            for _ in 0..if is_small { SMALL_EDITS } else { 1 } {
                let Some(((_, key, _, slot), edit)) = sorted.next_if(|it| it.0.0 == graph_id)
                else {
                    break;
                };
                if let Some(new @ 1..) = graph.as_mut().map(|graph| graph.apply(key, slot, edit)) {
                    added.push((slot, new as u64));
                }
            }
        }
        added
    })
}
