//! Copies what a server holds into its log, a piece at a time, which lets older entries go.
//!
//! A piece is taken and queued under its stripe's lock. In a replay it therefore overwrites whatever
//! the changes before it have made of its rows, and the changes after it find them as they were.
//! Of a cold row it copies only the place, since the row is on the disk already.

use std::ops::Range;

use shardwell_model::{Error, SlotSet};
use shardwell_store::{POSITIONS, slots_at};
use shardwell_wal::{Cursor, Log};
use shardwell_wire::messages::Change;

use super::{Wal, entry};
use crate::memory::no_buffer;
use crate::shard::graph::Graphs;
use crate::shard::replication::copy::{self, Records};
use crate::shard::replication::record::{Record, Touched, of_places};
use crate::shard::stripes::{Stripe, Stripes};
use crate::shard::txn::prepared::{Header, SharedPrepared};
use crate::shard::view::{View, Views};

/// A request waits for no more than about this much to be copied.
const PIECE_BYTES: u64 = 256 << 10;
/// Even an empty table takes time to look at.
const LEAST_BYTES: u64 = 1 << 10;
/// No table has this id. It stands for sessions, prepared writes, the job snapshot and blobs.
const BESIDE_TABLES: u64 = 0;

pub(crate) struct Compactor<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) prepared: &'a SharedPrepared,
    pub(crate) wal: &'a Wal,
    pub(crate) views: &'a Views,
}

/// The live and the staged tables' ids, in order.
fn table_ids(view: &View) -> Vec<u64> {
    let live = view.state.tables.iter().map(|table| table.id);
    let mut ids = Vec::from_iter(live.chain(view.state.staged.iter().map(|table| table.id)));
    ids.sort_unstable();
    ids
}

fn held(stripe: &Stripe, within: &SlotSet) -> SlotSet {
    stripe.roles.held.difference(&stripe.unswept).intersection(within)
}

impl Compactor<'_> {
    fn log(&self) -> &Log {
        self.wal.log().expect("only a server with a log compacts it")
    }

    /// About the size of a round's copies.
    pub(crate) fn weigh(&self, view: &View) -> u64 {
        table_ids(view).into_iter().map(|id| self.weigh_table(view, id)).sum::<u64>()
            + self.weigh_beside_tables()
    }

    fn weigh_beside_tables(&self) -> u64 {
        LEAST_BYTES + self.stripes.read(0).blobs.bytes()
    }

    pub(crate) fn weigh_table(&self, view: &View, id: u64) -> u64 {
        let mut bytes = LEAST_BYTES;
        if let Some(graph) = self.graphs.get(id) {
            let graph = graph.read();
            let (nodes, edges) = graph.counts(&SlotSet::all());
            // An edge takes both its ends in the log, and a feature about what it takes in memory.
            bytes += (8 * nodes + 8 * edges + graph.bytes()) as u64;
        } else if let Some(held) = view.live_or_staged(id) {
            for index in 0..self.stripes.count() {
                if let Some(rows) = self.stripes.read(index).tables.get(&id) {
                    bytes += held.image_bytes(rows.count() - rows.cold_count() + rows.waiting());
                    bytes += rows.places().bytes() as u64;
                }
            }
        }
        bytes
    }

    /// The bytes that one call of `advance` or `copy_piece` is meant to queue.
    pub(crate) fn step_bytes(&self) -> u64 {
        PIECE_BYTES * self.stripes.count() as u64
    }

    /// Takes the round a step further, at most to its end. Returns the weight of what it copied.
    pub(crate) fn advance(&self) -> Result<u64, Error> {
        let log = self.log();
        let view = &self.views.current();
        let ids = table_ids(view);
        let mut at = log.cursor();
        let round = at.round;
        let mut weight = 0;
        while weight < self.step_bytes() && at.round == round {
            let after = |id: u64| match ids.get(ids.partition_point(|&other| other <= id)) {
                Some(&table_id) => Cursor { round, table_id, position: 0 },
                None => Cursor { round: round + 1, table_id: BESIDE_TABLES, position: 0 },
            };
            if at.table_id == BESIDE_TABLES {
                at = after(BESIDE_TABLES);
                self.copy_beside_tables(at)?;
                weight += self.weigh_beside_tables();
            } else {
                let Cursor { table_id, position, .. } = at;
                let (stretch, share) = self.piece(view, table_id, position);
                at = match stretch.end {
                    POSITIONS => after(table_id),
                    position => Cursor { position, ..at },
                };
                self.copy_piece(view, table_id, stretch, at)?;
                weight += share;
            }
            log.append_copies(at, []);
            let last_id = view.state.last_table_id;
            if at.round > round && self.views.current().state.last_table_id > last_id {
                // A table that was made meanwhile belongs to this round.
                log.note_copied(Cursor { round, table_id: last_id + 1, position: 0 });
                break;
            }
            log.note_copied(at);
        }
        Ok(weight)
    }

    /// The stretch of a table that is to be copied next, and its weight.
    pub(crate) fn piece(&self, view: &View, id: u64, from: u64) -> (Range<u64>, u64) {
        let weight = self.weigh_table(view, id);
        let pieces = weight.div_ceil(self.step_bytes());
        (from..POSITIONS.min(from + POSITIONS.div_ceil(pieces)), weight / pieces)
    }

    /// `end` is where the round goes on.
    pub(crate) fn copy_piece(
        &self,
        view: &View,
        id: u64,
        stretch: Range<u64>,
        end: Cursor,
    ) -> Result<(), Error> {
        if self.graphs.get(id).is_some() {
            let parts = self.stripes.split(&slots_at(&stretch));
            return parts
                .into_iter()
                .try_for_each(|(index, slots)| self.copy_graph(id, index, &slots, end));
        }
        let Some(entry) = view.live_or_staged(id) else { return Ok(()) };
        for (index, slots) in self.stripes.split(&SlotSet::all()) {
            let stripe = self.stripes.read(index);
            let slots = held(&stripe, &slots);
            let Some(rows) = stripe.tables.get(&id) else { continue };
            if rows.cold_count() > 0 {
                let (places, arrays) = rows.pack_places(stretch.clone(), &slots);
                let change = of_places(id, places, entry.table.width());
                self.queue(end, vec![(slots, Record::of(change, &[&arrays]))])?;
            }
            let ids = rows.hot_ids_at(stretch.clone(), &slots);
            if !ids.is_empty() {
                let touched = [Touched { entry, ids: &ids, removed: false }];
                self.queue(end, vec![(slots, stripe.record(Change::default(), &touched, &slots))])?;
            }
        }
        Ok(())
    }

    fn copy_graph(&self, id: u64, index: usize, slots: &SlotSet, end: Cursor) -> Result<(), Error> {
        // A restore fills a graph without this lock, so two copies must not overtake each other.
        let stripe = self.stripes.write(index);
        let slots = held(&stripe, slots);
        if slots.is_empty() {
            return Ok(());
        }
        let mut records = copy::graph(self.graphs, id, &slots);
        // A later decision needs these, and their own entries may go before this piece does.
        let waiting = self.prepared.lock().waiting_in(None, &slots);
        for prepared in waiting {
            if matches!(&prepared.write.0.header, Header::Edit(write, _) if write.graph_id == id) {
                let record = prepared.write.record(Change::default(), &prepared.slots);
                records.push((prepared.slots, record));
            }
        }
        self.queue(end, records)
    }

    fn copy_beside_tables(&self, end: Cursor) -> Result<(), Error> {
        self.stripes.split(&SlotSet::all()).into_iter().try_for_each(|(index, slots)| {
            let stripe = self.stripes.read(index);
            self.queue(end, copy::sessions_and_txns(&stripe, self.prepared, &held(&stripe, &slots)))
        })
    }

    fn queue(&self, end: Cursor, records: Records) -> Result<(), Error> {
        let entries = records.into_iter().map(|(slots, record)| Ok(entry(&slots, record?)));
        let entries = entries.collect::<Result<Vec<_>, _>>().map_err(no_buffer)?;
        self.log().append_copies(end, entries);
        Ok(())
    }
}
