//! Takes each learner through its copy, part by part.

use std::sync::Arc;
use std::time::Duration;

use shardwell_control::replication::SlotCopy;
use shardwell_model::limits::REPLICATION_TIMEOUT;
use shardwell_model::{Error, ErrorKind};
use shardwell_store::POSITIONS;
use shardwell_wire::messages::TableKind;
use shardwell_wire::messages::request::Call;
use tokio::time::timeout;

use super::Shard;
use super::stripes::moved;
use super::workers::Effort;
use crate::transport::peer::{Connector, Peer, PeerError};

const COPY_RETRY_PAUSE: Duration = Duration::from_millis(100);
/// The slots of a graph that are copied under one hold of a stripe's lock.
const COPIED_GRAPH_SLOTS: usize = 4;

impl Shard {
    pub(super) async fn copy_to_learners(self: Arc<Self>, connector: Arc<Connector>) {
        let mut adopted = self.replication.adopted.subscribe();
        loop {
            adopted.mark_unchanged();
            let Some(copy) = self.copier().next() else {
                let _ = adopted.changed().await;
                continue;
            };
            if self.copy(copy, &connector).await.is_ok() {
                self.replication.primary().handle_copied(copy);
                self.replication.report_due.send_replace(());
            } else {
                let _ = timeout(COPY_RETRY_PAUSE, adopted.changed()).await;
            }
        }
    }

    /// Prepared writes go first, since the decisions that reach the learner meanwhile need them.
    async fn copy(self: &Arc<Self>, copy: SlotCopy, connector: &Connector) -> Result<(), Error> {
        let view = self.views.current();
        self.copy_part(move |shard| shard.copier().sessions_and_txns(copy)).await?;
        let mut learner = None;
        if copy.catches_up {
            let member = view.state.member(copy.learner).ok_or_else(moved)?;
            learner = Some(connector.dial_member(member).await.map_err(|_| moved())?);
        }
        let mut sent = 0;
        for table in &view.state.tables {
            let id = table.id;
            match (table.kind(), &mut learner) {
                (TableKind::Graph(_), _) => {
                    for slots in copy.slots.chunks(COPIED_GRAPH_SLOTS) {
                        self.copy_part(move |shard| shard.copier().graph(copy, id, &slots)).await?;
                    }
                }
                (TableKind::Sparse | TableKind::Dense(_), Some(learner)) => {
                    sent += self.catch_up(copy, id, learner).await?;
                }
                (TableKind::Sparse | TableKind::Dense(_), None) => {
                    let mut next = Some(0);
                    while let Some(from) = next {
                        let rows = move |shard: &Self| {
                            shard.copier().rows(copy, &shard.views.current(), id, from)
                        };
                        next = self.copy_part(rows).await?;
                    }
                }
            }
        }
        if let Some(learner) = view.state.member(copy.learner).filter(|_| copy.catches_up) {
            let slots = copy.slots.len();
            tracing::info!(
                "server {} has caught up on {slots} slots, with {sent} rows",
                learner.address
            );
        }
        Ok(())
    }

    /// Returns the number of rows that were sent.
    async fn catch_up(
        self: &Arc<Self>,
        copy: SlotCopy,
        id: u64,
        learner: &mut Peer,
    ) -> Result<usize, Error> {
        let mut sent = 0;
        let mut from = 0;
        let mut most = POSITIONS;
        while from < POSITIONS {
            let view = self.views.current();
            let version = view.state.version;
            let question = move |shard: &Self| shard.copier().question(copy, &view, id, from, most);
            let (compare, own) = self.run(Effort::Long, question).await?;
            let to = compare.to;
            let asked = timeout(REPLICATION_TIMEOUT, learner.ask(Call::Compare(compare), version));
            let answer = match asked.await {
                Ok(Ok((_, answer))) => answer,
                Ok(Err(PeerError::Refused(error))) if error.kind == ErrorKind::Overtaken => {
                    most = (to - from).div_ceil(2);
                    continue;
                }
                _ => return Err(moved()),
            };
            let mend = move |shard: &Self| {
                shard.copier().mend(copy, &shard.views.current(), id, own, &answer)
            };
            sent += self.copy_part(mend).await?;
            from = to;
        }
        Ok(sent)
    }

    /// Waits until the learner has what `send` has put in the log.
    async fn copy_part<T: Send + 'static>(
        self: &Arc<Self>,
        send: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let tenure = self.views.current().tenure;
        let sent = self.run(Effort::Long, send).await?;
        self.replication.flush(tenure, &self.views).await.map(|()| sent)
    }
}
