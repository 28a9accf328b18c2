//! Fills staged tables with this server's slots of a checkpoint, or of live tables.

use rayon::prelude::*;
use shardwell_checkpoint::{Chain, Location, Meter, Sink, Storage};
use shardwell_memory::OutOfMemory;
use shardwell_model::{Error, ErrorKind, SlotSet, slot_of, wall_micros};
use shardwell_store::{RecordBuffer, Records, Rows, SlotEdit, Table, refit};
use shardwell_wire::messages::{self, Edit, Filling};

use super::side_pool;
use crate::memory::Budgets;
use crate::shard::cold::{Need, Owner, Wanted};
use crate::shard::graph::{Graphs, SharedGraph};
use crate::shard::stripes::Stripes;
use crate::shard::view::{HeldTable, View};

/// How much a copy takes under one lock.
const COPIED_WORDS: usize = 256 << 10;

pub(crate) struct Loader<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) budgets: &'a Budgets,
    pub(crate) cores: usize,
}

/// One staged table in one stripe.
struct Target<'a> {
    stripes: &'a Stripes,
    name: &'a str,
    entry: &'a HeldTable,
    stripe: usize,
    source: &'a messages::Table,
    /// The source's layout, if its optimizer's state is left behind.
    refitted: Option<Table>,
    /// The live table whose rows give their state instead.
    donor: Option<&'a HeldTable>,
}

impl Loader<'_> {
    pub(crate) fn load(
        &self,
        view: &View,
        storage: &Storage,
        chain: &Chain,
        fillings: &[Filling],
    ) -> Result<(), Error> {
        let mut targets = Vec::new();
        for filling in fillings {
            let (table, source) = ends(filling)?;
            if table.is_graph() {
                self.load_graph(view, storage, chain, table)?;
                continue;
            }
            if Some(chain.entry(&source.name)?.settings) != source.settings {
                let why = format!("table {:?} is not the checkpoint's", source.name);
                return Err(Error::invalid(why));
            }
            storage.meter().expect(chain.bytes(&source.name, &view.roles.held)?);
            targets.extend(self.targets(view, filling)?);
        }
        let load = |mut target: Target<'_>| {
            let slots = self.stripes.within(target.stripe, &view.roles.held);
            chain.read(&target.source.name, &slots, &mut target)?;
            let is_as_saved = target.name == target.source.name && target.refitted.is_none();
            target.finish(is_as_saved.then_some(chain.head().stamp.id))
        };
        // A store's requests mostly wait.
        let remote = matches!(storage.location(), Location::Bucket { .. });
        let threads = self.cores * if remote { 2 } else { 1 };
        // In order, so that the threads share what is fetched of small tables.
        side_pool(threads)?.install(|| targets.into_iter().par_bridge().try_for_each(load))
    }

    /// Every holder of a slot copies its own rows, so none crosses the network.
    pub(crate) fn copy_tables(
        &self,
        view: &View,
        meter: &Meter,
        fillings: &[Filling],
    ) -> Result<(), Error> {
        let mut targets = Vec::new();
        for filling in fillings {
            targets.extend(self.targets(view, filling)?);
        }
        let copy = |target: Target<'_>| target.copy(view, meter);
        side_pool(self.cores)?
            .install(|| targets.into_par_iter().with_max_len(1).try_for_each(copy))
    }

    fn targets<'a>(
        &'a self,
        view: &'a View,
        filling: &'a Filling,
    ) -> Result<impl Iterator<Item = Target<'a>>, Error> {
        let (table, source) = ends(filling)?;
        let staged = view.staged.iter().find(|it| it.id == table.id);
        let entry = staged.ok_or_else(Error::cancelled)?;
        let from = Table::new(&source.name, &source.settings.unwrap_or_default())
            .map_err(Error::invalid)?;
        let to = &entry.table;
        let donor = view.with_id(filling.state_from);
        let fits = (from.dim(), from.settings.dtype) == (to.dim(), to.settings.dtype)
            && (filling.weights_only || from.width() == to.width())
            && donor.is_none_or(|it| it.table.state_words().len() == to.state_words().len());
        if !fits {
            return Err(Error::invalid(format!("table {:?} is unlike its source", table.name)));
        }
        let refitted = filling.weights_only.then_some(from);
        let name = &table.name;
        Ok((0..self.stripes.count()).map(move |stripe| Target {
            stripes: self.stripes,
            name,
            entry,
            stripe,
            source,
            refitted,
            donor,
        }))
    }
}

/// The staged table and its source.
fn ends(filling: &Filling) -> Result<(&messages::Table, &messages::Table), Error> {
    let ends = filling.table.as_ref().zip(filling.source.as_ref());
    ends.ok_or_else(|| Error::invalid("a table to fill needs a source"))
}

impl Loader<'_> {
    fn load_graph(
        &self,
        view: &View,
        storage: &Storage,
        chain: &Chain,
        table: &messages::Table,
    ) -> Result<(), Error> {
        let staged = view.state.staged.iter().any(|it| it.id == table.id);
        let graph = self.graphs.get(table.id).filter(|_| staged).ok_or_else(Error::cancelled)?;
        storage.meter().expect(chain.bytes(&table.name, &view.roles.held)?);
        let load = |stripe| {
            let mut target = GraphTarget {
                stripes: self.stripes,
                budgets: self.budgets,
                name: &table.name,
                graph: &graph,
                slot: None,
            };
            chain.read(&table.name, &self.stripes.within(stripe, &view.roles.held), &mut target)?;
            target.finish_slot();
            Ok::<_, Error>(())
        };
        side_pool(self.cores)?
            .install(|| (0..self.stripes.count()).into_par_iter().try_for_each(load))?;
        graph.write().begin_epoch(chain.head().stamp.id, None);
        Ok(())
    }
}

fn no_room(name: &str) -> Error {
    let why = format!(
        "there is no memory for table {name:?} beside the live tables, which stay until a restore \
         or a copy has succeeded; drop them first, or add memory or servers"
    );
    Error::new(ErrorKind::MemoryFull, why)
}

struct GraphTarget<'a> {
    stripes: &'a Stripes,
    budgets: &'a Budgets,
    name: &'a str,
    graph: &'a SharedGraph,
    /// The slot that is being filled.
    slot: Option<usize>,
}

impl GraphTarget<'_> {
    /// Without room for growth, a graph takes no more memory than when it was saved.
    fn finish_slot(&mut self) {
        if let Some(slot) = self.slot.take() {
            self.graph.write().shrink_to_fit(slot);
        }
    }
}

impl Sink for GraphTarget<'_> {
    fn rows(&mut self, _: Records<'_>) -> Result<(), Error> {
        Err(Error::corrupt(self.name, "a graph's file holds a table's rows"))
    }

    fn edit(&mut self, slot: usize, edit: &Edit, payload: &[u8]) -> Result<(), Error> {
        if self.slot != Some(slot) {
            self.finish_slot();
            self.slot = Some(slot);
        }
        let Self { budgets, name, graph, .. } = *self;
        let growth = graph.read().bytes_needed(edit, payload.len(), &SlotSet::from_iter([slot]));
        let _pinned =
            self.stripes.warm(Need::Apply, growth, || Wanted::default().with_bytes(growth))?;
        let mut room = budgets.overdrawn().charge();
        room.set(growth).map_err(|_| no_room(name))?;
        if let (Some(key), Some(records)) = (&edit.list, edit.records(payload)) {
            let sorted = SlotEdit::new(key.kind(), edit.action(), &[records]);
            graph.write().apply(key, slot, sorted);
        }
        Ok(())
    }
}

impl Target<'_> {
    fn with_rows(
        &self,
        fill: impl FnOnce(&mut Rows) -> Result<(), OutOfMemory>,
    ) -> Result<(), Error> {
        let mut stripe = self.stripes.write(self.stripe);
        fill(stripe.tables.get_mut(&self.entry.id).ok_or_else(Error::cancelled)?)
            .map_err(|_| no_room(self.name))
    }

    fn finish(&self, checkpoint: Option<u64>) -> Result<(), Error> {
        self.with_rows(|rows| {
            rows.end_import(checkpoint);
            Ok(())
        })
    }

    fn copy(mut self, view: &View, meter: &Meter) -> Result<(), Error> {
        let index = self.stripe;
        let source_name = &self.source.name;
        let gone = || Error::no_table(source_name);
        let source = view.with_id(self.source.id).ok_or_else(gone)?;
        if Some(source.table.settings) != self.source.settings {
            let why = format!("the settings of table {:?} changed meanwhile", self.source.name);
            return Err(Error::unavailable(why));
        }
        let slots = self.stripes.within(index, &view.roles.held);
        let mut buffer = RecordBuffer::default();
        let mut next = Some(0);
        while let Some(position) = next {
            let stripe = self.stripes.read(index);
            let rows = stripe.tables.get(&source.id).ok_or_else(gone)?;
            let mut ids;
            (ids, next) = rows.scan(position, COPIED_WORDS.div_ceil(source.table.width()));
            ids.retain(|&id| slots.contains(slot_of(id)));
            buffer.clear();
            let mut misses = rows.begin_export(&source.table, &ids, &mut buffer);
            drop(stripe);
            self.stripes.read_cold(Owner::table(source.id, index), &mut misses)?;
            buffer.fill(&misses);
            self.rows(buffer.records())?;
            meter.advance(size_of_val(&*buffer.words) as u64)?;
        }
        if source.table.settings.admit_after > 1 {
            for slot in slots.iter() {
                let counts =
                    self.stripes.read(index).tables.get(&source.id).map(|it| it.counts_in(slot));
                self.waiting(&counts.ok_or_else(gone)?)?;
            }
        }
        self.finish(None)
    }
}

impl Sink for Target<'_> {
    fn rows(&mut self, records: Records<'_>) -> Result<(), Error> {
        let bytes = Rows::bytes_for(&self.entry.table, records.ids.len());
        let wanted = || {
            let donor = self
                .donor
                .map(|it| Wanted::of(Owner::table(it.id, self.stripe), records.ids.into()));
            donor.unwrap_or_default().with_bytes(bytes)
        };
        let _pinned = self.stripes.warm(Need::Load, bytes, wanted).map_err(|error| {
            error.within(format_args!("cannot fill table {:?} beside the live tables", self.name))
        })?;
        let refitted = self.refitted.map(|from| {
            let stripe = self.stripes.read(self.stripe);
            let donor = self.donor.and_then(|it| Some((&it.table, stripe.tables.get(&it.id)?)));
            refit(&from, &self.entry.table, records, donor)
        });
        let records = Records { words: refitted.as_deref().unwrap_or(records.words), ..records };
        self.with_rows(|rows| rows.import(records, self.entry.clock(wall_micros())))
    }

    fn waiting(&mut self, counts: &[(i64, u32)]) -> Result<(), Error> {
        self.with_rows(|rows| rows.import_waiting(&self.entry.table, counts))
    }
}
