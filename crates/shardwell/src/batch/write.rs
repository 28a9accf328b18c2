//! Writes: merged and checked here, so that no server sees any part of a bad one.

use std::collections::HashSet;
use std::sync::Arc;
use std::time::Instant;

use shardwell_memory::{Buffer, first_beyond};
use shardwell_model::Error as Refusal;
use shardwell_wire::messages::TxnId;
use shardwell_wire::messages::write::Action;
use shardwell_wire::table::settings::check_rate;

use super::Distinct;
use super::blocks::check_count;
use super::send::send;
use crate::about::About;
use crate::client::Client;
use crate::net::Patience;
use crate::{Error, Optimizer, Push, Result, SparseTable};

/// What a write does, and when its caller asked for it.
#[derive(Clone, Copy)]
pub(crate) struct Order {
    pub(crate) action: Action,
    pub(crate) decay: f32,
    pub(crate) min_score: f32,
    /// Makes a push part of this member's step.
    pub(crate) txn: Option<(u64, TxnId)>,
    pub(super) made: Instant,
}

impl Order {
    pub(crate) fn new(action: Action) -> Self {
        Self { action, decay: 0.0, min_score: 0.0, txn: None, made: Instant::now() }
    }
}

/// One table's share of a write.
#[derive(Clone, Copy)]
pub struct Writing<'a> {
    pub(crate) table: &'a About,
    pub(crate) distinct: &'a Distinct,
    pub(crate) values: &'a [f32],
    pub(crate) lr: Option<f64>,
    pub(crate) optimizer: Option<Optimizer>,
    pub(crate) tallies: Option<&'a [f32]>,
    pub(crate) has_clicks: bool,
}

impl<'a> Writing<'a> {
    /// A row of `values` for each distinct id, and the rate in place of the table's.
    pub fn new(
        table: &'a SparseTable,
        distinct: &'a Distinct,
        values: &'a [f32],
        lr: Option<f64>,
    ) -> Self {
        let table = table.about();
        Self { table, distinct, values, lr, optimizer: None, tallies: None, has_clicks: false }
    }

    /// Takes this step with other settings of the table's kind of optimizer.
    pub fn with_optimizer(self, optimizer: Option<Optimizer>) -> Self {
        Self { optimizer, ..self }
    }

    /// Takes these in place of [`Distinct::tallies`] without clicks.
    pub fn with_tallies(self, tallies: &'a [f32], has_clicks: bool) -> Self {
        Self { tallies: Some(tallies), has_clicks, ..self }
    }
}

struct OwnedWriting {
    table: Arc<About>,
    distinct: Distinct,
    values: Buffer<f32>,
    lr: Option<f64>,
    /// If there were clicks.
    tallies: Option<Buffer<f32>>,
}

/// A write that has been checked, and owns its arrays.
pub(crate) struct Prepared {
    order: Order,
    parts: Vec<OwnedWriting>,
}

impl Prepared {
    /// Merges the repeats among each table's ids.
    pub(crate) fn new(client: &Client, order: Order, writes: &[Push<'_>]) -> Result<Self> {
        let (topology, action) = (client.topology()?, order.action);
        let mut parts = Vec::new();
        for &Push { table, ids, gradients: values, lr, clicks } in writes {
            let table = table.about();
            if let Some(blocks) = table.blocks() {
                let distinct = Distinct::of_blocks(blocks, &topology.routes)?;
                parts.push(OwnedWriting {
                    table: table.clone(),
                    distinct,
                    values: Buffer::concat(&[values])?,
                    lr,
                    tallies: None,
                });
                continue;
            }
            let width = action.values_per_id(table.dim());
            table.check_length(ids.len() * width, values.len())?;
            let distinct = Distinct::new(ids, None, &topology.routes)?;
            let mut merged = Buffer::dirty(distinct.ids().len() * width)?;
            match action {
                Action::Push | Action::Add => distinct.reduce(width, values, &mut merged),
                Action::Assign => {
                    // A sum keeps a NaN, but here a later repeat would hide it.
                    check_values(table, ids, values, f32::MAX)?;
                    distinct.keep_last(width, values, &mut merged);
                }
                Action::Remove | Action::Clear | Action::Shrink => {}
            }
            let tallies = clicks.map(|clicks| distinct.tallies(Some(clicks))).transpose()?;
            parts.push(OwnedWriting {
                table: table.clone(),
                distinct,
                values: merged,
                lr,
                tallies,
            });
        }
        let prepared = Self { order, parts };
        check(order, &prepared.writings())?;
        Ok(prepared)
    }

    /// Gives the number of rows that a shrink removed.
    pub(crate) fn send(&self, client: &Client, patience: &Patience) -> Result<u64> {
        send(client, patience, self.order, &self.writings())
    }

    pub(crate) fn bytes(&self) -> usize {
        let bytes = |it: Writing<'_>| {
            size_of_val(it.values)
                + size_of_val(it.tallies.unwrap_or_default())
                + size_of_val(it.distinct.ids())
                + size_of_val(it.distinct.positions())
        };
        self.writings().into_iter().map(bytes).sum()
    }

    pub(crate) fn writings(&self) -> Vec<Writing<'_>> {
        self.parts.iter().map(OwnedWriting::borrow).collect()
    }
}

impl OwnedWriting {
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
        }
    }
}

/// Checks and sends a write whose ids are already distinct.
pub(crate) fn send_checked(client: &Client, order: Order, writings: &[Writing<'_>]) -> Result<()> {
    check(order, writings)?;
    send(client, &client.begin()?, order, writings).map(drop)
}

pub(crate) fn check(order: Order, writings: &[Writing<'_>]) -> Result<()> {
    check_count(writings.len())?;
    let (mut names, action, staged) = (HashSet::new(), order.action, order.txn.is_some());
    for &Writing { table, distinct, values, lr, tallies, .. } in writings {
        let (name, ids) = (&table.name, distinct.ids());
        if !names.insert(name) && !staged {
            return Err(Error::invalid(format!("table {name:?} is in the push twice")));
        }
        let rate = lr.map_or(Ok(()), |lr| check_rate("lr", lr));
        rate.map_err(|why| Error::invalid(format!("table {name:?}: {why}")))?;
        if let Some(blocks) = table.blocks() {
            // A server's refusal discards a step whole, so its gradients need not be read twice.
            check_dense(table, blocks.size, values, !staged)?;
            continue;
        }
        table.check_length(ids.len() * action.values_per_id(table.dim()), values.len())?;
        check_values(table, ids, values, action.largest(table.dtype()))?;
        if let Some(tallies) = tallies {
            table.check_length(2 * ids.len(), tallies.len())?;
            check_values(table, ids, tallies, f32::MAX)?;
        }
    }
    Ok(())
}

fn check_dense(table: &About, size: usize, values: &[f32], scan: bool) -> Result<()> {
    if values.len() != size {
        return Err(Error::invalid(format!(
            "table {:?} has {size} numbers, not {}",
            table.name,
            values.len()
        )));
    }
    let bad = if scan { first_beyond(values, f32::MAX) } else { None };
    bad.map_or(Ok(()), |at| Err(Refusal::bad_value(&table.name, None, values[at]).into()))
}

fn check_values(table: &About, ids: &[i64], values: &[f32], limit: f32) -> Result<()> {
    let Some(at) = first_beyond(values, limit) else { return Ok(()) };
    Err(Refusal::bad_value(&table.name, Some(ids[at / (values.len() / ids.len())]), values[at])
        .into())
}
