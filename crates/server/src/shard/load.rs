//! Fills staged tables with this server's slots of a checkpoint.

use rayon::prelude::*;
use shardwell_checkpoint::{Chain, Location, Sink, Storage};
use shardwell_memory::OutOfMemory;
use shardwell_store::{Addition, Records, Rows};
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::{self, Edit, Refusal};
use shardwell_wire::wall_micros;

use super::graph_write::growth;
use super::view::{Entry, View};
use super::{Shard, SharedGraph, side_pool};

/// One staged table in one stripe.
struct Target<'a> {
    shard: &'a Shard,
    name: &'a str,
    entry: &'a Entry,
    stripe: usize,
}

impl Shard {
    pub(crate) fn load(
        &self,
        view: &View,
        storage: &Storage,
        chain: &Chain,
        tables: &[messages::Table],
    ) -> Result<(), Refusal> {
        // Or a sweep that is under way would take the new rows with the old.
        self.sweep();
        let mut targets = Vec::new();
        for table in tables {
            if table.schema.is_some() {
                self.load_graph(view, storage, chain, table)?;
                continue;
            }
            let entry =
                view.staged.iter().find(|it| it.id == table.id).ok_or_else(Refusal::cancelled)?;
            if chain.entry(&table.name)?.settings != entry.table.settings {
                return Err(Refusal::invalid(format!(
                    "table {:?} is not the checkpoint's",
                    table.name
                )));
            }
            storage.meter().expect(chain.bytes(&table.name, &view.roles.held)?);
            targets.extend((0..self.stripes.len()).map(|stripe| Target {
                shard: self,
                name: &table.name,
                entry,
                stripe,
            }));
        }
        let load = |mut target: Target<'_>| {
            chain.read(target.name, &self.within(target.stripe, &view.roles.held), &mut target)?;
            target.with_rows(|rows| {
                rows.end_import(chain.head().stamp.id);
                Ok(())
            })
        };
        // A store's requests mostly wait.
        let remote = matches!(storage.location(), Location::Bucket { .. });
        let threads = self.pools.cores() * if remote { 2 } else { 1 };
        side_pool(threads)?.install(|| targets.into_par_iter().with_max_len(1).try_for_each(load))
    }
}

impl Shard {
    fn load_graph(
        &self,
        view: &View,
        storage: &Storage,
        chain: &Chain,
        table: &messages::Table,
    ) -> Result<(), Refusal> {
        let staged = view.state.staged.iter().any(|it| it.id == table.id);
        let graph = self.graph(table.id).filter(|_| staged).ok_or_else(Refusal::cancelled)?;
        storage.meter().expect(chain.bytes(&table.name, &view.roles.held)?);
        let load = |stripe| {
            chain.read(
                &table.name,
                &self.within(stripe, &view.roles.held),
                &mut GraphTarget(self, &table.name, &graph),
            )
        };
        side_pool(self.pools.cores())?
            .install(|| (0..self.stripes.len()).into_par_iter().try_for_each(load))?;
        graph.write().begin_epoch(chain.head().stamp.id, None);
        Ok(())
    }
}

fn no_room(name: &str) -> Refusal {
    let why = format!(
        "there is no memory for table {name:?} beside the live tables, which stay until a restore \
         has succeeded; drop them first, or add memory or servers"
    );
    Refusal::new(Reason::MemoryFull, why)
}

struct GraphTarget<'a>(&'a Shard, &'a str, &'a SharedGraph);

impl Sink for GraphTarget<'_> {
    fn rows(&mut self, _: Records<'_>) -> Result<(), Refusal> {
        Err(Refusal::corrupt(self.1, "a graph's file holds a table's rows"))
    }

    fn edit(&mut self, slot: usize, edit: &Edit, payload: &[u8]) -> Result<(), Refusal> {
        let Self(shard, name, graph) = *self;
        let mut room = shard.budget.with_overdraft(shard.allowance.overdraft).charge();
        room.set(growth(edit, payload.len())).map_err(|_| no_room(name))?;
        if let (Some(key), Some(records)) = (&edit.list, edit.records(payload)) {
            let sorted = Addition::new(key.kind(), &[records]);
            graph.write().add(key, slot, sorted);
        }
        Ok(())
    }
}

impl Target<'_> {
    fn with_rows(
        &self,
        fill: impl FnOnce(&mut Rows) -> Result<(), OutOfMemory>,
    ) -> Result<(), Refusal> {
        let mut stripe = self.shard.stripe_mut(self.stripe);
        fill(stripe.tables.get_mut(&self.entry.id).ok_or_else(Refusal::cancelled)?)
            .map_err(|_| no_room(self.name))
    }
}

impl Sink for Target<'_> {
    fn rows(&mut self, records: Records<'_>) -> Result<(), Refusal> {
        self.with_rows(|rows| rows.import(records, self.entry.clock(wall_micros())))
    }

    fn waiting(&mut self, counts: &[(i64, u32)]) -> Result<(), Refusal> {
        self.with_rows(|rows| rows.import_waiting(&self.entry.table, counts))
    }
}
