//! Checks a request's arrays, and cuts them into each stripe's batch.

use shardwell_memory::Buffer;
use shardwell_model::limits::MAX_TABLES;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::{Batch, stretch_of};
use shardwell_wire::messages::{Part, Precision, Write};
use shardwell_wire::transport::frame;

use super::Tables;
use crate::memory::no_buffer;
use crate::shard::stripes::moved;
use crate::shard::view::{HeldTable, View};

/// The ids of one part that lie in one stripe.
pub(crate) struct Piece<'a, T> {
    pub(crate) part: &'a Part,
    /// Of the part in its request.
    pub(crate) position: usize,
    pub(crate) entry: &'a HeldTable,
    pub(crate) ids: &'a [i64],
    /// What goes with the ids: the values to write, or the room for what is read.
    pub(crate) data: T,
}

/// All that a request has for one stripe.
pub(crate) struct StripeBatch<'a, T> {
    pub(crate) stripe: usize,
    pub(crate) slots: SlotSet,
    pub(crate) pieces: Vec<Piece<'a, T>>,
}

/// Turns a push in 16 bits into one in float32, which is all that the rest of the server knows.
pub(crate) fn widen(mut write: Write, payload: Buffer<u8>) -> Result<(Write, Buffer<u8>), Error> {
    let precision = Precision::try_from(std::mem::take(&mut write.precision))
        .map_err(|_| Error::invalid("the write's precision is of no known kind"))?;
    if precision == Precision::Float32 {
        return Ok((write, payload));
    }
    let id_bytes = Part::total(&write.parts, |_| size_of::<i64>());
    let value_bytes = Part::total(&write.parts, |part| part.dim as usize * precision.bytes());
    let mut rest = &payload[..];
    let ids = rest.split_off(..id_bytes.saturating_add(frame::padding(id_bytes).len()));
    let (Some(ids), Some(mut values)) = (ids, rest.split_off(..value_bytes)) else {
        return Err(Error::invalid("the header describes more bytes than came"));
    };
    let mut wide = Buffer::dirty(payload.len() + value_bytes).map_err(no_buffer)?;
    let mut room = &mut wide[..];
    let mut next = |bytes| room.split_off_mut(..bytes).expect("sized from the same parts");
    next(ids.len()).copy_from_slice(ids);
    for part in &write.parts {
        let bytes = part.count as usize * part.dim as usize * precision.bytes();
        let narrow = values.split_off(..bytes).expect("counted above");
        precision.widen(narrow, part.exponent, bytemuck::cast_slice_mut(next(2 * bytes)));
    }
    next(rest.len()).copy_from_slice(rest);
    Ok((write, wide))
}

/// Splits a payload into its ids and the `values_per_id` numbers that follow for each.
pub(crate) fn arrays<'a>(
    parts: &[Part],
    payload: &'a [u8],
    values_per_id: impl Fn(&Part) -> usize,
) -> Result<(&'a [i64], &'a [f32]), Error> {
    if parts.len() > MAX_TABLES {
        return Err(Error::invalid(format!("a request has at most {MAX_TABLES} parts")));
    }
    let id_bytes = Part::total(parts, |_| size_of::<i64>());
    let values_start = id_bytes.saturating_add(frame::padding(id_bytes).len());
    let expected = values_start
        .saturating_add(Part::total(parts, |part| values_per_id(part) * size_of::<f32>()));
    if payload.len() != expected {
        let why = format!("the header describes {expected} bytes, but {} came", payload.len());
        return Err(Error::invalid(why));
    }
    Ok((bytemuck::cast_slice(&payload[..id_bytes]), bytemuck::cast_slice(&payload[values_start..])))
}

impl Tables<'_> {
    /// The stripes' batches that have any ids. `take` is asked for each piece's data, in payload order.
    pub(crate) fn by_stripe<'a, T: Send>(
        &self,
        view: &'a View,
        parts: &'a [Part],
        mut all_ids: &'a [i64],
        mut take: impl FnMut(&Part, usize) -> T,
    ) -> Result<Vec<StripeBatch<'a, T>>, Error> {
        let stripes = self.stripes.count();
        let empty = |stripe| StripeBatch { stripe, slots: SlotSet::default(), pieces: Vec::new() };
        let mut by_stripe: Vec<_> = (0..stripes).map(empty).collect();
        for (position, part) in parts.iter().enumerate() {
            let entry = view.table(part)?;
            let mut rest = all_ids.split_off(..part.count as usize).expect("`arrays` counted them");
            for in_stripe in &mut by_stripe {
                let end = self.stripes.slots_of(in_stripe.stripe).end;
                let ids;
                (ids, rest) = rest.split_at(rest.partition_point(|&id| slot_of(id) < end));
                if !ids.is_empty() {
                    in_stripe.pieces.push(Piece {
                        part,
                        position,
                        entry,
                        ids,
                        data: take(part, ids.len()),
                    });
                }
            }
        }
        by_stripe.retain(|in_stripe| !in_stripe.pieces.is_empty());
        Ok(by_stripe)
    }

    /// Notes a batch's slots, and checks that they are its stripe's and this server's.
    pub(crate) fn find_slots<T>(
        &self,
        view: &View,
        in_stripe: &mut StripeBatch<'_, T>,
    ) -> Result<(), Error> {
        // Bytes, because setting bits in one word makes each id wait for the one before.
        let mut seen = [false; shardwell_model::SLOTS];
        let mut descends = false;
        for piece in &in_stripe.pieces {
            piece.ids.iter().map(|&id| slot_of(id)).fold(0, |last, slot| {
                seen[slot] = true;
                descends |= slot < last;
                slot
            });
        }
        let range = self.stripes.slots_of(in_stripe.stripe);
        in_stripe.slots = range.clone().filter(|&slot| seen[slot]).collect();
        seen[range].fill(false);
        if descends || seen != [false; shardwell_model::SLOTS] {
            return Err(Error::invalid("the ids are not in ascending order of slot"));
        }
        if !in_stripe.slots.is_subset(&view.roles.led) {
            return Err(moved());
        }
        Ok(())
    }
}

/// Each part's arrays in a push.
pub(crate) fn batches<'a>(parts: &[Part], payload: &'a [u8]) -> Result<Vec<Batch<'a>>, Error> {
    let dim = |part: &Part| part.dim as usize;
    let tallied = |part: &Part| 2 * usize::from(part.tallied);
    let (mut ids, numbers) = arrays(parts, payload, |part| dim(part) + tallied(part))?;
    let (mut values, mut tallies) = numbers.split_at(Part::total(parts, dim));
    let batch = |part: &Part| {
        let count = part.count as usize;
        Some(Batch {
            ids: ids.split_off(..count)?,
            values: values.split_off(..count * dim(part))?,
            tallies: tallies.split_off(..count * tallied(part))?.as_chunks().0,
            micros: 0,
        })
    };
    Ok(parts.iter().map_while(batch).collect())
}

/// The stretches of a batch that are in `slots`.
pub(crate) fn pick<'a>(batch: Batch<'a>, slots: &SlotSet) -> Vec<Batch<'a>> {
    let width = batch.values.len() / batch.ids.len().max(1);
    let mut runs = Vec::new();
    let mut rest = stretch_of(batch.ids, slots);
    while !rest.is_empty() {
        let is_in = |at: &usize| slots.contains(slot_of(batch.ids[*at]));
        let start = rest.clone().find(is_in).unwrap_or(rest.end);
        rest.start = (start..rest.end).find(|at| !is_in(at)).unwrap_or(rest.end);
        let ids = &batch.ids[start..rest.start];
        let values = &batch.values[start * width..rest.start * width];
        runs.push(Batch {
            ids,
            values,
            tallies: batch.tallies.get(start..rest.start).unwrap_or_default(),
            ..batch
        });
    }
    runs
}
