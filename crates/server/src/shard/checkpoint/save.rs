//! Writes this server's rows to a checkpoint, holding each lock for one block at a time.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use rayon::prelude::*;
use shardwell_checkpoint::{FileWriter, Share, Stamp, Storage, TableWriter, record_bytes};
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet, slot_of};
use shardwell_store::{Cut, RecordBuffer, Rows, Table};
use shardwell_wire::messages::{self, SaveShare};

use super::side_pool;
use crate::shard::cold::Owner;
use crate::shard::graph::Graphs;
use crate::shard::stripes::Stripes;
use crate::shard::view::View;

/// It stays in cache between being copied, hashed and written.
const BLOCK_BYTES: usize = 256 << 10;
/// A table gets a further writer for each this much of it.
const WRITER_BYTES: usize = 64 << 20;
/// A save gets a further writer, and so a further file, for each this much of all its tables.
const LEAST_FILE_BYTES: usize = 4 << 20;
/// The ids that a writer lists at once. A larger stripe takes several passes over its index.
const MOST_LISTED: usize = 4 << 20;

/// One table in one stripe.
struct Source<'a> {
    stripes: &'a Stripes,
    metadata: &'a messages::Table,
    table: Table,
    stripe: usize,
    slots: SlotSet,
    cut: Cut,
    /// About as many rows as it has.
    count: usize,
}

pub(crate) struct Saver<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) cores: usize,
}

impl Saver<'_> {
    /// Returns what was written of each table. Graphs go first, since their writers wait for that.
    pub(crate) fn save(
        &self,
        view: &View,
        storage: &Storage,
        call: &SaveShare,
        graphs_saved: impl FnOnce(),
    ) -> Result<Vec<Share>, Error> {
        let stamp = Stamp { number: call.number, id: call.checkpoint_id };
        storage.check_shared(&stamp.folder())?;
        // The other half of the cores go on with training.
        let writers = self.cores.div_ceil(2);
        let mut files = vec![FileWriter::new(storage, stamp)];
        let mut sources = Vec::new();
        let mut shares = vec![Share::default(); call.tables.len()];
        for (metadata, share) in call.tables.iter().zip(&mut shares) {
            if metadata.is_graph() {
                *share = self.save_graph(view, storage, call, metadata, files[0].table())?;
                sources.push(Vec::new());
                continue;
            }
            let stripes =
                (0..self.stripes.count()).map(|stripe| self.source(view, call, metadata, stripe));
            sources.push(stripes.collect::<Result<Vec<_>, _>>()?);
        }
        graphs_saved();
        let mut runs = Vec::new();
        for (position, sources) in sources.iter().enumerate() {
            let whole = sources.iter().filter(|it| it.cut.is_whole());
            let bytes: usize = whole.map(|it| it.count * record_bytes(&it.table)).sum();
            storage.meter().expect(bytes as u64);
            let each = sources.len().div_ceil(bytes.div_ceil(WRITER_BYTES).clamp(1, writers));
            runs.extend(sources.chunks(each.max(1)).map(|run| (position, run)));
        }
        let all = sources.iter().flatten();
        let bytes: usize = all.map(|source| source.count * record_bytes(&source.table)).sum();
        let writers = bytes.div_ceil(LEAST_FILE_BYTES).clamp(1, writers);
        files.resize_with(writers, || FileWriter::new(storage, stamp));
        // Runs are taken in order, so each file has its tables in the order of a restore.
        let next = AtomicUsize::new(0);
        let write = |mut file: FileWriter<'_>| {
            let mut written = Vec::new();
            while let Some(&(position, run)) = runs.get(next.fetch_add(1, Relaxed)) {
                let mut writer = file.table();
                run.iter().try_for_each(|source| source.write(storage, &mut writer))?;
                written.push((position, writer.finish()?));
            }
            file.finish().map(|()| written)
        };
        let call_off = |_: &Error| next.store(runs.len(), Relaxed);
        let written: Result<Vec<_>, Error> = side_pool(writers)?.install(|| {
            let files = files.into_par_iter().with_max_len(1);
            files.map(|file| write(file).inspect_err(call_off)).collect()
        });
        for (position, share) in written?.into_iter().flatten() {
            shares[position].merge(share);
        }
        Ok(shares)
    }

    fn save_graph(
        &self,
        view: &View,
        storage: &Storage,
        call: &SaveShare,
        metadata: &messages::Table,
        mut writer: TableWriter<'_, '_>,
    ) -> Result<Share, Error> {
        let graph = self.graphs.get(metadata.id).ok_or_else(|| dropped(metadata))?;
        let changes = graph.write().begin_epoch(call.checkpoint_id, call.parent_id);
        let owned = &view.roles.owned;
        let slots = changes.whole.intersection(owned);
        storage.meter().expect(
            (graph.read().bytes() * 3 / 2 * slots.iter().count() / owned.iter().count().max(1))
                as u64,
        );
        for slot in changes.noted.intersection(owned).union(&slots).iter() {
            let export = if slots.contains(slot) {
                graph.read().export(slot)
            } else {
                graph.read().export_changes(slot, changes.epoch)
            };
            let edits = self.stripes.finish_export(metadata.id, export)?;
            edits.iter().try_for_each(|(edit, payload)| writer.edit(slot, edit, payload))?;
        }
        let (nodes, edges) = graph.read().counts(&view.roles.owned);
        writer.share.count = (nodes + edges) as u64;
        writer.share.whole = slots;
        writer.share.whole_waiting = slots;
        writer.finish()
    }

    fn source<'a>(
        &'a self,
        view: &View,
        call: &SaveShare,
        metadata: &'a messages::Table,
        stripe: usize,
    ) -> Result<Source<'a>, Error> {
        let table = Table::new(&metadata.name, &metadata.settings.unwrap_or_default())
            .map_err(Error::invalid)?;
        let mut locked = self.stripes.write(stripe);
        let rows = locked.tables.get_mut(&metadata.id).ok_or_else(|| dropped(metadata))?;
        let cut = rows.begin_epoch(call.checkpoint_id, call.parent_id);
        let count = rows.count_in(&view.roles.owned);
        Ok(Source {
            stripes: self.stripes,
            metadata,
            table,
            stripe,
            slots: self.stripes.within(stripe, &view.roles.owned),
            cut,
            count,
        })
    }
}

fn dropped(table: &messages::Table) -> Error {
    Error::new(ErrorKind::NotFound, format!("table {:?} was dropped during the save", table.name))
}

impl Source<'_> {
    fn with_rows<T>(&self, read: impl FnOnce(&Rows) -> T) -> Result<T, Error> {
        self.stripes
            .read(self.stripe)
            .tables
            .get(&self.metadata.id)
            .map(read)
            .ok_or_else(|| dropped(self.metadata))
    }

    fn write(&self, storage: &Storage, writer: &mut TableWriter<'_, '_>) -> Result<(), Error> {
        writer.share.count += self.count as u64;
        let slots: Vec<_> = self.slots.iter().collect();
        // Counts go before rows and removals after them, so that an id which is admitted or
        // removed meanwhile is in the checkpoint in one of the states that it has had.
        for &slot in &slots {
            let (counts, whole) = self.with_rows(|rows| rows.export_waiting(&self.cut, slot))?;
            writer.waiting(slot, &counts)?;
            if whole {
                writer.share.whole_waiting.insert(slot);
            }
        }
        let row_bytes = record_bytes(&self.table);
        let mut buffer = RecordBuffer::default();
        let passes = self.count.div_ceil(MOST_LISTED).max(1);
        for slots in slots.chunks(slots.len().div_ceil(passes).max(1)) {
            let listed = self.list(storage, slots)?;
            if !self.cut.is_whole() {
                storage
                    .meter()
                    .expect((listed.iter().map(Vec::len).sum::<usize>() * row_bytes) as u64);
            }
            for (slot, ids) in listed.into_iter().enumerate() {
                for ids in ids.chunks(BLOCK_BYTES.div_ceil(row_bytes)) {
                    buffer.clear();
                    let export = |rows: &Rows| rows.begin_export(&self.table, ids, &mut buffer);
                    let mut misses = self.with_rows(export)?;
                    self.stripes
                        .read_cold(Owner::table(self.metadata.id, self.stripe), &mut misses)?;
                    buffer.fill(&misses);
                    writer.rows(slot, buffer.records())?;
                }
            }
        }
        if self.cut.is_whole() {
            writer.share.whole = writer.share.whole.union(&self.slots);
            return Ok(());
        }
        let removed = self.with_rows(|rows| rows.removals(&self.cut).map(<[i64]>::to_vec))?;
        let mut removed = removed
            .map_err(|_| Error::new(ErrorKind::Overtaken, "too much changed during the save"))?;
        removed.sort_unstable_by_key(|&id| (slot_of(id), id));
        removed.dedup();
        let by_slot = removed.chunk_by(|&left, &right| slot_of(left) == slot_of(right));
        by_slot
            .filter(|ids| self.slots.contains(slot_of(ids[0])))
            .try_for_each(|ids| writer.removed(slot_of(ids[0]), ids))
    }

    /// For every slot, the ids to save if it is among `slots`.
    fn list(&self, storage: &Storage, slots: &[usize]) -> Result<Vec<Vec<i64>>, Error> {
        let mut listed = vec![Vec::new(); SLOTS];
        let wanted = SlotSet::from_iter(slots.iter().copied());
        if self.cut.is_whole() {
            let each = self.count / self.slots.iter().count();
            slots.iter().for_each(|&slot| listed[slot].reserve(each + each / 8));
        }
        let mut next = Some(0);
        while let Some(from) = next {
            let name = |id| {
                if wanted.contains(slot_of(id)) {
                    listed[slot_of(id)].push(id);
                }
            };
            next = self.with_rows(|rows| rows.list(&self.cut, from, name))?;
            storage.meter().advance(0)?;
        }
        Ok(listed)
    }
}
