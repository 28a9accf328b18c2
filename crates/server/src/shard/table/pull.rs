//! A pull: all the rows that it names, or only those that have changed since an earlier one.

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_cold::Misses;
use shardwell_memory::{Buffer, largest_magnitude};
use shardwell_model::{Error, ErrorKind};
use shardwell_store::{Absent, tick};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Cursor, Missing, Part, Precision, Pull, Pulled};

use super::Tables;
use super::batch::arrays;
use crate::memory::no_buffer;
use crate::shard::view::View;
use crate::transport::reply::{DONE, Outcome};

/// What is left of a pull once the rows that have not changed are left out.
struct Changes {
    parts: Vec<Part>,
    ids: Buffer<i64>,
    /// For each id of the pull, 1 if it is among those.
    flags: Buffer<u8>,
}

impl Tables<'_> {
    /// The reply is made in `room`, if there is any. That has the size of the largest reply.
    pub(crate) fn pull(
        &self,
        view: &View,
        pull: &Pull,
        payload: &[u8],
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        let precision = Precision::try_from(pull.precision)
            .map_err(|_| Error::invalid("the pull's precision is of no known kind"))?;
        let (ids, _) = arrays(&pull.parts, payload, |_| 0)?;
        let node_id = self.replication.node_id;
        let now = Cursor { node_id, state_version: view.state.version, tick: tick() };
        let changes = pull.since.map(|since| {
            // Under another state a name may mean other rows, and a slot may have been away.
            let is_comparable = Cursor { tick: now.tick, ..since } == now;
            self.changes(view, &pull.parts, ids, if is_comparable { since.tick } else { 0 })
        });
        let changes = changes.transpose()?;
        let (parts, ids, flags) = match &changes {
            Some(Changes { parts, ids, flags }) => (parts, &ids[..], &flags[..]),
            None => (&pull.parts, ids, &[][..]),
        };
        let row_bytes = Part::total(parts, Part::row_bytes);
        let mut reply =
            room.map_or_else(|| Buffer::dirty(row_bytes + flags.len()), Ok).map_err(no_buffer)?;
        self.read_rows(view, parts, ids, &mut reply, pull.watches && changes.is_none())?;
        let precision = narrow(precision, cast_slice_mut(&mut reply[..row_bytes]));
        let flags_start = row_bytes / size_of::<f32>() * precision.bytes();
        reply.truncate(flags_start + flags.len());
        reply[flags_start..].copy_from_slice(flags);
        let pulled = Answer::Pulled(Pulled {
            cursor: Some(now),
            precision: precision.into(),
            checkpoint_id: 0,
        });
        let is_plain = !pull.watches && changes.is_none() && pull.precision() == Precision::Float32;
        Ok((if is_plain { DONE } else { pulled }, reply))
    }

    fn read_rows(
        &self,
        view: &View,
        parts: &[Part],
        ids: &[i64],
        reply: &mut [u8],
        watches: bool,
    ) -> Result<(), Error> {
        self.read(view, parts, ids, reply, Part::row_bytes, |rows, piece| {
            if watches {
                rows.watch(piece.ids.len());
            }
            let missing = piece.part.missing();
            let absent = if missing == Missing::Init { Absent::Initial } else { Absent::Zeros };
            match rows.begin_read(&piece.entry.table, piece.ids, absent, cast_slice_mut(piece.data))
            {
                (_, Some(id)) if missing == Missing::Error => {
                    let why = format!("table {:?} has no row for id {id}", piece.part.table);
                    Err(Error::new(ErrorKind::NotFound, why))
                }
                (misses, _) => Ok(misses),
            }
        })
    }

    fn changes(
        &self,
        view: &View,
        parts: &[Part],
        ids: &[i64],
        since: u64,
    ) -> Result<Changes, Error> {
        let mut flags = Buffer::dirty(ids.len()).map_err(no_buffer)?;
        self.read(
            view,
            parts,
            ids,
            &mut flags,
            |_| 1,
            |rows, piece| {
                rows.changed(piece.ids, since, piece.data);
                Ok(Misses::default())
            },
        )?;
        let mut changed = Buffer::<i64>::dirty(ids.len()).map_err(no_buffer)?;
        let room = &mut changed[..];
        let mut flagged = ids.iter().zip(&*flags);
        let mut count = 0;
        let mut parts = parts.to_vec();
        for part in &mut parts {
            let before = count;
            for (&id, &flag) in flagged.by_ref().take(part.count as usize) {
                room[count] = id;
                count += usize::from(flag);
            }
            part.count = (count - before) as u32;
        }
        changed.truncate(count);
        Ok(Changes { parts, ids: changed, flags })
    }
}

/// Packs the rows at their own start, unless some number is too large. Gives how they now are.
pub(crate) fn narrow(precision: Precision, rows: &mut [f32]) -> Precision {
    const BLOCK: usize = 1024;
    if precision == Precision::Float32 {
        return precision;
    }
    if largest_magnitude(rows) > precision.largest() {
        // A row must read the same whichever others share its request.
        precision.round(rows);
        return Precision::Float32;
    }
    let mut bits = [0; BLOCK];
    for start in (0..rows.len()).step_by(BLOCK) {
        let count = BLOCK.min(rows.len() - start);
        precision.narrow(&rows[start..][..count], 0, &mut bits[..count]);
        cast_slice_mut(rows)[start..][..count]
            .copy_from_slice(cast_slice::<_, u16>(&bits[..count]));
    }
    precision
}
