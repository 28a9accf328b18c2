//! A push as the log on disk holds it: by its gradients, which are smaller than the rows that they
//! change. The kernels give the same bits on any processor, so a replay arrives at the same rows.

use bytemuck::cast_slice;
use shardwell_model::{Error, SlotSet, wall_micros};
use shardwell_store::Batch;
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Change, Part, Write};
use shardwell_wire::transport::frame;

use super::batch::{batches, pick};
use super::write::WritePiece;
use crate::shard::replication::record::{Record, Recorded};
use crate::shard::stripes::Stripe;
use crate::shard::view::View;

/// Whether a write does nothing to a row but what follows from that row and its gradient.
pub(super) fn suits(write: &Write, pieces: &[WritePiece<'_>]) -> bool {
    let is_plain = |piece: &WritePiece<'_>| {
        let table = &piece.entry.table;
        let settings = &table.settings;
        !(table.is_timed() || settings.track_scores || settings.drop_when_full)
            && settings.admit_after <= 1
    };
    write.action() == Action::Push && pieces.iter().all(is_plain)
}

pub(super) fn record(change: Change, pieces: &[WritePiece<'_>]) -> Recorded {
    let part = |piece: &WritePiece<'_>| Part {
        table_id: piece.entry.id,
        dim: piece.part.dim,
        count: piece.ids.len() as u32,
        lr: piece.part.lr,
        // The table's own may have changed by the time of a replay.
        tuned: piece.part.tuned.or(Some(piece.entry.table.settings)),
        ..Part::default()
    };
    let write = Write { parts: pieces.iter().map(part).collect(), ..Write::default() };
    let mut arrays: Vec<&[u8]> = pieces.iter().map(|piece| cast_slice(piece.ids)).collect();
    arrays.push(frame::padding(arrays.iter().map(|ids| ids.len()).sum()));
    arrays.extend(pieces.iter().map(|piece| cast_slice::<_, u8>(piece.data.values)));
    Record::of(Change { event: Some(Event::Write(write)), ..change }, &arrays)
}

/// Each table's gradients, if the record is one of these.
pub(crate) fn pushes(record: &Record) -> Result<Vec<(&Part, Batch<'_>)>, Error> {
    match &record.change.event {
        Some(Event::Write(write)) if write.txn.is_none() && write.action() == Action::Push => {
            Ok(write.parts.iter().zip(batches(&write.parts, record.arrays())?).collect())
        }
        _ => Ok(Vec::new()),
    }
}

/// Does nothing unless the record is one of these.
pub(crate) fn replay(
    view: &View,
    stripe: &mut Stripe,
    record: &Record,
    slots: &SlotSet,
    is_whole: bool,
) -> Result<(), Error> {
    for (part, batch) in pushes(record)? {
        let table = view.with_id(part.table_id).zip(stripe.tables.get_mut(&part.table_id));
        let Some((entry, rows)) = table else { continue };
        let tuned = entry.tuned(part)?;
        let batch = Batch { micros: entry.clock(wall_micros()), ..batch };
        for run in if is_whole { vec![batch] } else { pick(batch, slots) } {
            if !rows.write(&tuned, shardwell_store::Change::Push(part.lr), run).is_empty() {
                return Err(Error::unavailable("the system has no memory for its rows"));
            }
        }
    }
    Ok(())
}
