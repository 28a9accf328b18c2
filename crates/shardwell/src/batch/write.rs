//! Writes: merged and checked here, so that no server sees any part of a bad one.

use std::collections::HashSet;
use std::sync::Arc;

use shardwell_memory::{Buffer, first_non_finite};
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Part, Refusal, Write, request};
use shardwell_wire::settings::check_rate;

use super::Distinct;
use super::blocks::{Block, blocks, check_count};
use crate::client::Client;
use crate::net::{Call, Conversation, Lane, Patience, Purpose};
use crate::table::About;
use crate::topology::Topology;
use crate::{Error, Push, Result, SparseTable};

/// One table's share of a write.
#[derive(Clone, Copy)]
pub struct Writing<'a> {
    pub(crate) table: &'a About,
    distinct: &'a Distinct,
    values: &'a [f32],
    lr: Option<f64>,
}

impl<'a> Writing<'a> {
    /// A row of `values` for each distinct id, and the rate in place of the table's.
    pub fn new(
        table: &'a SparseTable,
        distinct: &'a Distinct,
        values: &'a [f32],
        lr: Option<f64>,
    ) -> Self {
        Self { table: table.about(), distinct, values, lr }
    }
}

struct OwnedWriting {
    table: Arc<About>,
    distinct: Distinct,
    values: Buffer<f32>,
    lr: Option<f64>,
}

/// A write that has been checked, and owns its arrays.
pub(crate) struct Prepared {
    action: Action,
    topology: Arc<Topology>,
    parts: Vec<OwnedWriting>,
}

impl Prepared {
    /// Merges the repeats among each table's ids.
    pub(crate) fn new(client: &Client, action: Action, writes: &[Push<'_>]) -> Result<Self> {
        let topology = client.topology()?;
        let mut parts = Vec::new();
        for &Push { table, ids, gradients: values, lr } in writes {
            let table = table.about();
            let width = action.values_per_id(table.dim());
            table.check_length(ids.len() * width, values.len())?;
            let distinct = Distinct::new(ids, None, &topology.routes)?;
            let mut merged = Buffer::dirty(distinct.ids().len() * width)?;
            match action {
                Action::Push | Action::Add => distinct.reduce(width, values, &mut merged),
                Action::Assign => {
                    // A sum keeps a NaN, but here a later repeat would hide it.
                    check_values(table, ids, values)?;
                    distinct.keep_last(width, values, &mut merged);
                }
                Action::Remove | Action::Clear => {}
            }
            parts.push(OwnedWriting { table: table.clone(), distinct, values: merged, lr });
        }
        let prepared = Self { action, topology, parts };
        check(action, &prepared.writings())?;
        Ok(prepared)
    }

    pub(crate) fn send(&self, client: &Client, patience: &Patience) -> Result<()> {
        send(client, &self.topology, patience, self.action, &self.writings())
    }

    pub(crate) fn bytes(&self) -> usize {
        let bytes = |it: Writing<'_>| {
            size_of_val(it.values)
                + size_of_val(it.distinct.ids())
                + size_of_val(it.distinct.positions())
        };
        self.writings().into_iter().map(bytes).sum()
    }

    fn writings(&self) -> Vec<Writing<'_>> {
        let parts = self.parts.iter();
        parts
            .map(|OwnedWriting { table, distinct, values, lr }| Writing {
                table,
                distinct,
                values,
                lr: *lr,
            })
            .collect()
    }
}

/// Checks and sends a write whose ids are already distinct.
pub(crate) fn send_checked(
    client: &Client,
    action: Action,
    writings: &[Writing<'_>],
) -> Result<()> {
    check(action, writings)?;
    send(client, &*client.topology()?, &client.begin()?, action, writings)
}

fn check(action: Action, writings: &[Writing<'_>]) -> Result<()> {
    check_count(writings.len())?;
    let mut names = HashSet::new();
    for &Writing { table, distinct, values, lr } in writings {
        let name = &table.name;
        if !names.insert(name) {
            return Err(Error::invalid(format!("table {name:?} is in the push twice")));
        }
        let rate = lr.map_or(Ok(()), |lr| check_rate("lr", lr));
        rate.map_err(|why| Error::invalid(format!("table {name:?}: {why}")))?;
        table
            .check_length(distinct.ids().len() * action.values_per_id(table.dim()), values.len())?;
        check_values(table, distinct.ids(), values)?;
    }
    Ok(())
}

fn check_values(table: &About, ids: &[i64], values: &[f32]) -> Result<()> {
    let Some(at) = first_non_finite(values) else { return Ok(()) };
    Err(Refusal::non_finite(&table.name, ids[at / table.dim()], values[at]).into())
}

fn send(
    client: &Client,
    topology: &Topology,
    patience: &Patience,
    action: Action,
    writings: &[Writing<'_>],
) -> Result<()> {
    let tables: Vec<_> = writings.iter().map(|it| (it.distinct, it.table.dim())).collect();
    let call = |lane: &mut Lane, block: Block| {
        let (mut parts, mut ids, mut values) = (Vec::new(), Vec::new(), Vec::new());
        for (writing, range) in writings.iter().zip(block) {
            let width = action.values_per_id(writing.table.dim());
            parts.push(Part { lr: writing.lr, ..writing.table.part(range.len()) });
            values.push(bytemuck::cast_slice(
                &writing.values[range.start * width..range.end * width],
            ));
            ids.push(bytemuck::cast_slice(&writing.distinct.ids()[range]));
        }
        let ((session, sequence), map_version) = (lane.next_write(), topology.routes.map_version);
        let write = Write { map_version, parts, action: action.into(), session, sequence };
        Call::with_arrays(
            request::Call::Write(write),
            client.state_version(),
            ids,
            values,
            Vec::new(),
        )
    };
    let compose = |lane: &mut Lane| {
        let conversations = topology.servers.iter().enumerate().filter_map(|(index, server)| {
            let blocks = match action {
                Action::Clear => vec![vec![0..0; writings.len()]],
                _ => blocks(&tables, index),
            };
            let calls: Vec<_> = blocks.into_iter().map(|block| call(lane, block)).collect();
            (!calls.is_empty()).then(|| Conversation::new(server, calls))
        });
        conversations.collect()
    };
    client.exchange(Purpose::Write, patience, compose).map(drop)
}
