//! The coordinator's side of a save.

use std::collections::HashSet;
use std::sync::Arc;

use shardwell_checkpoint::{
    Draft, Location, Manifest, Origin, OriginId, Pruned, Share, Stamp, Storage, TableEntry,
};
use shardwell_model::limits::{MAX_EXTRA_BYTES, REFUSED_GRACE};
use shardwell_model::{Error, ErrorKind, random_u64, wall_micros};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Save, SaveShare, State, Table};

use super::Lead;
use super::turn::Turn;
use crate::sync::blocking;

impl Lead {
    pub(crate) async fn save(self, mut call: Save) -> Result<End, Error> {
        if call.keep == Some(0) || call.extra_bytes > MAX_EXTRA_BYTES as u64 {
            let why = format!("keep is at least 1, and extra at most {MAX_EXTRA_BYTES} bytes");
            return Err(Error::invalid(why));
        }
        let storage = self.open(&call.url).await?;
        let extra = Arc::new(self.task.receive(call.extra_bytes).await?);
        let mut turn = Turn::take(&self.coordinator).await;
        loop {
            let saved = self.save_once(&mut turn, &storage, &mut call, &extra).await;
            let manifest = saved.inspect_err(|error| tracing::info!("a save failed: {error}"))?;
            let number = manifest.stamp.number;
            self.coordinator.cluster.change(|machine, _| machine.handle_saved(wall_micros()));
            tracing::info!("saved checkpoint {number} in {}", storage.location());
            if !prune(&storage, manifest.stamp, call.keep).await.saved_is_damaged {
                return Ok(End::Checkpoint(manifest.summary()));
            }
            if !call.incremental {
                let why = format!("checkpoint {number} was damaged as soon as it was written");
                return Err(Error::corrupt(storage.location(), why));
            }
            tracing::warn!("checkpoint {number} builds on a damaged one, so a full one follows");
            call.incremental = false;
        }
    }

    async fn save_once(
        &self,
        turn: &mut Turn<'_>,
        storage: &Storage,
        call: &mut Save,
        extra: &Arc<Vec<u8>>,
    ) -> Result<Manifest, Error> {
        loop {
            let state = turn.steady().await;
            match self.try_to_save(&state, storage, call, extra).await {
                Err(error) if error.kind == ErrorKind::Overtaken && call.incremental => {
                    call.incremental = false
                }
                Err(error) if turn.retries(&state, &error, &self.task.meter).await => {}
                saved => return saved,
            }
        }
    }

    /// Leaves nothing behind if it fails.
    async fn try_to_save(
        &self,
        state: &State,
        storage: &Storage,
        call: &Save,
        extra: &Arc<Vec<u8>>,
    ) -> Result<Manifest, Error> {
        let tables = chosen(state, call)?;
        if let Some(table) = tables.iter().find(|table| table.lost > 0) {
            return Err(Error::lost(&table.name, table.lost));
        }
        self.task.meter.advance(0)?;
        let begin = {
            let storage = storage.clone();
            let incremental = call.incremental;
            let origins: HashSet<_> = tables.iter().map(|table| origin(state, table).id).collect();
            // Checking a parent can mean reading it, which is wasted if it has none of these tables.
            let builds_on = move |latest: &Manifest| {
                incremental
                    && latest.tables.iter().any(|entry| origins.contains(&entry.origin().id))
            };
            move || Draft::begin(&storage, builds_on)
        };
        let draft = Arc::new(blocking(begin).await?);
        let saved = async {
            if call.needs_witness
                && let Location::Folder(path) = storage.location()
            {
                self.task.show(path.join(draft.stamp.folder()).to_string_lossy().into()).await?;
            }
            let entries = self.write_tables(state, &draft, &call.url, tables).await?;
            let draft = draft.clone();
            let task = self.task.clone();
            let extra = extra.clone();
            let Save { exact, steps, .. } = call.clone();
            let dropped = state.dropped.clone();
            let live = state.tables.iter().map(|table| origin(state, table).id).collect();
            blocking(move || {
                let mut manifest = draft.complete(entries, &extra, exact)?;
                manifest.steps = steps;
                manifest.note_drops(dropped.into_iter().map(OriginId), live);
                task.commit().and_then(|()| draft.commit(&manifest)).map(|()| manifest)
            })
            .await
        };
        let saved = saved.await;
        if let Err(error) = &saved {
            let error = error.clone();
            // A store that is down would keep the caller waiting for the error a second time.
            let abandoned = tokio::task::spawn_blocking(move || draft.abandon(&error));
            let _ = tokio::time::timeout(REFUSED_GRACE, abandoned).await;
        }
        saved
    }

    async fn write_tables(
        &self,
        state: &State,
        draft: &Draft,
        url: &str,
        mut tables: Vec<Table>,
    ) -> Result<Vec<TableEntry>, Error> {
        let pause = self.coordinator.sequencer.pause_graphs(&self.task.meter).await?;
        let pause = tables.iter().any(Table::is_graph).then_some(pause);
        // The commits that were waited for may have brought new types.
        let newest = self.coordinator.cluster.published();
        for table in &mut tables {
            if let Some(newer) =
                newest.state.table(&table.name).filter(|newer| newer.id == table.id)
            {
                table.schema.clone_from(&newer.schema);
            }
        }
        let id = random_u64();
        let share = Call::SaveShare(SaveShare {
            task: id,
            url: url.into(),
            number: draft.stamp.number,
            checkpoint_id: draft.stamp.id,
            parent_id: draft.parent.as_ref().map(|parent| parent.stamp.id),
            tables: tables.clone(),
        });
        let reports = self.on_servers(state, id, share, pause).await?;
        entries(state, tables, reports)
    }
}

/// A failure here does not fail the save, and the next save tries again.
async fn prune(storage: &Storage, saved: Stamp, keep: Option<u64>) -> Pruned {
    let storage = storage.clone();
    let pruned = blocking(move || shardwell_checkpoint::prune(&storage, saved, keep)).await;
    let pruned = pruned
        .inspect_err(|error| tracing::warn!("old checkpoints were not deleted: {error}"))
        .unwrap_or_default();
    for (number, table) in &pruned.spared {
        tracing::info!("checkpoint {number} stays, since no later one can restore its {table:?}");
    }
    pruned
}

fn origin(state: &State, table: &Table) -> Origin {
    let origin = state.origin_of(table);
    Origin { id: OriginId(origin.id), created: origin.created_micros }
}

fn chosen(state: &State, call: &Save) -> Result<Vec<Table>, Error> {
    let whole = state.tables.iter().map(|table| &**table).filter(|table| table.filler == 0);
    let Some(wanted) = &call.tables else { return Ok(whole.cloned().collect()) };
    if let Some(name) = wanted.names.iter().find(|&name| whole.clone().all(|it| it.name != *name)) {
        return Err(Error::no_table(name));
    }
    Ok(whole.filter(|it| wanted.names.contains(&it.name)).cloned().collect())
}

/// Joins what the servers say of each table.
fn entries(
    state: &State,
    tables: Vec<Table>,
    reports: Vec<Vec<u8>>,
) -> Result<Vec<TableEntry>, Error> {
    let entry = |table: Table| {
        let clock = wall_micros().wrapping_sub(table.paused_micros as u64);
        let origin = origin(state, &table);
        let settings = table.settings.unwrap_or_default();
        TableEntry::new(table.name, origin, settings, clock, Share::default())
            .with_form(table.shape.map(|shape| shape.sizes), table.schema)
    };
    let mut entries: Vec<_> = tables.into_iter().map(entry).collect();
    for report in reports {
        let shares = serde_json::from_slice::<Vec<Share>>(&report)
            .ok()
            .filter(|it| it.len() == entries.len());
        let shares =
            shares.ok_or_else(|| Error::unavailable("a server's report makes no sense"))?;
        entries.iter_mut().zip(shares).for_each(|(entry, share)| entry.data.merge(share));
    }
    Ok(entries)
}
