//! The requests that change nothing.

use std::collections::HashSet;

use shardwell_cold::Misses;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::{Absent, Rows, fill_state, fill_weights};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Contains, Page, Part, Scan, TableUsage};

use super::Tables;
use super::batch::{Piece, arrays};
use crate::memory::no_buffer;
use crate::shard::cold::Owner;
use crate::shard::view::{HeldTable, View, overtaken};
use crate::shard::workers::spread;
use crate::transport::reply::{DONE, Outcome};

impl Tables<'_> {
    pub(crate) fn contains(&self, view: &View, contains: &Contains, payload: &[u8]) -> Outcome {
        let (ids, _) = arrays(&contains.parts, payload, |_| 0)?;
        let mut reply = Buffer::dirty(ids.len()).map_err(no_buffer)?;
        self.read(
            view,
            &contains.parts,
            ids,
            &mut reply,
            |_| 1,
            |rows, piece| {
                rows.contains(piece.ids, piece.data);
                Ok(Misses::default())
            },
        )?;
        Ok((DONE, reply))
    }

    /// Has `fill` write each piece's stretch of `out`, under its stripe's lock. The cold rows that
    /// it has missed get their weights afterwards.
    pub(super) fn read(
        &self,
        view: &View,
        parts: &[Part],
        ids: &[i64],
        mut out: &mut [u8],
        bytes_per_id: fn(&Part) -> usize,
        fill: impl Fn(&Rows, &mut Piece<'_, &mut [u8]>) -> Result<Misses, Error> + Send + Sync,
    ) -> Result<(), Error> {
        if parts.iter().any(|part| part.state) {
            return Err(Error::invalid("only a scan reads an optimizer's state"));
        }
        let by_stripe = self.by_stripe(view, parts, ids, |part, count| {
            out.split_off_mut(..count * bytes_per_id(part)).expect("sized from the same parts")
        })?;
        let results = spread(by_stripe, |mut in_stripe| {
            self.find_slots(view, &mut in_stripe)?;
            let stripe = self.stripes.read(in_stripe.stripe);
            let mut missed = Vec::new();
            for mut piece in in_stripe.pieces {
                let misses =
                    fill(stripe.tables.get(&piece.entry.id).ok_or_else(overtaken)?, &mut piece)?;
                missed.extend((!misses.is_empty()).then_some((piece, misses)));
            }
            drop(stripe);
            missed.into_iter().try_for_each(|(piece, mut misses)| {
                self.stripes
                    .read_cold(Owner::table(piece.entry.id, in_stripe.stripe), &mut misses)?;
                fill_weights(&piece.entry.table, &misses, bytemuck::cast_slice_mut(piece.data));
                Ok(())
            })
        });
        results.into_iter().collect()
    }

    pub(crate) fn scan(&self, view: &View, scan: &Scan) -> Outcome {
        let part = scan.part.clone().unwrap_or_default();
        let HeldTable { id, table, .. } = view.table(&part)?;
        let first = self.stripes.split(&view.led(&scan.slots)?).into_iter().next();
        let (index, slots) = first.ok_or_else(|| Error::invalid("the scan names no slot"))?;
        let stripe = self.stripes.read(index);
        let rows = stripe.tables.get(id).ok_or_else(overtaken)?;
        let (mut ids, next) = rows.scan(scan.position, part.count as usize);
        ids.retain(|&id| slots.contains(slot_of(id)));
        let id_bytes = size_of_val(&*ids);
        let mut reply =
            Buffer::dirty(id_bytes + ids.len() * part.row_bytes()).map_err(no_buffer)?;
        reply[..id_bytes].copy_from_slice(bytemuck::cast_slice(&ids));
        let out = bytemuck::cast_slice_mut(&mut reply[id_bytes..]);
        let (mut misses, fill): (_, fn(&_, &_, &mut _)) = if part.state {
            (rows.begin_read_state(table, &ids, out), fill_state)
        } else {
            (rows.begin_read(table, &ids, Absent::Zeros, out).0, fill_weights)
        };
        drop(stripe);
        self.stripes.read_cold(Owner::table(*id, index), &mut misses)?;
        fill(table, &misses, out);
        Ok((Answer::Page(Page { count: ids.len() as u32, slots: slots.to_bytes(), next }), reply))
    }

    /// `usages` go with the view's tables. Returns the number of sessions that have written.
    pub(crate) fn add_usage(&self, view: &View, slots: &SlotSet, usages: &mut [TableUsage]) -> u64 {
        let mut sessions = HashSet::new();
        for index in 0..self.stripes.count() {
            let stripe = self.stripes.read(index);
            sessions.extend(stripe.sessions.ids());
            for (usage, table) in usages.iter_mut().zip(&view.state.tables) {
                if let Some(rows) = stripe.tables.get(&table.id) {
                    usage.rows += rows.count_in(slots) as u64;
                    usage.bytes += rows.bytes() as u64;
                    usage.cold_rows += rows.cold_count() as u64;
                    usage.cold_bytes += rows.cold_bytes();
                    usage.bytes_for_times += rows.bytes_for_times() as u64;
                    usage.bytes_for_scores += rows.bytes_for_scores() as u64;
                    usage.waiting += rows.waiting_count(slots) as u64;
                    usage.dropped += rows.losses.dropped;
                    usage.evicted += rows.losses.evicted;
                    usage.expired += rows.losses.expired;
                }
            }
        }
        sessions.len() as u64
    }
}
