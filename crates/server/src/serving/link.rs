//! Keeps a follower's rows current with those that one server of its source leads.
//!
//! A link often asks which ids have changed, which is cheap. Less often it fetches their rows, so a
//! row that many steps have written travels once. Where changes are not known, as at the start or
//! after a failover, it makes a **pass**: it compares all rows by their digests.
//!
//! It makes one call at a time, and each row that it stores is the one that the server has then. So
//! no row follows a newer one.

use std::collections::{HashMap, HashSet};
use std::convert::Infallible;
use std::sync::Arc;
use std::time::{Duration, Instant};

use bytemuck::{cast_slice, try_cast_slice};
use shardwell_memory::Buffer;
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet, slot_of};
use shardwell_store::POSITIONS;
use shardwell_wire::messages::list_changes::Since;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{FetchRows, Followed, ListChanges, ListRows, Member};
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};

use super::copy::TableCopy;
use super::follower::{Follower, Topic};
use crate::shard::serving::feed::Weights;
use crate::transport::peer::{Connector, Peer, PeerError};

/// Between questions for the changed ids, which the server keeps only for a short while.
const POLL_INTERVAL: Duration = Duration::from_millis(40);
/// After fetching, a link rests so many times as long. That leaves the server to its training.
const RESTS_PER_FETCH: u32 = 20;
/// But it rests no longer than lets a change arrive within about this.
const LAG_GOAL: Duration = Duration::from_millis(750);
const RETRY_PAUSE: Duration = Duration::from_millis(100);
/// Between tries at a table that has found no memory.
const MEMORY_PAUSE: Duration = Duration::from_secs(2);
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
/// Past so many changed ids of one table, a link forgets them and makes a pass.
const MOST_CHANGED: usize = 16 << 20;
const FETCHED_BYTES: usize = CACHED_BLOCK_BYTES / 2;

/// What all links are to copy.
#[derive(Default)]
pub(super) struct Plan {
    /// Of the source's state.
    pub(super) version: u64,
    /// Each with its id at the source.
    pub(super) tables: Vec<(u64, Arc<TableCopy>)>,
}

struct Pass {
    from: u64,
    /// Once it ends, the copy has every change from before this.
    began: Instant,
}

/// How far a link has come with one table.
struct Progress {
    table: Followed,
    copy: Arc<TableCopy>,
    /// See `ListChanges`.
    positions: Vec<u64>,
    /// Ids that have changed since the last round began, and those that it has yet to fetch.
    changed: Vec<i64>,
    due: Vec<i64>,
    /// Some changes are in neither, and no pass has begun since.
    has_gap: bool,
    is_gone: bool,
    pass: Option<Pass>,
    /// When it last found no memory, unless a pass has succeeded since.
    was_full: Option<Instant>,
}

pub(super) struct Link {
    follower: Arc<Follower>,
    server: Member,
    slots: SlotSet,
    plan: watch::Receiver<Plan>,
    version: u64,
    tables: Vec<Progress>,
    /// See `Changes.run`.
    run: u64,
    polled: Instant,
    /// The last poll named every change from before this.
    listed: Instant,
    /// No row that the follower has served is newer than this.
    newest: Option<Instant>,
}

fn malformed() -> PeerError {
    Error::invalid("its answer is malformed").into()
}

impl Link {
    pub(super) fn new(
        follower: Arc<Follower>,
        server: Member,
        slots: SlotSet,
        mut plan: watch::Receiver<Plan>,
    ) -> Self {
        plan.mark_changed();
        let now = Instant::now();
        let newest = follower.catalog().map(|_| now);
        Self {
            follower,
            server,
            slots,
            plan,
            version: 0,
            tables: Vec::new(),
            run: 0,
            polled: now,
            listed: now,
            newest,
        }
    }

    /// It may be cancelled whenever it waits.
    pub(super) async fn run(mut self, connector: Arc<Connector>) {
        loop {
            let Err(error) = self.follow(&connector).await;
            let why = format!("cannot follow the server at {}: {error}", self.server.address);
            self.follower.note_problem(Topic::Server(self.server.node_id), why);
            sleep(RETRY_PAUSE).await;
            // Lets go of dropped tables while the server is away.
            self.take_plan();
        }
    }

    async fn follow(&mut self, connector: &Connector) -> Result<Infallible, PeerError> {
        // Not `dial_member`, since a follower that this one follows may have the same id.
        let dialled = timeout(ANSWER_TIMEOUT, connector.dial(&self.server.address)).await;
        let peer = &mut dialled.map_err(std::io::Error::from)??;
        if peer.node_id != self.server.node_id {
            return Err(Error::unavailable("it was restarted, and what it held is gone").into());
        }
        let mut next_round = Instant::now();
        loop {
            self.take_plan();
            self.poll(peer).await?;
            let began = Instant::now();
            let mut worked = Duration::ZERO;
            if began >= next_round {
                self.round(peer).await?;
                worked = began.elapsed();
                self.follower.end_problems(|topic| *topic == Topic::Server(self.server.node_id));
            }
            // However much changes, passes get half of the time.
            self.go_on_with_passes(peer, Instant::now() + worked.max(POLL_INTERVAL)).await?;
            if began >= next_round {
                let worked = began.elapsed();
                let period = (RESTS_PER_FETCH * worked).min(LAG_GOAL.saturating_sub(worked));
                next_round = began + period.max(POLL_INTERVAL);
            }
            if self.tables.iter().all(|table| table.pass.is_none()) {
                sleep_until(next_round.min(self.polled + POLL_INTERVAL).into()).await;
            }
        }
    }

    fn take_plan(&mut self) {
        if !self.plan.has_changed().unwrap_or(false) {
            return;
        }
        let plan = self.plan.borrow_and_update();
        let mut old: HashMap<_, _> =
            self.tables.drain(..).map(|it| (Arc::as_ptr(&it.copy), it)).collect();
        let progress = |(id, copy): &(u64, Arc<TableCopy>)| {
            old.remove(&Arc::as_ptr(copy)).unwrap_or_else(|| Progress {
                table: Followed { name: copy.name.clone(), id: *id },
                copy: copy.clone(),
                positions: Vec::new(),
                changed: Vec::new(),
                due: Vec::new(),
                has_gap: true,
                is_gone: false,
                pass: None,
                was_full: None,
            })
        };
        self.tables = plan.tables.iter().map(progress).collect();
        self.version = plan.version;
    }

    async fn ask(
        &self,
        peer: &mut Peer,
        call: Call,
        ids: &[i64],
    ) -> Result<(Answer, Buffer<u8>), PeerError> {
        let answered =
            timeout(ANSWER_TIMEOUT, peer.ask_with(call, self.version, &[cast_slice(ids)])).await;
        answered.map_err(std::io::Error::from)?
    }

    /// Learns which ids have changed.
    async fn poll(&mut self, peer: &mut Peer) -> Result<(), PeerError> {
        loop {
            let asked = Instant::now();
            let since = |it: &Progress| Since {
                table: Some(it.table.clone()),
                positions: it.positions.clone(),
            };
            let tables = self.tables.iter().map(since).collect();
            let call = Call::ListChanges(ListChanges {
                slots: self.slots.to_bytes(),
                run: self.run,
                tables,
            });
            let (Answer::Changes(changes), payload) = self.ask(peer, call, &[]).await? else {
                return Err(malformed());
            };
            let lag = Duration::from_micros(changes.lag_micros.unwrap_or(0));
            let listed = asked.checked_sub(lag).ok_or_else(malformed)?;
            let is_new_follower = changes.run != self.run && changes.lag_micros.is_some();
            if is_new_follower && Some(listed) < self.newest {
                return Err(Error::unavailable("it is further behind than this follower").into());
            }
            let mut ids: &[i64] = try_cast_slice(&payload).map_err(|_| malformed())?;
            let count: usize = changes.tables.iter().map(|table| table.count as usize).sum();
            if (changes.tables.len(), count) != (self.tables.len(), ids.len()) {
                return Err(malformed());
            }
            for (progress, table) in self.tables.iter_mut().zip(changes.tables) {
                let ids = ids.split_off(..table.count as usize).expect("they were counted");
                progress.changed.extend(ids.iter().filter(|&&id| self.slots.contains(slot_of(id))));
                progress.positions = table.positions;
                progress.is_gone = table.is_gone;
                progress.has_gap |= table.has_gap;
                if progress.changed.len() + progress.due.len() > MOST_CHANGED {
                    progress.changed = Vec::new();
                    progress.has_gap = true;
                }
                if table.is_gone {
                    progress.pass = None;
                    progress.has_gap = true;
                }
            }
            self.run = changes.run;
            if !changes.has_more {
                self.polled = asked;
                self.listed = listed;
                return Ok(());
            }
        }
    }

    async fn poll_if_due(&mut self, peer: &mut Peer) -> Result<(), PeerError> {
        if self.polled.elapsed() < POLL_INTERVAL { Ok(()) } else { self.poll(peer).await }
    }

    /// Fetches the rows that the polls so far have named, and begins the passes that are needed.
    async fn round(&mut self, peer: &mut Peer) -> Result<(), PeerError> {
        let listed = self.listed;
        let mut is_whole = Vec::new();
        for table in &mut self.tables {
            let may_pass = table.was_full.is_none_or(|time| time.elapsed() > MEMORY_PAUSE);
            if table.has_gap && table.pass.is_none() && !table.is_gone && may_pass {
                table.pass = Some(Pass { from: 0, began: listed });
                table.has_gap = false;
                table.changed.clear();
                table.due.clear();
            }
            table.due.append(&mut table.changed);
            is_whole.push(!table.has_gap && table.pass.is_none());
        }
        for (at, is_whole) in is_whole.into_iter().enumerate() {
            let table = &mut self.tables[at];
            table.due = distinct_by_slot(&table.due);
            let block = table.block();
            while let Progress { due, is_gone: false, .. } = &self.tables[at]
                && !due.is_empty()
            {
                let start = due.len().saturating_sub(block);
                let ids = due[start..].to_vec();
                self.fetch(peer, at, &ids).await?;
                self.tables[at].due.truncate(start);
                self.poll_if_due(peer).await?;
            }
            let table = &self.tables[at];
            if is_whole && !table.is_gone && table.was_full.is_none() {
                table.copy.note_current(self.slots, listed);
            }
        }
        Ok(())
    }

    /// Makes the rows of these ids, which ascend by slot, what they are on the server.
    async fn fetch(&mut self, peer: &mut Peer, at: usize, ids: &[i64]) -> Result<(), PeerError> {
        let Progress { table, copy, .. } = &self.tables[at];
        let format = copy.layout.format;
        let words = format.words(copy.layout.dim);
        let fetch = FetchRows {
            table: Some(table.clone()),
            dtype: format.name().into(),
            words: words as u32,
        };
        let (_, payload) = self.ask(peer, Call::FetchRows(fetch), ids).await?;
        let (rows, found) =
            payload.split_at_checked(ids.len() * words * size_of::<f32>()).ok_or_else(malformed)?;
        if found.len() != ids.len() {
            return Err(malformed());
        }
        self.newest = Some(Instant::now());
        self.store(at, ids, cast_slice(rows), found)
    }

    /// A table that finds no memory is out of service, and does not hold the others up.
    fn store(
        &mut self,
        at: usize,
        ids: &[i64],
        words: &[f32],
        found: &[u8],
    ) -> Result<(), PeerError> {
        let table = &mut self.tables[at];
        match table.copy.store(ids, words, found) {
            Err(error) if error.kind == ErrorKind::MemoryFull => {
                self.follower.note_problem(Topic::Memory(self.server.node_id), error.message);
                table.copy.note_lacking(self.slots);
                table.was_full = Some(Instant::now());
                table.has_gap = true;
                Ok(())
            }
            stored => Ok(stored?),
        }
    }

    async fn go_on_with_passes(
        &mut self,
        peer: &mut Peer,
        until: Instant,
    ) -> Result<(), PeerError> {
        // A small table's pass must not wait for a large one's to end, so they take turns.
        while self.tables.iter().any(|table| table.pass.is_some()) && Instant::now() < until {
            for at in 0..self.tables.len() {
                let Some(Pass { from, began }) = self.tables[at].pass else { continue };
                let to = self.compare(peer, at, from).await?;
                let table = &mut self.tables[at];
                table.pass = (to < POSITIONS).then_some(Pass { from: to, began });
                if table.pass.is_none() && table.was_full.is_none_or(|time| time < began) {
                    table.was_full = None;
                    table.copy.note_current(self.slots, began);
                }
                self.poll_if_due(peer).await?;
            }
        }
        if self.tables.iter().all(|table| table.was_full.is_none()) {
            self.follower.end_problems(|topic| *topic == Topic::Memory(self.server.node_id));
        }
        Ok(())
    }

    /// Mends one stretch of a table, and returns where it ended.
    async fn compare(&mut self, peer: &mut Peer, at: usize, from: u64) -> Result<u64, PeerError> {
        let Progress { table, copy, was_full, .. } = &self.tables[at];
        let is_full = was_full.is_some_and(|time| time.elapsed() < MEMORY_PAUSE);
        let copy = copy.clone();
        let format = copy.layout.format;
        let predecessor = copy.predecessor.upgrade();
        // Until its first pass has ended, a new table has next to nothing to compare.
        let has_rows = predecessor.is_some() || copy.current_at(&self.slots).is_some();
        let list = ListRows {
            table: Some(table.clone()),
            slots: self.slots.to_bytes(),
            from,
            to: copy.end_of_stretch(from, &self.slots)?,
            dtype: if has_rows { format.name().into() } else { String::new() },
        };
        let (Answer::Listed(listed), payload) = self.ask(peer, Call::ListRows(list), &[]).await?
        else {
            return Err(malformed());
        };
        let numbers: &[u64] = try_cast_slice(&payload).map_err(|_| malformed())?;
        let count = listed.count as usize;
        if numbers.len() != count * (1 + usize::from(has_rows))
            || !(from + 1..=POSITIONS).contains(&listed.to)
        {
            return Err(malformed());
        }
        let (ids, digests) = numbers.split_at(count);
        let ids: &[i64] = cast_slice(ids);

        let own = copy.digests(ids, format)?;
        let mut due = copy.ids_at(from..listed.to, &self.slots)?;
        if due.len() == own.iter().filter(|&&digest| digest != 0).count() {
            due.clear();
        } else {
            let kept: HashSet<_> = ids.iter().collect();
            due.retain(|id| !kept.contains(id));
        }
        // Without memory it goes on with removals and with the rows that it has.
        let differs =
            |&turn: &usize| digests.get(turn) != Some(&own[turn]) && !(is_full && own[turn] == 0);
        let differing: Vec<_> = (0..count).filter(differs).collect();
        let mut wanted: Vec<_> = differing.iter().map(|&turn| ids[turn]).collect();
        if let Some(predecessor) = predecessor {
            let old = predecessor.digests(&wanted, format)?;
            let is_kept = |&(&turn, old): &(&usize, u64)| old != 0 && digests[turn] == old;
            let (kept, new): (Vec<_>, Vec<_>) = differing.iter().zip(old).partition(is_kept);
            let kept: Vec<_> = kept.into_iter().map(|(&turn, _)| ids[turn]).collect();
            wanted = new.into_iter().map(|(&turn, _)| ids[turn]).collect();
            let mut words = vec![0.0; kept.len() * format.words(copy.layout.dim)];
            let mut found = vec![0; kept.len()];
            predecessor.fetch(&kept, &self.slots, format, &mut words, &mut found)?;
            self.store(at, &kept, &words, &found)?;
        }
        let block = self.tables[at].block();
        for ids in due.chunks(block).chain(wanted.chunks(block)) {
            self.fetch(peer, at, ids).await?;
        }
        Ok(listed.to)
    }
}

impl Progress {
    /// The ids in one fetch.
    fn block(&self) -> usize {
        (FETCHED_BYTES / size_of::<f32>()).div_ceil(self.copy.layout.dim + 2)
    }
}

/// Each id once, in ascending order of slot.
fn distinct_by_slot(ids: &[i64]) -> Vec<i64> {
    if ids.is_empty() {
        return Vec::new();
    }
    let mut ends = [0; SLOTS + 1];
    ids.iter().for_each(|&id| ends[slot_of(id) + 1] += 1);
    (0..SLOTS).for_each(|slot| ends[slot + 1] += ends[slot]);
    let mut sorted = vec![0; ids.len()];
    for &id in ids {
        let end = &mut ends[slot_of(id)];
        sorted[*end] = id;
        *end += 1;
    }
    let mut start = 0;
    for &end in &ends[..SLOTS] {
        sorted[start..end].sort_unstable();
        start = end;
    }
    sorted.dedup();
    sorted
}
