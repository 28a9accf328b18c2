//! Where the cold rows are, as the log holds that in place of their words.

use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice};
use shardwell_cold::ColdFile;
use shardwell_memory::OutOfMemory;
use shardwell_model::{SlotSet, slot_of};

use super::Rows;
use crate::table::Tally;
use crate::table::index::tops_of;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Place {
    id: i64,
    extent: u32,
    record: u32,
}

/// The layout of arrays with an item for each row: its id, the number of its extent and its position
/// there; then the rows' times, and then their scores.
#[derive(Clone, Copy, Debug)]
pub struct Places {
    pub count: usize,
    pub timed: bool,
    pub scored: bool,
}

impl Places {
    pub fn bytes(&self) -> usize {
        self.sizes().into_iter().fold(0, usize::saturating_add)
    }

    fn sizes(&self) -> [usize; 3] {
        [size_of::<Place>(), 8 * usize::from(self.timed), 8 * usize::from(self.scored)]
            .map(|it| it.saturating_mul(self.count))
    }
}

/// Why the log's places could not be taken up.
#[derive(Debug)]
pub enum Misplaced {
    /// The file does not reach to this extent.
    Beyond(u32),
    OutOfMemory,
}

impl From<OutOfMemory> for Misplaced {
    fn from(_: OutOfMemory) -> Self {
        Self::OutOfMemory
    }
}

impl Rows {
    /// The layout of all the cold rows' places.
    pub fn places(&self) -> Places {
        let timed = self.columns.recency.is_some();
        Places { count: self.cold_count(), timed, scored: self.columns.scores.is_some() }
    }

    /// The places of the cold rows in a stretch of positions and in `slots`, which are for the log.
    pub fn pack_places(&self, positions: Range<u64>, slots: &SlotSet) -> (Places, Vec<u8>) {
        let all = self.cold.index.between(tops_of(positions));
        self.pack_rows(all.filter(|&(id, _)| slots.contains(slot_of(id))))
    }

    /// The same for the cold rows among some ids.
    pub fn pack_places_of(&self, ids: &[i64]) -> (Places, Vec<u8>) {
        self.pack_rows(ids.iter().filter_map(|&id| Some((id, self.cold.index.find(id)?))))
    }

    fn pack_rows(&self, rows: impl Iterator<Item = (i64, u32)>) -> (Places, Vec<u8>) {
        let mut places = Vec::new();
        let mut micros = Vec::new();
        let mut scores = Vec::new();
        for (id, row) in rows {
            let (extent, record) = self.cold.place(row);
            extent.note_logged();
            places.push(Place { id, extent: extent.number(), record: record as u32 });
            micros.extend(self.columns.micros(row));
            scores.extend(self.columns.score(row));
        }
        let arrays: [&[u8]; 3] = [cast_slice(&places), cast_slice(&micros), cast_slice(&scores)];
        (Places { count: places.len(), ..self.places() }, arrays.concat())
    }

    /// Makes those records the rows of their ids in `slots`. `now` is the table's clock.
    pub fn unpack_places(
        &mut self,
        file: &ColdFile,
        layout: Places,
        mut bytes: &[u8],
        slots: &SlotSet,
        now: u64,
    ) -> Result<(), Misplaced> {
        let [places, micros, scores] =
            layout.sizes().map(|size| bytes.split_off(..size).expect("the size was checked"));
        let places: &[Place] = cast_slice(places);
        let micros: &[u64] = cast_slice(micros);
        let scores: &[Tally] = cast_slice(scores);
        let hot = self.index.len();
        for (at, place) in
            places.iter().enumerate().filter(|(_, it)| slots.contains(slot_of(it.id)))
        {
            let record = place.record as usize;
            let extent =
                file.claim(place.extent).filter(|_| record < self.cold.layout.extent_rows());
            let extent = extent.ok_or(Misplaced::Beyond(place.extent))?;
            extent.extend_to((record + 1) * self.cold.layout.record_bytes());
            let row = self.hold(&extent, record)?;
            self.remove_one(place.id);
            self.cold.index.set(place.id, row);
            self.note_new(place.id, row, now);
            let then = micros.get(at).map_or(now, |&then| then.min(now));
            self.columns.restore(row, Some(then), scores.get(at).copied());
        }
        self.pack(hot - self.index.len());
        Ok(())
    }
}
