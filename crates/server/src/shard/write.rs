//! Writes: checked as a whole, then applied to each slot at most once.

use std::time::Instant;

use shardwell_memory::{Buffer, first_non_finite};
use shardwell_store::{Change, Rows};
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Part, Refusal, Write};
use shardwell_wire::settings::check_rate;
use shardwell_wire::{SlotSet, slot_of};

use super::batch::{Piece, Share, arrays};
use super::view::View;
use super::{Shard, slots_of_stripe};
use crate::node::{DONE, Outcome};

impl Shard {
    pub(super) fn write(&self, view: &View, write: &Write, payload: &[u8]) -> Outcome {
        view.check_map(write.map_version)?;
        let action = Action::try_from(write.action)
            .map_err(|_| Refusal::invalid("the write is of no known kind"))?;
        if write.sequence == 0 {
            return Err(Refusal::invalid("a session's writes are numbered from 1"));
        }
        write.parts.iter().try_for_each(|part| check_part(view, action, part))?;
        let values_per_id = |part: &Part| action.values_per_id(part.dim as usize);
        let (ids, mut values) = arrays(&write.parts, payload, values_per_id)?;
        let shares = match action {
            Action::Clear => self.whole_stripes(view, &write.parts)?,
            _ => {
                let shares = self.shares(view, &write.parts, ids, |part, count| {
                    values.split_off(..count * values_per_id(part)).expect("`arrays` counted them")
                })?;
                let checked = self.spread(shares, |mut share| {
                    self.place(view, &mut share)?;
                    share.pieces.iter().try_for_each(check_values)?;
                    Ok(share)
                });
                checked.into_iter().collect::<Result<_, Refusal>>()?
            }
        };

        let refused = self.spread(shares, |share| self.apply(write, action, &share));
        match refused.into_iter().flatten().next() {
            None => Ok((DONE, Buffer::default())),
            Some((table, id)) => Err(Refusal::new(
                Reason::MemoryFull,
                format!("there is no memory for new rows of table {table:?}, such as id {id}"),
            )),
        }
    }

    /// Shares that cover every slot of this server, with no ids.
    fn whole_stripes<'a>(
        &self,
        view: &'a View,
        parts: &'a [Part],
    ) -> Result<Vec<Share<'a, &'a [f32]>>, Refusal> {
        let piece = |part| {
            view.table(part).map(|(table_id, table)| Piece {
                part,
                table_id,
                table,
                ids: &[],
                data: &[][..],
            })
        };
        let share = |stripe| {
            let slots = slots_of_stripe(stripe, self.stripes.len());
            let slots = slots.filter(|&slot| view.slots.contains(slot)).collect();
            Ok(Share { stripe, slots, pieces: parts.iter().map(piece).collect::<Result<_, _>>()? })
        };
        (0..self.stripes.len()).map(share).collect()
    }

    /// Applies what is new of a share, and names a row that found no memory.
    fn apply<'a>(
        &self,
        write: &Write,
        action: Action,
        share: &Share<'a, &'a [f32]>,
    ) -> Option<(&'a str, i64)> {
        let mut stripe = self.stripe_mut(share.stripe);
        let now = Instant::now();
        let fresh = stripe.sessions.handle_write(write.session, write.sequence, &share.slots, now);
        if fresh.is_empty() {
            return None;
        }
        let mut refused = None;
        for piece in &share.pieces {
            // A table that was dropped meanwhile took this write with it.
            let Some(rows) = stripe.tables.get_mut(&piece.table_id) else { continue };
            let ids = if fresh == share.slots {
                change(rows, action, piece, piece.ids, piece.data)
            } else {
                change_only(rows, action, piece, &fresh)
            };
            refused = refused.or(ids.first().map(|&id| (piece.part.table.as_str(), id)));
        }
        refused
    }
}

fn check_part(view: &View, action: Action, part: &Part) -> Result<(), Refusal> {
    let ((_, table), name) = (view.table(part)?, &part.table);
    if action == Action::Push && !table.has_optimizer() {
        let why = format!("table {name:?} has no optimizer, so it takes only assign and add");
        return Err(Refusal::invalid(why));
    }
    let rate = part.lr.map_or(Ok(()), |lr| check_rate("lr", lr));
    rate.map_err(|why| Refusal::invalid(format!("table {name:?}: {why}")))
}

fn check_values(piece: &Piece<'_, &[f32]>) -> Result<(), Refusal> {
    first_non_finite(piece.data).map_or(Ok(()), |at| {
        let id = piece.ids[at / piece.table.dim()];
        Err(Refusal::non_finite(&piece.part.table, id, piece.data[at]))
    })
}

/// Gives the ids that found no memory.
fn change(
    rows: &mut Rows,
    action: Action,
    piece: &Piece<'_, &[f32]>,
    ids: &[i64],
    values: &[f32],
) -> Vec<i64> {
    match action {
        Action::Push => return rows.write(piece.table, Change::Push(piece.part.lr), ids, values),
        Action::Assign => return rows.write(piece.table, Change::Assign, ids, values),
        Action::Add => return rows.write(piece.table, Change::Add, ids, values),
        Action::Remove => rows.remove(ids),
        Action::Clear => rows.clear(),
    }
    Vec::new()
}

/// For a resend that is split otherwise than at first, so that only some of its slots are new.
fn change_only(
    rows: &mut Rows,
    action: Action,
    piece: &Piece<'_, &[f32]>,
    fresh: &SlotSet,
) -> Vec<i64> {
    let is_fresh = |id: &i64| fresh.contains(slot_of(*id));
    if action == Action::Clear {
        let (mut ids, _) = rows.scan(0, usize::MAX);
        ids.retain(is_fresh);
        rows.remove(&ids);
        return Vec::new();
    }
    let width = action.values_per_id(piece.table.dim());
    let kept = || piece.ids.iter().enumerate().filter(|(_, id)| is_fresh(id));
    let ids: Vec<i64> = kept().map(|(_, &id)| id).collect();
    let values: Vec<f32> =
        kept().flat_map(|(at, _)| &piece.data[at * width..][..width]).copied().collect();
    change(rows, action, piece, &ids, &values)
}
