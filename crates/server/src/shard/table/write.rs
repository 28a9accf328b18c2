//! Writes: checked as a whole, then applied to each slot at most once.

use std::time::Instant;

use shardwell_memory::{Buffer, first_beyond};
use shardwell_model::{Error, ErrorKind, SlotSet, slot_of};
use shardwell_store::{Batch, Change, Rows};
use shardwell_wire::messages::change::{Event, Mark};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{self, Part, Write, Written};
use shardwell_wire::table::settings::{check_rate, check_shrink, needs_tallies};

use super::batch::{Piece, StripeBatch, arrays};
use super::{Tables, redo};
use crate::memory::no_buffer;
use crate::shard::replication::record::Touched;
use crate::shard::stripes::{Stripe, WriteEffect};
use crate::shard::view::View;
use crate::shard::workers::{spread, spread_light};
use crate::transport::reply::Outcome;

pub(super) type WritePiece<'a> = Piece<'a, Batch<'a>>;

fn tallies_per_id(part: &Part) -> usize {
    2 * usize::from(part.tallied)
}

impl Tables<'_> {
    /// Checks all of a write, and cuts it into each stripe's batch.
    pub(crate) fn check<'a>(
        &self,
        view: &'a View,
        write: &'a Write,
        payload: &'a [u8],
    ) -> Result<Vec<StripeBatch<'a, Batch<'a>>>, Error> {
        let action = Action::try_from(write.action)
            .map_err(|_| Error::invalid("the write is of no known kind"))?;
        if write.sequence == 0 {
            return Err(Error::invalid("a session's writes are numbered from 1"));
        }
        if action == Action::Shrink {
            check_shrink(write.decay, write.min_score).map_err(Error::invalid)?;
        }
        write.parts.iter().try_for_each(|part| check_part(view, action, part))?;
        let values_per_id = |part: &Part| action.values_per_id(part.dim as usize);
        let (ids, numbers) =
            arrays(&write.parts, payload, |it| values_per_id(it) + tallies_per_id(it))?;
        let (mut values, mut tallies) = numbers.split_at(Part::total(&write.parts, values_per_id));
        let by_stripe = if action.is_whole_table() {
            self.whole_stripes(view, &write.parts, &view.led(&write.slots)?)?
        } else {
            let by_stripe = self.by_stripe(view, &write.parts, ids, |part, count| {
                let values =
                    values.split_off(..count * values_per_id(part)).expect("`arrays` counted them");
                let tallies = tallies.split_off(..count * tallies_per_id(part)).expect("and these");
                Batch { values, tallies: tallies.as_chunks().0, ..Batch::default() }
            })?;
            let checked = spread_light(by_stripe, |mut in_stripe| {
                self.find_slots(view, &mut in_stripe)?;
                in_stripe.pieces.iter().try_for_each(|piece| check_values(action, piece))?;
                Ok(in_stripe)
            });
            checked.into_iter().collect::<Result<_, Error>>()?
        };
        Ok(by_stripe)
    }

    pub(crate) fn write(&self, view: &View, write: &Write, payload: &[u8]) -> Outcome {
        let by_stripe = self.check(view, write, payload)?;
        let action = write.action();
        let micros = self.clock.tick();
        let effects = spread(by_stripe, |in_stripe| self.apply(write, action, micros, &in_stripe));
        for part in write.parts.iter().filter(|part| part.count > 0) {
            self.evict(view, view.table(part)?);
        }
        let effects = effects.into_iter().collect::<Result<Vec<_>, _>>()?;
        let effects = Vec::from_iter(effects.into_iter().flatten());
        let is_full = effects.iter().any(|effect| !effect.refused.is_empty());
        let cold = self.stripes.cold.as_ref().filter(|_| is_full);
        answer(write.parts.len(), effects, cold.map(|cold| cold.why_full(self.stripes)))
    }

    /// Batches that cover some slots, with no ids.
    fn whole_stripes<'a>(
        &self,
        view: &'a View,
        parts: &'a [Part],
        slots: &SlotSet,
    ) -> Result<Vec<StripeBatch<'a, Batch<'a>>>, Error> {
        let piece = |(position, part)| {
            view.table(part).map(|entry| Piece {
                part,
                position,
                entry,
                ids: &[],
                data: Batch::default(),
            })
        };
        let in_stripe = |(stripe, slots)| {
            let pieces = parts.iter().enumerate().map(piece).collect::<Result<_, _>>()?;
            Ok(StripeBatch { stripe, slots, pieces })
        };
        self.stripes.split(slots).into_iter().map(in_stripe).collect()
    }

    /// Applies a batch to the slots that have not had it yet. Gives its effects, earlier ones included.
    fn apply(
        &self,
        write: &Write,
        action: Action,
        micros: u64,
        in_stripe: &StripeBatch<'_, Batch<'_>>,
    ) -> Result<Vec<WriteEffect>, Error> {
        let &Write { session, sequence, first_unanswered, .. } = write;
        let mut stripe = self.stripes.write(in_stripe.stripe);
        stripe.check_leads(&in_stripe.slots)?;
        let fresh =
            stripe.sessions.handle_write(session, sequence, &in_stripe.slots, Instant::now());
        let mut effect = WriteEffect::default();
        let pieces = if fresh.is_empty() { &[][..] } else { &in_stripe.pieces };
        for piece in pieces {
            // A table that was dropped meanwhile took this write with it.
            let Some(rows) = stripe.tables.get_mut(&piece.entry.id) else { continue };
            let batch = Batch { ids: piece.ids, micros: piece.entry.clock(micros), ..piece.data };
            let refused = match action {
                Action::Shrink => {
                    effect.removed.extend(shrink(rows, &fresh, write));
                    continue;
                }
                Action::Clear => {
                    rows.clear_slots(&fresh);
                    continue;
                }
                _ if fresh == in_stripe.slots => change(rows, action, piece, batch),
                _ => change_only(rows, action, piece, batch, &fresh),
            };
            effect.refused.extend((!refused.is_empty()).then_some((piece.position, refused)));
        }
        if self.replication.has_consumers(&stripe) {
            self.replicate(&stripe, write, in_stripe, &fresh, &effect);
        }
        let mut effects: Vec<_> = stripe
            .sessions
            .handle_outcome(session, sequence, first_unanswered, effect.into_option())
            .cloned()
            .collect();
        for effect in &mut effects {
            effect.removed.retain(|&(slot, _)| in_stripe.slots.contains(slot));
            for (_, ids) in &mut effect.refused {
                ids.retain(|&id| in_stripe.slots.contains(slot_of(id)));
            }
        }
        Ok(effects)
    }

    /// Puts the rows as they are now into the log, with a mark that makes a resend harmless.
    fn replicate(
        &self,
        stripe: &Stripe,
        write: &Write,
        in_stripe: &StripeBatch<'_, Batch<'_>>,
        fresh: &SlotSet,
        effect: &WriteEffect,
    ) {
        let &Write { session, sequence, first_unanswered, .. } = write;
        let removed = write.action() == Action::Remove;
        let mut parts = Vec::new();
        if !effect.refused.is_empty() {
            parts.extend(in_stripe.pieces.iter().map(|piece| piece.position as u32));
        }
        let change = messages::Change {
            mark: Some(Mark { session, sequence, first_unanswered, parts }),
            event: write.action().is_whole_table().then(|| Event::Write(write.clone())),
            ..Default::default()
        };
        let touched: Vec<_> = in_stripe
            .pieces
            .iter()
            .map(|it| Touched { entry: it.entry, ids: it.ids, removed })
            .collect();
        let images = |slots: &SlotSet| stripe.record(change.clone(), &touched, slots);
        self.replication.emit_to_secondaries(stripe, fresh, Touched::bytes(&touched), images);
        let is_whole = *fresh == in_stripe.slots && effect.refused.is_empty();
        if is_whole && redo::suits(write, &in_stripe.pieces) {
            self.replication.wal.append(fresh, || redo::record(change.clone(), &in_stripe.pieces));
        } else {
            self.replication.wal.append(fresh, || images(fresh));
        }
    }
}

/// Returns the number of rows that it removed in each slot.
pub(crate) fn shrink(rows: &mut Rows, slots: &SlotSet, write: &Write) -> Vec<(usize, u64)> {
    let count = |rows: &Rows, slot| rows.count_in(&SlotSet::range(slot..slot + 1)) as u64;
    let before: Vec<_> = slots.iter().map(|slot| (slot, count(rows, slot))).collect();
    rows.shrink(slots, write.decay, write.min_score);
    before.into_iter().map(|(slot, before)| (slot, before - count(rows, slot))).collect()
}

fn answer(parts: usize, effects: Vec<WriteEffect>, why_full: Option<String>) -> Outcome {
    let mut written = Written {
        why_full: why_full.unwrap_or_default(),
        removed: effects.iter().flat_map(|effect| &effect.removed).map(|(_, rows)| rows).sum(),
        ..Written::default()
    };
    // A resend with fewer parts is a client's mistake, and no reason to panic.
    let mut refused: Vec<_> =
        effects.into_iter().flat_map(|it| it.refused).filter(|it| it.0 < parts).collect();
    refused.sort_by_key(|&(position, _)| position);
    let mut ids = Vec::new();
    for (position, more) in refused {
        written.refused.resize(parts, 0);
        written.refused[position] += more.len() as u32;
        ids.extend(more);
    }
    let payload = Buffer::concat(&[bytemuck::cast_slice(&ids)]).map_err(no_buffer)?;
    Ok((Answer::Written(written), payload))
}

fn check_part(view: &View, action: Action, part: &Part) -> Result<(), Error> {
    let entry = view.table(part)?;
    let name = &part.table;
    let settings = &entry.table.settings;
    let push = action == Action::Push;
    if part.table_id != entry.id || push && needs_tallies(settings) && !part.tallied {
        return Err(Error::new(ErrorKind::Stale, format!("table {name:?} has changed")));
    }
    if entry.is_fenced {
        return Err(Error::moved(format!("table {name:?} is getting another optimizer")));
    }
    entry.tuned(part)?;
    let why = match action {
        _ if part.state && action != Action::Assign => "takes its optimizer's state only by assign",
        _ if part.tallied && !push && action != Action::Add => {
            "takes tallies only with a push or an add"
        }
        Action::Remove | Action::Clear if part.size.is_some() => {
            "is dense, so no part of it can be removed"
        }
        Action::Push if settings.optimizer.is_none() => {
            "has no optimizer, so it takes only assign and add"
        }
        Action::Shrink if !settings.track_scores => {
            "has no scores to shrink by; make it with track_scores"
        }
        _ => {
            let rate = part.lr.map_or(Ok(()), |lr| check_rate("lr", lr));
            return rate.map_err(|why| Error::invalid(format!("table {name:?}: {why}")));
        }
    };
    Err(Error::invalid(format!("table {name:?} {why}")))
}

fn check_values(action: Action, piece: &WritePiece<'_>) -> Result<(), Error> {
    let table = &piece.entry.table;
    let Batch { values, tallies, .. } = piece.data;
    let limit = if piece.part.state { f32::MAX } else { action.largest(table.settings.dtype()) };
    for (numbers, limit, each) in
        [(values, limit, piece.part.dim as usize), (tallies.as_flattened(), f32::MAX, 2)]
    {
        if let Some(at) = first_beyond(numbers, limit) {
            let id = piece.entry.size.is_none().then(|| piece.ids[at / each]);
            return Err(Error::bad_value(&piece.part.table, id, numbers[at]));
        }
    }
    Ok(())
}

/// Returns the ids that found no memory.
fn change(rows: &mut Rows, action: Action, piece: &WritePiece<'_>, batch: Batch<'_>) -> Vec<i64> {
    let table = &piece.entry.table;
    match action {
        Action::Push => {
            let tuned = piece.entry.tuned(piece.part).expect("the write was checked");
            return rows.write(&tuned, Change::Push(piece.part.lr), batch);
        }
        Action::Assign if piece.part.state => return rows.write_state(table, batch),
        Action::Assign => return rows.write(table, Change::Assign, batch),
        Action::Add => return rows.write(table, Change::Add, batch),
        Action::Remove => rows.remove(batch.ids),
        Action::Clear | Action::Shrink => unreachable!("it goes by slots, not ids"),
    }
    Vec::new()
}

/// For a resend that is split otherwise than at first, so that only some of its slots are new.
fn change_only(
    rows: &mut Rows,
    action: Action,
    piece: &WritePiece<'_>,
    batch: Batch<'_>,
    fresh: &SlotSet,
) -> Vec<i64> {
    let width = action.values_per_id(piece.part.dim as usize);
    let kept = || (0..batch.ids.len()).filter(|&at| fresh.contains(slot_of(batch.ids[at])));
    let ids: &Vec<_> = &kept().map(|at| batch.ids[at]).collect();
    let values: &Vec<_> =
        &kept().flat_map(|at| &batch.values[at * width..][..width]).copied().collect();
    let tallies: &Vec<_> = &kept().filter_map(|at| batch.tallies.get(at)).copied().collect();
    change(rows, action, piece, Batch { ids, values, tallies, ..batch })
}
