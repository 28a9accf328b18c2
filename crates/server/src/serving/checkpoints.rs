//! Follows the checkpoints in one place: loads the latest beside the one it serves, and switches.

use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::prelude::*;
use shardwell_checkpoint::{Access, Chain, Manifest, Meter, Stamp, Storage, TableEntry};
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
        let mut failed = None;
        loop {
            match self.look(&mut storage, &meter.0, &mut failed).await {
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

    /// Serves the latest checkpoint. `failed` is the last that could not be loaded, when, and why.
    async fn look(
        &self,
        storage: &mut Option<Storage>,
        meter: &Arc<Meter>,
        failed: &mut Option<(Stamp, Instant, Error)>,
    ) -> Result<(), Error> {
        let began = Instant::now();
        let url = self.url.clone();
        let meter = meter.clone();
        let opened = storage.clone();
        let opened = blocking(move || {
            opened.map_or_else(|| Storage::open(&url, &Access::Anywhere, meter), Ok)
        });
        let storage = storage.insert(opened.await?).clone();
        let mut number = None;
        loop {
            let found = storage.clone();
            // The number alone would not tell a checkpoint from that of a run which began anew.
            let manifest = blocking(move || shardwell_checkpoint::find(&found, number)).await?;
            let stamp = manifest.stamp;
            if self.follower.catalog().is_some_and(|served| served.checkpoint == Some(stamp)) {
                self.follower.note_confirmed(began);
                return Ok(());
            }
            if let Some((_, _, error)) =
                failed.as_ref().filter(|it| it.0 == stamp && it.1.elapsed() < RETRY_INTERVAL)
            {
                return Err(error.clone());
            }
            let follower = self.follower.clone();
            let storage = storage.clone();
            let catalog =
                blocking(move || load(&follower, &storage, manifest)).await.map_err(|error| {
                    let error = error.within(format_args!("checkpoint {}", stamp.number));
                    failed.insert((stamp, Instant::now(), error)).2.clone()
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
                        || self.exists(following.loaded).await)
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

    async fn exists(&self, number: u64) -> bool {
        let url = self.url.clone();
        let list = move || {
            shardwell_checkpoint::numbers(&Storage::open(&url, &Access::Anywhere, Arc::default())?)
        };
        blocking(list).await.is_ok_and(|numbers| numbers.contains(&number))
    }
}

fn load(follower: &Follower, storage: &Storage, manifest: Manifest) -> Result<Catalog, Error> {
    let chain = Chain::open(storage, manifest)?;
    let stamp = chain.head().stamp;
    for name in &follower.config.tables {
        if chain.entry(name)?.schema.is_some() {
            return Err(Error::new(ErrorKind::NotFound, format!("{name:?} is a graph")));
        }
    }
    let old = follower.catalog().unwrap_or_default();
    let load = |entry: &TableEntry| {
        let origin = entry.origin();
        let table = Table {
            name: entry.name.clone(),
            settings: Some(entry.settings),
            shape: entry.shape.clone().map(|sizes| Shape { sizes }),
            schema: entry.schema.clone(),
            origin: Some(Origin { id: origin.id.0, created_micros: origin.created }),
            ..Table::default()
        };
        follower.wants(&table).then(|| {
            let id = mix(xxh3_64_with_seed(entry.name.as_bytes(), stamp.id));
            let served = follower.describe(&table, 0, id, [], old.tables.get(&entry.name))?;
            fill(follower, &chain, entry, &served)?;
            Ok((entry.name.clone(), served))
        })
    };
    let load_all = || chain.head().tables.par_iter().filter_map(load).collect::<Result<_, Error>>();
    // Searches must not wait for these threads, which wait for the storage.
    let tables = side_pool(follower.split.own().cores as usize)?.install(load_all)?;
    Ok(Catalog { tables, checkpoint: Some(stamp) })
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
