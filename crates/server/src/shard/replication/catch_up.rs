//! Brings a learner's old rows up to date. The two compare digests, and only what differs is sent.
//!
//! A row that changes meanwhile reaches the learner through the log, as it would a backup. So it
//! does not matter that the two digests of a row are taken at different moments.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::RwLockReadGuard;

use bytemuck::{cast_slice, try_cast_slice};
use shardwell_control::replication::SlotCopy;
use shardwell_memory::Buffer;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::{POSITIONS, fill_digests};
use shardwell_wire::messages::Compare;

use super::copy::Copier;
use crate::memory::no_buffer;
use crate::shard::stripes::Stripe;
use crate::shard::view::View;
use crate::transport::reply::{DONE, Outcome, bare};

/// About this much of a table is compared under one hold of a lock.
const COMPARED_BYTES: u64 = 2 << 20;
/// The learner may have far more rows than the primary, and its answer must fit a frame.
const MOST_DIGESTS: usize = 1 << 20;

/// Each with its id.
pub(crate) type Digests = Vec<[u64; 2]>;

fn sum(digests: &Digests) -> u64 {
    digests.iter().fold(0, |sum, [_, digest]| sum.wrapping_add(*digest))
}

impl Copier<'_> {
    /// It reads cold rows once it has let go of the lock. A damaged one differs from its copy, and so
    /// is mended.
    fn digests(
        &self,
        stripe: RwLockReadGuard<'_, Stripe>,
        view: &View,
        id: u64,
        at: Range<u64>,
        slots: &SlotSet,
    ) -> Digests {
        let Some((held, rows)) = view.with_id(id).zip(stripe.tables.get(&id)) else {
            return Digests::new();
        };
        let (mut digests, mut misses) = rows.begin_digests(&held.table, at, slots);
        drop(stripe);
        self.stripes.cold.iter().for_each(|cold| drop(cold.file.read(&mut [&mut misses])));
        fill_digests(&misses, &mut digests);
        digests
    }

    /// The primary's question about the stretch that begins at `from`, and its own digests.
    pub(crate) fn question(
        &self,
        copy: SlotCopy,
        view: &View,
        table_id: u64,
        from: u64,
        most_positions: u64,
    ) -> Result<(Compare, Digests), Error> {
        let stripe = self.lock(copy)?;
        let table = view.with_id(table_id).zip(stripe.tables.get(&table_id));
        let bytes = table.map_or(0, |(held, rows)| held.image_bytes(rows.count() + rows.waiting()));
        let length = (POSITIONS / (bytes / COMPARED_BYTES + 1)).clamp(1, most_positions);
        let to = POSITIONS.min(from + length);
        let own = self.digests(stripe, view, table_id, from..to, &copy.slots);
        Ok((Compare { table_id, slots: copy.slots.to_bytes(), from, to, digest: sum(&own) }, own))
    }

    /// The learner's answer.
    pub(crate) fn compare(&self, view: &View, compare: &Compare) -> Outcome {
        let &Compare { table_id, from, to, digest, .. } = compare;
        if from > to || to > POSITIONS {
            return Err(Error::invalid("the stretch to compare is not in the table"));
        }
        let mut own = Digests::new();
        for (index, slots) in self.stripes.split(&SlotSet::from_bytes(&compare.slots)) {
            own.extend(self.digests(self.stripes.read(index), view, table_id, from..to, &slots));
        }
        if sum(&own) == digest {
            return bare(DONE);
        }
        if own.len() > MOST_DIGESTS {
            return Err(Error::new(
                shardwell_model::ErrorKind::Overtaken,
                "it has too many rows there",
            ));
        }
        Ok((DONE, Buffer::concat(&[&[0; 16], cast_slice(&own)]).map_err(no_buffer)?))
    }

    /// Sends the rows that the learner's `answer` shows to differ. Returns their number.
    pub(crate) fn mend(
        &self,
        copy: SlotCopy,
        view: &View,
        table_id: u64,
        own: Digests,
        answer: &[u8],
    ) -> Result<usize, Error> {
        let theirs: &[[u64; 2]] =
            try_cast_slice(answer).map_err(|_| Error::invalid("the digests are malformed"))?;
        let Some(([0, 0], theirs)) = theirs.split_first() else { return Ok(0) };
        let mut unmatched: HashMap<_, _> =
            theirs.iter().map(|&[id, digest]| (id, digest)).collect();
        let differs = |&[id, digest]: &[u64; 2]| unmatched.remove(&id) != Some(digest);
        let mut ids = Vec::from_iter(own.into_iter().filter(differs).map(|[id, _]| id as i64));
        ids.extend(unmatched.into_keys().map(|id| id as i64));
        ids.retain(|&id| copy.slots.contains(slot_of(id)));
        let count = ids.len();
        if let Some(entry) = view.with_id(table_id) {
            self.send_images(copy, entry, ids)?;
        }
        Ok(count)
    }
}
