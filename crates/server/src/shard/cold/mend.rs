//! Replaces damaged cold rows with those of another server that holds their slots.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, try_cast_slice};
use shardwell_memory::Buffer;
use shardwell_model::limits::{BLOCK_BYTES, REPLICATION_TIMEOUT, STALL_TIMEOUT};
use shardwell_model::{Error, ErrorKind, slot_of};
use shardwell_store::RecordBuffer;
use shardwell_wire::messages::FetchRows;
use shardwell_wire::messages::request::Call;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::{Need, Wanted};
use crate::memory::no_buffer;
use crate::shard::Shard;
use crate::shard::stripes::moved;
use crate::shard::view::{HeldTable, View, overtaken};
use crate::shard::workers::Effort;
use crate::sync::lock;
use crate::transport::peer::Connector;
use crate::transport::reply::{DONE, Outcome};

struct Job {
    table_id: u64,
    ids: Vec<i64>,
    why: String,
    words: SyncSender<Result<Vec<f32>, Error>>,
}

/// Each job has a thread that waits for it, which bounds the queue.
pub(super) struct Mender(UnboundedSender<Job>, Mutex<Option<UnboundedReceiver<Job>>>);

impl Default for Mender {
    fn default() -> Self {
        let (sender, receiver) = unbounded_channel();
        Self(sender, Some(receiver).into())
    }
}

impl Mender {
    /// The rows' words. `why` says what is wrong with them. It blocks.
    pub(super) fn mend(&self, table_id: u64, ids: Vec<i64>, why: String) -> Result<Vec<f32>, Error> {
        let (words, mended) = sync_channel(1);
        let _ = self.0.send(Job { table_id, ids, why: why.clone(), words });
        mended.recv_timeout(STALL_TIMEOUT).unwrap_or_else(|_| Err(Error::new(ErrorKind::Corrupt, why)))
    }
}

fn most_ids(held: &HeldTable) -> usize {
    BLOCK_BYTES / (size_of::<i64>() + held.table.width() * size_of::<f32>())
}

impl Shard {
    pub(crate) async fn mend_cold_rows(self: Arc<Self>, connector: Arc<Connector>) {
        let mut jobs = lock(&self.cold().mender.1).take().expect("it is started once");
        while let Some(job) = jobs.recv().await {
            let _ = job.words.send(self.mend(&job, &connector).await);
        }
    }

    async fn mend(self: &Arc<Self>, job: &Job, connector: &Connector) -> Result<Vec<f32>, Error> {
        let &Job { table_id, ref ids, .. } = job;
        let view = self.views.current();
        let held = view.with_id(table_id).ok_or_else(overtaken)?;
        // A row that is still cold when its copy comes has not changed, if it was pinned before.
        let mut sorted = ids.clone();
        sorted.sort_unstable_by_key(|&id| slot_of(id));
        let mut wanted = Wanted::default();
        wanted.add(&self.stripes, table_id, &sorted);
        let pin = move |shard: &Self| shard.cold().pin(&shard.stripes, &wanted, Need::Copy);
        let mut warming = self.run(Effort::Bounded, pin).await?;
        self.replication.flush(view.tenure, &self.views).await?;
        let found = self.fetch(&view, held, ids, connector).await;
        if let Some(id) = ids.iter().find(|id| !found.contains_key(id)) {
            let table = view.state.tables.iter().find(|table| table.id == table_id);
            let name = table.map_or("", |table| &table.name);
            let why = format!(
                "{}. No replica has a sound row for id {id}; remove it from table {name:?}, or \
                 restore a checkpoint",
                job.why
            );
            return Err(Error::new(ErrorKind::Corrupt, why));
        }
        let words = ids.iter().flat_map(|id| &found[id]).copied().collect();
        self.run(Effort::Bounded, move |shard| {
            for (index, _, misses) in &mut warming.misses {
                misses.words = misses.list.iter().flat_map(|it| &found[&it.id]).copied().collect();
                if let Some(rows) = shard.stripes.write(*index).tables.get_mut(&table_id) {
                    rows.install(misses, 0).map_err(no_buffer)?;
                }
                shard.cold().counts.mended.fetch_add(misses.list.len() as u64, Relaxed);
            }
            // The closure must own the pin, and not only the misses.
            drop(warming);
            Ok(words)
        })
        .await
    }

    /// A primary asks its backups in turn. The others ask the primary, since a backup may be behind.
    async fn fetch(
        &self,
        view: &View,
        held: &HeldTable,
        ids: &[i64],
        connector: &Connector,
    ) -> HashMap<i64, Vec<f32>> {
        let mut by_holder = BTreeMap::<u64, Vec<i64>>::new();
        for &id in ids {
            let slot = &view.state.slots()[slot_of(id)];
            let mut holders = Vec::from_iter(slot.backups.iter().map(|it| it.node_id));
            if slot.primary != self.replication.node_id {
                holders = vec![slot.primary];
            }
            holders.into_iter().for_each(|node| by_holder.entry(node).or_default().push(id));
        }
        let width = held.table.width();
        let mut found = HashMap::new();
        for (node_id, mut ids) in by_holder {
            ids.retain(|id| !found.contains_key(id));
            let ask = async {
                let mut peer = connector.dial_member(view.state.member(node_id)?).await.ok()?;
                for ids in ids.chunks(most_ids(held)) {
                    let call = Call::FetchRows(FetchRows { table_id: held.id });
                    let (_, reply) = peer.ask_with(call, view.state.version, &[cast_slice(ids)]).await.ok()?;
                    let (ids, words) = reply.split_at(reply.len() / (8 + 4 * width) * 8);
                    let rows = try_cast_slice::<_, f32>(words).ok()?.chunks_exact(width);
                    found.extend(cast_slice::<_, i64>(ids).iter().copied().zip(rows.map(Vec::from)));
                }
                Some(())
            };
            let _ = timeout(REPLICATION_TIMEOUT, ask).await;
        }
        found
    }

    /// Answers another server with those of its ids that have sound rows here, and then their words.
    pub(crate) fn give_rows(&self, view: &View, fetch: FetchRows, payload: &[u8]) -> Outcome {
        let held = view.with_id(fetch.table_id).ok_or_else(overtaken)?;
        let ids = try_cast_slice::<_, i64>(payload).ok().filter(|ids| ids.len() <= most_ids(held));
        let ids = ids.ok_or_else(|| Error::invalid("the ids to fetch are malformed"))?;
        let mut all = RecordBuffer::default();
        let mut unsound = Vec::new();
        for index in 0..self.stripes.count() {
            let slots = self.stripes.slots_of(index);
            let own = Vec::from_iter(ids.iter().copied().filter(|&id| slots.contains(&slot_of(id))));
            let stripe = self.stripes.read(index);
            let whole = stripe.roles.held.difference(&stripe.roles.learning).difference(&stripe.unswept);
            if !own.iter().all(|&id| whole.contains(slot_of(id))) {
                return Err(moved());
            }
            let rows = stripe.tables.get(&held.id).ok_or_else(overtaken)?;
            let mut misses = rows.begin_export(&held.table, &own, &mut all);
            drop(stripe);
            // Asking back would only find the damage that the other server has.
            let damage = self.stripes.cold.iter().flat_map(|cold| cold.file.read(&mut [&mut misses]));
            unsound.extend(Vec::from_iter(damage).iter().map(|it| misses.list[it.position].at));
            all.fill(&misses);
        }
        unsound.sort_unstable();
        let mut sound = RecordBuffer::default();
        let positions = (0..all.ids.len()).filter(|at| unsound.binary_search(at).is_err());
        positions.for_each(|at| sound.push(all.records(), at));
        let reply = Buffer::concat(&[cast_slice(&sound.ids), cast_slice(&sound.words)]);
        Ok((DONE, reply.map_err(no_buffer)?))
    }
}
