//! Sends a checked write, and again if its tables turn out to have changed.

use bytemuck::cast_slice;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Part, Write, request};

use super::blocks::{Block, blocks};
use super::write::{Order, Writing, check};
use crate::client::Client;
use crate::net::{Call, Conversation, Patience, Purpose};
use crate::{Error, ErrorKind, Result};

const MOST_ATTEMPTS: usize = 4;

/// Gives the number of rows that a shrink removed.
pub(crate) fn send(
    client: &Client,
    patience: &Patience,
    order: Order,
    writings: &[Writing<'_>],
) -> Result<u64> {
    check_clicks(client, patience, order, writings)?;
    let topology = client.topology()?;
    let tables: Vec<_> = writings.iter().map(|it| (it.distinct, it.table)).collect();
    let of_server = |index| match order.action.is_whole_table() {
        true => vec![vec![0..0; writings.len()]],
        false => blocks(&tables, index),
    };
    let plan: Vec<_> = (0..topology.servers.len()).map(of_server).collect();
    client.with_lane(|lane| {
        // Every attempt has the same sequences, so a server that took an earlier one skips it.
        let (session, first) = lane.reserve(plan.iter().map(Vec::len).sum());
        let template = Write {
            map_version: topology.routes.map_version,
            parts: Vec::new(),
            action: order.action.into(),
            session,
            sequence: 0,
            first_unanswered: first,
            decay: order.decay,
            min_score: order.min_score,
            attempt: order.attempt.map(|(_, attempt)| attempt),
            member: order.attempt.map_or(0, |(member, _)| member),
        };
        // What is staged changes nothing yet, so it fails like a read.
        let purpose = if order.attempt.is_some() { Purpose::Read } else { Purpose::Write };
        let (mut attempts, mut begun) = (1, false);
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
            let (with_counts, mut sequences): (Vec<_>, _) = (with_counts.collect(), first..);
            let mut conversations = Vec::new();
            for (server, blocks) in topology.servers.iter().zip(&plan).filter(|it| !it.1.is_empty())
            {
                let calls = blocks.iter().zip(&mut sequences).map(|(block, sequence)| {
                    call(client, Write { sequence, ..template.clone() }, &with_counts, &ids, block)
                });
                conversations.push(Conversation::new(server, calls.collect()));
            }
            let token = client.options.token.as_deref();
            let Err(error) = lane.exchange(&mut conversations, purpose, token, patience) else {
                return outcome(writings, &conversations);
            };
            let stale = conversations.iter().all(Conversation::is_done_or_stale);
            let retried =
                match stale && attempts < MOST_ATTEMPTS && error.kind() != ErrorKind::Interrupted {
                    true => {
                        begun |= conversations.iter().any(Conversation::may_have_written);
                        refresh(client, patience, order, writings, &ids, begun)
                    }
                    false => Err(error),
                };
            retried.map_err(|error| {
                if begun && purpose == Purpose::Write { error.in_doubt() } else { error }
            })?;
            attempts += 1;
        }
    })
}

fn call<'a>(
    client: &Client,
    mut write: Write,
    writings: &[Writing<'a>],
    table_ids: &[u64],
    block: &Block,
) -> Call<'a> {
    let (mut ids, mut values, mut tallies) = (Vec::new(), Vec::new(), Vec::new());
    for ((writing, &table_id), range) in writings.iter().zip(table_ids).zip(block) {
        let (width, tallied) =
            (write.action().values_per_id(writing.table.dim()), writing.tallies.is_some());
        write.parts.push(Part {
            lr: writing.lr,
            table_id,
            tallied,
            ..writing.table.part(range.len())
        });
        ids.push(cast_slice(&writing.distinct.ids()[range.clone()]));
        let stretches = writing.table.stretches(
            writing.values,
            &writing.distinct.ids()[range.clone()],
            range.start,
            width,
        );
        values.extend(stretches.into_iter().map(cast_slice::<_, u8>));
        tallies.extend(
            writing.tallies.map(|it| cast_slice::<_, u8>(&it[2 * range.start..2 * range.end])),
        );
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

fn outcome(writings: &[Writing<'_>], conversations: &[Conversation<'_>]) -> Result<u64> {
    let (mut removed, mut full) = (0, None);
    for conversation in conversations {
        for call in &conversation.calls {
            let Some(Answer::Written(written)) = &call.answer else {
                return Err(Error::unexpected("a receipt").in_doubt());
            };
            removed += written.removed;
            let mut ids: &[i64] = bytemuck::try_cast_slice(&call.arrays).unwrap_or_default();
            for (writing, &count) in writings.iter().zip(&written.refused) {
                let Some(ids @ [id, ..]) = ids.split_off(..count as usize) else { continue };
                let (server, name) = (&conversation.endpoint.name, &writing.table.name);
                let why = || {
                    format!(
                        "{server} has no memory for new rows of table {name:?}, such as id {id}; every other row was written"
                    )
                };
                full.get_or_insert_with(|| Error::new(ErrorKind::MemoryFull, why()))
                    .add_refused(name, ids);
            }
        }
    }
    full.map_or(Ok(removed), Err)
}
