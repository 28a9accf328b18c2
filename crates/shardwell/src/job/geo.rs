//! The local copies that a geo job trains between its exchanges with the servers.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use shardwell_memory::{Budget, Buffer, OutOfMemory};
use shardwell_store::{Absent, Batch, Change, RecordBuffer, Rows, Table};
use shardwell_wire::messages::Part;
use shardwell_wire::messages::write::Action;

use crate::cluster::RowCache;
use crate::table::{Distinct, Reading, WriteOp, Writing};
use crate::threads::lock;
use crate::{Cluster, Constant, Error, ErrorKind, Missing, Result, SparseSettings, SparseTable};

/// The optimizer's state stays here between exchanges, for a table's most recently trained rows.
const KEPT_BYTES: usize = 512 << 20;

#[derive(Default)]
pub(crate) struct Geo {
    /// Held through a step or an exchange. Pulls take only `copies`.
    turn: Mutex<()>,
    copies: Mutex<BTreeMap<String, Local>>,
}

struct Local {
    handle: SparseTable,
    /// Weights and the optimizer's state. The weights count only for ids that are in `base`.
    local: (Table, Rows),
    /// The rows touched since the last exchange, as the servers had them, with their tallies.
    base: (Table, Rows),
    clock: u64,
}

impl Local {
    fn new(handle: SparseTable) -> Result<Self> {
        let (name, dim) = (handle.name(), handle.dim() as u32);
        let mut base = SparseSettings::new(dim).with_init(Constant { value: 0.0 });
        let mut local = base;
        (local.optimizer, local.max_rows, base.track_scores) =
            (handle.settings().optimizer, Some(u64::MAX), true);
        if local.optimizer.is_none() {
            return Err(Error::invalid(format!(
                "table {name:?} has no optimizer, so it takes only assign and add"
            )));
        }
        let rows = |settings| {
            let table = Table::new(name, &settings).map_err(Error::invalid)?;
            Ok::<_, Error>((
                table,
                Rows::new(&table, shardwell_model::random_u64(), &Budget::new(usize::MAX)),
            ))
        };
        Ok(Self { local: rows(local)?, base: rows(base)?, handle, clock: 0 })
    }

    fn lacking(&self, ids: &[i64]) -> Vec<i64> {
        let mut found = vec![0; ids.len()];
        self.base.1.contains(ids, &mut found);
        ids.iter().zip(found).filter(|&(_, found)| found == 0).map(|(&id, _)| id).collect()
    }

    /// Calls `work` with the values of a write or a read in the store's order, stretch by stretch.
    fn each(
        writing: &Writing<'_>,
        mut work: impl FnMut(&[i64], &[f32]) -> Result<()>,
    ) -> Result<()> {
        let (ids, Some(blocks)) = (writing.distinct.ids(), writing.table.blocks()) else {
            return work(writing.distinct.ids(), writing.values);
        };
        ids.chunks(1).try_for_each(|id| {
            work(id, &writing.table.stretches(writing.values, id, 0, blocks.dim).concat())
        })
    }
}

fn write((table, rows): &mut (Table, Rows), change: Change, batch: Batch<'_>) -> Result<()> {
    if rows.write(table, change, batch).is_empty() { Ok(()) } else { Err(OutOfMemory.into()) }
}

/// The numbers that go with these ids.
fn length(table: &SparseTable, ids: &Distinct) -> usize {
    table.metadata().blocks().map_or(ids.ids().len() * table.dim(), |blocks| blocks.size)
}

impl Geo {
    pub(super) fn attach(cluster: &Cluster) -> Result<Arc<Self>> {
        let geo = Arc::default();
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
        let _turn = lock(&self.turn);
        let mut by_table = BTreeMap::<_, Vec<_>>::new();
        for writing in writings {
            WriteOp::new(Action::Push).check(&[*writing])?;
            by_table.entry(&writing.table.name).or_default().push(*writing);
        }
        self.fetch(cluster, &by_table.values().map(Vec::as_slice).collect::<Vec<_>>())?;
        let mut copies = lock(&self.copies);
        for (name, writings) in by_table {
            let Some(copy) = copies.get_mut(name) else { continue };
            copy.clock += 1;
            let (mut parts, micros) = (Vec::new(), copy.clock);
            for writing in &writings {
                Local::each(writing, |ids, values| {
                    parts.push((ids.to_vec(), values.to_vec()));
                    Ok(())
                })?;
                if writing.table.needs_tallies() {
                    let (ids, counted) = (writing.distinct.ids(), writing.distinct.tallies(None)?);
                    let (values, tallies) = (
                        &vec![0.0; ids.len() * writing.table.dim()],
                        writing.tallies.unwrap_or(&counted),
                    );
                    write(
                        &mut copy.base,
                        Change::Add,
                        Batch { ids, values, tallies: tallies.as_chunks().0, micros },
                    )?;
                }
            }
            let batches: Vec<_> = parts
                .iter()
                .map(|(ids, values)| Batch { ids, values, tallies: &[], micros })
                .collect();
            // The copy has the rate of the handle that it was made for.
            let lr = writings[0].lr.or(writings[0]
                .table
                .settings
                .optimizer
                .map(shardwell_wire::table::settings::rate_of));
            let tuned =
                writings[0].optimizer.map_or(Ok(copy.local.0), |it| copy.local.0.tuned(Some(it)));
            copy.local.1.push_mean(&tuned.expect("`fetch` checked it"), lr, &batches, 1);
        }
        Ok(())
    }

    /// Copies from the servers, in one round trip, the rows that are not here yet.
    fn fetch(&self, cluster: &Cluster, tables: &[&[Writing<'_>]]) -> Result<()> {
        let mut wanted = Vec::new();
        for writings in tables {
            let (about, mut copies) = (writings[0].table, lock(&self.copies));
            if writings.iter().any(|it| it.has_clicks) && !about.has_scores() {
                return Err(Error::invalid(format!(
                    "table {:?} counts no clicks; make it with track_scores",
                    about.name
                )));
            }
            let handle = SparseTable::resume(cluster, &about.describe())?;
            if !copies.get(&about.name).is_some_and(|it| it.is_for(&about.part(0))) {
                copies.insert(about.name.clone(), Local::new(handle.clone())?);
            }
            if let Some(optimizer) = writings[0].optimizer {
                copies[&about.name].local.0.tuned(Some(optimizer)).map_err(|why| {
                    Error::invalid(format!("table {:?} exists with {why}", about.name))
                })?;
            }
            let lacking: Vec<_> = writings
                .iter()
                .flat_map(|it| copies[&about.name].lacking(it.distinct.ids()))
                .collect();
            if !lacking.is_empty() {
                let ids = cluster.deduplicate(&lacking, None)?;
                wanted.push((Buffer::dirty(length(&handle, &ids))?, handle, ids));
            }
        }
        let readings = wanted.iter_mut().map(|(out, table, distinct)| Reading {
            table,
            distinct,
            missing: Missing::Init,
            out,
        });
        cluster.pull_from_servers(readings.collect())?;
        let mut copies = lock(&self.copies);
        for (values, table, distinct) in &wanted {
            let Some(copy) = copies.get_mut(table.name()) else { continue };
            Local::each(&Writing::new(table, distinct, values, None), |ids, values| {
                let batch = Batch { ids, values, tallies: &[], micros: copy.clock };
                write(&mut copy.local, Change::Assign, batch)
                    .and_then(|()| write(&mut copy.base, Change::Assign, batch))
            })?;
        }
        Ok(())
    }

    /// Adds this rank's changes, divided by `size`, to the servers. Pulls then read theirs again.
    pub(super) fn exchange(&self, cluster: &Cluster, size: u32) -> Result<()> {
        let _turn = lock(&self.turn);
        let changed = lock(&self.copies)
            .values()
            .filter(|it| it.base.1.count() > 0)
            .map(|it| it.changes(cluster, size))
            .collect::<Result<Vec<_>>>()?;
        let writings = changed.iter().map(|(table, ids, deltas, before)| {
            let writing = Writing::new(table, ids, deltas, None);
            if table.metadata().needs_tallies() {
                writing.with_tallies(before.scores.as_flattened(), false)
            } else {
                writing
            }
        });
        let sent = cluster.write_rows(WriteOp::new(Action::Add), &writings.collect::<Vec<_>>());
        // Changes that certainly did not arrive go with the next exchange.
        if !sent.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            for copy in lock(&self.copies).values_mut() {
                copy.base.1.clear();
                if copy.handle.metadata().dense.is_none() {
                    let most = KEPT_BYTES / Rows::bytes_for(&copy.local.0, 1);
                    shardwell_store::evict(
                        &mut [&mut copy.local.1],
                        &shardwell_model::SlotSet::all(),
                        most,
                    );
                }
            }
        }
        sent
    }
}

impl RowCache for Geo {
    fn holds_all(&self, table: &Part, ids: &[i64]) -> bool {
        let copies = lock(&self.copies);
        copies
            .get(&table.table)
            .is_some_and(|copy| copy.is_for(table) && copy.lacking(ids).is_empty())
    }

    fn overlay(&self, table: &Part, ids: &[i64], out: &mut [f32]) {
        let copies = lock(&self.copies);
        let dim = table.dim as usize;
        let Some(copy) = copies.get(&table.table).filter(|copy| copy.is_for(table)) else { return };
        let mut found = vec![0; ids.len()];
        copy.base.1.contains(ids, &mut found);
        let held: Vec<_> = (0..ids.len()).filter(|&at| found[at] != 0).collect();
        let mut rows = Vec::new();
        for held in held.chunks((64usize << 10).div_ceil(dim)) {
            rows.resize(held.len() * dim, 0.0);
            let wanted: Vec<_> = held.iter().map(|&at| ids[at]).collect();
            copy.local.1.read(&copy.local.0, &wanted, Absent::Zeros, &mut rows);
            for (&at, row) in held.iter().zip(rows.chunks(dim)) {
                let place = copy
                    .handle
                    .metadata()
                    .blocks()
                    .map_or(at * dim..(at + 1) * dim, |it| it.numbers(ids[at]));
                out[place.clone()].copy_from_slice(&row[..place.len()]);
            }
        }
    }
}

impl Local {
    /// A table of the same name may have been made anew.
    fn is_for(&self, table: &Part) -> bool {
        self.handle.metadata().part(0) == *table
    }

    fn changes(
        &self,
        cluster: &Cluster,
        size: u32,
    ) -> Result<(SparseTable, Distinct, Vec<f32>, RecordBuffer)> {
        let (ids, dim) =
            (cluster.deduplicate(&self.base.1.scan(0, usize::MAX).0, None)?, self.handle.dim());
        let (mut before, mut deltas) = (RecordBuffer::default(), vec![0.0; ids.ids().len() * dim]);
        self.base.1.export(&self.base.0, ids.ids(), &mut before);
        self.local.1.read(&self.local.0, ids.ids(), Absent::Zeros, &mut deltas);
        deltas
            .iter_mut()
            .zip(std::mem::take(&mut before.words))
            .for_each(|(now, then)| *now = (*now - then) / size as f32);
        if let Some(blocks) = self.handle.metadata().blocks() {
            let mut placed = vec![0.0; blocks.size];
            for (numbers, block) in
                ids.ids().iter().map(|&id| blocks.numbers(id)).zip(deltas.chunks(dim))
            {
                placed[numbers.clone()].copy_from_slice(&block[..numbers.len()]);
            }
            deltas = placed;
        }
        Ok((self.handle.clone(), ids, deltas, before))
    }
}
