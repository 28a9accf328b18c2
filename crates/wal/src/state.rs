//! What the log's users, its writer and its syncer share.

use std::collections::VecDeque;
use std::fs::File;
use std::io;
use std::sync::{Arc, Condvar, Mutex, MutexGuard};
use std::time::{Duration, Instant};

use tokio::sync::Notify;

use crate::frame::{Copied, Cursor, Entry};
use crate::recovery::Recovered;
use crate::segment::{Place, Point, Segment};

pub(crate) const LEAST_SEGMENT_BYTES: u64 = 2 << 20;
/// Replies are held while the copying is this far behind the changes, so that the log stays short,
/// or while the disk is twice as far behind, so that a slow one makes short waits and no long ones.
pub const MOST_LAG_BYTES: u64 = 32 << 20;
/// How long what nobody waits for may stay unwritten, and what is written unsynced.
pub(crate) const INTERVAL: Duration = Duration::from_millis(100);

pub(crate) struct Queued {
    /// Without one, it only makes a frame be written.
    pub(crate) entry: Option<Entry>,
    pub(crate) copied: Copied,
}

#[derive(Default)]
pub(crate) struct State {
    pub(crate) queue: VecDeque<Queued>,
    /// Of all that is not yet written.
    pub(crate) queued_bytes: u64,
    pub(crate) last_ticket: u64,
    pub(crate) copied: Copied,
    /// Tickets up to these are to be written, and synced, at once.
    pub(crate) write_due: u64,
    pub(crate) sync_due: u64,
    /// Requests that may have queued only some of their entries.
    pub(crate) open_requests: usize,

    pub(crate) written: Point,
    pub(crate) synced: Point,
    /// When the oldest frame was written that no sync has begun with, and that none has ended with.
    pub(crate) dirty_since: Option<Instant>,
    pub(crate) unsynced_since: Option<Instant>,
    /// The files that no sync has begun with, and whether any of them is new.
    pub(crate) dirty: Vec<Arc<File>>,
    pub(crate) has_new_file: bool,

    pub(crate) segments: VecDeque<Segment>,
    pub(crate) segment_bytes: u64,
    pub(crate) must_roll: bool,
    /// The bytes of all changes, and those of them that the copying has made up for.
    pub(crate) changed_bytes: u64,
    pub(crate) paid_bytes: u64,
    pub(crate) lag_bytes: u64,

    /// Why the last frame found no room. It is tried again.
    pub(crate) full: Option<String>,
    /// After this, nothing more is written.
    pub(crate) failure: Option<String>,
    pub(crate) is_closing: bool,
    /// What has not been written and synced by now never will be.
    pub(crate) is_closed: bool,
}

impl State {
    pub(crate) fn push(&mut self, entry: Option<Entry>) -> u64 {
        let bytes = entry.as_ref().map_or(0, Entry::bytes);
        self.queued_bytes += bytes;
        self.last_ticket += 1;
        self.queue.push_back(Queued { entry, copied: self.copied });
        bytes
    }

    /// Whether a sync should not wait for the interval: it was asked for, or much is unsynced.
    pub(crate) fn wants_sync(&self) -> bool {
        self.sync_due > self.synced.ticket
            || self.written.position - self.synced.position >= self.lag_bytes / 2
    }

    /// The last position from which a replay has everything, once the copying has `done` so much.
    pub(crate) fn start(&self, done: Cursor) -> u64 {
        let passed = self.segments.partition_point(|it| it.mark.a_round_later() <= done);
        passed.checked_sub(1).map_or(0, |last| self.segments[last].base).max(self.written.start)
    }
}

pub(crate) struct Shared {
    pub(crate) place: Place,
    state: Mutex<State>,
    pub(crate) wake_writer: Condvar,
    pub(crate) wake_syncer: Condvar,
    /// Signalled whenever something that a ticket waits for may have happened.
    pub(crate) progress: Notify,
}

impl Shared {
    pub(crate) fn new(recovered: Recovered) -> Self {
        let Recovered { place, end, segments, .. } = recovered;
        let state = State {
            copied: end.copied,
            written: end,
            synced: end,
            segments: segments.into(),
            segment_bytes: LEAST_SEGMENT_BYTES,
            lag_bytes: MOST_LAG_BYTES,
            ..State::default()
        };
        Self {
            place,
            state: state.into(),
            wake_writer: Condvar::new(),
            wake_syncer: Condvar::new(),
            progress: Notify::new(),
        }
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under it")
    }

    /// A failed sync may have dropped pages that a later one would not report, so it is final.
    pub(crate) fn fail(&self, error: io::Error) {
        let why = format!("cannot write the log in {:?}: {error}", self.place.folder);
        self.lock().failure.get_or_insert(why);
        self.progress.notify_waiters();
    }
}
