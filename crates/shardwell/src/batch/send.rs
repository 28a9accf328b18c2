//! Sends a checked write, and again if its tables or the map turn out to have changed.

use bytemuck::cast_slice;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Part, Write, Written, request};

use super::Distinct;
use super::blocks::{Block, Runs, blocks, count};
use super::write::{Order, Writing, check};
use crate::about::About;
use crate::client::Client;
use crate::net::{Call, Conversation, Lane, Patience, Purpose};
use crate::topology::Topology;
use crate::{Error, ErrorKind, Result, SparseSettings};

const MOST_ATTEMPTS: usize = 4;

/// Gives the number of rows that a shrink removed.
pub(crate) fn send(
    client: &Client,
    patience: &Patience,
    order: Order,
    writings: &[Writing<'_>],
) -> Result<u64> {
    check_clicks(client, patience, order, writings)?;
    let tables: Vec<_> = writings.iter().map(|it| (it.distinct, it.table)).collect();
    let blocks = match order.action.is_whole_table() {
        true => vec![Block::without_ids(writings.len())],
        false => blocks(&tables),
    };
    client.with_lane(|lane| {
        // A block keeps its sequence however it is split later, so a slot that took it skips it.
        let (session, first) = lane.reserve(blocks.len());
        let template = Write {
            action: order.action.into(),
            session,
            first_unanswered: first,
            decay: order.decay,
            min_score: order.min_score,
            txn: order.txn.map(|(_, txn)| txn),
            member: order.txn.map_or(0, |(member, _)| member),
            ..Write::default()
        };
        // What is staged changes nothing yet, so it fails like a read.
        let purpose = if order.txn.is_some() { Purpose::Read } else { Purpose::Write };
        let mut sending = Sending {
            client,
            lane,
            tables: &tables,
            template,
            purpose,
            blocks,
            begun: false,
            stale: false,
            removed: 0,
            full: None,
        };
        let mut attempts = 1;
        loop {
            // Another thread may refresh a table, and all requests must agree about it.
            let ids: Vec<_> = writings.iter().map(|it| it.table.id()).collect();
            let tallied = |it: &Writing<'_>| {
                (order.action == Action::Push || it.tallies.is_some()) && it.table.needs_tallies()
            };
            let count = |it: &Writing<'_>| match (tallied(it), it.tallies) {
                (true, None) => it.distinct.tallies(None).map(Some),
                _ => Ok(None),
            };
            let counted = writings.iter().map(count).collect::<Result<Vec<_>>>()?;
            let with_counts = writings.iter().zip(&counted).map(|(it, counted)| Writing {
                tallies: counted.as_deref().or(it.tallies.filter(|_| tallied(it))),
                ..*it
            });
            let with_counts: Vec<_> = with_counts.collect();
            let retried = match client
                .routed(patience, |map, patience| sending.offer(map, patience, &with_counts, &ids))
            {
                Ok(()) => return sending.full.map_or(Ok(sending.removed), Err),
                Err(error)
                    if sending.stale
                        && attempts < MOST_ATTEMPTS
                        && error.kind() != ErrorKind::Interrupted =>
                {
                    refresh(client, patience, order, writings, &ids, sending.begun)
                }
                Err(error) => Err(error),
            };
            retried.map_err(|error| {
                if sending.begun && purpose == Purpose::Write { error.in_doubt() } else { error }
            })?;
            attempts += 1;
        }
    })
}

/// A write on its way, through any number of tries.
struct Sending<'a> {
    client: &'a Client,
    lane: &'a mut Lane,
    tables: &'a [(&'a Distinct, &'a About)],
    template: Write,
    purpose: Purpose,
    blocks: Vec<Block>,
    /// Some server may have applied some of it.
    begun: bool,
    /// The last try failed only because a table has changed.
    stale: bool,
    removed: u64,
    full: Option<Error>,
}

impl Sending<'_> {
    /// Sends what is left.
    fn offer(
        &mut self,
        topology: &Topology,
        patience: &Patience,
        writings: &[Writing<'_>],
        table_ids: &[u64],
    ) -> Result<()> {
        let (mut calls, mut origins) = (Vec::new(), Vec::new());
        for (number, block) in self.blocks.iter().enumerate() {
            for (server, runs) in block.route(self.tables, &topology.routes) {
                let mut write = Write {
                    sequence: self.template.first_unanswered + number as u64,
                    ..self.template.clone()
                };
                if write.action().is_whole_table() {
                    write.slots =
                        topology.routes.shares[server].intersection(&block.left).to_bytes();
                }
                calls.push((server, call(self.client, write, writings, table_ids, &runs)));
                origins.push((server, number));
            }
        }
        origins.sort_unstable();
        let (mut conversations, credentials) =
            (topology.conversations(calls), &self.client.atlas.credentials);
        let result = self.lane.exchange(&mut conversations, self.purpose, credentials, patience);
        self.begun |= conversations.iter().any(Conversation::may_have_written);
        self.stale = conversations.iter().all(Conversation::is_done_or_stale);
        for (call, (server, number)) in conversations.iter().flat_map(|it| &it.calls).zip(origins) {
            match &call.answer {
                Some(Answer::Written(written)) => {
                    let left = &mut self.blocks[number].left;
                    *left = left.difference(&topology.routes.shares[server]);
                    self.note(written, &call.arrays, &topology.servers[server].name);
                }
                Some(Answer::Refusal(_)) | None => {}
                Some(_) => return Err(Error::unexpected("a receipt")),
            }
        }
        result
    }

    fn note(&mut self, written: &Written, arrays: &[u8], server: &str) {
        self.removed += written.removed;
        let mut ids: &[i64] = bytemuck::try_cast_slice(arrays).unwrap_or_default();
        for ((_, About { name, .. }), &count) in self.tables.iter().zip(&written.refused) {
            let Some(ids @ [id, ..]) = ids.split_off(..count as usize) else { continue };
            let why = || {
                format!(
                    "{server} has no memory for new rows of table {name:?}, such as id {id}; every other row was written"
                )
            };
            self.full
                .get_or_insert_with(|| Error::new(ErrorKind::MemoryFull, why()))
                .add_refused(name, ids);
        }
    }
}

fn call<'a>(
    client: &Client,
    mut write: Write,
    writings: &[Writing<'a>],
    table_ids: &[u64],
    runs: &Runs,
) -> Call<'a> {
    let (mut ids, mut values, mut tallies) = (Vec::new(), Vec::new(), Vec::new());
    for ((writing, &table_id), runs) in writings.iter().zip(table_ids).zip(runs) {
        let (width, tallied) =
            (write.action().values_per_id(writing.table.dim()), writing.tallies.is_some());
        write.parts.push(Part {
            lr: writing.lr,
            tuned: writing.optimizer.map(|it| SparseSettings::default().with_optimizer(it)),
            table_id,
            tallied,
            ..writing.table.part(count(runs))
        });
        for run in runs {
            let theirs = &writing.distinct.ids()[run.clone()];
            ids.push(cast_slice(theirs));
            let stretches = writing.table.stretches(writing.values, theirs, run.start, width);
            values.extend(stretches.into_iter().map(cast_slice::<_, u8>));
            tallies.extend(
                writing.tallies.map(|it| cast_slice::<_, u8>(&it[2 * run.start..2 * run.end])),
            );
        }
    }
    values.extend(tallies);
    Call::with_arrays(request::Call::Write(write), client.state_version(), ids, values, Vec::new())
}

/// Catches up with the tables. A write is not carried over a restore that came after it.
fn refresh(
    client: &Client,
    patience: &Patience,
    order: Order,
    writings: &[Writing<'_>],
    ids: &[u64],
    begun: bool,
) -> Result<()> {
    for (writing, &id) in writings.iter().zip(ids) {
        let waited = order.made.elapsed();
        let age = writing.table.refresh(client, patience)?;
        if writing.table.id() != id && (begun || waited > age) {
            let name = &writing.table.name;
            return Err(Error::invalid(format!(
                "table {name:?} was restored or made again after this write began"
            )));
        }
    }
    check(order, writings).and_then(|()| check_clicks(client, patience, order, writings))
}

fn check_clicks(
    client: &Client,
    patience: &Patience,
    order: Order,
    writings: &[Writing<'_>],
) -> Result<()> {
    for Writing { table, .. } in
        writings.iter().filter(|it| it.has_clicks && !it.table.has_scores())
    {
        let (id, waited) = (table.id(), order.made.elapsed());
        let age = table.refresh(client, patience)?;
        if !table.has_scores() || table.id() != id && waited > age {
            return Err(Error::invalid(format!(
                "table {:?} counts no clicks; make it with track_scores",
                table.name
            )));
        }
    }
    Ok(())
}
