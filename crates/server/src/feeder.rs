//! Sends a primary's log to each of its followers.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::limits::REPLICATION_TIMEOUT;
use shardwell_wire::messages::Member;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::transport::frame;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::node::Node;
use crate::peer::{Peer, Trouble};
use crate::shard::Shard;

const RETRY_PAUSE: Duration = Duration::from_millis(10);
/// A follower that takes less in a second is failing.
const SLOWEST_BYTES: usize = 10 << 20;

pub(crate) async fn run(node: Arc<Node>, shard: Arc<Shard>) {
    let (mut views, mut tasks, mut feeders) =
        (shard.view.subscribe(), JoinSet::new(), HashMap::new());
    loop {
        let view = views.borrow_and_update().clone();
        let follows =
            |node_id: u64| view.roles.chains.iter().any(|(chain, _)| chain.contains(&node_id));
        feeders.extract_if(|&node_id, _| !follows(node_id)).for_each(
            |(node_id, feeder): (_, tokio::task::AbortHandle)| {
                feeder.abort();
                shard.set_failing(node_id, false);
            },
        );
        while tasks.try_join_next().is_some() {}
        for server in view.state.servers.iter().filter(|it| follows(it.node_id)) {
            feeders
                .entry(server.node_id)
                .or_insert_with(|| tasks.spawn(feed(node.clone(), shard.clone(), server.clone())));
        }
        drop(view);
        let _ = views.changed().await;
    }
}

async fn feed(node: Arc<Node>, shard: Arc<Shard>, follower: Member) {
    let (mut stirred, mut peer, mut failing_since) = (shard.stirred.subscribe(), None, None);
    loop {
        stirred.mark_unchanged();
        let Some((feed, version, records)) = shard.next_feed(follower.node_id) else {
            failing_since = None;
            let _ = stirred.changed().await;
            continue;
        };
        let (last, start) = (feed.entries.last().map_or(0, |it| it.index), Instant::now());
        let arrays: Vec<_> = records
            .iter()
            .flat_map(|it| [it.arrays(), frame::padding(it.arrays().len())])
            .collect();
        let patience = REPLICATION_TIMEOUT
            + Duration::from_secs(
                (arrays.iter().map(|it| it.len()).sum::<usize>() / SLOWEST_BYTES) as u64,
            );
        let sent = async {
            let mut link = match peer.take() {
                Some(link) => link,
                None => Peer::dial_member(&follower, &node).await?,
            };
            let (answer, _) = link.ask_with(Call::Replicate(feed), version, &arrays).await?;
            peer = Some(link);
            Ok::<_, Trouble>(answer)
        };
        let why = match timeout(patience, sent).await {
            Ok(Ok(Answer::Replicated(fed))) => {
                shard.acknowledge(follower.node_id, last);
                failing_since = None;
                fed.full.then(|| "it is over its memory budget".to_owned())
            }
            failed => {
                let failing = failing_since.get_or_insert(start).elapsed();
                sleep(failing.clamp(RETRY_PAUSE / 10, 10 * RETRY_PAUSE)).await;
                let why = failed
                    .ok()
                    .and_then(Result::err)
                    .map_or("it does not answer".into(), |it| it.to_string());
                (failing >= REPLICATION_TIMEOUT).then_some(why)
            }
        };
        if shard.set_failing(follower.node_id, why.is_some())
            && let Some(why) = why
        {
            tracing::warn!(
                "server {} cannot keep copies of this one's slots: {why}",
                follower.address
            );
        }
    }
}
