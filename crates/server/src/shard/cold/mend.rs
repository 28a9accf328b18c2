//! Replaces damaged cold rows with those of another server that holds their slots.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};

use bytemuck::{cast_slice, try_cast_slice};
use shardwell_cold::{Layout, Misses};
use shardwell_memory::Buffer;
use shardwell_model::limits::{BLOCK_BYTES, REPLICATION_TIMEOUT, STALL_TIMEOUT};
use shardwell_model::{Error, ErrorKind, slot_of};
use shardwell_store::{Page, RecordBuffer, Values, encode_value};
use shardwell_wire::graph::gather::ABSENT;
use shardwell_wire::messages::MendRows;
use shardwell_wire::messages::request::Call;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::time::timeout;

use super::{Need, Owner, Wanted};
use crate::memory::no_buffer;
use crate::shard::Shard;
use crate::shard::stripes::moved;
use crate::shard::view::{View, overtaken};
use crate::shard::workers::Effort;
use crate::sync::lock;
use crate::transport::peer::Connector;
use crate::transport::reply::{DONE, Outcome};

struct Job {
    owner: Owner,
    layout: Layout,
    ids: Vec<i64>,
    /// Those of the damaged records.
    checksums: Vec<[u8; 4]>,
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
    pub(super) fn mend(
        &self,
        owner: Owner,
        layout: Layout,
        ids: Vec<i64>,
        checksums: Vec<[u8; 4]>,
        why: String,
    ) -> Result<Vec<f32>, Error> {
        let (words, mended) = sync_channel(1);
        let _ = self.0.send(Job { owner, layout, ids, checksums, why: why.clone(), words });
        mended
            .recv_timeout(STALL_TIMEOUT)
            .unwrap_or_else(|_| Err(Error::new(ErrorKind::Corrupt, why)))
    }
}

fn most_ids(width: u32) -> usize {
    BLOCK_BYTES / (size_of::<i64>() + width as usize * size_of::<f32>())
}

impl Shard {
    pub(crate) async fn mend_cold_rows(self: Arc<Self>, connector: Arc<Connector>) {
        let mut jobs = lock(&self.cold().mender.1).take().expect("it is started once");
        while let Some(job) = jobs.recv().await {
            let _ = job.words.send(self.mend(&job, &connector).await);
        }
    }

    async fn mend(self: &Arc<Self>, job: &Job, connector: &Connector) -> Result<Vec<f32>, Error> {
        let &Job { owner, layout, ref ids, .. } = job;
        let table_id = owner.id;
        let view = self.views.current();
        let key =
            |class: usize| Some(self.graphs.get(table_id)?.read().classes()[class].key.clone());
        let feature = owner.class.and_then(key);
        let fetch = MendRows { table_id, width: layout.width as u32, feature, is_checked: false };
        // A row that is still cold when its copy comes has not changed, if it was pinned before.
        let wanted = Wanted::of(owner, ids.clone());
        let pin = move |shard: &Self| shard.cold().pin(&shard.stripes, &wanted, Need::Copy);
        let mut warming = self.run(Effort::Bounded, pin).await?;
        self.replication.flush(view.tenure, &self.views).await?;
        let mut found = self.fetch(&view, &fetch, ids, connector).await;
        // A server that has come back may have old rows, but the damaged record's checksum tells.
        let left = Vec::from_iter(ids.iter().copied().filter(|id| !found.contains_key(id)));
        let fetch = MendRows { is_checked: true, ..fetch };
        let mut old = self.fetch(&view, &fetch, &left, connector).await;
        for (&id, &checksum) in ids.iter().zip(&job.checksums) {
            let is_current = |words: &Vec<f32>| layout.checksum(id, cast_slice(words)) == checksum;
            found.extend(old.remove(&id).filter(is_current).map(|words| (id, words)));
        }
        if let Some(id) = ids.iter().find(|id| !found.contains_key(id)) {
            let table = view.state.tables.iter().find(|table| table.id == table_id);
            let name = table.map_or("", |table| &table.name);
            let first = match view.state.replicas {
                0 | 1 => "",
                _ => "if a server is away, try again once it is back, and else ",
            };
            let why = format!(
                "{}. No replica has a sound row for id {id}; {first}remove it from {name:?}, or \
                 restore a checkpoint",
                job.why
            );
            return Err(Error::new(ErrorKind::Corrupt, why));
        }
        let words = ids.iter().flat_map(|id| &found[id]).copied().collect();
        self.run(Effort::Bounded, move |shard| {
            for (_, misses) in &mut warming.misses {
                misses.words = misses.list.iter().flat_map(|it| &found[&it.id]).copied().collect();
                shard.cold().counts.mended.fetch_add(misses.list.len() as u64, Relaxed);
            }
            shard.cold().install(&shard.stripes, &warming).map(|()| words)
        })
        .await
    }

    /// A primary asks its backups in turn, or its learners for rows that it checks. The others ask
    /// the primary, since a backup may be behind.
    async fn fetch(
        &self,
        view: &View,
        fetch: &MendRows,
        ids: &[i64],
        connector: &Connector,
    ) -> HashMap<i64, Vec<f32>> {
        let mut by_holder = BTreeMap::<u64, Vec<i64>>::new();
        for &id in ids {
            let slot = &view.state.slots()[slot_of(id)];
            let mut holders = Vec::from_iter(slot.backups.iter().map(|it| it.node_id));
            if fetch.is_checked {
                let learner = slot.learner.filter(|it| it.catches_up).map(|it| it.node_id);
                holders = Vec::from_iter(learner.filter(|&it| it != self.replication.node_id));
            } else if slot.primary != self.replication.node_id {
                holders = vec![slot.primary];
            }
            holders.into_iter().for_each(|node| by_holder.entry(node).or_default().push(id));
        }
        let width = fetch.width as usize;
        let mut found = HashMap::new();
        for (node_id, mut ids) in by_holder {
            ids.retain(|id| !found.contains_key(id));
            let ask = async {
                let mut peer = connector.dial_member(view.state.member(node_id)?).await.ok()?;
                for ids in ids.chunks(most_ids(fetch.width)) {
                    let call = Call::MendRows(fetch.clone());
                    let (_, reply) =
                        peer.ask_with(call, view.state.version, &[cast_slice(ids)]).await.ok()?;
                    let (ids, words) = reply.split_at(reply.len() / (8 + 4 * width) * 8);
                    let rows = try_cast_slice::<_, f32>(words).ok()?.chunks_exact(width);
                    found
                        .extend(cast_slice::<_, i64>(ids).iter().copied().zip(rows.map(Vec::from)));
                }
                Some(())
            };
            let _ = timeout(REPLICATION_TIMEOUT, ask).await;
        }
        found
    }

    /// Answers another server with those of its ids that have sound rows here, and then their words.
    pub(crate) fn give_rows(&self, view: &View, fetch: MendRows, payload: &[u8]) -> Outcome {
        let ids = try_cast_slice::<_, i64>(payload)
            .ok()
            .filter(|ids| (1..=most_ids(fetch.width)).contains(&ids.len()));
        let ids = ids.ok_or_else(|| Error::invalid("the ids to fetch are malformed"))?;
        let mut sound = RecordBuffer::default();
        for index in 0..self.stripes.count() {
            let slots = self.stripes.slots_of(index);
            let own =
                Vec::from_iter(ids.iter().copied().filter(|&id| slots.contains(&slot_of(id))));
            let stripe = self.stripes.read(index);
            let mut whole = stripe.roles.held.difference(&stripe.unswept);
            if !fetch.is_checked {
                whole = whole.difference(&stripe.roles.learning);
            }
            if !own.iter().all(|&id| whole.contains(slot_of(id))) {
                return Err(moved());
            }
            if let Some(key) = &fetch.feature {
                let graph = self.graphs.get(fetch.table_id).ok_or_else(overtaken)?;
                let inputs = Vec::from_iter(own.iter().map(|&id| [id, 0]));
                let page = Page { skip: 0, most: 2 * BLOCK_BYTES, unfinished: false };
                let values = graph.read().values(std::slice::from_ref(key), &inputs, &page);
                drop(stripe);
                self.add_values(&own, values, fetch.width as usize, &mut sound);
            } else {
                let table = view.with_id(fetch.table_id).zip(stripe.tables.get(&fetch.table_id));
                let table = table.filter(|(held, _)| held.table.width() == fetch.width as usize);
                let (held, rows) = table.ok_or_else(overtaken)?;
                let mut all = RecordBuffer::default();
                let mut misses = rows.begin_export(&held.table, &own, &mut all);
                drop(stripe);
                let unsound = self.read_without_mending(&mut misses);
                all.fill(&misses);
                (0..all.ids.len())
                    .filter(|at| !unsound.contains(at))
                    .for_each(|at| sound.push(all.records(), at));
            }
        }
        let reply = Buffer::concat(&[cast_slice(&sound.ids), cast_slice(&sound.words)]);
        Ok((DONE, reply.map_err(no_buffer)?))
    }

    /// A damaged value reads as an empty one, which fits no row.
    fn add_values(&self, ids: &[i64], mut values: Values, width: usize, out: &mut RecordBuffer) {
        values.missed.iter_mut().for_each(|(_, misses)| drop(self.read_without_mending(misses)));
        let values = values.finish();
        let mut rest = &values.items[..];
        let mut words = vec![0.0; width];
        for (&id, &count) in ids.iter().zip(&values.counts).filter(|it| *it.1 != ABSENT) {
            if encode_value(rest.split_off(..count as usize).expect("it was counted"), &mut words) {
                out.ids.push(id);
                out.words.extend(&words);
            }
        }
    }

    /// Asking back would only find the other server's damage. Gives the positions of the damaged rows.
    fn read_without_mending(&self, misses: &mut Misses) -> HashSet<usize> {
        let damage = self.stripes.cold.as_ref().map(|cold| cold.file.read(&mut [misses]));
        damage.unwrap_or_default().iter().map(|it| misses.list[it.position].at).collect()
    }
}
