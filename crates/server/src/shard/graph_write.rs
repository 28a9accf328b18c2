//! A graph's writes wait, as a step's do, until all of them are on all servers. A load that is
//! refused at its last line has then added nothing.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::time::Instant;

use shardwell_memory::{Buffer, Charge};
use shardwell_store::{Addition, Graph};
use shardwell_wire::SLOTS;
use shardwell_wire::graph::{Bound, Records};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::list_key::Kind;
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::{Edit, GraphWrite, Refusal};

use super::steps::Staged;
use super::view::View;
use super::{Shard, SharedGraph};
use crate::node::{DONE, Outcome};

/// A node's place in its set, and in the index of one list.
const NODE_BYTES: usize = 72;
/// A large write is applied this many slots at a time, and their records are freed in between.
const WAVE_SLOTS: usize = 128;
const LARGE_BYTES: usize = 4 << 20;

pub(super) struct StagedEdit {
    graph: Arc<SharedGraph>,
    edit: Edit,
    payload: Buffer<u8>,
    bounds: Vec<Bound>,
    _charges: [Charge; 2],
}

impl StagedEdit {
    fn of_slot(&self, slot: usize) -> Option<Records<'_>> {
        let [(first, start), (last, end)] =
            [slot, slot + 1].map(|at| (self.bounds[at].0 as usize, self.bounds[at].1 as usize));
        let values = 8 * self.bounds[SLOTS].0 as usize;
        (first < last).then(|| Records {
            stride: self.edit.stride(),
            words: bytemuck::cast_slice(&self.payload[8 * first..8 * last]),
            values: self.payload.get(values + start..values + end).unwrap_or_default(),
        })
    }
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
    pub(super) fn stage_edit(
        &self,
        view: &View,
        write: &GraphWrite,
        payload: Buffer<u8>,
    ) -> Outcome {
        view.check_map(write.map_version)?;
        let attempt = write.attempt.unwrap_or_default();
        let Some(edit) = write.edit.clone() else {
            self.stages().handle_alive(attempt.caller, Instant::now());
            return Ok((DONE, Buffer::default()));
        };
        let graph = self.graph(write.graph_id).ok_or_else(|| {
            Refusal::invalid("the graph was dropped or restored after this write began")
        })?;
        let bounds = edit.bounds(&payload).map_err(Refusal::invalid)?;
        if (0..SLOTS).any(|slot| bounds[slot] != bounds[slot + 1] && !view.slots.contains(slot)) {
            return Err(Refusal::new(Reason::WrongMap, "some ids belong to another server"));
        }
        let charges = self.reserve(growth(&edit, payload.len()), payload.len(), "graph's write")?;
        let staged = Staged::Edit(StagedEdit { graph, edit, payload, bounds, _charges: charges });
        self.stages().handle_stage(
            0,
            attempt,
            (attempt.caller, write.sequence),
            staged,
            Instant::now(),
        )?;
        Ok((DONE, Buffer::default()))
    }

    /// Gives the number of nodes that were new.
    pub(super) fn apply_edits(&self, edits: Vec<StagedEdit>) -> u64 {
        let large = edits.iter().map(|it| it.payload.len()).sum::<usize>() >= LARGE_BYTES;
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for edit in edits {
            groups
                .entry((Arc::as_ptr(&edit.graph), edit.edit.list.clone(), edit.edit.action()))
                .or_default()
                .push(edit);
        }
        let mut added = 0;
        // Nodes come first in this order, so that no edge is sampled before its ends exist.
        for ((_, list, action), mut edits) in groups {
            let graph = edits[0].graph.clone();
            match list {
                Some(key) if !edits[0].edit.is_broadcast() => {
                    let change = |edits: &[StagedEdit], slot: usize| {
                        let stretches: Vec<_> =
                            edits.iter().filter_map(|edit| edit.of_slot(slot)).collect();
                        match (!stretches.is_empty()).then(|| Addition::new(key.kind(), &stretches))
                        {
                            Some(sorted) if action == Action::Add => {
                                return graph.write().add(&key, slot, sorted);
                            }
                            Some(sorted) => graph.write().remove_edges(&key, slot, sorted),
                            None => {}
                        }
                        0
                    };
                    for start in (0..SLOTS).step_by(WAVE_SLOTS).rev() {
                        added += self.over_slots(start..start + WAVE_SLOTS, large, |slot| {
                            change(&edits, slot)
                        });
                        for edit in edits
                            .iter_mut()
                            .filter(|_| large && (key.kind() != Kind::Feature || start == 0))
                        {
                            edit.payload.release_from(8 * edit.bounds[start].0 as usize);
                        }
                    }
                }
                Some(key) if action == Action::Remove => {
                    let doomed = Graph::doom(
                        edits
                            .iter()
                            .flat_map(|it| it.edit.records(&it.payload))
                            .flat_map(|it| it.words)
                            .copied(),
                    );
                    (0..SLOTS)
                        .for_each(|slot| graph.write().remove_nodes(&key.node_type, slot, &doomed));
                }
                list => graph.write().clear(list.as_ref()),
            }
        }
        added as u64
    }

    fn over_slots(
        &self,
        slots: Range<usize>,
        in_parallel: bool,
        work: impl Fn(usize) -> usize + Send + Sync,
    ) -> usize {
        if in_parallel {
            self.spread(slots.collect(), work).into_iter().sum()
        } else {
            slots.map(work).sum()
        }
    }
}
