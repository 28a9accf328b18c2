//! A follower's answers to requests.

use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use shardwell_model::{Error, ErrorKind, SlotSet, slot_of};
use shardwell_store::serving::RowFormat;
use shardwell_wire::class::Class;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{
    Contains, Followed, Measure, Missing, Page, Part, Precision, Pull, Pulled, Scan, Search,
    TableUsage, Usage,
};

use super::catalog::{Catalog, Served};
use super::follower::Follower;
use super::read_only;
use crate::memory::no_buffer;
use crate::shard::serving::feed::{Feed, PROCESS, Weights, cut};
use crate::shard::serving::search::take_turn;
use crate::shard::{arrays, narrow};
use crate::sync::blocking;
use crate::transport::reply::{DONE, Outcome, bare};

/// A larger request would keep other connections waiting for its thread.
const INLINE_BYTES: usize = 2 * CACHED_BLOCK_BYTES;

impl Follower {
    /// A reply may be made in `room`.
    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        self.lifecycle.check()?;
        if !matches!(call, Call::Search(_))
            && Class::of(&call, payload.len()).reply_bytes <= INLINE_BYTES
        {
            return self.answer_now(call, &payload, room);
        }
        let follower = self.clone();
        blocking(move || follower.answer_now(call, &payload, room)).await
    }

    fn answer_now(&self, call: Call, payload: &[u8], room: Option<Buffer<u8>>) -> Outcome {
        let reader = || self.ready_catalog().map(|catalog| Reader { follower: self, catalog });
        let refuse = |what: String| {
            let source = &self.config.upstream;
            Error::invalid(format!("{what} is refused: this is a read-only follower of {source}"))
        };
        match call {
            Call::Pull(pull) => reader()?.pull(&pull, payload, room),
            Call::Contains(contains) => reader()?.contains(&contains, payload),
            Call::Scan(scan) => reader()?.scan(&scan),
            Call::Search(search) => reader()?.search(&search, payload),
            Call::ListChanges(list) => reader()?.list_changes(&list),
            Call::ListRows(list) => reader()?.list_rows(&list),
            Call::FetchRows(fetch) => {
                let reader = reader()?;
                let served =
                    fetch.table.as_ref().and_then(|it| reader.catalog.tables.get(&it.name));
                served.map_or(Ok(()), |served| served.copy.check_whole())?;
                reader.fetch_rows(&fetch, payload, room)
            }
            Call::Measure(measure) => self.measure(&measure),
            Call::Open(open) if open.schema.is_some() => {
                Err(Error::invalid(format!("a follower has no graphs, and so no {:?}", open.name)))
            }
            Call::Open(open) => {
                let catalog = self.ready_catalog()?;
                let table = catalog.tables.get(&open.name).map(|served| &*served.description);
                bare(read_only::open(table, &open, refuse)?)
            }
            call => bare(read_only::answer_other(&call).map_err(refuse)?),
        }
    }

    fn measure(&self, measure: &Measure) -> Outcome {
        let is_whole = measure.slots.is_empty();
        let (catalog, slots) = if is_whole {
            (self.catalog(), self.share)
        } else {
            let reader = Reader { follower: self, catalog: self.ready_catalog()? };
            let slots = reader.held(&measure.slots)?;
            (Some(reader.catalog), slots)
        };
        let usage_of = |(name, served): (&String, &Arc<Served>)| {
            let (rows, bytes) = served.copy.size(&slots);
            TableUsage { name: name.clone(), rows, bytes, ..TableUsage::default() }
        };
        let mut usage = Usage {
            tables: catalog.iter().flat_map(|catalog| &catalog.tables).map(usage_of).collect(),
            max_memory: self.budgets.allowance.total,
            ..Usage::default()
        };
        if is_whole {
            usage.following = Some(self.following(catalog.as_deref()));
            self.counters.add_to(&mut usage);
        }
        bare(Answer::Usage(usage))
    }
}

/// One request's view of a follower that is ready.
struct Reader<'a> {
    follower: &'a Follower,
    catalog: Arc<Catalog>,
}

impl Reader<'_> {
    fn pull(&self, pull: &Pull, payload: &[u8], room: Option<Buffer<u8>>) -> Outcome {
        let precision = Precision::try_from(pull.precision)
            .map_err(|_| Error::invalid("the pull's precision is of no known kind"))?;
        let (mut ids, _) = arrays(&pull.parts, payload, |_| 0)?;
        // A follower gives no cursor, so to a caller who has one every row has changed.
        let flags = if pull.since.is_some() { ids.len() } else { 0 };
        let row_bytes = Part::total(&pull.parts, Part::row_bytes);
        let mut reply =
            room.map_or_else(|| Buffer::dirty(row_bytes + flags), Ok).map_err(no_buffer)?;
        let mut out: &mut [f32] = cast_slice_mut(&mut reply[..row_bytes]);
        for part in &pull.parts {
            let count = part.count as usize;
            let ids = ids.split_off(..count).expect("`arrays` counted them");
            let out = out.split_off_mut(..count * part.dim as usize).expect("sized from the parts");
            self.read(part, ids, out)?;
        }
        let precision = narrow(precision, cast_slice_mut(&mut reply[..row_bytes]));
        let flags_start = row_bytes / size_of::<f32>() * precision.bytes();
        reply.truncate(flags_start + flags);
        reply[flags_start..].fill(1);
        let checkpoint_id = self.catalog.checkpoint.map_or(0, |stamp| stamp.id);
        let pulled = Pulled { cursor: None, precision: precision.into(), checkpoint_id };
        Ok((Answer::Pulled(pulled), reply))
    }

    fn read(&self, part: &Part, ids: &[i64], out: &mut [f32]) -> Result<(), Error> {
        let served = self.catalog.table(part)?;
        let mut found = vec![0; ids.len()];
        served.copy.fetch(ids, &self.slots(), RowFormat::Float32, out, &mut found)?;
        match (found.iter().position(|&found| found == 0), part.missing()) {
            (None, _) | (_, Missing::Zeros) => {}
            (Some(_), Missing::Init) => served.initialize(ids, &found, out),
            (Some(at), Missing::Error) => {
                let why = format!("table {:?} has no row for id {}", part.table, ids[at]);
                return Err(Error::new(ErrorKind::NotFound, why));
            }
        }
        Ok(())
    }

    fn contains(&self, contains: &Contains, payload: &[u8]) -> Outcome {
        let (mut ids, _) = arrays(&contains.parts, payload, |_| 0)?;
        let mut reply = Buffer::dirty(ids.len()).map_err(no_buffer)?;
        let mut out = &mut reply[..];
        for part in &contains.parts {
            let copy = &self.catalog.table(part)?.copy;
            let ids = ids.split_off(..part.count as usize).expect("`arrays` counted them");
            let out = out.split_off_mut(..ids.len()).expect("sized from the ids");
            for (stripe, at) in cut(ids, copy.stripes(), &self.slots())? {
                copy.with_rows(stripe, |rows| rows.contains(&ids[at.clone()], &mut out[at]))?;
            }
        }
        Ok((DONE, reply))
    }

    fn search(&self, search: &Search, payload: &[u8]) -> Outcome {
        let copy = &self.catalog.table(&search.part.clone().unwrap_or_default())?.copy;
        let split = |slots: &[u8]| Ok(copy.split(&self.held(slots)?));
        // In a pool, the stripes are searched side by side.
        rayon::scope(|_| {
            take_turn(search, payload, split, |stripe, _, walk, top| {
                let (ids, words) =
                    copy.with_rows(stripe, |rows| copy.layout.next_block(rows, walk))?;
                copy.layout.decode(ids, words, |ids, weights| top.feed(ids, weights));
                Ok(())
            })
        })
    }

    fn scan(&self, scan: &Scan) -> Outcome {
        let part = scan.part.clone().unwrap_or_default();
        let copy = &self.catalog.table(&part)?.copy;
        let first = copy.split(&self.held(&scan.slots)?).into_iter().next();
        let (stripe, slots) = first.ok_or_else(|| Error::invalid("the scan names no slot"))?;
        copy.with_rows(stripe, |rows| {
            let (mut ids, next) = rows.scan(scan.position, part.count as usize);
            ids.retain(|&id| slots.contains(slot_of(id)));
            let id_bytes = size_of_val(&*ids);
            let mut reply =
                Buffer::dirty(id_bytes + ids.len() * part.row_bytes()).map_err(no_buffer)?;
            reply[..id_bytes].copy_from_slice(cast_slice(&ids));
            copy.layout.read(
                rows,
                &ids,
                RowFormat::Float32,
                cast_slice_mut(&mut reply[id_bytes..]),
            );
            Ok((
                Answer::Page(Page { count: ids.len() as u32, slots: slots.to_bytes(), next }),
                reply,
            ))
        })?
    }
}

impl Feed for Reader<'_> {
    fn run(&self) -> u64 {
        *PROCESS
    }

    fn slots(&self) -> SlotSet {
        self.follower.share
    }

    fn table(&self, Followed { name, id }: &Followed) -> Option<impl Weights> {
        let served = self.catalog.named(name).ok();
        served.map(|served| served.copy.clone()).filter(|copy| copy.id == *id)
    }

    fn lag_micros(&self) -> Option<u64> {
        self.follower.lag(&self.catalog).map(|lag| lag.as_micros() as u64)
    }
}
