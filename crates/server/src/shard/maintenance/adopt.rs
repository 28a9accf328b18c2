//! Puts a newer state into effect: its tables, and this server's roles.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use shardwell_control::replication::Roles;
use shardwell_model::SlotSet;
use shardwell_store::Rows;
use shardwell_wire::messages::change::{Discard, Event};

use super::sweep::Sweep;
use crate::lifecycle::Lifecycle;
use crate::memory::Budgets;
use crate::shard::graph::Graphs;
use crate::shard::replication::Replication;
use crate::shard::replication::record::{Record, event};
use crate::shard::stripes::{Stripe, Stripes};
use crate::shard::table::Tables;
use crate::shard::txn::prepared::SharedPrepared;
use crate::shard::view::{View, Views};

pub(crate) struct Adopter<'a> {
    pub(crate) views: &'a Views,
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) prepared: &'a SharedPrepared,
    pub(crate) replication: &'a Replication,
    pub(crate) budgets: &'a Budgets,
    pub(crate) lifecycle: &'a Lifecycle,
    pub(crate) sweep: Sweep<'a>,
    pub(crate) tables: Tables<'a>,
}

impl Adopter<'_> {
    /// Rows exist before a request can name their table, and go only after none can.
    pub(crate) fn adopt(&self, mut view: View) {
        let old = self.views.current().roles.clone();
        assert!(view.state.version > old.version, "states are put into effect in order");
        if old.version == 0 {
            view.dropped = self.replayed_and_gone(&view);
        }
        let gained = view.roles.owned.difference(&old.owned);
        if self.sweep.sweeper.unswept().meets(&gained) {
            self.sweep.run();
        }
        let changed = view.changed.iter().map(|table| &**table).chain(&view.state.staged);
        for graph in changed.filter(|table| table.is_graph()) {
            self.graphs.create_if_missing(
                &view,
                graph.id,
                &self.budgets.tables,
                self.stripes.tier(),
            );
        }
        if !gained.is_empty() {
            self.graphs.all().iter().for_each(|graph| graph.write().forget_checkpoints());
        }
        self.sort_learnt(&old, &view);
        for index in 0..self.stripes.count() {
            let mut stripe = self.stripes.write(index);
            self.update_tables(&mut stripe, index, &old, &view);
            self.update_roles(&mut stripe, index, &old, &view.roles);
        }
        view.tenure = self.replication.primary().log.tenure();
        let owned = view.roles.owned;
        if old.version == 0 {
            // Rows that expired while the server was down must not be read, or revived by a push.
            view.tables().for_each(|held| self.tables.expire(held, &owned));
        }
        let row_counts =
            view.set_quotas(self.replication.node_id, |id| self.tables.count(id, &owned) as u64);
        let view = Arc::new(view);
        self.views.publish(view.clone());
        self.replication.wake_for_new_view();

        self.graphs.retain(|id| !view.dropped.contains(&id));
        for index in 0..self.stripes.count() {
            let remove = |id| self.stripes.write(index).tables.remove(id);
            // Returning gigabytes to the system takes a while, so it is done without the lock.
            view.dropped.iter().map(remove).for_each(drop);
        }
        // Before a later state can fill the budget that the dropped tables have left.
        self.budgets.tables.trim_heap();
        view.changed_tables().for_each(|held| self.tables.evict(&view, held));
        self.replication.handle_adopted(view.roles.clone(), row_counts);
    }

    /// The tables and graphs that were dropped while the log was being replayed.
    fn replayed_and_gone(&self, view: &View) -> HashSet<u64> {
        let mut ids = HashSet::from_iter(self.graphs.ids());
        ids.extend(self.stripes.read(0).tables.keys());
        for table in view.state.tables.iter().map(|table| &**table).chain(&view.state.staged) {
            ids.remove(&table.id);
        }
        ids
    }

    /// Puts copied rows in order of age, holding a lock for one slot at a time.
    fn sort_learnt(&self, old: &Roles, view: &View) {
        for (index, slots) in self.stripes.split(&old.learning.difference(&view.roles.learning)) {
            for held in view.tables().filter(|held| held.table.is_timed()) {
                let sort = |rows: &mut Rows| rows.sort_next_slot(&slots);
                while self.stripes.write(index).tables.get_mut(&held.id).is_some_and(sort) {}
            }
        }
    }

    fn update_tables(&self, stripe: &mut Stripe, index: usize, old: &Roles, view: &View) {
        let gained = view.roles.owned.difference(&old.owned);
        let has_gained = !self.stripes.within(index, &gained).is_empty();
        let overdrawn = self.budgets.overdrawn();
        let live = view.changed_tables().map(|held| (held, &self.budgets.tables));
        for (held, budget) in live.chain(view.staged.iter().map(|held| (held, &overdrawn))) {
            let rows = stripe.tables.entry(held.id).or_insert_with(|| view.new_rows(held, budget));
            self.stripes.set_tier(rows, held);
            if rows.configure(&held.table, held.clock(self.tables.clock.tick())).is_err() {
                // The budget was checked, so the system itself is out of memory. To go on would
                // ignore the table's limits.
                self.lifecycle.fail("there is no memory for a table's new settings");
            }
            if has_gained {
                // This server does not know what the last checkpoint holds of its new slots.
                rows.forget_checkpoints();
            }
        }
    }

    fn update_roles(&self, stripe: &mut Stripe, index: usize, old: &Roles, new: &Arc<Roles>) {
        let wal = &self.replication.wal;
        let discarded = if old.version == 0 && wal.has_replayed() {
            new.discarded_after_replay()
        } else {
            new.discarded_since(old)
        };
        let discarded = self.stripes.within(index, &discarded);
        let emptied = discarded.difference(&new.catching_up);
        for (slots, keeps_rows) in [(emptied, false), (discarded.difference(&emptied), true)] {
            wal.append(&slots, || Record::of(event(Event::Discard(Discard { keeps_rows })), &[]));
        }
        let has_gained = !new.owned.is_subset(&old.owned);
        self.replication.primary().log.handle_roles(
            old,
            new,
            &SlotSet::range(self.stripes.slots_of(index)),
        );
        self.prepared.lock().handle_roles(&discarded, has_gained, Instant::now());
        stripe.forget(&discarded);
        stripe.roles = new.clone();
        let unswept = stripe.unswept.union(&emptied);
        self.sweep.sweeper.set_unswept(stripe, unswept);
    }
}
