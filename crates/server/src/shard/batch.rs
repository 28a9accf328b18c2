//! Checks a request's arrays, and cuts them into each stripe's share.

use shardwell_model::limits::MAX_TABLES;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_wire::messages::Part;
use shardwell_wire::transport::frame;

use super::view::{Entry, View};
use super::{Shard, slots_of_stripe};

/// The ids of one part that lie in one stripe.
pub(super) struct Piece<'a, T> {
    pub(super) part: &'a Part,
    /// Of the part in its request.
    pub(super) position: usize,
    pub(super) entry: &'a Entry,
    pub(super) ids: &'a [i64],
    /// What goes with the ids: the values to write, or the room for what is read.
    pub(super) data: T,
}

/// All that a request has for one stripe.
pub(super) struct Share<'a, T> {
    pub(super) stripe: usize,
    pub(super) slots: SlotSet,
    pub(super) pieces: Vec<Piece<'a, T>>,
}

/// Splits a payload into its ids and the `values_per_id` numbers that follow for each.
pub(super) fn arrays<'a>(
    parts: &[Part],
    payload: &'a [u8],
    values_per_id: impl Fn(&Part) -> usize,
) -> Result<(&'a [i64], &'a [f32]), Error> {
    if parts.len() > MAX_TABLES {
        return Err(Error::invalid(format!("a request has at most {MAX_TABLES} parts")));
    }
    let id_bytes = total(parts, |_| size_of::<i64>());
    let values_start = id_bytes.saturating_add(frame::padding(id_bytes).len());
    let expected =
        values_start.saturating_add(total(parts, |part| values_per_id(part) * size_of::<f32>()));
    if payload.len() != expected {
        let why = format!("the header describes {expected} bytes, but {} came", payload.len());
        return Err(Error::invalid(why));
    }
    Ok((bytemuck::cast_slice(&payload[..id_bytes]), bytemuck::cast_slice(&payload[values_start..])))
}

/// The bytes for all of the parts' ids. It saturates, since the counts come from outside.
pub(super) fn total(parts: &[Part], bytes_per_id: impl Fn(&Part) -> usize) -> usize {
    let bytes = parts.iter().map(|part| bytes_per_id(part).saturating_mul(part.count as usize));
    bytes.fold(0, usize::saturating_add)
}

impl Shard {
    /// The shares that have any ids. `take` is asked for each piece's data, in payload order.
    pub(super) fn shares<'a, T: Send>(
        &self,
        view: &'a View,
        parts: &'a [Part],
        mut all_ids: &'a [i64],
        mut take: impl FnMut(&Part, usize) -> T,
    ) -> Result<Vec<Share<'a, T>>, Error> {
        let stripes = self.stripes.len();
        let empty = |stripe| Share { stripe, slots: SlotSet::default(), pieces: Vec::new() };
        let mut shares: Vec<_> = (0..stripes).map(empty).collect();
        for (position, part) in parts.iter().enumerate() {
            let entry = view.table(part)?;
            let mut rest = all_ids.split_off(..part.count as usize).expect("`arrays` counted them");
            for share in &mut shares {
                let end = slots_of_stripe(share.stripe, stripes).end;
                let ids;
                (ids, rest) = rest.split_at(rest.partition_point(|&id| slot_of(id) < end));
                if !ids.is_empty() {
                    share.pieces.push(Piece {
                        part,
                        position,
                        entry,
                        ids,
                        data: take(part, ids.len()),
                    });
                }
            }
        }
        shares.retain(|share| !share.pieces.is_empty());
        Ok(shares)
    }

    /// Notes a share's slots, and checks that they are its stripe's and this server's.
    pub(super) fn place<T>(&self, view: &View, share: &mut Share<'_, T>) -> Result<(), Error> {
        // Bytes, because setting bits in one word makes each id wait for the one before.
        let mut seen = [false; shardwell_model::SLOTS];
        let mut descends = false;
        for piece in &share.pieces {
            piece.ids.iter().map(|&id| slot_of(id)).fold(0, |last, slot| {
                (seen[slot], descends) = (true, descends | (slot < last));
                slot
            });
        }
        let range = slots_of_stripe(share.stripe, self.stripes.len());
        share.slots = range.clone().filter(|&slot| seen[slot]).collect();
        seen[range].fill(false);
        if descends || seen != [false; shardwell_model::SLOTS] {
            return Err(Error::invalid("the ids are not in ascending order of slot"));
        }
        if !share.slots.is_subset(&view.roles.led) {
            return Err(super::moved());
        }
        Ok(())
    }
}
