//! Fills staged tables with this server's slots of a checkpoint.

use rayon::prelude::*;
use shardwell_checkpoint::{Chain, Location, Sink, Storage};
use shardwell_memory::OutOfMemory;
use shardwell_store::{Records, Rows};
use shardwell_wire::messages::refusal::Reason;
use shardwell_wire::messages::{self, Refusal};
use shardwell_wire::wall_micros;

use super::view::{Entry, View};
use super::{Shard, side_pool};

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
        let mut targets = Vec::new();
        for table in tables {
            let entry =
                view.staged.iter().find(|it| it.id == table.id).ok_or_else(Refusal::cancelled)?;
            if chain.entry(&table.name)?.settings != entry.table.settings {
                return Err(Refusal::invalid(format!(
                    "table {:?} is not the checkpoint's",
                    table.name
                )));
            }
            storage.meter().expect(chain.bytes(&table.name, &view.slots)?);
            targets.extend((0..self.stripes.len()).map(|stripe| Target {
                shard: self,
                name: &table.name,
                entry,
                stripe,
            }));
        }
        let load = |mut target: Target<'_>| {
            chain.read(target.name, &self.slots(view, target.stripe), &mut target)?;
            target.with_rows(|rows| {
                rows.end_import(chain.head().stamp.id);
                Ok(())
            })
        };
        // A store's requests mostly wait.
        let remote = matches!(storage.location(), Location::Bucket { .. });
        let threads = self.pool.current_num_threads() * if remote { 2 } else { 1 };
        side_pool(threads)?.install(|| targets.into_par_iter().with_max_len(1).try_for_each(load))
    }
}

impl Target<'_> {
    fn with_rows(
        &self,
        fill: impl FnOnce(&mut Rows) -> Result<(), OutOfMemory>,
    ) -> Result<(), Refusal> {
        let mut stripe = self.shard.stripe_mut(self.stripe);
        fill(stripe.tables.get_mut(&self.entry.id).ok_or_else(Refusal::cancelled)?).map_err(
            |OutOfMemory| {
                let why = format!(
                    "there is no memory for table {:?} beside the live tables, which stay until a \
                 restore has succeeded; drop them first, or add memory or servers",
                    self.name
                );
                Refusal::new(Reason::MemoryFull, why)
            },
        )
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
