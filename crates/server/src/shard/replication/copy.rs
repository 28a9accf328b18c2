//! Gives learners their copies, a little at a time.
//!
//! A learner gets every new change as a backup does. The copy goes through the same log, so each
//! part of it is as new as all that came before it.

use std::sync::RwLockReadGuard;

use shardwell_control::replication::SlotCopy;
use shardwell_model::{Error, SlotSet, slot_of};
use shardwell_store::Export;
use shardwell_wire::messages::change::{Event, Session};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{Change, Edit, GraphWrite};

use super::Replication;
use super::record::{Record, Recorded, Touched, event, of_places};
use crate::shard::cold::{Need, Owner, Wanted};
use crate::shard::graph::Graphs;
use crate::shard::stripes::{Stripe, Stripes, moved};
use crate::shard::txn::prepared::SharedPrepared;
use crate::shard::view::{HeldTable, View};

/// Writes wait behind no more of a copy than about this.
const PART_BYTES: usize = 1 << 20;
const PART_ROWS: usize = 16 << 10;
const PART_SESSIONS: usize = 128;

pub(crate) struct Copier<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) prepared: &'a SharedPrepared,
    pub(crate) replication: &'a Replication,
}

impl Copier<'_> {
    /// The next copy to make, within one stripe.
    pub(crate) fn next(&self) -> Option<SlotCopy> {
        let mut copy = self.replication.primary().next_copy()?;
        copy.slots = self.stripes.split(&copy.slots).first()?.1;
        Some(copy)
    }

    /// Locks the copy's stripe, unless the copy has been called off.
    pub(super) fn lock(&self, copy: SlotCopy) -> Result<RwLockReadGuard<'_, Stripe>, Error> {
        let [(index, _)] = self.stripes.split(&copy.slots)[..] else {
            panic!("a copy lies in one stripe")
        };
        let stripe = self.stripes.read(index);
        if copy.is_wanted(&stripe.roles) { Ok(stripe) } else { Err(moved()) }
    }

    fn send(&self, stripe: &Stripe, copy: SlotCopy, records: Records) {
        for (slots, record) in records {
            self.replication.append(stripe, &[copy.learner], slots, record);
        }
    }

    /// Sends all that the slots hold beside their rows.
    pub(crate) fn sessions_and_txns(&self, copy: SlotCopy) -> Result<(), Error> {
        let stripe = self.lock(copy)?;
        self.send(&stripe, copy, sessions_and_txns(&stripe, self.prepared, &copy.slots));
        Ok(())
    }

    /// Sends some of the copy's slots of one graph.
    pub(crate) fn graph(
        &self,
        copy: SlotCopy,
        graph_id: u64,
        slots: &SlotSet,
    ) -> Result<(), Error> {
        let _pinned = self.stripes.warm(Need::Copy, 0, || {
            let mut wanted = Wanted::default();
            for (graph, slot) in self
                .graphs
                .get(graph_id)
                .iter()
                .flat_map(|it| slots.iter().map(move |slot| (it, slot)))
            {
                let classes = graph.read().classes_in(slot).into_iter().enumerate();
                classes.for_each(|(class, ids)| wanted.push(Owner::feature(graph_id, class), ids));
            }
            wanted
        })?;
        let stripe = self.lock(copy)?;
        let records = graph(self.graphs, graph_id, slots);
        assert!(
            records.iter().flat_map(|it| &it.1).all(|it| it.change.places.is_none()),
            "they are pinned"
        );
        self.send(&stripe, copy, records);
        Ok(())
    }

    /// Sends some rows of one table, and returns the position to go on from.
    pub(crate) fn rows(
        &self,
        copy: SlotCopy,
        view: &View,
        table_id: u64,
        from: u64,
    ) -> Result<Option<u64>, Error> {
        let stripe = self.lock(copy)?;
        let Some((entry, rows)) = view.with_id(table_id).zip(stripe.tables.get(&table_id)) else {
            return Ok(None);
        };
        let slots = copy.slots;
        let most = PART_BYTES.div_ceil(4 * entry.table.width());
        let mut ids = Vec::new();
        if from == 0 {
            // The ids that await admission go first: one that is admitted later is sent as a write.
            ids.extend(slots.iter().flat_map(|slot| rows.waiting_in(slot)));
        }
        let (scanned, next) = rows.scan(from, most.min(PART_ROWS));
        ids.extend(scanned.into_iter().filter(|&id| slots.contains(slot_of(id))));
        let next = next.filter(|_| rows.count_in(&slots) > 0);
        drop(stripe);
        self.send_images(copy, entry, ids).map(|()| next)
    }

    /// Sends the rows as they are by now.
    pub(super) fn send_images(
        &self,
        copy: SlotCopy,
        entry: &HeldTable,
        mut ids: Vec<i64>,
    ) -> Result<(), Error> {
        for ids in ids.chunks_mut(PART_BYTES.div_ceil(4 * entry.table.width())) {
            ids.sort_unstable_by_key(|&id| slot_of(id));
            let _pinned = self.stripes.warm(Need::Copy, 0, || {
                let mut wanted = Wanted::default();
                wanted.add(self.stripes, entry.id, ids);
                wanted
            })?;
            let stripe = self.lock(copy)?;
            let touched = [Touched { entry, ids, removed: false }];
            let record = stripe.record(Change::default(), &touched, &copy.slots);
            self.replication.append(&stripe, &[copy.learner], copy.slots, record);
        }
        Ok(())
    }
}

/// Each with its slots.
pub(crate) type Records = Vec<(SlotSet, Recorded)>;

/// All that some slots of a locked stripe hold beside their rows.
pub(crate) fn sessions_and_txns(
    stripe: &Stripe,
    prepared: &SharedPrepared,
    slots: &SlotSet,
) -> Records {
    let mut records = Records::new();
    for part in stripe.sessions.export(slots).chunks(PART_SESSIONS) {
        let sessions = part
            .iter()
            .map(|(session, applied)| Session { session: *session, applied: applied.concat() });
        let change = Change { sessions: sessions.collect(), ..Change::default() };
        records.push((*slots, Record::of(change, &[])));
    }
    let waiting = prepared.lock().waiting_in(None, slots);
    records
        .extend(waiting.iter().map(|it| (it.slots, it.write.record(Change::default(), &it.slots))));
    if slots.contains(0) {
        records.push((SlotSet::from_iter([0]), Record::of_job_snapshot(stripe)));
        records.extend(stripe.blobs.records().map(|record| (SlotSet::from_iter([0]), record)));
    }
    records
}

/// Some slots of a locked stripe in one graph: a clear, additions, and the places of cold values.
pub(crate) fn graph(graphs: &Graphs, graph_id: u64, slots: &SlotSet) -> Records {
    let Some(graph) = graphs.get(graph_id) else { return Records::new() };
    let record = |edit, payload: &[u8]| {
        let write = GraphWrite { graph_id, edit: Some(edit), ..GraphWrite::default() };
        Record::of(event(Event::GraphWrite(write)), &[payload])
    };
    let clear = Edit { action: Action::Clear.into(), ..Edit::default() };
    let mut records = vec![(*slots, record(clear, &[]))];
    for slot in slots.iter() {
        let graph = graph.read();
        let Export { edits, missed } = graph.export(slot);
        let of_slot = SlotSet::from_iter([slot]);
        records.extend(edits.into_iter().map(|(edit, payload)| (of_slot, record(edit, &payload))));
        for (class, key, misses) in missed {
            let ids = Vec::from_iter(misses.list.iter().map(|miss| miss.id));
            let (places, arrays) = graph.classes()[class].rows.pack_places_of(&ids);
            let change =
                Change { feature: Some(key), ..of_places(graph_id, places, misses.layout.width) };
            records.push((of_slot, Record::of(change, &[&arrays])));
        }
    }
    records
}
