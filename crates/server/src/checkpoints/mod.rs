//! Saves, restores and copies. The coordinator leads them, one at a time, and every server does its share.

mod fill;
mod shares;
mod steady;

use std::sync::Arc;

use shardwell_checkpoint::{Draft, Location, Manifest, Share, Storage, TableEntry};
use shardwell_model::limits::MAX_EXTRA_BYTES;
use shardwell_model::{Error, ErrorKind, random_u64, wall_micros};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Save, SaveShare, State, Table};

pub(crate) use self::fill::{copy, restore};
use self::shares::on_servers;
pub(crate) use self::shares::{copy_share, load_share, save_share};
use self::steady::Turn;
use crate::node::Node;
use crate::tasks::{Task, blocking};

async fn open(node: &Node, task: &Task, url: &str) -> Result<Storage, Error> {
    let (url, access, meter) = (url.to_owned(), node.storage.clone(), task.meter.clone());
    blocking(move || Storage::open(&url, &access, meter)).await
}

/// Says whose error it is, if it is about what that node may do.
fn of_coordinator(node: &Node) -> impl Fn(Error) -> Error {
    move |error| match error.kind {
        ErrorKind::Unauthorized => {
            error.within(format_args!("the coordinator at {}", node.member.address))
        }
        _ => error,
    }
}

pub(crate) async fn save(node: Arc<Node>, task: Arc<Task>, call: Save) -> Result<End, Error> {
    if call.keep == Some(0) || call.extra_bytes > MAX_EXTRA_BYTES as u64 {
        return Err(Error::invalid(format!(
            "keep is at least 1, and extra at most {MAX_EXTRA_BYTES} bytes"
        )));
    }
    let storage = open(&node, &task, &call.url).await.map_err(of_coordinator(&node))?;
    let extra = Arc::new(task.receive(call.extra_bytes).await?);
    let coordinator = node.coordinator()?;
    let (mut turn, mut incremental) = (Turn::take(&coordinator).await, call.incremental);
    let manifest = loop {
        let state = turn.steady().await;
        match attempt(&node, &state, &task, &storage, &call, &extra, incremental).await {
            Err(error) if error.kind == ErrorKind::Overtaken && incremental => incremental = false,
            Err(error) if turn.retries(&state, &error).await => {}
            saved => break saved,
        }
    };
    let summary = manifest.inspect_err(|error| tracing::info!("a save failed: {error}"))?.summary();
    coordinator.change(|machine, _| machine.handle_saved(wall_micros()));
    tracing::info!("saved checkpoint {} in {}", summary.number, storage.location());
    // The checkpoint is safe whatever happens here, and the next save tries again.
    if let Err(error) = blocking(move || shardwell_checkpoint::prune(&storage, call.keep)).await {
        tracing::warn!("old checkpoints were not deleted: {error}");
    }
    Ok(End::Checkpoint(summary))
}

fn chosen(state: &State, call: &Save) -> Result<Vec<Table>, Error> {
    let whole = state.tables.iter().filter(|table| table.filler == 0);
    let Some(wanted) = &call.tables else { return Ok(whole.cloned().collect()) };
    if let Some(name) = wanted.names.iter().find(|&name| whole.clone().all(|it| it.name != *name)) {
        return Err(Error::no_table(name));
    }
    Ok(whole.filter(|it| wanted.names.contains(&it.name)).cloned().collect())
}

async fn attempt(
    node: &Arc<Node>,
    state: &State,
    task: &Arc<Task>,
    storage: &Storage,
    call: &Save,
    extra: &Arc<Vec<u8>>,
    incremental: bool,
) -> Result<Manifest, Error> {
    let (tables, storage_for_draft) = (chosen(state, call)?, storage.clone());
    if let Some(table) = tables.iter().find(|table| table.lost > 0) {
        return Err(Error::lost(&table.name, table.lost));
    }
    task.meter.advance(0)?;
    let draft = blocking(move || Draft::begin(&storage_for_draft, incremental)).await?;
    let saved = async {
        if let (true, Location::Folder(path)) = (call.needs_witness, storage.location()) {
            task.show(path.join(draft.stamp.folder()).to_string_lossy().into()).await?;
        }
        let id = random_u64();
        let share = Call::SaveShare(SaveShare {
            task: id,
            url: call.url.clone(),
            number: draft.stamp.number,
            checkpoint_id: draft.stamp.id,
            parent_id: draft.parent.as_ref().map(|parent| parent.stamp.id),
            tables: tables.clone(),
        });
        let (reports, mut tables) = (on_servers(node, task, state, id, share).await?, tables);
        // What was saved of a graph may be of types that it has gained meanwhile.
        for newer in node.coordinator()?.state().tables.into_iter().filter(|it| it.schema.is_some())
        {
            tables
                .iter_mut()
                .filter(|it| it.id == newer.id)
                .for_each(|it| it.schema = newer.schema.clone());
        }
        let entries = entries(tables, reports)?;
        let (draft, task, extra, exact) = (draft.clone(), task.clone(), extra.clone(), call.exact);
        let steps = call.steps.clone();
        blocking(move || {
            let mut manifest = draft.complete(entries, &extra, exact)?;
            manifest.steps = steps;
            task.commit().and_then(|()| draft.commit(&manifest)).map(|()| manifest)
        })
        .await
    };
    let saved = saved.await;
    if saved.as_ref().is_err_and(|error| error.kind != ErrorKind::OutcomeUnknown) {
        // A store that is down would keep the caller waiting for the error a second time.
        let abandoned = tokio::task::spawn_blocking(move || draft.abandon());
        let _ = tokio::time::timeout(shardwell_model::limits::REFUSED_GRACE, abandoned).await;
    }
    saved
}

/// Joins what the servers say of each table.
fn entries(tables: Vec<Table>, reports: Vec<Vec<u8>>) -> Result<Vec<TableEntry>, Error> {
    let entry = |table: Table| {
        let clock = wall_micros().wrapping_sub(table.paused_micros as u64);
        TableEntry::new(table.name, table.settings.unwrap_or_default(), clock, Share::default())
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
