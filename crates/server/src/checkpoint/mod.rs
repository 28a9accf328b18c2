//! Saves, restores and copies. The coordinator leads them, one at a time, and every server does its share.

mod fan_out;
mod fill;
mod save;
mod share;
pub(crate) mod task;
mod turn;

use std::sync::Arc;

use shardwell_checkpoint::{Access, Storage};
use shardwell_model::{Error, ErrorKind};

use self::task::Task;
use crate::coordinator::Coordinator;
use crate::shard::Shard;
use crate::sync::blocking;
use crate::transport::peer::Connector;

/// Opens the storage at a URL, if this node may use it.
async fn open(access: &Access, task: &Task, url: &str) -> Result<Storage, Error> {
    let url = url.to_owned();
    let access = access.clone();
    let meter = task.meter.clone();
    blocking(move || Storage::open(&url, &access, meter)).await
}

/// What the coordinator needs to lead one save, restore or copy.
pub(crate) struct Lead {
    pub(crate) coordinator: Arc<Coordinator>,
    pub(crate) connector: Arc<Connector>,
    pub(crate) access: Access,
    pub(crate) task: Arc<Task>,
}

impl Lead {
    /// An error about what this node may do says which node that is.
    async fn open(&self, url: &str) -> Result<Storage, Error> {
        open(&self.access, &self.task, url).await.map_err(|error| {
            if error.kind != ErrorKind::Unauthorized {
                return error;
            }
            let coordinator = self.coordinator.cluster.published().state.coordinator.clone();
            error.within(format_args!(
                "the coordinator at {}",
                coordinator.unwrap_or_default().address
            ))
        })
    }
}

/// What a server needs to do its share of one.
pub(crate) struct Assist {
    pub(crate) shard: Arc<Shard>,
    pub(crate) access: Access,
    pub(crate) task: Arc<Task>,
    /// Of the state under which the coordinator has asked for it.
    pub(crate) version: u64,
}
