//! Gives each request for a server a view and a thread, and holds its reply until that is safe.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_memory::Buffer;
use shardwell_model::limits::FEW_CORES;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::class::Class;
use shardwell_wire::messages::graph_read::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{FetchRows, GraphRead, Part, Pull, Table, TableUsage, Usage, edit};

use super::cold::Cold;
use super::graph::read as graph_read;
use super::replication::secondary;
use super::serving::feed::{Feed, Primary};
use super::table::batch::widen;
use super::view::View;
use super::workers::Effort;
use super::{Shard, blobs, job};
use crate::sync::bug;
use crate::transport::reply::{DONE, Outcome, bare};

/// Among more connections, a heartbeat could wait behind too many blocks if they ran on its thread.
const QUIET_CONNECTIONS: usize = 16;

/// What a coordinator has decided cannot be refused, so it is to ask again until the disk has it.
fn to_be_repeated(error: Error) -> Error {
    if error.kind == ErrorKind::OutcomeUnknown { Error::moved(error.message) } else { error }
}

impl Shard {
    /// The reply is made in `room`, if there is any.
    pub(crate) async fn pull(
        self: &Arc<Self>,
        pull: Pull,
        state_version: u64,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        self.lifecycle.check()?;
        let view = self.views.at(state_version).await?;
        let bytes = payload.len().saturating_add(Part::total(&pull.parts, Part::row_bytes));
        let room = Cell::new(room);
        let effort = self.effort_of_rows(bytes);
        let (pin, effort) = self.warm_pull(&view, &pull.parts, &payload, effort).await?;
        self.read(view, effort, move |shard, view| {
            let _pinned = &pin;
            shard.tables().pull(view, &pull, &payload, room.take())
        })
        .await
    }

    pub(crate) async fn read_graph(
        self: &Arc<Self>,
        read: GraphRead,
        state_version: u64,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        self.lifecycle.check()?;
        let view = self.views.at(state_version).await?;
        let work = graph_read::work(&read, payload.len());
        let is_of_rows = matches!(read.op, Some(Op::RowBytes(_)));
        let effort = if is_of_rows { self.effort_of_rows(work) } else { Effort::of(work) };
        let (pin, effort) = self.warm_values(&view, &read, &payload, effort).await?;
        let room = Cell::new(room.filter(|_| is_of_rows));
        self.read(view, effort, move |shard, view| {
            let _pinned = &pin;
            shard.graphs.read(&shard.stripes, view, &read, &payload, room.take())
        })
        .await
    }

    /// Rows for a follower. It gets none that a failover or a restart could still take back.
    pub(crate) async fn fetch_rows(
        self: &Arc<Self>,
        fetch: FetchRows,
        state_version: u64,
        payload: Buffer<u8>,
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        self.lifecycle.check()?;
        let view = self.views.at(state_version).await?;
        let tenure = view.tenure;
        let effort =
            self.unless_cold(self.effort_of_rows(payload.len() / 2 * fetch.words as usize));
        let room = Cell::new(room);
        let fetched = self.read(view, effort, move |shard, view| {
            Primary { stripes: &shard.stripes, view }.fetch_rows(&fetch, &payload, room.take())
        });
        let fetched = fetched.await?;
        self.replication.wal.logged(false, async {}).await?;
        self.replication.flush(tenure, &self.views).await?;
        Ok(fetched)
    }

    pub(crate) async fn answer(
        self: &Arc<Self>,
        call: Call,
        state_version: u64,
        payload: Buffer<u8>,
    ) -> Outcome {
        self.lifecycle.check()?;
        let view = self.views.at(state_version).await?;
        let bytes = payload.len().saturating_add(Class::of(&call, payload.len()).reply_bytes);
        // A power cut could otherwise keep a transaction on one server and undo it on another.
        let is_spread = view.state.servers.len() > 1;
        match call {
            Call::Contains(contains) => {
                self.read(view, Effort::of(bytes), move |shard, view| {
                    shard.tables().contains(view, &contains, &payload)
                })
                .await
            }
            Call::Scan(scan) => {
                self.read(view, self.unless_cold(Effort::Bounded), move |shard, view| {
                    shard.tables().scan(view, &scan)
                })
                .await
            }
            Call::ListChanges(list) => {
                self.read(view, Effort::Bounded, move |shard, view| {
                    Primary { stripes: &shard.stripes, view }.list_changes(&list)
                })
                .await
            }
            Call::ListRows(list) => {
                self.read(view, self.unless_cold(Effort::Bounded), move |shard, view| {
                    Primary { stripes: &shard.stripes, view }.list_rows(&list)
                })
                .await
            }
            Call::Search(search) => {
                self.read(view, Effort::Search, move |shard, view| {
                    shard.tables().search(view, &search, &payload)
                })
                .await
            }
            Call::GraphRead(read) => self.read_graph(read, state_version, payload, None).await,
            Call::Measure(measure) if measure.slots.is_empty() => {
                let mut usage = self
                    .run(Effort::Bounded, move |shard| Ok(shard.usage(&view, &view.roles.owned)))
                    .await?;
                self.counters.add_to(&mut usage);
                bare(Answer::Usage(usage))
            }
            Call::Measure(measure) => {
                self.read(view, Effort::Bounded, move |shard, view| {
                    bare(Answer::Usage(shard.usage(view, &view.led(&measure.slots)?)))
                })
                .await
            }
            Call::Write(write) if write.txn.is_some() => {
                self.replication.wal.check_room(payload.len())?;
                let effort = self.effort_of_rows(bytes);
                let pin = self.warm_write(&view, &write, &payload, effort).await?;
                self.write(view, is_spread, effort, move |shard, view| {
                    let _pinned = pin;
                    let (write, payload) = widen(write, payload)?;
                    shard.txns().prepare_push(view, &write, payload)
                })
                .await
            }
            Call::Write(write) => {
                if matches!(write.action(), Action::Push | Action::Assign | Action::Add) {
                    self.replication.wal.check_room(payload.len())?;
                } else {
                    self.replication.wal.check_copy_room(payload.len())?;
                }
                let effort = if write.action().is_whole_table() {
                    Effort::Long
                } else {
                    self.effort_of_rows(bytes)
                };
                let pin = self.warm_write(&view, &write, &payload, effort).await?;
                self.write(view, false, effort, move |shard, view| {
                    let _pinned = pin;
                    let (write, payload) = widen(write, payload)?;
                    shard.tables().write(view, &write, &payload)
                })
                .await
            }
            Call::GraphWrite(write) => {
                if write.edit.as_ref().is_some_and(|edit| edit.action() == edit::Action::Add) {
                    self.replication.wal.check_room(payload.len())?;
                }
                let pin = self.warm_edit(&write, payload.len()).await;
                self.write(view, is_spread, Effort::of(bytes), move |shard, _| {
                    let _pinned = pin;
                    shard.txns().prepare_edit(&shard.views.current(), &write, payload)
                })
                .await
            }
            Call::Decision(decision) => {
                let turn = self.prepared.turn_of(&decision).await;
                let effort = self.txns().effort_of(&decision);
                let pin = self.warm_decision(&view, &decision, effort).await?;
                self.write(view, is_spread, effort, move |shard, view| {
                    let _held = (turn, pin);
                    shard.txns().decide(view, &decision)
                })
                .await
                .map_err(to_be_repeated)
            }
            Call::JobSnapshot(snapshot) => {
                // Ranks on other machines remember what they were told, so a power cut must not undo it.
                self.write(view, true, Effort::of(bytes), move |shard, _| {
                    job::keep_snapshot(&shard.stripes, &shard.replication, snapshot, &payload)
                })
                .await
                .map_err(to_be_repeated)
            }
            Call::Blob(step) => {
                if !payload.is_empty() {
                    self.replication.wal.check_room(payload.len())?;
                }
                self.write(view, true, Effort::Bounded, move |shard, _| {
                    let budget = &shard.budgets.tables;
                    blobs::answer(&shard.stripes, &shard.replication, budget, step, &payload)
                })
                .await
                .map_err(to_be_repeated)
            }
            Call::Replicate(batch) => {
                let effort =
                    if secondary::is_long(&batch) { Effort::Long } else { Effort::Bounded };
                let must_sync = secondary::must_sync(&batch, &view);
                let pin = self.make_room(2 * payload.len()).await;
                let follow = move |shard: &Self| {
                    let _pinned = pin;
                    shard.secondary().follow(&view, batch, payload)
                };
                self.replication.wal.logged(must_sync, self.run(effort, follow)).await?
            }
            Call::Compare(compare) => {
                self.run(Effort::Long, move |shard| shard.copier().compare(&view, &compare)).await
            }
            Call::MendRows(fetch) => {
                self.run(Effort::Long, move |shard| shard.give_rows(&view, fetch, &payload)).await
            }
            Call::EndSession(end) => {
                self.run(Effort::Bounded, move |shard| {
                    shard.stripes.for_each(|stripe| stripe.sessions.handle_end(end.session));
                    bare(DONE)
                })
                .await
            }
            _ => Err(Error::invalid("that request is not for a server")),
        }
    }

    /// Answers only if no other server has taken over the slots meanwhile.
    async fn read(
        self: &Arc<Self>,
        view: Arc<View>,
        effort: Effort,
        read: impl Fn(&Self, &View) -> Outcome + Send + 'static,
    ) -> Outcome {
        let began = view.clone();
        let outcome = self.run(effort, move |shard| match read(shard, &view) {
            Err(error) if error.kind == ErrorKind::Overtaken => read(shard, &shard.views.current()),
            outcome => outcome,
        });
        let outcome = outcome.await;
        self.replication.confirm_read(&self.stripes, &began, &self.views).await?;
        outcome
    }

    /// Answers only when the log on disk and the secondaries have the write.
    async fn write(
        self: &Arc<Self>,
        view: Arc<View>,
        must_sync: bool,
        effort: Effort,
        write: impl FnOnce(&Self, &View) -> Outcome + Send + 'static,
    ) -> Outcome {
        let tenure = view.tenure;
        let running = self.run(effort, move |shard| write(shard, &view));
        let outcome = self.replication.wal.logged(must_sync, running).await?;
        self.replication.flush(tenure, &self.views).await?;
        outcome
    }

    /// Runs work on a thread that suits it.
    pub(super) async fn run<T: Send + 'static>(
        self: &Arc<Self>,
        effort: Effort,
        work: impl FnOnce(&Self) -> Result<T, Error> + Send + 'static,
    ) -> Result<T, Error> {
        let shard = self.clone();
        self.workers.run(effort, move || work(&shard)).await.unwrap_or_else(|| {
            self.stop_if_torn();
            self.lifecycle.check().and(Err(bug()))
        })
    }

    /// Work that may wait for the disk keeps off the threads that serve hot rows.
    fn unless_cold(&self, effort: Effort) -> Effort {
        if self.stripes.has_cold_rows() { Effort::Long } else { effort }
    }

    /// With few cores and few clients, a block of rows stays on the thread that read it.
    fn effort_of_rows(&self, bytes: usize) -> Effort {
        let is_quiet = self.workers.cores() <= FEW_CORES as usize
            && self.counters.connections.load(Relaxed) <= QUIET_CONNECTIONS;
        if is_quiet { Effort::of_block(bytes) } else { Effort::of(bytes) }
    }

    /// Rows and edges are counted in `slots`, and bytes in all that this server holds.
    fn usage(&self, view: &View, slots: &SlotSet) -> Usage {
        let empty = |table: &Table| TableUsage {
            name: table.name.clone(),
            lost: table.lost,
            ..TableUsage::default()
        };
        let mut tables: Vec<_> = view.state.tables.iter().map(|table| empty(table)).collect();
        self.graphs.add_usage(view, slots, &mut tables);
        let sessions = self.tables().add_usage(view, slots, &mut tables);
        let spillable_bytes = self.stripes.spillable_bytes() as u64;
        Usage {
            tables,
            sessions,
            max_memory: self.budgets.allowance.total,
            bytes_for_settings: self.budgets.left_for_settings() as u64 + spillable_bytes,
            spillable_bytes,
            bytes_for_resident: self.stripes.bytes_for_resident(spillable_bytes as usize) as u64,
            disk: self.stripes.cold.as_ref().map(Cold::usage),
            steps: self.prepared.lock().waiting() as u64,
            ..Usage::default()
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwell_memory::Buffer;
    use shardwell_model::ErrorKind;
    use shardwell_wire::messages::Measure;
    use shardwell_wire::messages::request::Call;

    use super::super::Shard;
    use super::super::workers::Effort;
    use super::*;
    use crate::lifecycle::{Lifecycle, Phase};
    use crate::memory::Budgets;

    #[tokio::test]
    async fn a_panic_stops_the_server_only_if_it_may_have_torn_the_rows() {
        for effort in [Effort::Tiny, Effort::Bounded] {
            let lifecycle = Arc::new(Lifecycle::new());
            let shard =
                Shard::new(1, 1, Budgets::new(1 << 30), None, Arc::default(), lifecycle.clone());
            let shard = Arc::new(shard.unwrap());
            let measure = || shard.answer(Call::Measure(Measure::default()), 0, Buffer::default());

            let in_read = shard.run::<()>(effort, |shard| {
                let _stripe = shard.stripes.read(0);
                panic!("in a read")
            });
            assert_eq!(in_read.await.unwrap_err().kind, ErrorKind::Internal);
            assert!(measure().await.is_ok());

            let in_write = shard.run::<()>(effort, |shard| {
                let _stripe = shard.stripes.write(0);
                panic!("in a write")
            });
            assert_eq!(in_write.await.unwrap_err().kind, ErrorKind::Moved);
            assert!(matches!(*lifecycle.phase.borrow(), Phase::Failed(_)));
            assert!(measure().await.is_err_and(|error| error.message.contains("may be torn")));
        }
    }
}
