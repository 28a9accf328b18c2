//! A graph's writes wait, as a step's do, until all of them are on all servers. A load that is
//! refused at its last line has then added nothing.

use std::collections::BTreeMap;
use std::sync::PoisonError;
use std::time::Instant;

use shardwell_control::Staged;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SLOTS, SlotSet};
use shardwell_store::{Addition, Graph};
use shardwell_wire::graph::{Bound, Records};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::{Decision, Edit, GraphWrite};

use super::log::{Record, event};
use super::staging::{Header, Waiting};
use super::{Shard, lock, moved};
use crate::node::{DONE, Outcome};

/// A node's place in its set, and in the index of one list.
const NODE_BYTES: usize = 72;
/// A large write is applied this many slots at a time, and their records are freed in between.
const WAVE_SLOTS: usize = 128;
const LARGE_BYTES: usize = 4 << 20;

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
        words: bytemuck::cast_slice(&payload[8 * first..8 * last]),
        values: payload.get(values + start..values + end).unwrap_or_default(),
    })
}

/// About what an addition makes a graph grow by.
pub(super) fn growth(edit: &Edit, payload: usize) -> usize {
    match edit.kind() {
        _ if edit.action() != Action::Add => 0,
        Kind::Nodes => edit.count as usize * NODE_BYTES,
        Kind::Feature => payload + edit.count as usize * NODE_BYTES / 2,
        Kind::Out | Kind::In => edit.count as usize * if edit.weighted { 13 } else { 8 },
    }
}

impl Shard {
    pub(super) fn stage_edit(&self, write: &GraphWrite, payload: Buffer<u8>) -> Outcome {
        let Some(edit) = &write.edit else {
            lock(&self.stages).handle_alive(write.txn.unwrap_or_default().caller, Instant::now());
            return Ok((DONE, Buffer::default()));
        };
        let view = self.view();
        let table =
            view.state.tables.iter().find(|it| it.id == write.graph_id && write.sequence > 0);
        view.graph(
            &table
                .ok_or_else(|| {
                    Error::invalid("the graph was dropped or restored after this write began")
                })?
                .name,
        )?;
        let examined = Waiting::of_edit(write, payload)?;
        let slots = match &examined.0 {
            Header::Edit(_, bounds) if !edit.is_broadcast() => {
                (0..SLOTS).filter(|&slot| bounds[slot] != bounds[slot + 1]).collect()
            }
            _ => SlotSet::from_bytes(&write.slots),
        };
        let growth = growth(edit, examined.1.len());
        self.keep(examined, &slots, growth, "graph's write")
    }

    /// Gives the number of nodes that were new.
    pub(super) fn commit_edits(
        &self,
        apply: &Decision,
        slots: &SlotSet,
        bytes: usize,
    ) -> Result<u64, Error> {
        let (waiting_in, large) = (
            |slots: &SlotSet| lock(&self.stages).waiting_in(Some(&apply.txns), slots),
            bytes >= LARGE_BYTES,
        );
        let commit = |(index, slots): (usize, SlotSet)| {
            let writes = waiting_in(&slots);
            self.with_edits(&writes, |edit| {
                let stripe = self.stripe_mut(index);
                stripe.check_leads(&slots)?;
                if !waiting_in(&slots)
                    .iter()
                    .map(|it| it.slots)
                    .eq(writes.iter().map(|it| it.slots))
                {
                    return Err(moved());
                }
                if lock(&self.stages).handle_apply(apply, &slots, Instant::now()).1 {
                    self.emit(&stripe, &slots, 0, |_| {
                        Record::of(event(Event::Decision(apply.clone())), &[])
                    });
                }
                Ok(edit())
            })
        };
        let mut added = 0;
        for start in (0..SLOTS).step_by(WAVE_SLOTS).rev() {
            let stripes =
                self.by_stripe(&SlotSet::range(start..start + WAVE_SLOTS).intersection(slots));
            let split = |(index, slots): (usize, SlotSet)| {
                slots.chunks(if large { 4 } else { 32 }).into_iter().map(move |it| (index, it))
            };
            let parts: Vec<_> = stripes.into_iter().flat_map(split).collect();
            let counts = if large {
                self.spread(parts, commit)
            } else {
                parts.into_iter().map(commit).collect()
            };
            added += counts.into_iter().sum::<Result<usize, _>>()?;
            for Staged { write, slots, .. } in
                if large { waiting_in(&SlotSet::all()) } else { Vec::new() }
            {
                if let Header::Edit(GraphWrite { edit: Some(edit), .. }, bounds) = &write.0.header
                    && !edit.is_broadcast()
                    && edit.kind() != Kind::Feature
                {
                    let mut payload =
                        write.0.payload.write().unwrap_or_else(PoisonError::into_inner);
                    payload.release_from(8 * bounds[slots.span().end].0 as usize);
                }
            }
        }
        Ok(added as u64)
    }

    /// Sorts the edits among `writes`, which needs no lock, and gives `then` a way to apply them.
    /// That gives the number of nodes that were new.
    pub(super) fn with_edits<T>(
        &self,
        writes: &[Staged<Waiting>],
        then: impl FnOnce(&mut dyn FnMut() -> usize) -> T,
    ) -> T {
        let payloads: Vec<_> = writes.iter().map(|it| it.write.payload()).collect();
        let (mut groups, mut broadcasts) = (BTreeMap::<_, Vec<_>>::new(), Vec::new());
        for (staged, payload) in writes.iter().zip(&payloads) {
            let Header::Edit(GraphWrite { graph_id, edit: Some(edit), .. }, bounds) =
                &staged.write.0.header
            else {
                continue;
            };
            match &edit.list {
                Some(key) if !edit.is_broadcast() => {
                    for (slot, records) in staged
                        .slots
                        .iter()
                        .filter_map(|slot| Some((slot, of_slot(edit, bounds, payload, slot)?)))
                    {
                        groups
                            .entry((*graph_id, key, edit.action(), slot))
                            .or_default()
                            .push(records);
                    }
                }
                _ => {
                    let ids = || edit.records(payload).into_iter().flat_map(|it| it.words).copied();
                    broadcasts.push((
                        *graph_id,
                        edit,
                        staged.write.0.doomed.get_or_init(|| Graph::doom(ids())),
                        staged.slots,
                    ));
                }
            }
        }
        let mut sorted: Vec<_> = groups
            .into_iter()
            .map(|(group, records)| (group, Addition::new(group.1.kind(), &records)))
            .collect();
        then(&mut || {
            let mut added = 0;
            for ((graph_id, key, action, slot), sorted) in sorted.drain(..) {
                match self.graph(graph_id) {
                    Some(graph) if action == Action::Add => {
                        added += graph.write().add(key, slot, sorted)
                    }
                    Some(graph) => graph.write().remove_edges(key, slot, sorted),
                    None => {}
                }
            }
            for (graph, edit, doomed, slots) in
                broadcasts.iter().filter_map(|it| Some((self.graph(it.0)?, it.1, it.2, it.3)))
            {
                slots.iter().for_each(|slot| match &edit.list {
                    Some(key) if edit.action() == Action::Remove => {
                        graph.write().remove_nodes(&key.node_type, slot, doomed)
                    }
                    list => graph.write().clear(list.as_ref(), slot),
                });
            }
            added
        })
    }
}
