//! The requests that change nothing.

use std::collections::HashSet;

use shardwell_memory::Buffer;
use shardwell_model::limits::MAX_PAYLOAD_BYTES;
use shardwell_model::{Error, ErrorKind, SlotSet, slot_of};
use shardwell_store::{Absent, Rows};
use shardwell_wire::federated::Command;
use shardwell_wire::federated::command::Order;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    Contains, Measure, Missing, Page, Part, Pull, Scan, Table, TableUsage, Usage,
};

use super::batch::{Piece, arrays, total};
use super::view::{Entry, View};
use super::{Shard, lock, moved, no_buffer};
use crate::node::{DONE, Outcome};

fn row_bytes(part: &Part) -> usize {
    part.dim as usize * size_of::<f32>()
}

/// The most that the reply to `call` can carry.
pub(crate) fn reply_bytes(call: &Call) -> Result<usize, Error> {
    let bytes = match call {
        Call::Pull(pull) => total(&pull.parts, row_bytes),
        Call::Contains(contains) => total(&contains.parts, |_| 1),
        Call::Scan(scan) => total(scan.part.as_slice(), |part| size_of::<i64>() + row_bytes(part)),
        Call::Command(Command { order: Some(Order::Fetch(fetch)), .. }) => fetch.bytes as usize,
        Call::Extra(extra) => extra.bytes as usize,
        _ => 0,
    };
    if bytes > MAX_PAYLOAD_BYTES {
        let why = format!("a reply of {bytes} bytes is over the limit of {MAX_PAYLOAD_BYTES}");
        return Err(Error::invalid(why));
    }
    Ok(bytes)
}

/// The table was dropped or replaced under the read, which starts again with the newer view.
pub(super) fn overtaken() -> Error {
    Error::new(ErrorKind::Overtaken, "a table keeps being replaced")
}

/// The slots that a request names, which must all be this server's.
pub(super) fn led(view: &View, slots: &[u8]) -> Result<SlotSet, Error> {
    Some(SlotSet::from_bytes(slots))
        .filter(|slots| slots.is_subset(&view.roles.led))
        .ok_or_else(moved)
}

impl Shard {
    pub(super) fn pull(&self, view: &View, pull: &Pull, payload: &[u8]) -> Outcome {
        self.read(view, &pull.parts, payload, row_bytes, |rows, piece| {
            let missing = piece.part.missing();
            let absent = if missing == Missing::Init { Absent::Initial } else { Absent::Zeros };
            match rows.read(
                &piece.entry.table,
                piece.ids,
                absent,
                bytemuck::cast_slice_mut(piece.data),
            ) {
                Some(id) if missing == Missing::Error => {
                    let why = format!("table {:?} has no row for id {id}", piece.part.table);
                    Err(Error::new(ErrorKind::NotFound, why))
                }
                _ => Ok(()),
            }
        })
    }

    pub(super) fn contains(&self, view: &View, contains: &Contains, payload: &[u8]) -> Outcome {
        let look = |rows: &Rows, piece: Piece<'_, &mut [u8]>| {
            rows.contains(piece.ids, piece.data);
            Ok(())
        };
        self.read(view, &contains.parts, payload, |_| 1, look)
    }

    /// Has `fill` write each piece's stretch of the reply.
    fn read(
        &self,
        view: &View,
        parts: &[Part],
        payload: &[u8],
        bytes_per_id: fn(&Part) -> usize,
        fill: impl Fn(&Rows, Piece<'_, &mut [u8]>) -> Result<(), Error> + Send + Sync,
    ) -> Outcome {
        if parts.iter().any(|part| part.state) {
            return Err(Error::invalid("only a scan reads an optimizer's state"));
        }
        let (ids, _) = arrays(parts, payload, |_| 0)?;
        let mut reply = Buffer::dirty(total(parts, bytes_per_id)).map_err(no_buffer)?;
        let mut rest = &mut reply[..];
        let shares = self.shares(view, parts, ids, |part, count| {
            rest.split_off_mut(..count * bytes_per_id(part)).expect("sized from the same parts")
        })?;
        let results = self.spread(shares, |mut share| {
            self.place(view, &mut share)?;
            let stripe = self.stripe(share.stripe);
            share.pieces.into_iter().try_for_each(|piece| {
                fill(stripe.tables.get(&piece.entry.id).ok_or_else(overtaken)?, piece)
            })
        });
        results.into_iter().collect::<Result<(), _>>()?;
        Ok((DONE, reply))
    }

    pub(super) fn scan(&self, view: &View, scan: Scan) -> Outcome {
        let part = scan.part.unwrap_or_default();
        let Entry { id, table, .. } = view.table(&part)?;
        let first = self.by_stripe(&led(view, &scan.slots)?).into_iter().next();
        let (index, slots) = first.ok_or_else(|| Error::invalid("the scan names no slot"))?;
        let stripe = self.stripe(index);
        let rows = stripe.tables.get(id).ok_or_else(overtaken)?;
        let (mut ids, next) = rows.scan(scan.position, part.count as usize);
        ids.retain(|&id| slots.contains(slot_of(id)));
        let id_bytes = size_of_val(&*ids);
        let mut reply =
            Buffer::dirty(id_bytes + ids.len() * row_bytes(&part)).map_err(no_buffer)?;
        reply[..id_bytes].copy_from_slice(bytemuck::cast_slice(&ids));
        let out = bytemuck::cast_slice_mut(&mut reply[id_bytes..]);
        if part.state {
            rows.read_state(table, &ids, out);
        } else {
            rows.read(table, &ids, Absent::Zeros, out);
        }
        Ok((Answer::Page(Page { count: ids.len() as u32, slots: slots.to_bytes(), next }), reply))
    }

    pub(super) fn measure(&self, view: &View, measure: &Measure) -> Outcome {
        let slots =
            if measure.slots.is_empty() { view.roles.owned } else { led(view, &measure.slots)? };
        let empty = |it: &Table| TableUsage {
            name: it.name.clone(),
            lost: it.lost,
            ..TableUsage::default()
        };
        let mut tables: Vec<_> = view.state.tables.iter().map(empty).collect();
        for (usage, graph) in tables
            .iter_mut()
            .zip(&view.state.tables)
            .filter_map(|(usage, it)| Some((usage, self.graph(it.id)?)))
        {
            let graph = graph.read();
            let (nodes, edges) = graph.counts(&slots);
            (usage.rows, usage.edges, usage.bytes) =
                (nodes as u64, edges as u64, graph.bytes() as u64);
        }
        let mut sessions = HashSet::new();
        for index in 0..self.stripes.len() {
            let stripe = self.stripe(index);
            sessions.extend(stripe.sessions.ids());
            for (usage, table) in tables.iter_mut().zip(&view.state.tables) {
                if let Some(rows) = stripe.tables.get(&table.id) {
                    usage.rows += rows.count_in(&slots) as u64;
                    usage.bytes += rows.bytes() as u64;
                    usage.waiting += rows.waiting_count(&slots) as u64;
                    usage.dropped += rows.losses.dropped;
                    usage.evicted += rows.losses.evicted;
                    usage.expired += rows.losses.expired;
                }
            }
        }
        Ok((
            Answer::Usage(Usage {
                tables,
                sessions: sessions.len() as u64,
                max_memory: self.allowance.total,
                steps: lock(&self.stages).waiting() as u64,
                ..Usage::default()
            }),
            Buffer::default(),
        ))
    }
}
