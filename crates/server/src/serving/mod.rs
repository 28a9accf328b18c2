//! Serving what was trained: followers, read-only tokens, and the Redis protocol.
//!
//! The source's side of following is `shard/serving/feed.rs`.

mod catalog;
mod checkpoints;
mod copy;
pub(crate) mod follower;
mod link;
mod read;
pub(crate) mod read_only;
pub(crate) mod resp;
mod source;
pub(crate) mod tokens;

use std::sync::Arc;

use self::checkpoints::Checkpoints;
use self::follower::Follower;
use self::source::Source;
use crate::cluster::peers::Peers;
use crate::config::Upstream;

/// Keeps a follower's tables current, for as long as it runs.
pub(crate) async fn follow(follower: Arc<Follower>, peers: Arc<Peers>) {
    match follower.config.upstream.clone() {
        Upstream::Cluster(addresses) => {
            Source::new(follower, peers.connector.clone(), addresses).run().await;
        }
        Upstream::Checkpoints(url) => Checkpoints { follower, peers, url }.run().await,
    }
}
