//! What a server does without being asked: new states, expiry, and returning memory.

use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::Error;
use shardwell_wire::messages::State;
use tokio::time::sleep;

use super::Shard;
use super::replication::sender;
use super::workers::Effort;
use crate::sync::blocking;
use crate::transport::peer::Connector;

const EXPIRY_INTERVAL: Duration = Duration::from_millis(100);
const SESSION_EXPIRY_INTERVAL: Duration = Duration::from_secs(60);
/// Trimmed pages must be faulted in again, which a graph that is growing would keep paying for.
const TRIM_INTERVAL: Duration = Duration::from_secs(1);

impl Shard {
    pub(crate) fn start(self: &Arc<Self>, connector: Arc<Connector>) {
        self.lifecycle.supervise(self.clone().expire_rows());
        self.lifecycle.supervise(self.clone().expire_sessions());
        self.lifecycle.supervise(self.clone().trim_heap());
        self.lifecycle.supervise(self.clone().copy_to_learners(connector.clone()));
        if self.stripes.cold.is_some() {
            self.lifecycle.supervise(self.clone().tend_cold_rows());
            self.lifecycle.supervise(self.clone().mend_cold_rows(connector.clone()));
        }
        self.lifecycle.supervise(sender::run(self.clone(), connector));
    }

    /// Puts a newer state into effect.
    pub(crate) async fn adopt(self: &Arc<Self>, state: State) -> Result<(), Error> {
        let view = self.views.current().next(state, self.replication.node_id)?;
        let shard = self.clone();
        // Not in a pool, where it could wait behind the very requests that wait for it.
        blocking(move || {
            let _long = shard.workers.count_long();
            shard.adopter().adopt(view);
            Ok(())
        })
        .await?;
        self.replication.report_due.send_replace(());
        if !self.sweeper.unswept().is_empty() {
            let shard = self.clone();
            tokio::task::spawn_blocking(move || shard.sweep().run());
        }
        let view = self.views.current();
        if view.roles.led != view.roles.owned {
            // The coordinator completes a leader transfer once it hears that the log is flushed.
            let shard = self.clone();
            let tenure = view.tenure;
            tokio::spawn(async move {
                let _ = shard.replication.flush(tenure, &shard.views).await;
                shard.replication.report_due.send_replace(());
            });
        }
        Ok(())
    }

    async fn expire_rows(self: Arc<Self>) {
        loop {
            sleep(EXPIRY_INTERVAL).await;
            // A panic outside any request is noticed here.
            self.stop_if_torn();
            let view = self.views.current();
            if view.tables().any(|held| held.table.settings.ttl.is_some()) {
                let expire = move |shard: &Self| {
                    view.tables().for_each(|held| shard.tables().expire(held, &view.roles.owned));
                    Ok(())
                };
                let _ = self.run(Effort::Bounded, expire).await;
            }
        }
    }

    async fn expire_sessions(self: Arc<Self>) {
        loop {
            sleep(SESSION_EXPIRY_INTERVAL).await;
            let expire = |shard: &Self| {
                shard.stripes.for_each(|stripe| stripe.sessions.handle_tick(Instant::now()));
                Ok(())
            };
            let _ = self.run(Effort::Bounded, expire).await;
        }
    }

    /// Returns to the system what graphs and small tables have freed, where no request waits for it.
    async fn trim_heap(self: Arc<Self>) {
        loop {
            sleep(TRIM_INTERVAL).await;
            let budget = self.budgets.tables.clone();
            if budget.needs_trim() {
                let _ = tokio::task::spawn_blocking(move || budget.trim_heap()).await;
            }
        }
    }
}
