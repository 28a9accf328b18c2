//! Starts a server's share of a save, a restore or a copy.

use std::sync::Arc;

use shardwell_checkpoint::{Chain, Manifest, Stamp};
use shardwell_model::Error;
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::{CopyShare, Empty, LoadShare, SaveShare};

use super::{Assist, open};
use crate::shard::View;
use crate::sync::blocking;

impl Assist {
    pub(crate) async fn save(self, call: SaveShare) -> Result<End, Error> {
        let storage = open(&self.access, &self.task, &call.url).await?;
        let view = self.shard.views.at(self.version).await?;
        blocking(move || {
            let shares = self
                .shard
                .saver()
                .save(&view, &storage, &call, || self.task.note_graphs_saved())?;
            self.task.offer(serde_json::to_vec(&shares).expect("plain data"));
            Ok(End::Share(Empty {}))
        })
        .await
    }

    pub(crate) async fn load(self, call: LoadShare) -> Result<End, Error> {
        let storage = open(&self.access, &self.task, &call.url).await?;
        let view = self.shard.views.at(self.version).await?;
        self.fill(view, move |assist, view| {
            let manifest = Manifest::read(&storage, call.number)?;
            if manifest.stamp != (Stamp { number: call.number, id: call.checkpoint_id }) {
                return Err(Error::invalid(format!(
                    "its {} is not the coordinator's",
                    storage.location()
                )));
            }
            let chain = Chain::open(&storage, manifest)?;
            assist.shard.loader().load(view, &storage, &chain, &call.fillings)
        })
        .await
    }

    pub(crate) async fn copy(self, call: CopyShare) -> Result<End, Error> {
        let view = self.shard.views.at(self.version).await?;
        self.fill(view, move |assist, view| {
            assist.shard.loader().copy_tables(view, &assist.task.meter, &call.fillings)
        })
        .await
    }

    async fn fill(
        self,
        view: Arc<View>,
        fill: impl FnOnce(&Self, &View) -> Result<(), Error> + Send + 'static,
    ) -> Result<End, Error> {
        let (assist, view) = blocking(move || fill(&self, &view).map(|()| (self, view))).await?;
        assist.shard.log_staged(&view, &assist.task.meter).await?;
        Ok(End::Share(Empty {}))
    }
}
