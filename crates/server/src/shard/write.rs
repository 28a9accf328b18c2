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

use super::batch::{Piece, Share, arrays, total};
use super::log::Touched;
use super::read::led;
use super::view::View;
use super::{Shard, Stripe, no_buffer};
use crate::node::Outcome;

/// What a write has to tell of one stripe.
#[derive(Clone, Default)]
pub(super) struct Effect {
    /// The position of a part, and its ids that found no memory.
    pub(super) refused: Vec<(usize, Vec<i64>)>,
    pub(super) removed: u64,
}

type Stretch<'a> = Piece<'a, Batch<'a>>;

fn tallies_per_id(part: &Part) -> usize {
    2 * usize::from(part.tallied)
}

impl Shard {
    /// Each stripe's share of a write in which nothing is wrong.
    pub(super) fn check<'a>(
        &self,
        view: &'a View,
        write: &'a Write,
        payload: &'a [u8],
    ) -> Result<Vec<Share<'a, Batch<'a>>>, Error> {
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
        let (mut values, mut tallies) = numbers.split_at(total(&write.parts, values_per_id));
        let shares = if action.is_whole_table() {
            self.whole_stripes(view, &write.parts, &led(view, &write.slots)?)?
        } else {
            let shares = self.shares(view, &write.parts, ids, |part, count| {
                let values =
                    values.split_off(..count * values_per_id(part)).expect("`arrays` counted them");
                let tallies = tallies.split_off(..count * tallies_per_id(part)).expect("and these");
                Batch { values, tallies: tallies.as_chunks().0, ..Batch::default() }
            })?;
            let checked = self.spread(shares, |mut share| {
                self.place(view, &mut share)?;
                share.pieces.iter().try_for_each(|piece| check_values(action, piece))?;
                Ok(share)
            });
            checked.into_iter().collect::<Result<_, Error>>()?
        };
        Ok(shares)
    }

    pub(super) fn write(&self, view: &View, write: &Write, payload: &[u8]) -> Outcome {
        let (shares, action) = (self.check(view, write, payload)?, write.action());
        let micros = self.tick();
        let effects = self.spread(shares, |share| self.apply(write, action, micros, &share));
        for part in write.parts.iter().filter(|part| part.count > 0) {
            self.evict(view, view.table(part)?);
        }
        let effects = effects.into_iter().collect::<Result<Vec<_>, _>>()?;
        answer(write.parts.len(), effects.into_iter().flatten().collect())
    }

    /// Shares that cover some slots, with no ids.
    fn whole_stripes<'a>(
        &self,
        view: &'a View,
        parts: &'a [Part],
        slots: &SlotSet,
    ) -> Result<Vec<Share<'a, Batch<'a>>>, Error> {
        let piece = |(position, part)| {
            view.table(part).map(|entry| Piece {
                part,
                position,
                entry,
                ids: &[],
                data: Batch::default(),
            })
        };
        let share = |(stripe, slots)| {
            let pieces = parts.iter().enumerate().map(piece).collect::<Result<_, _>>()?;
            Ok(Share { stripe, slots, pieces })
        };
        self.by_stripe(slots).into_iter().map(share).collect()
    }

    /// Applies what is new of a share, and tells what all of it has come to.
    fn apply(
        &self,
        write: &Write,
        action: Action,
        micros: u64,
        share: &Share<'_, Batch<'_>>,
    ) -> Result<Vec<Effect>, Error> {
        let &Write { session, sequence, first_unanswered, .. } = write;
        let mut stripe = self.stripe_mut(share.stripe);
        stripe.check_leads(&share.slots)?;
        let fresh = stripe.sessions.handle_write(session, sequence, &share.slots, Instant::now());
        let mut effect = Effect::default();
        for piece in share.pieces.iter().filter(|_| !fresh.is_empty()) {
            // A table that was dropped meanwhile took this write with it.
            let Some(rows) = stripe.tables.get_mut(&piece.entry.id) else { continue };
            let batch = Batch { ids: piece.ids, micros: piece.entry.clock(micros), ..piece.data };
            let refused = match action {
                Action::Shrink => {
                    effect.removed += rows.shrink(&fresh, write.decay, write.min_score) as u64;
                    continue;
                }
                Action::Clear => {
                    rows.clear_slots(&fresh);
                    continue;
                }
                _ if fresh == share.slots => change(rows, action, piece, batch),
                _ => change_only(rows, action, piece, batch, &fresh),
            };
            effect.refused.extend((!refused.is_empty()).then_some((piece.position, refused)));
        }
        if !stripe.roles.chains.is_empty() {
            self.pass_on(&stripe, write, share, &fresh, &effect);
        }
        let effect = (effect.removed > 0 || !effect.refused.is_empty()).then_some(effect);
        let mut effects: Vec<_> = stripe
            .sessions
            .handle_outcome(session, sequence, first_unanswered, effect)
            .cloned()
            .collect();
        for (_, ids) in effects.iter_mut().flat_map(|effect| &mut effect.refused) {
            ids.retain(|&id| share.slots.contains(slot_of(id)));
        }
        Ok(effects)
    }

    fn pass_on(
        &self,
        stripe: &Stripe,
        write: &Write,
        share: &Share<'_, Batch<'_>>,
        fresh: &SlotSet,
        effect: &Effect,
    ) {
        let (&Write { session, sequence, first_unanswered, .. }, removed) =
            (write, write.action() == Action::Remove);
        let parts =
            share.pieces.iter().filter(|_| !effect.refused.is_empty()).map(|it| it.position as u32);
        let change = messages::Change {
            mark: Some(Mark { session, sequence, first_unanswered, parts: parts.collect() }),
            event: write.action().is_whole_table().then(|| Event::Write(write.clone())),
            ..Default::default()
        };
        let touched: Vec<_> = share
            .pieces
            .iter()
            .map(|it| Touched { entry: it.entry, ids: it.ids, removed })
            .collect();
        self.emit(stripe, fresh, Touched::bytes(&touched), |slots| {
            stripe.record(change.clone(), &touched, slots)
        });
    }
}

fn answer(parts: usize, effects: Vec<Effect>) -> Outcome {
    let mut written = Written {
        added: 0,
        refused: Vec::new(),
        removed: effects.iter().map(|it| it.removed).sum(),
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
    let (entry, name) = (view.table(part)?, &part.table);
    let (settings, push) = (&entry.table.settings, action == Action::Push);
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

fn check_values(action: Action, piece: &Stretch<'_>) -> Result<(), Error> {
    let (table, Batch { values, tallies, .. }) = (&piece.entry.table, piece.data);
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

/// Gives the ids that found no memory.
fn change(rows: &mut Rows, action: Action, piece: &Stretch<'_>, batch: Batch<'_>) -> Vec<i64> {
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
    piece: &Stretch<'_>,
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
