//! Pushes and other writes: merged and checked here, so that no server sees any part of a bad one.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use shardwell_memory::{Buffer, first_beyond};
use shardwell_model::Error as Refusal;
use shardwell_wire::messages::TxnId;
use shardwell_wire::messages::write::Action;
use shardwell_wire::table::settings::check_rate;

use super::chunks::check_table_count;
use super::send::{send, send_followed};
use super::{Distinct, FollowUp, SparseTable, TableMetadata};
use crate::cluster::{QueuedPush, Shared};
use crate::routing::{Client, Routes};
use crate::transport::Deadline;
use crate::{Cluster, Error, ErrorKind, Optimizer, Result};

/// One table's part of [`Cluster::push`].
#[derive(Clone, Copy, Debug)]
pub struct Push<'a> {
    pub(crate) table: &'a SparseTable,
    pub(crate) ids: &'a [i64],
    pub(crate) gradients: &'a [f32],
    pub(crate) lr: Option<f64>,
    pub(crate) clicks: Option<&'a [f32]>,
}

impl<'a> Push<'a> {
    /// A gradient for each of `ids`, one after another.
    pub fn new(table: &'a SparseTable, ids: &'a [i64], gradients: &'a [f32]) -> Self {
        Self { table, ids, gradients, lr: None, clicks: None }
    }

    /// Overrides the table's learning rate for this push.
    pub fn with_lr(self, lr: f64) -> Self {
        Self { lr: Some(lr), ..self }
    }

    /// Adds a number of clicks for each id, in a table with `track_scores`.
    pub fn with_clicks(self, clicks: &'a [f32]) -> Self {
        Self { clicks: Some(clicks), ..self }
    }
}

impl Cluster {
    /// Pushes to several tables, in one round trip to each server. If one push is refused, all are.
    pub fn push(&self, pushes: &[Push<'_>]) -> Result<()> {
        self.write(WriteOp::new(Action::Push), pushes).map(drop)
    }

    /// Like [`push`](Self::push), but returns once the gradients are copied. Later calls on this
    /// connection see the push. If it fails, the next of them gives its error and does nothing.
    pub fn push_without_waiting(&self, pushes: &[Push<'_>]) -> Result<()> {
        let shared = self.shared();
        shared.client.check_open()?;
        self.check_tables(pushes.iter().map(|push| &**push.table.metadata()))?;
        let prepared = OwnedWrite::new(&shared.client, WriteOp::new(Action::Push), pushes);
        match &prepared {
            Ok(prepared) => self.write_back(shared, Action::Push, &prepared.writings())?,
            Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error.clone()),
            Err(_) => {}
        }
        shared.close_at_exit();
        shared.pushes.submit(prepared)
    }

    /// Merges, checks and sends a write. Returns the number of rows that a shrink removed.
    pub(super) fn write(&self, op: WriteOp, writes: &[Push<'_>]) -> Result<u64> {
        let shared = self.shared();
        self.check_tables(writes.iter().map(|write| &**write.table.metadata()))?;
        // Merging first lets it overlap with the pushes that are still queued.
        let prepared = OwnedWrite::new(&shared.client, op, writes)?;
        let writings = prepared.writings();
        self.write_back(shared, op.action, &writings)?;
        let removed = send(&shared.client, op, &writings, &shared.begin()?)?;
        if matches!(op.action, Action::Remove | Action::Clear)
            && let Some(cache) = shared.row_cache()
        {
            for writing in &writings {
                cache.invalidate(&writing.table.name, writing.ids_for(op.action));
            }
        }
        Ok(removed)
    }

    /// Checks and sends a write whose ids are already distinct.
    pub(crate) fn write_rows(&self, op: WriteOp, writings: &[Writing<'_>]) -> Result<()> {
        self.write_rows_followed(op, writings, None)
    }

    /// The same, with a read in its round trip.
    pub(crate) fn write_rows_followed(
        &self,
        op: WriteOp,
        writings: &[Writing<'_>],
        follow_up: Option<&mut FollowUp<'_>>,
    ) -> Result<()> {
        self.check_tables(writings.iter().map(|writing| writing.table))?;
        op.check(writings)?;
        let shared = self.shared();
        self.write_back(shared, op.action, writings)?;
        send_followed(&shared.client, op, writings, follow_up, &shared.begin()?).map(drop)
    }

    /// The same for a geo job's own writes, which go to the servers and leave its local rows alone.
    pub(crate) fn write_to_servers(&self, op: WriteOp, writings: &[Writing<'_>]) -> Result<()> {
        op.check(writings)?;
        send(self.client(), op, writings, &self.begin()?).map(drop)
    }

    /// A geo job's steps came before this write, so their changes to its rows must go first.
    fn write_back(&self, shared: &Shared, action: Action, writings: &[Writing<'_>]) -> Result<()> {
        let Some(cache) = shared.row_cache() else { return Ok(()) };
        writings.iter().try_for_each(|writing| {
            cache.write_back(self, &writing.table.name, writing.ids_for(action))
        })
    }
}

/// What a write does to its rows.
#[derive(Clone, Copy)]
pub(crate) struct WriteOp {
    pub(super) action: Action,
    /// Of a shrink.
    pub(super) decay: f32,
    pub(super) min_score: f32,
    /// Prepares a push as part of this job member's transaction.
    pub(crate) txn: Option<(u64, TxnId)>,
    /// When the caller asked for the write. It is not applied to a table that is younger.
    pub(super) issued: Instant,
    /// It is not applied to any table but the one whose id the handle has.
    pub(super) is_pinned: bool,
}

impl WriteOp {
    pub(crate) fn new(action: Action) -> Self {
        Self {
            action,
            decay: 0.0,
            min_score: 0.0,
            txn: None,
            issued: Instant::now(),
            is_pinned: false,
        }
    }

    pub(crate) fn pinned(self) -> Self {
        Self { is_pinned: true, ..self }
    }

    /// Refuses what any server would refuse.
    pub(crate) fn check(self, writings: &[Writing<'_>]) -> Result<()> {
        check_table_count(writings.len())?;
        let is_in_txn = self.txn.is_some();
        let mut names = HashSet::new();
        for &Writing { table, distinct, values, lr, tallies, is_finite, .. } in writings {
            let name = &table.name;
            if !names.insert(name) && !is_in_txn {
                return Err(Error::invalid(format!("table {name:?} is in the push twice")));
            }
            if let Some(lr) = lr {
                check_rate("lr", lr)
                    .map_err(|why| Error::invalid(format!("table {name:?}: {why}")))?;
            }
            if let Some(blocks) = table.blocks() {
                // A server's refusal discards a step whole, so its gradients need not be read twice.
                check_dense(table, blocks.size, values, !is_in_txn)?;
                continue;
            }
            let ids = distinct.ids();
            table.check_length(ids.len() * self.action.values_per_id(table.dim()), values.len())?;
            if !(is_finite && self.action == Action::Push) {
                check_values(table, ids, values, self.action.largest(table.dtype()))?;
            }
            if let Some(tallies) = tallies {
                table.check_length(2 * ids.len(), tallies.len())?;
                check_values(table, ids, tallies, f32::MAX)?;
            }
        }
        Ok(())
    }
}

/// One table's part of a write whose ids are already distinct.
#[derive(Clone, Copy)]
pub struct Writing<'a> {
    pub(crate) table: &'a TableMetadata,
    pub(crate) distinct: &'a Distinct,
    pub(crate) values: &'a [f32],
    pub(crate) lr: Option<f64>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) tallies: Option<&'a [f32]>,
    pub(crate) has_clicks: bool,
    /// The values are known to be finite.
    pub(crate) is_finite: bool,
}

impl<'a> Writing<'a> {
    /// A row of `values` for each distinct id, and the rate in place of the table's.
    pub fn new(
        table: &'a SparseTable,
        distinct: &'a Distinct,
        values: &'a [f32],
        lr: Option<f64>,
    ) -> Self {
        let table = table.metadata();
        Self {
            table,
            distinct,
            values,
            lr,
            optimizer: None,
            tallies: None,
            has_clicks: false,
            is_finite: false,
        }
    }

    /// Takes this step with other settings of the table's kind of optimizer.
    pub fn with_optimizer(self, optimizer: Option<Optimizer>) -> Self {
        Self { optimizer, ..self }
    }

    /// Gives each id's occurrences and clicks. By default it occurred as in `distinct`, unclicked.
    pub fn with_tallies(self, tallies: &'a [f32], has_clicks: bool) -> Self {
        Self { tallies: Some(tallies), has_clicks, ..self }
    }

    /// The rows that `action` changes, or `None` for all.
    fn ids_for(&self, action: Action) -> Option<&'a [i64]> {
        if action.is_whole_table() { None } else { Some(self.distinct.ids()) }
    }
}

/// A write that has been checked, and owns its arrays.
pub(crate) struct OwnedWrite {
    op: WriteOp,
    parts: Vec<OwnedWriting>,
}

impl OwnedWrite {
    pub(crate) fn new(client: &Client, op: WriteOp, writes: &[Push<'_>]) -> Result<Self> {
        let routes = &client.topology()?.routes;
        let parts = writes.iter().map(|write| OwnedWriting::merge(op.action, write, routes));
        let prepared = Self { op, parts: parts.collect::<Result<_>>()? };
        op.check(&prepared.writings())?;
        Ok(prepared)
    }

    pub(crate) fn writings(&self) -> Vec<Writing<'_>> {
        self.parts.iter().map(OwnedWriting::borrow).collect()
    }
}

impl QueuedPush for OwnedWrite {
    fn bytes(&self) -> usize {
        let bytes = |writing: Writing<'_>| {
            size_of_val(writing.values)
                + size_of_val(writing.tallies.unwrap_or_default())
                + size_of_val(writing.distinct.ids())
                + size_of_val(writing.distinct.positions())
        };
        self.writings().into_iter().map(bytes).sum()
    }

    fn send(&self, client: &Client, deadline: &Deadline) -> Result<()> {
        send(client, self.op, &self.writings(), deadline).map(drop)
    }
}

struct OwnedWriting {
    /// Not the table's handle: dropping the last handle waits for the thread that sends this.
    table: Arc<TableMetadata>,
    distinct: Distinct,
    values: Buffer<f32>,
    lr: Option<f64>,
    /// If there were clicks.
    tallies: Option<Buffer<f32>>,
}

impl OwnedWriting {
    /// Merges the values of repeated ids.
    fn merge(action: Action, write: &Push<'_>, routes: &Arc<Routes>) -> Result<Self> {
        let &Push { table, ids, gradients: values, lr, clicks } = write;
        let table = table.metadata().clone();
        if let Some(blocks) = table.blocks() {
            let distinct = Distinct::of_blocks(blocks, routes)?;
            let values = Buffer::concat(&[values])?;
            return Ok(Self { table, distinct, values, lr, tallies: None });
        }
        let width = action.values_per_id(table.dim());
        table.check_length(ids.len() * width, values.len())?;
        let distinct = Distinct::new(ids, None, routes)?;
        let mut merged = Buffer::dirty(distinct.ids().len() * width)?;
        match action {
            Action::Push | Action::Add => distinct.reduce(width, values, &mut merged),
            Action::Assign => {
                // A sum keeps a NaN, but here a later repeat would hide it.
                check_values(&table, ids, values, f32::MAX)?;
                distinct.keep_last(width, values, &mut merged);
            }
            Action::Remove | Action::Clear | Action::Shrink => {}
        }
        let tallies = clicks.map(|clicks| distinct.tallies(Some(clicks))).transpose()?;
        Ok(Self { table, distinct, values: merged, lr, tallies })
    }

    fn borrow(&self) -> Writing<'_> {
        let Self { table, distinct, values, lr, tallies } = self;
        Writing {
            table,
            distinct,
            values,
            lr: *lr,
            optimizer: None,
            tallies: tallies.as_deref(),
            has_clicks: tallies.is_some(),
            is_finite: false,
        }
    }
}

fn check_dense(table: &TableMetadata, size: usize, values: &[f32], scan: bool) -> Result<()> {
    let name = &table.name;
    if values.len() != size {
        let given = values.len();
        return Err(Error::invalid(format!("table {name:?} has {size} numbers, not {given}")));
    }
    if scan && let Some(at) = first_beyond(values, f32::MAX) {
        return Err(Refusal::bad_value(name, None, values[at]).into());
    }
    Ok(())
}

fn check_values(table: &TableMetadata, ids: &[i64], values: &[f32], limit: f32) -> Result<()> {
    let Some(at) = first_beyond(values, limit) else { return Ok(()) };
    let id = ids[at / (values.len() / ids.len())];
    Err(Refusal::bad_value(&table.name, Some(id), values[at]).into())
}
