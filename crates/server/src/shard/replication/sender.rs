//! Sends a primary's log to each of its secondaries.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use prost::Message;
use shardwell_model::limits::REPLICATION_TIMEOUT;
use shardwell_wire::messages::replicate::Entry;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Member, Replicate, Replicated};
use shardwell_wire::transport::frame;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{sleep, timeout};

use super::Replication;
use super::record::Record;
use crate::shard::Shard;
use crate::shard::view::Views;
use crate::transport::peer::{Connector, Peer, PeerError};

/// A batch takes no more entries once it has this much. A secondary works on it while it is in cache.
const BATCH_BYTES: usize = 2 << 20;
const BATCH_ENTRIES: usize = 256;
const SHORTEST_PAUSE: Duration = Duration::from_millis(1);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// A secondary that takes less than this in a second is failing.
const SLOWEST_BYTES: usize = 10 << 20;

/// Keeps one sender running for each secondary.
pub(crate) async fn run(shard: Arc<Shard>, connector: Arc<Connector>) {
    let mut adopted = shard.replication.adopted.subscribe();
    let mut tasks = JoinSet::new();
    let mut senders = HashMap::<(u64, u64), AbortHandle>::new();
    loop {
        let view = shard.views.current();
        let follows =
            |node_id: u64| view.roles.chains.iter().any(|(chain, _)| chain.contains(&node_id));
        // A server that was started again may have another address.
        let is_current = |(node_id, incarnation)| {
            follows(node_id)
                && view.state.member(node_id).is_some_and(|it| it.incarnation == incarnation)
        };
        senders.extract_if(|&key, _| !is_current(key)).for_each(|(_, sender)| sender.abort());
        for server in view.state.servers.iter().filter(|server| follows(server.node_id)) {
            senders.entry((server.node_id, server.incarnation)).or_insert_with(|| {
                let shard = shard.clone();
                let sender =
                    Sender { connector: connector.clone(), secondary: server.clone(), peer: None };
                tasks.spawn(async move { sender.run(&shard.replication, &shard.views).await })
            });
        }
        drop(view);
        tokio::select! {
            _ = adopted.changed() => {}
            Some(Err(error)) = tasks.join_next() => assert!(error.is_cancelled(), "a sender panicked"),
        }
    }
}

/// Entries for one secondary, with their records and the version of the state that it needs.
struct LogBatch {
    header: Replicate,
    records: Vec<Record>,
    version: u64,
}

struct Sender {
    connector: Arc<Connector>,
    secondary: Member,
    peer: Option<Peer>,
}

impl Sender {
    async fn run(mut self, replication: &Replication, views: &Views) {
        let node_id = self.secondary.node_id;
        let mut sendable = replication.sendable.subscribe();
        let mut pause = SHORTEST_PAUSE;
        loop {
            sendable.mark_unchanged();
            let Some(batch) = next_batch(replication, node_id, views.current().state.version)
            else {
                let _ = sendable.changed().await;
                continue;
            };
            let last = batch.header.entries.last().map_or(0, |entry| entry.index);
            let sent = replication.now();
            let has_begun_to_fail = match self.send(batch).await {
                Ok(Replicated { full: false }) => {
                    pause = SHORTEST_PAUSE;
                    replication.primary().handle_ack(node_id, last);
                    replication.acknowledged.send_replace(());
                    replication.sendable.send_replace(());
                    continue;
                }
                Ok(Replicated { full: true }) => replication
                    .primary()
                    .handle_full(node_id)
                    .then(|| "it is over its memory budget, or its disk is full".to_owned()),
                Err(why) => replication
                    .primary()
                    .handle_no_ack(node_id, sent, replication.now())
                    .then_some(why),
            };
            if let Some(why) = has_begun_to_fail {
                let address = &self.secondary.address;
                tracing::warn!("server {address} cannot keep copies of this one's slots: {why}");
                replication.report_due.send_replace(());
            }
            sleep(pause).await;
            pause = (2 * pause).min(LONGEST_PAUSE);
        }
    }

    async fn send(
        &mut self,
        LogBatch { header, records, version }: LogBatch,
    ) -> Result<Replicated, String> {
        let padded = records
            .iter()
            .flat_map(|record| [record.arrays(), frame::padding(record.arrays().len())]);
        let arrays: Vec<_> = padded.collect();
        let bytes: usize = arrays.iter().map(|array| array.len()).sum();
        let allowed = REPLICATION_TIMEOUT + Duration::from_secs((bytes / SLOWEST_BYTES) as u64);
        let sent = async {
            let mut peer = match self.peer.take() {
                Some(peer) => peer,
                None => self.connector.dial_member(&self.secondary).await?,
            };
            let (answer, _) = peer.ask_with(Call::Replicate(header), version, &arrays).await?;
            self.peer = Some(peer);
            Ok::<_, PeerError>(answer)
        };
        match timeout(allowed, sent).await {
            Ok(Ok(Answer::Replicated(replicated))) => Ok(replicated),
            Ok(Err(error)) => Err(error.to_string()),
            _ => Err("it does not answer".into()),
        }
    }
}

fn next_batch(replication: &Replication, secondary: u64, version: u64) -> Option<LogBatch> {
    let mut primary = replication.primary();
    let header = Replicate {
        primary: replication.node_id,
        stable: primary.log.stable(),
        entries: Vec::new(),
    };
    let mut batch = LogBatch { header, records: Vec::new(), version };
    let mut bytes = 0;
    for entry in primary.log.ready(secondary).take(BATCH_ENTRIES) {
        if bytes >= BATCH_BYTES {
            break;
        }
        let Record { change, range, .. } = &entry.record;
        let (version, number) = entry.stamp;
        bytes += range.len() + change.encoded_len();
        batch.version = batch.version.max(version);
        batch.header.entries.push(Entry {
            index: entry.index,
            version,
            number,
            slots: entry.slots.to_bytes(),
            change: Some((**change).clone()),
            bytes: range.len() as u64,
        });
        batch.records.push(entry.record.clone());
    }
    if batch.records.is_empty() {
        primary.handle_idle(secondary);
        return None;
    }
    Some(batch)
}
