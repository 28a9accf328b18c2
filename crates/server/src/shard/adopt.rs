//! Puts a newer state into effect: its tables, and this server's roles.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, PoisonError};
use std::time::{Duration, Instant};

use shardwell_model::{Error, SlotSet, mix, slot_of};
use shardwell_store::{Graph, Rows};
use shardwell_wire::messages::State;

use super::view::View;
use super::{Shard, SharedGraph, Stripe, lock};
use crate::tasks::blocking;

/// Lets waiting requests have a lock that a sweep keeps taking.
const SWEEP_PAUSE: Duration = Duration::from_micros(200);

impl Shard {
    pub(crate) async fn adopt(self: &Arc<Self>, state: State) -> Result<(), Error> {
        let (view, shard, ticket) =
            (View::new(state, self.node_id)?, self.clone(), lock(&self.log).ticket());
        let is_transferring = view.roles.led != view.roles.owned;
        // Not in the pool, where it could wait behind the very requests that wait for it.
        blocking(move || {
            shard.switch(view);
            Ok(())
        })
        .await?;
        self.news.send_replace(());
        let shard = self.clone();
        if !lock(&self.unswept).is_empty() {
            tokio::task::spawn_blocking(move || shard.sweep());
        }
        if is_transferring {
            let shard = self.clone();
            tokio::spawn(async move { (shard.flush(ticket).await, shard.news.send_replace(())) });
        }
        Ok(())
    }

    fn switch(&self, mut view: View) {
        let old = self.view();
        let (void, gained) =
            (view.roles.discarded_since(&old.roles), view.roles.owned.difference(&old.roles.owned));
        let learnt = old.roles.learning.difference(&view.roles.learning);
        if lock(&self.unswept).meets(&gained) {
            self.sweep();
        }
        let all = view.state.tables.iter().chain(&view.state.staged);
        let graph = |id| {
            self.graph(id).unwrap_or_else(|| Arc::new(SharedGraph(Graph::new(&self.budget).into())))
        };
        let graphs: HashMap<_, _> =
            all.filter(|it| it.schema.is_some()).map(|it| (it.id, graph(it.id))).collect();
        let all_graphs = || self.graphs.write().unwrap_or_else(PoisonError::into_inner);
        all_graphs().extend(graphs.clone());
        graphs
            .values()
            .filter(|_| !gained.is_empty())
            .for_each(|it| it.write().forget_checkpoints());

        let _long = self.pools.count_long();
        // Rows exist before a request can name their table, and go only after none can.
        for index in 0..self.stripes.len() {
            let (mut stripe, own) =
                (self.stripe_mut(index), |slots: &SlotSet| self.within(index, slots));
            let staged = view.staged.iter().map(|entry| (entry, self.allowance.overdraft));
            for (entry, overdraft) in view.tables().map(|entry| (entry, 0)).chain(staged) {
                // The same seed on every server lets a scan go on at another.
                let (budget, seed) =
                    (self.budget.with_overdraft(overdraft), mix(view.state.cluster_id ^ entry.id));
                let rows = stripe
                    .tables
                    .entry(entry.id)
                    .or_insert_with(|| Rows::new(&entry.table, seed, &budget));
                if rows.configure(&entry.table, entry.clock(self.tick())).is_err() {
                    tracing::error!("no memory for a table's new settings");
                }
                (!own(&gained).is_empty()).then(|| rows.forget_checkpoints());
                (!own(&learnt).is_empty()).then(|| rows.sort_by_age());
            }
            lock(&self.log).handle_roles(&old.roles, &view.roles, &own(&SlotSet::all()));
            lock(&self.stages).handle_roles(&own(&void), !gained.is_empty(), Instant::now());
            stripe.sessions.handle_discarded(&own(&void));
            if own(&void).contains(0) {
                stripe.memo = Default::default();
            }
            stripe.roles = view.roles.clone();
            let unswept = stripe.unswept.union(&own(&void));
            self.set_unswept(&mut stripe, unswept);
        }
        view.log_index = lock(&self.log).index();
        let view = Arc::new(view);
        self.view.send_replace(view.clone());
        self.acknowledged.send_replace(());
        self.stirred.send_replace(());

        let old_graphs = std::mem::replace(&mut *all_graphs(), graphs);
        drop(old_graphs);
        let live: HashSet<_> = view.tables().chain(&view.staged).map(|it| it.id).collect();
        for index in 0..self.stripes.len() {
            let mut stripe = self.stripe_mut(index);
            let dropped: Vec<_> = stripe.tables.extract_if(|id, _| !live.contains(id)).collect();
            // Returning gigabytes to the system takes a while, so unlock first.
            drop(stripe);
            drop(dropped);
        }
        view.tables().for_each(|entry| self.evict(&view, entry));
    }

    /// Removes what is left of the slots that this server no longer holds, a little at a time.
    pub(super) fn sweep(&self) {
        let _one_at_a_time = lock(&self.sweeping);
        for index in 0..self.stripes.len() {
            let (slots, tables) = {
                let stripe = self.stripe(index);
                (stripe.unswept, Vec::from_iter(stripe.tables.keys().copied()))
            };
            for id in tables.into_iter().filter(|_| !slots.is_empty()) {
                let mut next = Some(0);
                while let Some(from) = next {
                    next = self
                        .stripe_mut(index)
                        .tables
                        .get_mut(&id)
                        .and_then(|rows| sweep_some(rows, &slots, from));
                    next.inspect(|_| std::thread::sleep(SWEEP_PAUSE));
                }
            }
            let graphs = self.graphs.read().unwrap_or_else(PoisonError::into_inner).clone();
            graphs
                .values()
                .for_each(|graph| slots.iter().for_each(|slot| graph.write().clear(None, slot)));
            let mut stripe = self.stripe_mut(index);
            let unswept = stripe.unswept.difference(&slots);
            self.set_unswept(&mut stripe, unswept);
        }
        self.news.send_replace(());
    }

    fn set_unswept(&self, stripe: &mut Stripe, slots: SlotSet) {
        let mut all = lock(&self.unswept);
        *all = all.difference(&std::mem::replace(&mut stripe.unswept, slots)).union(&slots);
    }
}

fn sweep_some(rows: &mut Rows, slots: &SlotSet, from: u64) -> Option<u64> {
    let mut ids = Vec::new();
    let next = match rows.count_in(slots) {
        0 => None,
        all if all == rows.count() => {
            rows.clear_slots(slots);
            return None;
        }
        _ => rows.visit(from, |id| ids.extend(slots.contains(slot_of(id)).then_some(id))),
    };
    ids.extend(slots.iter().filter(|_| next.is_none()).flat_map(|slot| rows.waiting_in(slot)));
    rows.remove(&ids);
    next
}
