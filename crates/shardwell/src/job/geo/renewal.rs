//! Servers expire and evict rows by their last write, and see none while a row is trained locally.
//! This tracks which rows need a write to stay, and which have been idle for so long that they go.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use crate::{Result, SparseSettings, memory};

/// A row may expire this part of its `ttl` too early.
const TTL_SLACK: f64 = 0.01;
/// More than a cluster can write. Evicting a row takes `max_rows` writes to others.
const MOST_ROWS_A_SECOND: f64 = 1e8;

/// Knows only the rows that were trained since the last exchange, in a table with a limit.
#[derive(Default)]
pub(super) struct Renewals {
    /// How long a renewal lasts, or `None` if the table has no limit.
    interval: Option<Duration>,
    ttl: Option<Duration>,
    rows: HashMap<i64, Times>,
    /// When the first of `rows` was trained.
    since: Option<Instant>,
}

struct Times {
    trained: Instant,
    renewed: Option<Instant>,
}

impl Renewals {
    pub(super) fn configure(&mut self, settings: &SparseSettings) {
        let duration = |seconds| Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX);
        let for_ttl = settings.ttl.map(|ttl| ttl * TTL_SLACK);
        let for_max_rows = settings.max_rows.map(|rows| rows as f64 / MOST_ROWS_A_SECOND);
        self.interval = for_ttl.into_iter().chain(for_max_rows).map(duration).min();
        self.ttl = settings.ttl.map(duration);
    }

    pub(super) fn is_needed(&self) -> bool {
        self.interval.is_some()
    }

    /// Whether a row that is being trained needs a write.
    pub(super) fn is_due(&self, id: i64, now: Instant) -> bool {
        let renewed = self.rows.get(&id).and_then(|times| times.renewed);
        self.interval.is_some_and(|interval| renewed.is_none_or(|then| now - then >= interval))
    }

    /// Whether a row has not been trained here for the table's `ttl`.
    pub(super) fn is_idle(&self, id: i64, now: Instant) -> bool {
        let times = self.ttl.zip(self.rows.get(&id));
        times.is_some_and(|(ttl, times)| now - times.trained >= ttl)
    }

    pub(super) fn idle_ids(&self, now: Instant) -> Result<Vec<i64>> {
        match (self.ttl, self.since) {
            (Some(ttl), Some(since)) if now - since >= ttl => {
                memory::collect(self.rows.keys().copied().filter(|&id| self.is_idle(id, now)))
            }
            _ => Ok(Vec::new()),
        }
    }

    /// Makes room for this many ids, so that noting them cannot fail.
    pub(super) fn reserve(&mut self, ids: usize) -> Result<()> {
        if self.is_needed() {
            self.rows.try_reserve(ids)?;
        }
        Ok(())
    }

    pub(super) fn note_training(&mut self, ids: &[i64], now: Instant) {
        self.note(ids, now, |times| times.trained = now);
    }

    pub(super) fn note_renewal(&mut self, ids: &[i64], now: Instant) {
        self.note(ids, now, |times| times.renewed = Some(now));
    }

    pub(super) fn remove(&mut self, ids: &[i64]) {
        for id in ids {
            self.rows.remove(id);
        }
    }

    pub(super) fn clear(&mut self) {
        self.rows = HashMap::new();
        self.since = None;
    }

    fn note(&mut self, ids: &[i64], now: Instant, change: impl Fn(&mut Times)) {
        if self.is_needed() {
            self.since.get_or_insert(now);
            for &id in ids {
                change(self.rows.entry(id).or_insert(Times { trained: now, renewed: None }));
            }
        }
    }
}
