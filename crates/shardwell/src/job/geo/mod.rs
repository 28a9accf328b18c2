//! The local rows that a geo job trains between its exchanges with the servers.
//!
//! A copy belongs to one table id, and ends when a restore, a drop or a replacement ends that id.
//! A row's unsent changes and optimizer state end when the servers lose the row.

mod catalog;
mod copy;
mod renewal;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex};

use shardwell_memory::Buffer;
use shardwell_wire::messages::Part;
use shardwell_wire::messages::write::Action;

use self::catalog::CatalogPoll;
use self::copy::LocalCopy;
use crate::cluster::RowCache;
use crate::table::{Distinct, Reading, WriteOp, Writing};
use crate::threads::lock;
use crate::{Cluster, Error, ErrorKind, Missing, Result, SparseTable, memory};

pub(super) struct Geo {
    /// The job's number of ranks, by which each divides its changes.
    ranks: u32,
    /// Held while rows are added, changed or sent. Only its holder makes a copy.
    turn: Mutex<()>,
    /// By table name. It is never held during a request, so pulls do not wait for a step.
    copies: Mutex<BTreeMap<String, LocalCopy>>,
    catalog: Mutex<CatalogPoll>,
    /// How many copies have ended with their tables.
    ended: AtomicU64,
}

/// Some distinct ids of a table that has a copy.
struct Selection {
    /// A handle to the very table that the copy is of.
    table: SparseTable,
    ids: Distinct,
}

impl Geo {
    pub(super) fn attach(cluster: &Cluster, ranks: u32) -> Result<Arc<Self>> {
        let geo = Arc::new(Self {
            ranks,
            turn: Mutex::default(),
            copies: Mutex::default(),
            catalog: Mutex::default(),
            ended: 0.into(),
        });
        if !cluster.attach_row_cache(&geo) {
            return Err(Error::invalid(
                "a connection runs one geo job at a time, since its pulls read that job's rows",
            ));
        }
        Ok(geo)
    }

    pub(super) fn detach(&self, cluster: &Cluster) {
        cluster.detach_row_cache(self);
        self.forget();
    }

    pub(super) fn forget(&self) {
        lock(&self.copies).clear();
    }

    /// One local step. All that can fail comes before the first row moves.
    pub(super) fn push(&self, cluster: &Cluster, writings: &[Writing<'_>]) -> Result<()> {
        let mut by_table = BTreeMap::<&str, Vec<_>>::new();
        for writing in writings {
            WriteOp::new(Action::Push).check(&[*writing])?;
            by_table.entry(&writing.table.name).or_default().push(*writing);
        }
        let of = |copy: &LocalCopy| by_table.get(copy.name()).map_or(&[][..], Vec::as_slice);
        let _turn = lock(&self.turn);
        self.poll_catalog(cluster)?;
        self.on_live_tables(cluster, || {
            by_table.values().try_for_each(|writings| self.open(cluster, writings))?;
            // A renewal would bring back a row that has gone.
            self.drop_vanished(cluster, |copy| copy.due_for_renewal(of(copy)))?;
            self.fetch(cluster, |copy| copy.lacking(of(copy)))?;
            self.renew(cluster, |copy| copy.due_for_renewal(of(copy)))
        })?;
        // A copy that has ended meanwhile takes its part of the step with it.
        let mut copies = lock(&self.copies);
        let steps = copies.values_mut().map(|copy| copy.prepare_step(of(copy)));
        let steps = steps.collect::<Result<Vec<_>>>()?;
        for (copy, step) in copies.values_mut().zip(steps) {
            copy.apply(step);
        }
        Ok(())
    }

    /// Adds this rank's part of its changes to the servers. Pulls then read those rows from there.
    pub(super) fn exchange(&self, cluster: &Cluster) -> Result<()> {
        self.exchange_where(cluster, |_| true)
    }

    fn exchange_where(&self, cluster: &Cluster, wanted: impl Fn(&LocalCopy) -> bool) -> Result<()> {
        let _turn = lock(&self.turn);
        self.poll_catalog(cluster)?;
        let changed =
            |copy: &LocalCopy| if wanted(copy) { copy.changed_ids() } else { Ok(Vec::new()) };
        let mut was_sent = Vec::new();
        let result = self.on_live_tables(cluster, || {
            was_sent.clear();
            self.drop_vanished(cluster, |copy| copy.may_have_vanished(changed(copy)?))?;
            let selections = self.select(cluster, changed)?;
            let mut changes = Vec::new();
            for selection in &selections {
                if let Some(copy) = lock(&self.copies).get(selection.table.name()) {
                    changes.push((selection, copy.changes(selection.ids.ids(), self.ranks)?));
                }
            }
            let writings = changes.iter().map(|(Selection { table, ids }, changes)| {
                Writing::new(table, ids, &changes.deltas, None)
                    .with_tallies(&changes.tallies, false)
            });
            was_sent.extend(selections.iter().map(|selection| selection.table.name().to_owned()));
            add(cluster, &writings.collect::<Vec<_>>())
        });
        // Changes that certainly did not arrive go with the next exchange.
        let may_retry =
            |error: &Error| matches!(error.kind(), ErrorKind::Unavailable | ErrorKind::OutOfMemory);
        if !result.as_ref().is_err_and(may_retry) {
            was_sent.iter().for_each(|name| self.with_copy(name, LocalCopy::end_period));
        }
        result
    }

    /// Copies rows from the servers, in one round trip.
    fn fetch(&self, cluster: &Cluster, ids: impl Fn(&LocalCopy) -> Result<Vec<i64>>) -> Result<()> {
        let selections = self.select(cluster, ids)?;
        let room = |Selection { table, ids }: &Selection| {
            let blocks = table.metadata().blocks();
            Buffer::dirty(blocks.map_or(ids.ids().len() * table.dim(), |blocks| blocks.size))
        };
        let mut values = selections.iter().map(room).collect::<Result<Vec<_>, _>>()?;
        cluster.shared().pull_from_servers(readings(&selections, &mut values))?;

        // A row that reads as new may have been removed since its optimizer state was kept here.
        let fetched = |copy: &LocalCopy| {
            let at = selections.iter().position(|selection| selection.table.name() == copy.name());
            at.map(|at| (selections[at].ids.ids(), &values[at]))
        };
        self.drop_vanished(cluster, |copy| match fetched(copy) {
            Some((ids, values)) => copy.may_have_stale_state(ids, values),
            None => Ok(Vec::new()),
        })?;
        for copy in lock(&self.copies).values_mut() {
            if let Some((ids, values)) = fetched(copy) {
                copy.insert(ids, values)?;
            }
        }
        Ok(())
    }

    /// Asks the servers about some rows, and forgets those that they do not have.
    fn drop_vanished(
        &self,
        cluster: &Cluster,
        ids: impl Fn(&LocalCopy) -> Result<Vec<i64>>,
    ) -> Result<()> {
        let selections = self.select(cluster, ids)?;
        if selections.is_empty() {
            return Ok(());
        }
        let room = |selection: &Selection| Buffer::dirty(selection.ids.ids().len());
        let mut found = selections.iter().map(room).collect::<Result<Vec<_>, _>>()?;
        cluster.shared().contains_on_servers(readings(&selections, &mut found))?;
        for (Selection { table, ids }, found) in selections.iter().zip(found) {
            let absent = ids.ids().iter().zip(&*found).filter(|&(_, &found)| found == 0);
            let absent = memory::collect(absent.map(|(&id, _)| id))?;
            self.with_copy(table.name(), |copy| copy.remove(&absent));
        }
        Ok(())
    }

    /// Adds zeros to rows, so that the servers neither expire nor evict what is being trained here.
    fn renew(&self, cluster: &Cluster, ids: impl Fn(&LocalCopy) -> Result<Vec<i64>>) -> Result<()> {
        let selections = self.select(cluster, ids)?;
        let length = |Selection { table, ids }: &Selection| ids.ids().len() * table.dim();
        let Some(longest) = selections.iter().map(length).max() else { return Ok(()) };
        let zeros = Buffer::zeroed(longest)?;
        let writings = selections.iter().map(|selection| {
            Writing::new(&selection.table, &selection.ids, &zeros[..length(selection)], None)
        });
        // Whatever became of the zeros, the step has not been made.
        add(cluster, &writings.collect::<Vec<_>>()).map_err(|error| match error.kind() {
            ErrorKind::OutcomeUnknown => error.of_kind(ErrorKind::Unavailable),
            _ => error,
        })?;
        for Selection { table, ids } in &selections {
            if let Some(copy) = lock(&self.copies).get_mut(table.name()) {
                copy.note_renewal(ids.ids())?;
            }
        }
        Ok(())
    }

    /// The ids that `ids` picks of each copy, leaving out the copies of which it picks none.
    fn select(
        &self,
        cluster: &Cluster,
        ids: impl Fn(&LocalCopy) -> Result<Vec<i64>>,
    ) -> Result<Vec<Selection>> {
        let routes = &cluster.client().topology()?.routes;
        let mut selections = Vec::new();
        for copy in lock(&self.copies).values() {
            let ids = ids(copy)?;
            if !ids.is_empty() {
                let ids = Distinct::new(&ids, None, routes)?;
                selections.push(Selection { table: copy.handle(cluster)?, ids });
            }
        }
        Ok(selections)
    }

    fn with_copy(&self, name: &str, work: impl FnOnce(&mut LocalCopy)) {
        if let Some(copy) = lock(&self.copies).get_mut(name) {
            work(copy);
        }
    }
}

impl RowCache for Geo {
    fn revalidate(&self, cluster: &Cluster) -> Result<()> {
        self.poll_catalog(cluster)?;
        // A step that is under way relies on the rows that it has fetched.
        let Ok(_turn) = self.turn.try_lock() else { return Ok(()) };
        self.on_live_tables(cluster, || self.drop_vanished(cluster, LocalCopy::expired_ids))
    }

    fn holds_all(&self, table: &Part, ids: &[i64]) -> bool {
        let copies = lock(&self.copies);
        copies.get(&table.table).is_some_and(|copy| copy.fits(table) && copy.holds_all(ids))
    }

    fn overlay(&self, table: &Part, ids: &[i64], out: &mut [f32]) {
        if let Some(copy) = lock(&self.copies).get(&table.table).filter(|copy| copy.fits(table)) {
            copy.overlay(ids, out);
        }
    }

    fn write_back(&self, cluster: &Cluster, table: &str, ids: Option<&[i64]>) -> Result<()> {
        let overlaps = |copy: &LocalCopy| ids.is_none_or(|ids| copy.holds_any(ids));
        if lock(&self.copies).get(table).is_some_and(overlaps) {
            self.exchange_where(cluster, |copy| copy.name() == table)?;
        }
        Ok(())
    }

    fn invalidate(&self, table: &str, ids: Option<&[i64]>) {
        let _turn = lock(&self.turn);
        match ids {
            Some(ids) => self.with_copy(table, |copy| copy.remove(ids)),
            None => drop(lock(&self.copies).remove(table)),
        }
    }
}

fn readings<'a, T: bytemuck::Pod>(
    selections: &'a [Selection],
    outs: &'a mut [Buffer<T>],
) -> Vec<Reading<'a, T>> {
    let reading = |(Selection { table, ids }, out): (&'a Selection, &'a mut Buffer<T>)| Reading {
        table,
        distinct: ids,
        missing: Missing::Init,
        out,
    };
    selections.iter().zip(outs).map(reading).collect()
}

/// Adds to the very tables that the handles were made for, and never to their successors.
fn add(cluster: &Cluster, writings: &[Writing<'_>]) -> Result<()> {
    cluster.write_to_servers(WriteOp::new(Action::Add).pinned(), writings)
}
