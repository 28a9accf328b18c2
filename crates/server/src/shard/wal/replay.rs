//! Fills an empty server from its log.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use prost::Message;
use shardwell_control::txn::Prepared;
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet, wall_micros};
use shardwell_store::Table;
use shardwell_wal::{Entry, Place, Recovered};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::{Change, Logged, State};

use crate::lifecycle::Lifecycle;
use crate::memory::no_buffer;
use crate::shard::replication::apply::Applier;
use crate::shard::replication::record::Record;
use crate::shard::stripes::{Stripe, Stripes};
use crate::shard::table::redo;
use crate::shard::txn::prepared::PreparedWrite;
use crate::shard::view::View;
use crate::shard::workers::{Workers, spread};

pub(crate) struct Replayer<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) workers: &'a Workers,
    pub(crate) lifecycle: &'a Lifecycle,
    pub(crate) applier: Applier<'a>,
}

/// An entry whose arrays fit its head.
struct Checked {
    slots: SlotSet,
    record: Record,
    prepared: Option<Prepared<PreparedWrite>>,
}

impl Replayer<'_> {
    /// Replays what concerns the tables of `state`, which must be the cluster's newest. After an
    /// error the server is empty. It blocks.
    pub(crate) fn replay(&self, place: Place, mut state: State) -> Result<Recovered, Error> {
        state.tables.extend(std::mem::take(&mut state.staged).into_iter().map(Into::into));
        let view = View::default().next(state, 0)?;
        let budget = &self.applier.budgets.tables;
        for graph in view.state.tables.iter().filter(|table| table.is_graph()) {
            self.applier.graphs.create_if_missing(graph.id, budget);
        }
        // Each row was accepted once.
        let unlimited = budget.with_overdraft(usize::MAX);
        self.stripes.for_each(|stripe| {
            stripe
                .tables
                .extend(view.tables().map(|held| (held.id, view.new_rows(held, &unlimited))));
        });
        let recovered = shardwell_wal::recover(place, |entries| self.apply_all(&view, entries));
        for (index, slots) in self.stripes.split(&SlotSet::all()) {
            let mut stripe = self.stripes.write(index);
            if recovered.is_err() {
                self.discard(&mut stripe, &slots, false);
            }
            stripe.tables.values_mut().for_each(|rows| rows.end_import(None));
        }
        for graph in self.applier.graphs.all() {
            (0..SLOTS).for_each(|slot| graph.write().shrink_to_fit(slot));
        }
        recovered
    }

    /// The slots in which some table has rows.
    pub(crate) fn slots_with_rows(&self) -> SlotSet {
        let mut slots = SlotSet::default();
        self.stripes.for_each(|stripe| {
            slots = stripe.tables.values().fold(slots, |all, rows| all.union(&rows.slots()));
        });
        slots
    }

    fn apply_all(&self, view: &View, entries: Vec<Entry>) -> Result<(), Error> {
        if self.lifecycle.closing.load(Relaxed) {
            return Err(Error::cancelled());
        }
        let entries = entries.into_iter().map(|entry| self.check(view, entry));
        let entries = entries.collect::<Result<Vec<_>, _>>()?;
        let in_stripe = |(index, slots): (usize, SlotSet)| {
            let mut stripe = self.stripes.write(index);
            let mut own = entries.iter().filter(|entry| entry.slots.meets(&slots));
            own.try_for_each(|entry| self.apply(view, &mut stripe, entry, &slots))
        };
        let applied =
            self.workers.install(|| spread(self.stripes.split(&SlotSet::all()), in_stripe));
        applied.into_iter().collect::<Result<(), _>>()?;
        let budgets = self.applier.budgets;
        if budgets.tables.used() as u64 > budgets.allowance.total {
            let why = "what it holds does not fit its budget; give it a larger --max-memory";
            return Err(Error::new(ErrorKind::MemoryFull, why));
        }
        Ok(())
    }

    fn check(&self, view: &View, Entry { head, payload, range }: Entry) -> Result<Checked, Error> {
        let Logged { slots, change } = Logged::decode(&head[..]).map_err(|error| {
            Error::invalid(format!("an entry of the log is malformed: {error}"))
        })?;
        let change = change.unwrap_or_default();
        if last_table_id(&change) > view.state.last_table_id {
            let why =
                "it has tables that the coordinator does not know, whose state must be an old copy";
            return Err(Error::invalid(why));
        }
        let record = Record { change: Arc::new(change), payload, range };
        let prepared = self.applier.check(&record)?;
        Ok(Checked { slots: SlotSet::from_bytes(&slots), record, prepared })
    }

    fn apply(
        &self,
        view: &View,
        stripe: &mut Stripe,
        Checked { slots, record, prepared }: &Checked,
        within: &SlotSet,
    ) -> Result<(), Error> {
        let is_whole = slots.is_subset(within);
        let slots = slots.intersection(within);
        if let Some(Event::Discard(discard)) = record.change.event {
            self.discard(stripe, &slots, discard.keeps_rows);
        }
        for header in record.change.rows.iter().filter(|header| header.scored) {
            // A table that no longer tracks scores may have been shrunk by them.
            let table = view.with_id(header.table_id).zip(stripe.tables.get_mut(&header.table_id));
            if let Some((held, rows)) = table.filter(|(held, _)| !held.table.settings.track_scores)
            {
                let mut scored: Table = held.table;
                scored.settings.track_scores = true;
                rows.configure(&scored, held.clock(wall_micros())).map_err(no_buffer)?;
            }
        }
        redo::replay(view, stripe, record, &slots, is_whole)?;
        self.applier.apply(view, stripe, record, prepared, &slots).map_err(no_buffer)
    }

    fn discard(&self, stripe: &mut Stripe, slots: &SlotSet, keeps_rows: bool) {
        stripe.forget(slots);
        self.applier.prepared.lock().handle_roles(slots, false, Instant::now());
        if !keeps_rows {
            stripe.tables.values_mut().for_each(|rows| rows.clear_slots(slots));
            for graph in self.applier.graphs.all() {
                slots.iter().for_each(|slot| graph.write().clear(None, slot));
            }
        }
    }
}

fn last_table_id(change: &Change) -> u64 {
    let of_event = match &change.event {
        Some(Event::Write(write)) => write.parts.iter().map(|part| part.table_id).max(),
        Some(Event::GraphWrite(write)) => Some(write.graph_id),
        _ => None,
    };
    change.rows.iter().map(|rows| rows.table_id).chain(of_event).max().unwrap_or(0)
}
