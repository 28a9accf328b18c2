//! Sends a checked write, and again if its tables turn out to have changed.

use bytemuck::cast_slice;
use shardwell_memory::Buffer;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Part, Precision, Write, request};

use super::chunks::{Chunks, Piece, count};
use super::follow_up::{FollowUp, Followed};
use super::{WriteOp, Writing};
use crate::routing::{Client, Request, Scatter, Split, Topology};
use crate::transport::{Call, Deadline, Purpose, Response, Session};
use crate::{Error, ErrorKind, Result, SparseSettings};

/// How often a write catches up with tables that keep changing.
const MOST_REFRESHES: usize = 3;

/// Returns the number of rows that a shrink removed.
pub(super) fn send(
    client: &Client,
    op: WriteOp,
    writings: &[Writing<'_>],
    deadline: &Deadline,
) -> Result<u64> {
    send_followed(client, op, writings, None, deadline)
}

pub(super) fn send_followed(
    client: &Client,
    op: WriteOp,
    writings: &[Writing<'_>],
    follow_up: Option<&mut FollowUp<'_>>,
    deadline: &Deadline,
) -> Result<u64> {
    check_clicks(client, op, writings, deadline)?;
    // A prepared write changes nothing yet, so it fails like a read.
    let purpose = if op.txn.is_some() { Purpose::Read } else { Purpose::Write };
    client.with_session(|session| {
        let mut write = Outgoing::new(op, writings, client.options.precision, session)?;
        let mut scatter = Scatter::new(client, session, purpose);
        let mut refreshes = 0;
        let names = writings.iter().map(|writing| &*writing.table.name).collect();
        let mut work = Followed { write: &mut write, names, follow_up };
        while let Err(error) = scatter.run(&mut work, deadline) {
            let is_interrupted = error.kind() == ErrorKind::Interrupted;
            if !scatter.is_stale || is_interrupted || refreshes == MOST_REFRESHES {
                return Err(error);
            }
            refreshes += 1;
            let refreshed = work.write.refresh(client, scatter.may_have_written, deadline);
            refreshed.map_err(|error| scatter.qualify(error))?;
        }
        write.memory_full.map_or(Ok(write.removed), Err)
    })
}

/// A write on its way, through any number of tries.
struct Outgoing<'a> {
    op: WriteOp,
    writings: &'a [Writing<'a>],
    /// One for each of `writings`, as is `narrowed`.
    targets: Vec<Target>,
    narrowed: Vec<Option<Narrowed>>,
    /// What all its requests have in common.
    template: Write,
    chunks: Chunks<'a>,
    removed: u64,
    /// The error for the ids that found no memory, if any did.
    memory_full: Option<Error>,
}

/// A snapshot of a table's metadata: another thread may refresh that, and all requests must agree.
struct Target {
    id: u64,
    takes_tallies: bool,
    /// The occurrences of each id, if the table needs them and the caller gave none.
    counted: Option<Buffer<f32>>,
}

/// A table's gradients in 16 bits.
struct Narrowed {
    bits: Buffer<u16>,
    exponent: i32,
}

impl Narrowed {
    fn of(gradients: &[f32], precision: Precision) -> Result<Option<Self>> {
        if precision == Precision::Float32 {
            return Ok(None);
        }
        let exponent = precision.exponent_for(gradients);
        let mut bits = Buffer::dirty(gradients.len())?;
        precision.narrow(gradients, exponent, &mut bits);
        Ok(Some(Self { bits, exponent }))
    }
}

impl Target {
    fn of_all(action: Action, writings: &[Writing<'_>]) -> Result<Vec<Self>> {
        let of = |writing: &Writing<'_>| {
            let id = writing.table.id();
            let has_tallies = action == Action::Push || writing.tallies.is_some();
            let takes_tallies = has_tallies && writing.table.needs_tallies();
            let counted = match writing.tallies {
                None if takes_tallies => Some(writing.distinct.tallies(None)?),
                _ => None,
            };
            Ok(Self { id, takes_tallies, counted })
        };
        writings.iter().map(of).collect()
    }
}

impl<'a> Outgoing<'a> {
    fn new(
        op: WriteOp,
        writings: &'a [Writing<'a>],
        precision: Precision,
        session: &mut Session,
    ) -> Result<Self> {
        let precision = if op.action == Action::Push { precision } else { Precision::Float32 };
        let narrowed = writings.iter().map(|writing| Narrowed::of(writing.values, precision));
        let narrowed = narrowed.collect::<Result<_>>()?;
        let tables = writings.iter().map(|writing| (writing.distinct, writing.table)).collect();
        let chunks = if op.action.is_whole_table() {
            Chunks::of_whole_tables(tables)
        } else {
            Chunks::new(tables)
        };
        let targets = Target::of_all(op.action, writings)?;
        let template = Write {
            action: op.action.into(),
            session: session.id(),
            first_unanswered: session.reserve(chunks.len()),
            decay: op.decay,
            min_score: op.min_score,
            txn: op.txn.map(|(_, txn)| txn),
            member: op.txn.map_or(0, |(member, _)| member),
            precision: precision.into(),
            ..Write::default()
        };
        Ok(Self {
            op,
            writings,
            targets,
            narrowed,
            template,
            chunks,
            removed: 0,
            memory_full: None,
        })
    }

    fn call(&self, piece: &Piece, topology: &Topology) -> Call<'_> {
        // A chunk keeps its sequence however it is split later, so a slot that took it skips it.
        let sequence = self.template.first_unanswered + piece.chunk as u64;
        let mut write = Write { sequence, ..self.template.clone() };
        if self.op.action.is_whole_table() {
            let led = &topology.routes.slots[piece.server];
            write.slots = led.intersection(self.chunks.left(piece.chunk)).to_bytes();
        }
        let mut ids = Vec::new();
        let mut values = Vec::new();
        let mut tallies = Vec::new();
        for (at, (writing, runs)) in self.writings.iter().zip(&piece.runs).enumerate() {
            let target = &self.targets[at];
            let narrowed = self.narrowed[at].as_ref();
            write.parts.push(Part {
                lr: writing.lr,
                tuned: writing.optimizer.map(|rule| SparseSettings::default().with_optimizer(rule)),
                table_id: target.id,
                tallied: target.takes_tallies,
                exponent: narrowed.map_or(0, |narrowed| narrowed.exponent),
                ..writing.table.part(count(runs))
            });
            let width = self.op.action.values_per_id(writing.table.dim());
            for run in runs.iter().filter(|run| !run.is_empty()) {
                let run_ids = &writing.distinct.ids()[run.clone()];
                ids.push(cast_slice(run_ids));
                if let Some(Narrowed { bits, .. }) = narrowed {
                    let stretches = writing.table.stretches(bits, run_ids, run.start, width);
                    values.extend(stretches.into_iter().map(cast_slice::<_, u8>));
                } else {
                    let stretches =
                        writing.table.stretches(writing.values, run_ids, run.start, width);
                    values.extend(stretches.into_iter().map(cast_slice::<_, u8>));
                }
                if target.takes_tallies {
                    let all = target.counted.as_deref().or(writing.tallies).expect("one is there");
                    tallies.push(&all[2 * run.start..2 * run.end]);
                }
            }
        }
        let numbers = values.into_iter().chain(tallies.into_iter().map(cast_slice));
        Call::new(request::Call::Write(write)).with_ids(ids).with_arrays(numbers)
    }

    /// Catches up with the tables. A write is not carried over a restore that came after it.
    fn refresh(&mut self, client: &Client, has_begun: bool, deadline: &Deadline) -> Result<()> {
        for (Writing { table, .. }, target) in self.writings.iter().zip(&self.targets) {
            let write_age = self.op.issued.elapsed();
            let table_age = table.refresh(client, deadline)?;
            if table.id() != target.id && (self.op.is_pinned || has_begun || write_age > table_age)
            {
                let name = &table.name;
                return Err(Error::invalid(format!(
                    "table {name:?} was restored or made again after this write began"
                )));
            }
        }
        self.op.check(self.writings)?;
        check_clicks(client, self.op, self.writings, deadline)?;
        self.targets = Target::of_all(self.op.action, self.writings)?;
        Ok(())
    }
}

impl Split for Outgoing<'_> {
    type Tag = Piece;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, Piece>>> {
        let requests = self.chunks.route(&topology.routes).into_iter().map(|piece| Request {
            server: piece.server,
            call: self.call(&piece, topology),
            tag: piece,
        });
        Ok(requests.collect())
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        piece: Piece,
        response: Response,
    ) -> Result<()> {
        let Answer::Written(written) = response.answer else {
            return Err(Error::unexpected("a receipt"));
        };
        self.chunks.mark_done(piece.chunk, &topology.routes.slots[server]);
        self.removed += written.removed;
        let mut refused: &[i64] = bytemuck::try_cast_slice(&response.arrays).unwrap_or_default();
        for (writing, &count) in self.writings.iter().zip(&written.refused) {
            let Some(ids @ [id, ..]) = refused.split_off(..count as usize) else { continue };
            let name = &writing.table.name;
            let error = self.memory_full.get_or_insert_with(|| {
                let server = &topology.servers[server].name;
                let room = if written.why_full.is_empty() { "memory" } else { "room" };
                let mut why = format!(
                    "{server} has no {room} for new rows of table {name:?}, such as id {id}; \
                     every other row was written"
                );
                if !written.why_full.is_empty() {
                    why += &format!(". There, {}", written.why_full);
                }
                Error::new(ErrorKind::MemoryFull, why)
            });
            error.add_refused(name, ids);
        }
        Ok(())
    }
}

/// Refuses clicks for a table that would drop them. It may have been given scores meanwhile.
fn check_clicks(
    client: &Client,
    op: WriteOp,
    writings: &[Writing<'_>],
    deadline: &Deadline,
) -> Result<()> {
    for Writing { table, has_clicks, .. } in writings {
        if !has_clicks || table.has_scores() {
            continue;
        }
        let id = table.id();
        let write_age = op.issued.elapsed();
        let table_age = table.refresh(client, deadline)?;
        if !table.has_scores() || table.id() != id && write_age > table_age {
            return Err(Error::invalid(format!(
                "table {:?} counts no clicks; make it with track_scores",
                table.name
            )));
        }
    }
    Ok(())
}
