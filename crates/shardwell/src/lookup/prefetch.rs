//! Rows that are pulled before their lookups, and brought up to date before they are used.
//!
//! The servers say which rows have changed, since only they know of other ranks' steps, of
//! evictions and of restores. A lookup finds its rows here by its table and its ids.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{Sender, channel};
use std::sync::{Arc, Condvar, Mutex, PoisonError, Weak};

use shardwell_memory::Buffer;
use shardwell_wire::messages::write::Action;

use super::fetch::make_room;
use super::{Fetched, Wanted};
use crate::table::{Cursors, FollowUp, Read, Reading, WriteOp, Writing, read_rows};
use crate::threads::{lock, spawn};
use crate::transport::{Deadline, TICK, writes};
use crate::{Cluster, ErrorKind, Missing, Result, SparseTable};

/// A thread that pulls batches in the order in which they are started. It ends with this.
pub struct Prefetcher {
    queue: Sender<Weak<Ahead>>,
    pid: u32,
}

impl Prefetcher {
    /// Starts the thread.
    pub fn new() -> Result<Self> {
        let (queue, batches) = channel::<Weak<Ahead>>();
        spawn("shardwell-ahead", move || {
            for ahead in batches.iter().filter_map(|ahead| ahead.upgrade()) {
                ahead.pull_early();
            }
        })?;
        Ok(Self { queue, pid: std::process::id() })
    }

    /// Has the thread pull a batch. A fork has no such thread, and its lookups pull for themselves.
    pub fn start(&self, ahead: &Arc<Ahead>) {
        if self.pid == std::process::id() {
            let _ = self.queue.send(Arc::downgrade(ahead));
        }
    }
}

/// The lookups of one batch on one connection.
pub struct Ahead {
    cluster: Cluster,
    lookups: Vec<Lookup>,
    /// Its rows can change without this process's doing: they expire, or other processes write in
    /// step with this one by some means that Shardwell does not see.
    is_volatile: bool,
    pid: u32,
    is_offered: AtomicBool,
    /// Absent while a thread is pulling.
    rows: Mutex<Option<Rows>>,
    returned: Condvar,
}

struct Lookup {
    table: SparseTable,
    /// A copy, since the caller may change the batch before it looks it up.
    ids: Buffer<i64>,
    padding: Option<i64>,
    missing: Missing,
}

#[derive(Default)]
struct Rows {
    /// Beside the lookups, each until it is taken. Empty before the first pull.
    fetched: Vec<Option<Fetched>>,
    cursors: Cursors,
    /// The count of this process's writes before the last pull, and how that pull ended.
    last_pull: Option<(u64, Result<()>)>,
}

/// Returns a batch's rows even after a panic, or other threads would wait for ever.
struct Loan<'a>(&'a Ahead, Rows);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        *lock(&self.0.rows) = Some(std::mem::take(&mut self.1));
        self.0.returned.notify_all();
    }
}

impl Cluster {
    /// A step's push. The rows that it changes in the next batch come back with it, if that batch's
    /// others have come.
    pub(crate) fn push_step(&self, writings: &[Writing<'_>]) -> Result<()> {
        let op = WriteOp::new(Action::Push);
        let shared = self.shared();
        let next =
            shared.next_batches.all::<Ahead>().into_iter().find(|it| !it.is_offered.load(Relaxed));
        let mut loan = next.as_deref().and_then(|next| {
            let is_pulled = |rows: &mut Rows| matches!(rows.last_pull, Some((_, Ok(()))));
            Some(Loan(next, lock(&next.rows).take_if(is_pulled)?))
        });
        let Some(Loan(next, rows)) = &mut loan else { return self.write_rows(op, writings) };
        let wanted: Vec<_> = next.lookups.iter().map(Lookup::wanted).collect();
        let read = Read::of_rows(
            &shared.client,
            readings(&mut rows.fetched, &wanted),
            Some(&mut rows.cursors),
        );
        let mut follow_up = FollowUp::new(read?);
        let before = writes::so_far();
        self.write_rows_followed(op, writings, Some(&mut follow_up))?;
        // A second try of the push, or another thread's write, may have come after the read.
        if follow_up.is_complete() && writes::so_far() == before + 1 {
            rows.last_pull = Some((before + 1, Ok(())));
        }
        Ok(())
    }
}

/// Of the lookups that have not been taken.
fn readings<'a>(
    fetched: &'a mut [Option<Fetched>],
    wanted: &[Wanted<'a>],
) -> Vec<Reading<'a, f32>> {
    let left = fetched.iter_mut().zip(wanted);
    left.filter_map(|(fetched, wanted)| Some(fetched.as_mut()?.reading(wanted))).collect()
}

impl Lookup {
    fn wanted(&self) -> Wanted<'_> {
        Wanted { table: &self.table, ids: &self.ids, padding: self.padding, missing: self.missing }
    }

    fn is(&self, wanted: &Wanted<'_>) -> bool {
        let Self { table, ids, padding, missing } = self;
        table.name() == wanted.table.name()
            && (table.dim(), table.is_read_exactly())
                == (wanted.table.dim(), wanted.table.is_read_exactly())
            && (*padding, *missing) == (wanted.padding, wanted.missing)
            && **ids == *wanted.ids
    }
}

impl Ahead {
    /// A batch that has yet to be pulled.
    pub fn new(cluster: &Cluster, wanted: &[Wanted<'_>], has_unseen_peers: bool) -> Result<Self> {
        cluster.check_tables(wanted.iter().map(|wanted| &**wanted.table.metadata()))?;
        let own = |&Wanted { table, ids, padding, missing }: &Wanted<'_>| {
            Ok(Lookup { table: table.clone(), ids: Buffer::concat(&[ids])?, padding, missing })
        };
        Ok(Self {
            cluster: cluster.clone(),
            lookups: wanted.iter().map(own).collect::<Result<_>>()?,
            is_volatile: has_unseen_peers
                || wanted.iter().any(|it| it.table.settings().ttl.is_some()),
            pid: std::process::id(),
            is_offered: false.into(),
            rows: Mutex::new(Some(Rows::default())),
            returned: Condvar::new(),
        })
    }

    /// The ids of its first lookup, as they were when it was made.
    pub fn first_ids(&self) -> &[i64] {
        self.lookups.first().map_or(&[], |lookup| &lookup.ids)
    }

    /// Says that its turn comes after the next step.
    pub fn expect(self: &Arc<Self>) {
        let shared = self.cluster.shared();
        if self.pid == std::process::id() && !self.is_volatile && shared.row_cache().is_none() {
            shared.next_batches.add(self);
        }
    }

    /// Brings the rows up to date, and lets lookups take them for as long as this lives.
    pub fn offer(self: &Arc<Self>) -> Result<()> {
        if self.pid != std::process::id() {
            return Ok(());
        }
        self.is_offered.store(true, Relaxed);
        let shared = self.cluster.shared();
        let deadline = shared.begin()?;
        // Either of these has the rows checked when they are taken, so once is enough.
        if !self.is_volatile && shared.row_cache().is_none() {
            self.with_rows(&deadline, |rows| self.update(rows, false, &deadline))?;
        }
        shared.offers.add(self);
        Ok(())
    }

    /// It does not wait for queued pushes, whose errors are for the caller to hear.
    fn pull_early(&self) {
        let deadline = Deadline::uninterrupted(&self.cluster.client().options);
        let _ = self.with_rows(&deadline, |rows| match rows.last_pull {
            None => self.update(rows, false, &deadline),
            Some(_) => Ok(()),
        });
    }

    /// Lends the rows to `work`, once no other thread has them. That ends with its pull's timeout.
    fn with_rows<T>(
        &self,
        deadline: &Deadline,
        work: impl FnOnce(&mut Rows) -> Result<T>,
    ) -> Result<T> {
        loop {
            let waited =
                self.returned.wait_timeout_while(lock(&self.rows), TICK, |rows| rows.is_none());
            let rows = waited.unwrap_or_else(PoisonError::into_inner).0.take();
            match rows {
                Some(rows) => return work(&mut Loan(self, rows).1),
                None => deadline.check_interrupt()?,
            }
        }
    }

    /// Pulls what has changed. Unless it `insists`, only if this process has written since.
    fn update(&self, rows: &mut Rows, insists: bool, deadline: &Deadline) -> Result<()> {
        let writes = writes::so_far();
        match &rows.last_pull {
            Some((seen, Ok(()))) if *seen == writes && !insists => return Ok(()),
            Some((seen, Err(_))) if *seen == writes => {
                return rows.last_pull.take().map_or(Ok(()), |(_, failure)| failure);
            }
            _ => {}
        }
        let pulled = self.pull(rows, deadline);
        rows.last_pull = Some((writes, pulled.clone()));
        pulled
    }

    fn pull(&self, Rows { fetched, cursors, .. }: &mut Rows, deadline: &Deadline) -> Result<()> {
        let shared = self.cluster.shared();
        shared.client.check_open()?;
        let wanted: Vec<_> = self.lookups.iter().map(Lookup::wanted).collect();
        if fetched.is_empty() {
            fetched.extend(make_room(shared, &wanted)?.into_iter().map(Some));
        }
        if fetched.iter().any(Option::is_none) {
            // They were of other chunks.
            cursors.clear();
        }
        read_rows(&shared.client, readings(fetched, &wanted), Some(cursors), deadline)
    }

    /// Fills those of `found` that are empty and that it has rows for.
    pub(super) fn take(&self, wanted: &[Wanted<'_>], found: &mut [Option<Fetched>]) -> Result<()> {
        let shared = self.cluster.shared();
        let deadline = shared.begin()?;
        self.with_rows(&deadline, |rows| {
            let pairs = self.pair(rows, wanted, found);
            if pairs.is_empty() {
                return Ok(());
            }
            let cache = shared.row_cache();
            let name = |at: usize| wanted[at].table.metadata().part(0);
            let mut insists = self.is_volatile && rows.fetched.iter().all(Option::is_some);
            if let Some(cache) = &cache {
                cache.revalidate(&self.cluster)?;
                insists = pairs.iter().any(|&(at, _)| !cache.holds_all(&name(at), wanted[at].ids));
            }
            match self.update(rows, insists, &deadline) {
                Err(error) if error.kind() == ErrorKind::Interrupted => return Err(error),
                // The fault may be another lookup's, so these pull for themselves.
                Err(_) => return Ok(()),
                Ok(()) => {}
            }
            for (at, mine) in pairs {
                found[at] = rows.fetched[mine].take();
                if let Some((cache, fetched)) = cache.as_ref().zip(found[at].as_mut()) {
                    cache.overlay(&name(at), fetched.distinct.ids(), &mut fetched.rows);
                }
            }
            Ok(())
        })
    }

    /// The positions of the wanted lookups that it still has, each with that of its own.
    fn pair(
        &self,
        rows: &Rows,
        wanted: &[Wanted<'_>],
        found: &[Option<Fetched>],
    ) -> Vec<(usize, usize)> {
        let count = self.lookups.len();
        let mut is_free: Vec<_> =
            (0..count).map(|at| !matches!(rows.fetched.get(at), Some(None))).collect();
        let mut pairs = Vec::new();
        // They mostly come in the same order.
        let mut next = 0;
        for (at, wanted) in wanted.iter().enumerate().filter(|&(at, _)| found[at].is_none()) {
            let mut order = (next..count).chain(0..next);
            if let Some(mine) = order.find(|&mine| is_free[mine] && self.lookups[mine].is(wanted)) {
                is_free[mine] = false;
                pairs.push((at, mine));
                next = mine + 1;
            }
        }
        pairs
    }
}
