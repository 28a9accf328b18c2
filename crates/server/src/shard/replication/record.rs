//! What the log holds: changes, with images of the rows that they have touched.

use std::ops::Range;
use std::sync::Arc;

use shardwell_memory::{Buffer, OutOfMemory};
use shardwell_model::{SlotSet, slot_of};
use shardwell_store::{Places, RowImages, stretch_of};
use shardwell_wire::messages::Change;
use shardwell_wire::messages::change::{self, Event};

use crate::shard::stripes::Stripe;
use crate::shard::view::HeldTable;

/// A change and its arrays, which may be a stretch of a larger buffer.
#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) change: Arc<Change>,
    pub(crate) payload: Arc<Buffer<u8>>,
    pub(crate) range: Range<usize>,
}

pub(crate) type Recorded = Result<Record, OutOfMemory>;

impl Record {
    pub(crate) fn arrays(&self) -> &[u8] {
        &self.payload[self.range.clone()]
    }

    fn new(change: Change, payload: Buffer<u8>) -> Self {
        Self { change: Arc::new(change), range: 0..payload.len(), payload: Arc::new(payload) }
    }

    pub(crate) fn of(change: Change, arrays: &[&[u8]]) -> Recorded {
        Ok(Self::new(change, Buffer::concat(arrays)?))
    }

    pub(crate) fn of_job_snapshot(stripe: &Stripe) -> Recorded {
        let (header, bytes) = &stripe.job_snapshot;
        Self::of(event(Event::JobSnapshot(*header)), &[bytes])
    }
}

pub(crate) fn event(event: Event) -> Change {
    Change { event: Some(event), ..Change::default() }
}

/// The change that says where some cold rows are.
pub(crate) fn of_places(
    table_id: u64,
    Places { count, timed, scored }: Places,
    width: usize,
) -> Change {
    let places = change::Rows { table_id, count: count as u32, width: width as u32, timed, scored };
    Change { places: Some(places), ..Change::default() }
}

/// Some ids of one table, in ascending order of slot.
pub(crate) struct Touched<'a> {
    pub(crate) entry: &'a HeldTable,
    pub(crate) ids: &'a [i64],
    pub(crate) removed: bool,
}

impl Touched<'_> {
    pub(crate) fn bytes(all: &[Self]) -> usize {
        all.iter().map(|it| it.images(it.ids.len()).bytes()).sum()
    }

    fn images(&self, count: usize) -> RowImages {
        if self.removed {
            RowImages::of_removed(count)
        } else {
            RowImages::new(&self.entry.table, count)
        }
    }
}

impl Stripe {
    /// The change, with images of the touched rows in `slots` as they are now.
    pub(crate) fn record(
        &self,
        mut change: Change,
        all: &[Touched<'_>],
        slots: &SlotSet,
    ) -> Recorded {
        let mut parts = Vec::new();
        // The mark then refers to the tables by position, so none may be left out.
        let keeps_places = change.mark.as_ref().is_some_and(|mark| !mark.parts.is_empty());
        for touched in all {
            let ids = touched.ids[stretch_of(touched.ids, slots)].iter().copied();
            let ids: Vec<_> = ids.filter(|&id| slots.contains(slot_of(id))).collect();
            if let Some(rows) = self.tables.get(&touched.entry.id)
                && (keeps_places || !ids.is_empty())
            {
                parts.push((touched.entry.id, rows, touched.images(ids.len()), ids));
            }
        }
        let mut payload = Buffer::dirty(parts.iter().map(|it| it.2.bytes()).sum())?;
        let mut rest = &mut payload[..];
        for (table_id, rows, images @ RowImages { count, width, timed, scored }, ids) in parts {
            rows.pack_images(
                images,
                &ids,
                rest.split_off_mut(..images.bytes()).expect("sized above"),
            );
            change.rows.push(change::Rows {
                table_id,
                count: count as u32,
                width: width as u32,
                timed,
                scored,
            });
        }
        Ok(Record::new(change, payload))
    }
}
