//! Follows the checkpoints in one place: loads the latest beside the one it serves, and switches.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::prelude::*;
use shardwell_checkpoint::{Access, Chain, Manifest, Meter, Storage, TableEntry};
use shardwell_model::limits::PROBE_TIMEOUT;
use shardwell_model::{Error, ErrorKind, mix};
use shardwell_store::Records;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Measure, Origin, Shape, Table};
use tokio::time::{sleep, timeout};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::catalog::{Catalog, Served};
use super::follower::{Follower, Topic};
use crate::cluster::peers::Peers;
use crate::shard::side_pool;
use crate::sync::blocking;

/// Between looks for a new checkpoint.
const LIST_INTERVAL: Duration = Duration::from_millis(500);
/// Between tries at one that could not be loaded.
const RETRY_INTERVAL: Duration = Duration::from_secs(30);
/// Between questions to the followers with which it splits the rows.
const SPLIT_INTERVAL: Duration = Duration::from_millis(20);

type Tables = BTreeMap<String, Arc<Served>>;
/// By their ids, the checkpoints that could not be loaded: when, and why.
type Failed = HashMap<u64, (Instant, Error)>;

pub(super) struct Checkpoints {
    pub(super) follower: Arc<Follower>,
    pub(super) peers: Arc<Peers>,
    pub(super) url: String,
}

/// Calls off a load when the node stops.
struct Cancelling(Arc<Meter>);

impl Drop for Cancelling {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl Checkpoints {
    pub(super) async fn run(self) {
        let follower = &self.follower;
        follower.admit(&[]);
        let meter = Cancelling(Arc::default());
        let mut storage = None;
        let mut failed = Failed::new();
        loop {
            failed.retain(|_, (time, _)| time.elapsed() < RETRY_INTERVAL);
            let looked = self.look(None, &mut storage, &meter.0, &mut failed).await;
            // An earlier checkpoint is better than none, and is what a running follower has.
            let is_damaged = looked.as_ref().is_err_and(|error| error.kind == ErrorKind::Corrupt);
            if is_damaged && follower.catalog().is_none() {
                for number in self.numbers().await.into_iter().rev().skip(1) {
                    if self.look(Some(number), &mut storage, &meter.0, &mut failed).await.is_ok() {
                        break;
                    }
                }
            }
            match looked {
                Ok(()) => follower.end_problems(|_| true),
                Err(error) => {
                    follower.note_problem(
                        Topic::Source,
                        format!("cannot follow {}: {error}", self.url),
                    );
                }
            }
            follower.problems();
            sleep(LIST_INTERVAL).await;
        }
    }

    /// Serves the checkpoint with this number, or else the latest.
    async fn look(
        &self,
        mut number: Option<u64>,
        storage: &mut Option<Storage>,
        meter: &Arc<Meter>,
        failed: &mut Failed,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let url = self.url.clone();
        let meter = meter.clone();
        let opened = storage.clone();
        let opened = blocking(move || {
            opened.map_or_else(|| Storage::open(&url, &Access::Anywhere, meter), Ok)
        });
        let storage = storage.insert(opened.await?).clone();
        loop {
            let found = storage.clone();
            // The number alone would not tell a checkpoint from that of a run which began anew.
            let manifest = blocking(move || shardwell_checkpoint::find(&found, number)).await?;
            let stamp = manifest.stamp;
            if self.follower.catalog().is_some_and(|served| served.checkpoint == Some(stamp)) {
                self.follower.note_confirmed(began);
                return Ok(());
            }
            if let Some((_, error)) = failed.get(&stamp.id) {
                return Err(error.clone());
            }
            let follower = self.follower.clone();
            let storage = storage.clone();
            let catalog =
                blocking(move || load(&follower, &storage, manifest)).await.map_err(|error| {
                    let error = error.within(format_args!("checkpoint {}", stamp.number));
                    failed.insert(stamp.id, (Instant::now(), error.clone()));
                    error
                })?;
            self.follower.note_loaded(stamp.number);
            number = self.until_others_have(stamp.number).await?;
            if number.is_none() {
                self.follower.note_confirmed(began);
                self.follower.serve(catalog);
                tracing::info!("serving checkpoint {}", stamp.number);
                return Ok(());
            }
        }
    }

    /// Waits until the other followers that serve have loaded this checkpoint too. If one has gone
    /// on to a later one, this returns its number.
    async fn until_others_have(&self, number: u64) -> Result<Option<u64>, Error> {
        let split = &self.follower.split;
        for other in split.members.iter().filter(|&member| member != split.own()) {
            loop {
                let asked =
                    self.peers.ask(other, Call::Measure(Measure::default()), 0, Default::default());
                // One that is down will load the latest when it starts.
                let Ok(Ok((Answer::Usage(usage), _))) = timeout(PROBE_TIMEOUT, asked).await else {
                    break;
                };
                let following = usage.following.unwrap_or_default();
                // Unless the numbers have begun anew, and it still serves one from before.
                if following.loaded > number
                    && (following.loaded != following.checkpoint
                        || self.numbers().await.contains(&following.loaded))
                {
                    return Ok(Some(following.loaded));
                }
                if following.loaded == number || following.checkpoint == 0 {
                    break;
                }
                let why = format!(
                    "the follower at {} has yet to load checkpoint {number}",
                    other.address
                );
                self.follower.note_problem(Topic::Server(other.node_id), why);
                sleep(SPLIT_INTERVAL).await;
            }
        }
        Ok(None)
    }

    async fn numbers(&self) -> Vec<u64> {
        let url = self.url.clone();
        let list = move || {
            shardwell_checkpoint::numbers(&Storage::open(&url, &Access::Anywhere, Arc::default())?)
        };
        blocking(list).await.unwrap_or_default()
    }
}

/// A save of some tables leaves the others as they were, so each table that was not dropped comes
/// from the newest checkpoint that has it.
fn load(follower: &Follower, storage: &Storage, manifest: Manifest) -> Result<Catalog, Error> {
    let stamp = manifest.stamp;
    let dropped = HashSet::<u64>::from_iter(manifest.dropped.iter().map(|origin| origin.0));
    let named = &follower.config.tables;
    let old = follower.catalog().unwrap_or_default();
    let mut tables = Tables::new();
    let mut earlier = shardwell_checkpoint::numbers(storage)?;
    earlier.retain(|&number| number < stamp.number);
    let mut next = Some(manifest);
    while let Some(manifest) = next.take() {
        if old.checkpoint == Some(manifest.stamp) {
            let stays = |served: &Served| {
                served.description.origin.is_none_or(|it| !dropped.contains(&it.id))
            };
            for (name, served) in old.tables.iter().filter(|(_, served)| stays(served)) {
                tables.entry(name.clone()).or_insert_with(|| served.clone());
            }
            break;
        }
        let is_due = |entry: &TableEntry| {
            entry.schema.is_none()
                && (named.is_empty() || named.contains(&entry.name))
                && !tables.contains_key(&entry.name)
                && !dropped.contains(&entry.origin().id.0)
        };
        if manifest.tables.iter().any(is_due) {
            let mut more = load_tables(follower, &old, &Chain::open(storage, manifest)?, is_due)?;
            tables.append(&mut more);
        }
        while next.is_none()
            && (named.is_empty() || named.iter().any(|name| !tables.contains_key(name)))
            && let Some(number) = earlier.pop()
        {
            next = match Manifest::read(storage, number) {
                // It has been pruned, or can restore nothing.
                Err(error) if matches!(error.kind, ErrorKind::NotFound | ErrorKind::Corrupt) => {
                    None
                }
                read => Some(read?),
            };
        }
    }
    if let Some(name) = named.iter().find(|&name| !tables.contains_key(name)) {
        let why = format!("neither it nor an earlier one has a sparse or dense table {name:?}");
        return Err(Error::new(ErrorKind::NotFound, why));
    }
    Ok(Catalog { tables, checkpoint: Some(stamp) })
}

fn load_tables(
    follower: &Follower,
    old: &Catalog,
    chain: &Chain,
    is_due: impl Fn(&TableEntry) -> bool + Sync,
) -> Result<Tables, Error> {
    let stamp = chain.head().stamp;
    let load = |entry: &TableEntry| {
        let origin = entry.origin();
        let table = Table {
            name: entry.name.clone(),
            settings: Some(entry.settings),
            shape: entry.shape.clone().map(|sizes| Shape { sizes }),
            origin: Some(Origin { id: origin.id.0, created_micros: origin.created }),
            ..Table::default()
        };
        let id = mix(xxh3_64_with_seed(entry.name.as_bytes(), stamp.id));
        let served = follower.describe(&table, 0, id, [], old.tables.get(&entry.name))?;
        fill(follower, chain, entry, &served)?;
        Ok((entry.name.clone(), served))
    };
    let load_all = || chain.head().tables.par_iter().filter(|it| is_due(it)).map(load).collect();
    // Searches must not wait for these threads, which wait for the storage.
    side_pool(follower.split.own().cores as usize)?.install(load_all)
}

fn fill(
    follower: &Follower,
    chain: &Chain,
    entry: &TableEntry,
    served: &Served,
) -> Result<(), Error> {
    let table =
        shardwell_store::Table::new(&entry.name, &entry.settings).map_err(Error::invalid)?;
    let copy = &served.copy;
    let dim = table.dim();
    let format = copy.layout.format;
    let parts = follower.share.chunks(follower.share.len().div_ceil(rayon::current_num_threads()));
    parts.par_iter().try_for_each(|slots| {
        let mut weights = Vec::new();
        let mut words = Vec::new();
        chain.read(&entry.name, slots, &mut |records: Records<'_>| {
            let count = records.ids.len();
            weights.resize(count * dim, 0.0);
            words.resize(count * format.words(dim), 0.0);
            let rows = records.words.chunks(table.width()).zip(weights.chunks_mut(dim));
            rows.for_each(|(row, out)| table.weights(row, out));
            format.pack(dim, &weights, &mut words);
            copy.store(records.ids, &words, &vec![1; count])
        })
    })?;
    copy.trim();
    Ok(())
}
