//! Fills an empty server from its log.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use prost::Message;
use shardwell_control::txn::Prepared;
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet, wall_micros};
use shardwell_store::{Misplaced, Places, Table};
use shardwell_wal::{Entry, Place, Recovered};
use shardwell_wire::messages::change::Event;
use shardwell_wire::messages::{Change, Logged, State};

use crate::lifecycle::Lifecycle;
use crate::memory::no_buffer;
use crate::shard::cold::{GROWTH_A_BYTE, Need, Pin, Wanted};
use crate::shard::replication::apply::Applier;
use crate::shard::replication::record::Record;
use crate::shard::stripes::{Stripe, Stripes};
use crate::shard::table::batch::pick;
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
            self.applier.graphs.create_if_missing(&view, graph.id, budget, self.stripes.tier());
        }
        // Each row was accepted once.
        let unlimited = budget.with_overdraft(usize::MAX);
        self.stripes.for_each(|stripe| {
            for held in view.tables() {
                let mut rows = view.new_rows(held, &unlimited);
                self.stripes.set_tier(&mut rows, held);
                stripe.tables.insert(held.id, rows);
            }
        });
        let cold = self.stripes.cold.as_ref().expect("a server with a log has a folder");
        cold.is_replaying.store(true, Relaxed);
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
        // A log that could not be replayed stays as it is, and so must the rows that it names.
        if recovered.is_ok() {
            cold.file.end_claims();
            cold.is_replaying.store(false, Relaxed);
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
            let mut own = entries.iter().filter(|entry| entry.slots.meets(&slots));
            own.try_for_each(|entry| {
                let _pinned = self.warm(&entry.record, &entry.slots.intersection(&slots))?;
                self.apply(view, &mut self.stripes.write(index), entry, &slots)
            })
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

    /// Makes room for an entry, and brings in the rows whose gradients it has.
    fn warm(&self, record: &Record, slots: &SlotSet) -> Result<Option<Pin>, Error> {
        let bytes = record.arrays().len();
        let pushed = redo::pushes(record)?;
        if let (Some(cold), Some(_)) = (&self.stripes.cold, record.change.places) {
            cold.activate();
        }
        self.stripes.warm(Need::Apply, GROWTH_A_BYTE * bytes, || {
            let mut wanted = Wanted::default();
            for (part, batch) in &pushed {
                pick(*batch, slots)
                    .iter()
                    .for_each(|run| wanted.add(self.stripes, part.table_id, run.ids));
            }
            wanted.with_bytes(if pushed.is_empty() { 2 * bytes } else { 0 })
        })
    }

    /// Makes rows cold, whose words the file has.
    fn place(
        &self,
        view: &View,
        stripe: &mut Stripe,
        record: &Record,
        slots: &SlotSet,
    ) -> Result<(), Error> {
        let (Some(cold), Some(header)) = (&self.stripes.cold, record.change.places) else {
            return Ok(());
        };
        let malformed = || Error::invalid("an entry of the log is malformed");
        let graph = self.applier.graphs.get(header.table_id);
        let mut graph = graph.as_ref().map(|graph| graph.write());
        let table = view.with_id(header.table_id).zip(stripe.tables.get_mut(&header.table_id));
        let (rows, now) = match (graph.as_mut().zip(record.change.feature.as_ref()), table) {
            (Some((graph, key)), _) => {
                (graph.open_class(key, header.width as usize).ok_or_else(malformed)?, 0)
            }
            (None, Some((held, rows))) => (rows, held.clock(wall_micros())),
            (None, None) => return Ok(()),
        };
        let places =
            Places { count: header.count as usize, timed: header.timed, scored: header.scored };
        if places.bytes() != record.arrays().len() {
            return Err(malformed());
        }
        rows.unpack_places(&cold.file, places, record.arrays(), slots, now).map_err(|why| match why
        {
            Misplaced::OutOfMemory => Error::unavailable("the system has no memory for its rows"),
            Misplaced::Beyond(extent) => {
                let path = cold.file.path();
                let why =
                    format!("{path:?} is missing or cut short: the log names its extent {extent}");
                Error::new(ErrorKind::Corrupt, why)
            }
        })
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
        for header in record.change.rows.iter().chain(&record.change.places).filter(|it| it.scored)
        {
            // A table that no longer tracks scores may have been shrunk by them.
            let table = view.with_id(header.table_id).zip(stripe.tables.get_mut(&header.table_id));
            if let Some((held, rows)) = table.filter(|(held, _)| !held.table.settings.track_scores)
            {
                let mut scored: Table = held.table;
                scored.settings.track_scores = true;
                rows.configure(&scored, held.clock(wall_micros())).map_err(no_buffer)?;
            }
        }
        self.place(view, stripe, record, &slots)?;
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
    change
        .rows
        .iter()
        .chain(&change.places)
        .map(|rows| rows.table_id)
        .chain(of_event)
        .max()
        .unwrap_or(0)
}
