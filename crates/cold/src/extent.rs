//! Which extents are held, which wait for the log to forget them, and which are free.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, MutexGuard};

/// The widest row fits.
pub const EXTENT_BYTES: usize = 1 << 20;

/// The bytes of the file, by what they are used for.
#[derive(Clone, Copy, Debug, Default)]
pub struct Space {
    /// Rows, whether current or not, in extents that somebody holds.
    pub held: u64,
    /// In extents that only the log still names.
    pub retired: u64,
    /// Free, but not given back to the file system, since writing over blocks is quicker.
    pub idle: u64,
}

impl Space {
    pub fn total(&self) -> u64 {
        self.held + self.retired + self.idle
    }
}

/// A stretch of the file. It is not used again while anyone holds it, or the log names it.
pub struct Extent {
    number: u32,
    /// What its runs take.
    bytes: AtomicUsize,
    is_logged: AtomicBool,
    pool: Arc<Pool>,
}

impl Extent {
    pub fn number(&self) -> u32 {
        self.number
    }

    pub fn bytes(&self) -> usize {
        self.bytes.load(Relaxed)
    }

    /// Must come before the log names it.
    pub fn note_logged(&self) {
        self.is_logged.store(true, Relaxed);
    }

    /// Notes that it has rows up to `bytes`.
    pub fn extend_to(&self, bytes: usize) {
        let before = self.bytes.fetch_max(bytes, Relaxed);
        if before < bytes {
            self.pool.lock().space.held += (bytes - before) as u64;
        }
    }

    pub(crate) fn start(&self) -> u64 {
        start_of(self.number)
    }
}

pub(crate) fn start_of(number: u32) -> u64 {
    u64::from(number) * EXTENT_BYTES as u64
}

impl Drop for Extent {
    fn drop(&mut self) {
        let bytes = self.bytes() as u64;
        let mut state = self.pool.lock();
        state.space.held -= bytes;
        if self.is_logged.load(Relaxed) {
            state.space.retired += bytes;
            state.retired.push((None, self.number, bytes));
        } else {
            state.make_idle(self.number, bytes);
        }
    }
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) space: Space,
    /// No extent has this number or a higher one. Extent 0 has the file's first block.
    end: u32,
    /// Each with the log's end at some time after it was let go, its number and its bytes.
    retired: Vec<(Option<u64>, u32, u64)>,
    /// By number, with their bytes.
    idle: BTreeMap<u32, u64>,
    holes: BTreeSet<u32>,
    /// Until the log has been replayed, it may name any extent below `found`.
    found: u32,
    claimed: HashMap<u32, Arc<Extent>>,
}

impl State {
    fn make_idle(&mut self, number: u32, bytes: u64) {
        self.space.idle += bytes;
        self.idle.insert(number, bytes);
    }
}

pub(crate) struct Pool(Mutex<State>);

impl Pool {
    pub(crate) fn new(file_bytes: u64) -> Arc<Self> {
        let end = (file_bytes.div_ceil(EXTENT_BYTES as u64) as u32).max(1);
        Arc::new(Self(Mutex::new(State { end, found: end, ..State::default() })))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.0.lock().expect("nothing panics under it")
    }

    fn extent(self: &Arc<Self>, number: u32, is_logged: bool) -> Arc<Extent> {
        Arc::new(Extent {
            number,
            bytes: 0.into(),
            is_logged: is_logged.into(),
            pool: self.clone(),
        })
    }

    pub(crate) fn allocate(self: &Arc<Self>) -> Arc<Extent> {
        let mut state = self.lock();
        let idle = state.idle.pop_first();
        state.space.idle -= idle.map_or(0, |(_, bytes)| bytes);
        let free = idle.map(|(number, _)| number).or_else(|| state.holes.pop_first());
        let number = free.unwrap_or(state.end);
        state.end = state.end.max(number + 1);
        self.extent(number, false)
    }

    pub(crate) fn claim(self: &Arc<Self>, number: u32) -> Option<Arc<Extent>> {
        let mut state = self.lock();
        let claimed = (1..state.found).contains(&number).then(|| state.claimed.entry(number))?;
        Some(claimed.or_insert_with(|| self.extent(number, true)).clone())
    }

    pub(crate) fn end_claims(&self) {
        let mut state = self.lock();
        let claimed = std::mem::take(&mut state.claimed);
        for number in 1..std::mem::take(&mut state.found) {
            if !claimed.contains_key(&number) {
                state.make_idle(number, EXTENT_BYTES as u64);
            }
        }
        // The extents take the lock as they go.
        drop(state);
    }

    pub(crate) fn retired_count(&self) -> usize {
        let retired = &self.lock().retired;
        if retired.last().is_some_and(|(end, ..)| end.is_none()) { retired.len() } else { 0 }
    }

    pub(crate) fn release(&self, count: usize, log_end: u64, log_start: u64) {
        let mut state = self.lock();
        state.retired[..count].iter_mut().for_each(|(end, ..)| _ = end.get_or_insert(log_end));
        let freed = state.retired.partition_point(|it| it.0.is_some_and(|end| end <= log_start));
        for (_, number, bytes) in Vec::from_iter(state.retired.drain(..freed)) {
            state.space.retired -= bytes;
            state.make_idle(number, bytes);
        }
    }

    /// Has `punch` give back idle extents until they take at most `kept` bytes.
    pub(crate) fn trim(&self, kept: u64, punch: impl Fn(u32)) {
        loop {
            let mut state = self.lock();
            let Some((number, bytes)) =
                (state.space.idle > kept).then(|| state.idle.pop_last()).flatten()
            else {
                return;
            };
            state.space.idle -= bytes;
            drop(state);
            punch(number);
            self.lock().holes.insert(number);
        }
    }
}
