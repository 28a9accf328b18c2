//! A job's step: gradients are checked and kept with their memory reserved, and applied together
//! once the step is committed. Applying cannot fail.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, MutexGuard, PoisonError};
use std::time::Instant;

use bytemuck::cast_slice;
use shardwell_control::Stages;
use shardwell_memory::{Buffer, Charge};
use shardwell_store::{Batch, Rows};
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Apply, Attempt, Part, Refusal, Write, Written};

use super::batch::Share;
use super::graph_write::StagedEdit;
use super::view::View;
use super::{INLINE_BYTES, Shard};
use crate::node::Outcome;

/// One write that waits.
pub(super) enum Staged {
    Push(StagedPush),
    Edit(StagedEdit),
}

pub(super) struct StagedPush {
    payload: Buffer<u8>,
    parts: Vec<Part>,
    stretches: Vec<Stretch>,
    /// For itself, and for the rows that it will create.
    _charges: [Charge; 2],
}

/// Where in the payload one part's ids, values and tallies for one stripe are.
struct Stretch {
    stripe: usize,
    part: usize,
    arrays: [Range<usize>; 3],
}

impl Shard {
    pub(super) fn stages(&self) -> MutexGuard<'_, Stages<Staged>> {
        self.stages.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn stage(
        &self,
        view: &View,
        write: &Write,
        attempt: Attempt,
        payload: Buffer<u8>,
    ) -> Outcome {
        let shares = self.check(view, write, &payload)?;
        if write.action() != Action::Push {
            return Err(Refusal::invalid("a step is made of pushes"));
        }
        let charges = self.reserve(self.room_for(&shares), payload.len(), "step")?;

        let place = |array: &[u8]| match array.len() {
            0 => 0..0,
            bytes => {
                array.as_ptr().addr() - payload.as_ptr().addr()
                    ..array.as_ptr().addr() - payload.as_ptr().addr() + bytes
            }
        };
        let mut stretches = Vec::new();
        for share in &shares {
            stretches.extend(share.pieces.iter().map(|it| {
                Stretch {
                    stripe: share.stripe,
                    part: it.position,
                    arrays: [
                        cast_slice(it.ids),
                        cast_slice(it.data.values),
                        cast_slice(it.data.tallies),
                    ]
                    .map(place),
                }
            }));
        }
        let staged = Staged::Push(StagedPush {
            payload,
            parts: write.parts.clone(),
            stretches,
            _charges: charges,
        });
        let id = (write.session, write.sequence);
        self.stages().handle_stage(write.member, attempt, id, staged, Instant::now())?;
        Ok((Answer::Written(Written::default()), Buffer::default()))
    }

    /// For what a write will add, and for the write itself while it waits.
    pub(super) fn reserve(
        &self,
        growth: usize,
        payload: usize,
        what: &str,
    ) -> Result<[Charge; 2], Refusal> {
        let full = |_| {
            Refusal::new(
                Reason::MemoryFull,
                format!("there is no memory for the {what}, so all of it was discarded"),
            )
        };
        let mut charges = [self.budget.charge(), self.budget.charge()];
        charges[0].set(growth).map_err(full)?;
        if charges[1].set(payload).is_err() {
            charges[1] = self.spare.charge();
            charges[1].set(payload).map_err(full)?;
        }
        Ok(charges)
    }

    /// The memory to reserve for new rows. Ids are looked up only when memory is short.
    fn room_for(&self, shares: &[Share<'_, Batch<'_>>]) -> usize {
        let pieces = || {
            let all = shares
                .iter()
                .flat_map(|share| share.pieces.iter().map(|piece| (share.stripe, piece)));
            all.filter(|(_, it)| it.entry.size.is_none() && !it.entry.table.settings.drop_when_full)
        };
        let most =
            pieces().map(|(_, it)| Rows::bytes_for(&it.entry.table, it.ids.len())).sum::<usize>();
        // A table grows by whole huge pages, of its rows and of its index.
        if self.budget.used() + most + pieces().count() * (4 << 20) < self.budget.limit() {
            return most;
        }
        let needed = pieces().map(|(stripe, it)| {
            self.stripe(stripe).tables.get(&it.entry.id).map_or(0, |rows| rows.bytes_needed(it.ids))
        });
        needed.sum()
    }

    /// Gives the number of nodes that were new.
    pub(super) async fn commit(
        self: &Arc<Self>,
        view: Arc<View>,
        apply: Apply,
    ) -> Result<u64, Refusal> {
        let caller = apply.attempts.first().map_or(0, |attempt| attempt.caller as usize);
        let _turn = self.applying[caller % self.applying.len()].lock().await;
        let staged = {
            let mut stages = self.stages();
            if apply.ranks > 0 && !apply.attempts.iter().any(|&attempt| stages.knows(attempt)) {
                return Err(Refusal::new(
                    Reason::OutcomeUnknown,
                    "the step's gradients are no longer here",
                ));
            }
            stages.handle_apply(&apply, Instant::now())
        };
        let (mut pushes, mut edits) = (Vec::new(), Vec::new());
        staged.into_iter().for_each(|staged| match staged {
            Staged::Push(push) => pushes.push(push),
            Staged::Edit(edit) => edits.push(edit),
        });
        let inline = edits.is_empty()
            && pushes.iter().map(|it| it.payload.len()).sum::<usize>() <= INLINE_BYTES;
        let work = move |shard: &Self| {
            shard.push_means(&view, &pushes, apply.ranks);
            Ok((!edits.is_empty()).then(|| shard.apply_edits(edits)))
        };
        let added = if inline { work(self) } else { self.in_pool(work).await }?;
        Ok(self.stages().handle_outcome(caller as u64, added))
    }

    fn push_means(&self, view: &View, staged: &[StagedPush], ranks: u32) {
        let (micros, mut entries) = (self.tick(), BTreeMap::new());
        let mut stripes: Vec<_> =
            (0..self.stripes.len()).map(|stripe| (stripe, BTreeMap::new())).collect();
        for write in staged {
            for Stretch { stripe, part, arrays } in &write.stretches {
                let part = &write.parts[*part];
                // A table that was dropped meanwhile took its share of the step with it.
                let Some(entry) = view.table_with_id(&part.table, part.table_id) else { continue };
                let [ids, values, tallies] = arrays.clone().map(|range| &write.payload[range]);
                let batch = Batch {
                    ids: cast_slice(ids),
                    values: cast_slice(values),
                    tallies: cast_slice(tallies),
                    micros: entry.clock(micros),
                };
                entries.insert(entry.id, entry);
                stripes[*stripe]
                    .1
                    .entry(entry.id)
                    .or_insert((entry, part.lr, Vec::new()))
                    .2
                    .push(batch);
            }
        }
        stripes.retain(|(_, tables)| !tables.is_empty());
        self.spread(stripes, |(stripe, tables)| {
            let mut stripe = self.stripe_mut(stripe);
            for (entry, lr, batches) in tables.into_values() {
                if let Some(rows) = stripe.tables.get_mut(&entry.id) {
                    rows.push_mean(&entry.table, lr, &batches, ranks);
                }
            }
        });
        entries.into_values().for_each(|entry| self.evict(entry));
    }
}
