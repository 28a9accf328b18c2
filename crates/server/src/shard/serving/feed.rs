//! Answers a follower: which ids have changed, which there are, and what their weights are.
//!
//! The follower asks, and nothing is kept or queued for it. Servers and followers answer alike, so
//! a follower can follow another.

use std::ops::Range;
use std::sync::LazyLock;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::{Budget, Buffer};
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use shardwell_model::{Error, SLOTS, SlotSet, random_u64, slot_of};
use shardwell_store::serving::{Layout, RowFormat};
use shardwell_store::{POSITIONS, RecordBuffer, Rows, Table};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{
    Changes, FetchRows, Followed, ListChanges, ListRows, Listed, changes,
};
use shardwell_wire::serving::LISTED_ROWS;

use crate::memory::no_buffer;
use crate::shard::cold::Owner;
use crate::shard::stripes::{Stripes, moved};
use crate::shard::view::View;
use crate::transport::reply::{DONE, Outcome, copy};

/// Once a reply has so many changed ids, further stripes wait for the next call.
const MOST_CHANGES: usize = 1 << 19;

/// Tells this process from any other that has had its address.
pub(crate) static PROCESS: LazyLock<u64> = LazyLock::new(random_u64);

fn replaced() -> Error {
    Error::moved("the table was dropped or replaced")
}

/// Cuts ids into each stripe's stretch. They must ascend by slot, and lie in `slots`.
pub(crate) fn cut(
    ids: &[i64],
    stripes: usize,
    slots: &SlotSet,
) -> Result<impl Iterator<Item = (usize, Range<usize>)>, Error> {
    let mut last = 0;
    let mut descends = false;
    let mut is_held = true;
    for slot in ids.iter().map(|&id| slot_of(id)) {
        descends |= slot < last;
        is_held &= slots.contains(slot);
        last = slot;
    }
    if descends {
        return Err(Error::invalid("the ids are not in ascending order of slot"));
    }
    if !is_held {
        return Err(moved());
    }
    let start = move |stripe| ids.partition_point(|&id| slot_of(id) < stripe * SLOTS / stripes);
    let stretches = (0..stripes).map(move |stripe| (stripe, start(stripe)..start(stripe + 1)));
    Ok(stretches.filter(|(_, stretch)| !stretch.is_empty()))
}

/// One table's weights in a node's stripes, each of which has an equal range of slots.
pub(crate) trait Weights {
    fn layout(&self) -> Layout;
    fn stripes(&self) -> usize;
    /// Holds the stripe's lock for reading.
    fn with_rows<T>(&self, stripe: usize, read: impl FnOnce(&Rows) -> T) -> Result<T, Error>;

    /// Gives `read` rows among which those of `ids` are all in memory.
    fn with_rows_of<T>(
        &self,
        stripe: usize,
        _ids: &[i64],
        read: impl FnOnce(&Rows) -> T,
    ) -> Result<T, Error> {
        self.with_rows(stripe, read)
    }

    fn stripes_with(&self, slots: &SlotSet) -> Vec<usize> {
        let mut stripes: Vec<_> = slots.iter().map(|slot| slot * self.stripes() / SLOTS).collect();
        stripes.dedup();
        stripes
    }

    /// See [`Layout::fetch`].
    fn fetch(
        &self,
        ids: &[i64],
        held: &SlotSet,
        format: RowFormat,
        out: &mut [f32],
        found: &mut [u8],
    ) -> Result<(), Error> {
        let layout = self.layout();
        let width = format.words(layout.dim);
        for (stripe, at) in cut(ids, self.stripes(), held)? {
            let out = &mut out[at.start * width..at.end * width];
            let found = &mut found[at.clone()];
            let ids = &ids[at];
            self.with_rows_of(stripe, ids, |rows| layout.fetch(rows, ids, format, out, found))?;
        }
        Ok(())
    }

    /// See [`Layout::digests`].
    fn digests(&self, ids: &[i64], format: RowFormat) -> Result<Vec<u64>, Error> {
        let layout = self.layout();
        let mut digests = Vec::with_capacity(ids.len());
        for (stripe, at) in cut(ids, self.stripes(), &SlotSet::all())? {
            let ids = &ids[at];
            self.with_rows_of(stripe, ids, |rows| layout.digests(rows, ids, format, &mut digests))?;
        }
        Ok(digests)
    }

    /// Where a stretch that begins at `from` should end, so that it holds no lock for long.
    fn end_of_stretch(&self, from: u64, slots: &SlotSet) -> Result<u64, Error> {
        let mut ids = 1;
        for stripe in self.stripes_with(slots) {
            ids += self.with_rows(stripe, |rows| rows.count() + rows.waiting())?;
        }
        let most = LISTED_ROWS.min(CACHED_BLOCK_BYTES / size_of::<f32>() / self.layout().dim);
        Ok(POSITIONS.min(from + (POSITIONS * most as u64).div_ceil(ids as u64)))
    }

    /// The ids that have rows in a stretch of positions, in ascending order of slot.
    fn ids_at(&self, positions: Range<u64>, slots: &SlotSet) -> Result<Vec<i64>, Error> {
        let mut all = Vec::new();
        for stripe in self.stripes_with(slots) {
            self.with_rows(stripe, |rows| {
                let ids = rows.ids_at(positions.clone(), slots);
                let mut found = vec![1; ids.len()];
                if rows.waiting() > 0 {
                    rows.contains(&ids, &mut found);
                }
                all.extend(ids.iter().zip(found).filter(|&(_, found)| found != 0).map(|it| it.0));
            })?;
        }
        Ok(all)
    }
}

/// A node's tables, as one request sees them.
pub(crate) trait Feed {
    /// See `Changes.run`.
    fn run(&self) -> u64;
    /// The slots that it answers for.
    fn slots(&self) -> SlotSet;
    fn table(&self, table: &Followed) -> Option<impl Weights>;
    /// Of a follower: how far it is behind.
    fn lag_micros(&self) -> Option<u64>;

    fn held(&self, slots: &[u8]) -> Result<SlotSet, Error> {
        let slots = SlotSet::from_bytes(slots);
        if slots.is_subset(&self.slots()) { Ok(slots) } else { Err(moved()) }
    }

    fn list_changes(&self, call: &ListChanges) -> Outcome {
        let slots = self.held(&call.slots)?;
        let mut answer =
            Changes { run: self.run(), lag_micros: self.lag_micros(), ..Changes::default() };
        let mut ids = Vec::new();
        let mut stripes = None;
        for since in &call.tables {
            let Some(table) = since.table.as_ref().and_then(|table| self.table(table)) else {
                answer.tables.push(changes::Table { is_gone: true, ..Default::default() });
                continue;
            };
            let is_known = call.run == answer.run && since.positions.len() == table.stripes();
            let mut positions =
                if is_known { since.positions.clone() } else { vec![0; table.stripes()] };
            let mut has_gap = false;
            let before = ids.len();
            for &stripe in &*stripes.get_or_insert_with(|| table.stripes_with(&slots)) {
                if is_known && ids.len() >= MOST_CHANGES {
                    answer.has_more = true;
                    break;
                }
                let position = is_known.then_some(positions[stripe]);
                let is_whole;
                (positions[stripe], is_whole) =
                    table.with_rows(stripe, |rows| rows.changes_since(position, &mut ids))?;
                has_gap |= !is_whole;
            }
            let count = (ids.len() - before) as u32;
            answer.tables.push(changes::Table { positions, count, has_gap, is_gone: false });
        }
        Ok((Answer::Changes(answer), copy(cast_slice(&ids))?))
    }

    fn list_rows(&self, call: &ListRows) -> Outcome {
        let slots = self.held(&call.slots)?;
        let table = call.table.as_ref().and_then(|table| self.table(table)).ok_or_else(replaced)?;
        if call.from >= call.to.min(POSITIONS) {
            return Err(Error::invalid("the stretch of positions is empty"));
        }
        let to = call.to.min(table.end_of_stretch(call.from, &slots)?);
        let ids = table.ids_at(call.from..to, &slots)?;
        let digests = match call.dtype.as_str() {
            "" => Vec::new(),
            dtype => table.digests(&ids, dtype.parse().map_err(Error::invalid)?)?,
        };
        let arrays =
            Buffer::concat(&[cast_slice(&ids), cast_slice(&digests)]).map_err(no_buffer)?;
        Ok((Answer::Listed(Listed { count: ids.len() as u32, to }), arrays))
    }

    /// The reply is made in `room`, if there is any.
    fn fetch_rows(&self, call: &FetchRows, payload: &[u8], room: Option<Buffer<u8>>) -> Outcome {
        let table = call.table.as_ref().and_then(|table| self.table(table)).ok_or_else(replaced)?;
        let format: RowFormat = call.dtype.parse().map_err(Error::invalid)?;
        let width = format.words(table.layout().dim);
        let ids = bytemuck::try_cast_slice::<_, i64>(payload).ok();
        let ids = ids.filter(|_| call.words as usize == width);
        let ids = ids.ok_or_else(|| Error::invalid("the header does not describe these rows"))?;
        let row_bytes = ids.len() * width * size_of::<f32>();
        let mut reply =
            room.map_or_else(|| Buffer::dirty(row_bytes + ids.len()), Ok).map_err(no_buffer)?;
        if !ids.is_empty() {
            let (rows, found) = reply.split_at_mut(row_bytes);
            table.fetch(ids, &self.slots(), format, cast_slice_mut(rows), found)?;
        }
        Ok((DONE, reply))
    }
}

/// A server that trains.
pub(crate) struct Primary<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) view: &'a View,
}

struct Trained<'a> {
    stripes: &'a Stripes,
    id: u64,
    table: &'a Table,
    layout: Layout,
}

impl Feed for Primary<'_> {
    /// A slot that was away has had changes that this server never listed.
    fn run(&self) -> u64 {
        PROCESS.wrapping_add(self.view.tenure.number())
    }

    fn slots(&self) -> SlotSet {
        self.view.roles.led
    }

    fn table(&self, &Followed { ref name, id }: &Followed) -> Option<impl Weights> {
        self.view.state.table(name).filter(|table| table.id == id && table.lost == 0)?;
        let table = &self.view.with_id(id)?.table;
        Some(Trained { stripes: self.stripes, id, table, layout: Layout::of_server(table) })
    }

    fn lag_micros(&self) -> Option<u64> {
        None
    }
}

impl Weights for Trained<'_> {
    fn layout(&self) -> Layout {
        self.layout
    }

    fn stripes(&self) -> usize {
        self.stripes.count()
    }

    fn with_rows<T>(&self, stripe: usize, read: impl FnOnce(&Rows) -> T) -> Result<T, Error> {
        self.stripes.read(stripe).tables.get(&self.id).map(read).ok_or_else(replaced)
    }

    /// Cold rows stay so, since a follower must not take the memory of those that are being trained.
    fn with_rows_of<T>(
        &self,
        stripe: usize,
        ids: &[i64],
        read: impl FnOnce(&Rows) -> T,
    ) -> Result<T, Error> {
        let locked = self.stripes.read(stripe);
        let rows = locked.tables.get(&self.id).ok_or_else(replaced)?;
        if rows.are_hot(ids) {
            return Ok(read(rows));
        }
        let mut records = RecordBuffer::default();
        let mut misses = rows.begin_export(self.table, ids, &mut records);
        drop(locked);
        self.stripes.read_cold(Owner::table(self.id, stripe), &mut misses)?;
        records.fill(&misses);
        let mut excerpt = Rows::new(self.table, *PROCESS, &Budget::new(usize::MAX));
        excerpt.import(records.records(), 0).map_err(no_buffer)?;
        Ok(read(&excerpt))
    }
}
