//! The log as its owner uses it: appending, waiting, and pacing the copying.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use shardwell_model::limits::STALL_TIMEOUT;
use shardwell_model::{Error, ErrorKind};

use crate::frame::{Cursor, Entry};
use crate::recovery::Recovered;
use crate::state::{LEAST_SEGMENT_BYTES, Shared, State};
use crate::syncer;
use crate::writer::Writer;

/// Replies are held while the disk is this far behind, so a power cut loses under a second.
const MOST_UNSYNCED: Duration = Duration::from_millis(500);
const MOST_SEGMENT_BYTES: u64 = 256 << 20;
/// While the disk has this much room, it is asked only now and then, which over NFS is a call.
const AMPLE_BYTES: u64 = 4 << 30;
const AMPLE_FOR: Duration = Duration::from_millis(20);

pub struct Log {
    pub(crate) shared: Arc<Shared>,
    threads: Mutex<Vec<JoinHandle<()>>>,
    folder: File,
    /// When the disk last had ample room.
    ample_at: Mutex<Option<Instant>>,
}

/// Something to wait for: all that was appended before it was made.
#[derive(Clone, Copy)]
pub struct Ticket {
    number: u64,
    must_sync: bool,
    changed_bytes: u64,
}

/// While it lives, only another request ends a frame, so a lone client's requests are never split.
pub struct OpenRequest<'a>(&'a Log);

impl Drop for OpenRequest<'_> {
    fn drop(&mut self) {
        self.0.shared.lock().open_requests -= 1;
    }
}

/// Tells what a log's files take at any moment.
pub struct Size(Arc<Shared>);

impl Size {
    pub fn bytes(&self) -> u64 {
        let state = self.0.lock();
        state.segments.front().map_or(0, |first| state.written.position - first.base)
    }
}

impl Log {
    /// Goes on where a replay has ended.
    pub fn start(recovered: Recovered) -> io::Result<Self> {
        let log = Self::without_threads(recovered)?;
        let writer = Writer::new(log.shared.clone());
        let shared = log.shared.clone();
        let thread = |name: &str| std::thread::Builder::new().name(name.into());
        let mut threads = log.threads.lock().expect("nothing panics under it");
        threads.push(thread("shardwell-log").spawn(move || writer.run())?);
        threads.push(thread("shardwell-sync").spawn(move || syncer::run(&shared))?);
        drop(threads);
        Ok(log)
    }

    pub(crate) fn without_threads(recovered: Recovered) -> io::Result<Self> {
        Ok(Self {
            folder: File::open(&recovered.place.folder)?,
            shared: Arc::new(Shared::new(recovered)),
            threads: Mutex::default(),
            ample_at: Mutex::default(),
        })
    }

    pub fn open_request(&self) -> OpenRequest<'_> {
        self.shared.lock().open_requests += 1;
        OpenRequest(self)
    }

    /// Queues changes, which will be in one frame.
    pub fn append(&self, entries: impl IntoIterator<Item = Entry>) {
        let mut state = self.shared.lock();
        for entry in entries {
            state.changed_bytes += state.push(Some(entry));
        }
    }

    /// Has all that is queued written, and synced too if it must be.
    pub fn flush(&self, must_sync: bool) -> Ticket {
        let mut state = self.shared.lock();
        let number = state.last_ticket;
        if state.write_due < number {
            state.write_due = number;
            self.shared.wake_writer.notify_one();
        }
        if must_sync {
            state.sync_due = number;
            self.shared.wake_syncer.notify_one();
        }
        Ticket { number, must_sync, changed_bytes: state.changed_bytes }
    }

    /// An error of kind `OutcomeUnknown` means that the entries are still queued. Any other is final.
    pub async fn wait(&self, ticket: Ticket) -> Result<(), Error> {
        let reached = async {
            loop {
                let progress = self.shared.progress.notified();
                let outcome = self.outcome(&self.shared.lock(), ticket);
                match outcome {
                    Some(outcome) => return outcome,
                    None => progress.await,
                }
            }
        };
        let waited = tokio::time::timeout(STALL_TIMEOUT, reached).await;
        waited
            .unwrap_or_else(|_| Err(self.unwritten(&format!("has stalled for {STALL_TIMEOUT:?}"))))
    }

    fn outcome(&self, state: &State, ticket: Ticket) -> Option<Result<(), Error>> {
        if let Some(why) = &state.failure {
            return Some(Err(Error::unavailable(why)));
        }
        if state.is_closed {
            let is_safe = state.synced.ticket >= ticket.number;
            return Some(
                is_safe.then_some(()).ok_or_else(|| Error::moved("the server has stopped")),
            );
        }
        if state.written.ticket < ticket.number {
            return state.full.as_ref().map(|why| Err(self.unwritten(&format!("is full ({why})"))));
        }
        let is_close = state.written.position - state.synced.position <= 2 * state.lag_bytes
            && state.unsynced_since.is_none_or(|since| since.elapsed() < MOST_UNSYNCED);
        let is_safe = state.synced.ticket >= ticket.number || is_close && !ticket.must_sync;
        (is_safe && ticket.changed_bytes <= state.paid_bytes + state.lag_bytes).then_some(Ok(()))
    }

    fn unwritten(&self, why: &str) -> Error {
        let folder = &self.shared.place.folder;
        let why =
            format!("the disk of {folder:?} {why}; the write is only in memory until it is not");
        Error::new(ErrorKind::OutcomeUnknown, why)
    }

    /// Why nothing more can be written, if that is so.
    pub fn failure(&self) -> Option<String> {
        self.shared.lock().failure.clone()
    }

    /// Refuses a change unless the disk has room for it, and for the copying that frees segments.
    pub fn check_room(&self, bytes: u64) -> Result<(), Error> {
        let segment_bytes = self.shared.lock().segment_bytes;
        self.check_spare_room(bytes + 3 * segment_bytes)
    }

    /// The same for what may use that reserve, since it will free more.
    pub fn check_spare_room(&self, bytes: u64) -> Result<(), Error> {
        let state = self.shared.lock();
        let needed = state.queued_bytes + bytes;
        let is_full = state.full.is_some();
        drop(state);
        if !is_full && self.has_free(needed) {
            return Ok(());
        }
        let folder = &self.shared.place.folder;
        let why = format!("the disk of {folder:?} is full; make room there, or drop a table");
        Err(Error::new(ErrorKind::MemoryFull, why))
    }

    fn has_free(&self, bytes: u64) -> bool {
        let ample_at = || self.ample_at.lock().expect("nothing panics under it");
        if bytes < AMPLE_BYTES / 2 && ample_at().is_some_and(|then| then.elapsed() < AMPLE_FOR) {
            return true;
        }
        // Some file systems give no sizes. The write itself then finds out.
        let disk = rustix::fs::fstatvfs(&self.folder).ok().filter(|disk| disk.f_blocks > 0);
        let free = disk.map_or(u64::MAX, |disk| disk.f_bavail.saturating_mul(disk.f_frsize));
        *ample_at() = (free >= AMPLE_BYTES).then(Instant::now);
        free >= bytes
    }

    /// From where a replay would begin after a power cut, to the end of what is written.
    pub fn span(&self) -> std::ops::Range<u64> {
        let state = self.shared.lock();
        state.synced.start..state.written.position
    }

    pub fn size(&self) -> Size {
        Size(self.shared.clone())
    }

    /// Writes and syncs what is queued, and ends the threads.
    pub fn close(&self) {
        if std::mem::replace(&mut self.shared.lock().is_closing, true) {
            return;
        }
        self.shared.wake_writer.notify_one();
        self.shared.wake_syncer.notify_one();
        let threads = std::mem::take(&mut *self.threads.lock().expect("nothing panics under it"));
        threads.into_iter().for_each(|thread| drop(thread.join()));
        if self.failure().is_none()
            && let Err(error) = syncer::sync(&self.shared)
        {
            self.shared.fail(error);
        }
        self.shared.lock().is_closed = true;
        self.shared.progress.notify_waiters();
    }
}

impl Drop for Log {
    fn drop(&mut self) {
        self.close();
    }
}

/// For the one task that copies the owner's data into the log.
impl Log {
    /// Where the copying is to go on.
    pub fn cursor(&self) -> Cursor {
        self.shared.lock().copied.done
    }

    /// Queues copies of what lies before `end`, which will be in one frame.
    pub fn append_copies(&self, end: Cursor, entries: impl IntoIterator<Item = Entry>) {
        let mut state = self.shared.lock();
        state.copied.begun = state.copied.begun.max(end);
        entries.into_iter().for_each(|entry| _ = state.push(Some(entry)));
    }

    /// Says that everything before `end` has been copied.
    pub fn note_copied(&self, end: Cursor) {
        let mut state = self.shared.lock();
        state.copied.begun = state.copied.begun.max(end);
        state.copied.done = end;
    }

    /// Has the copies written, with the next request's changes if one is under way.
    pub fn flush_copies(&self) -> Ticket {
        let mut state = self.shared.lock();
        state.push(None);
        if state.open_requests == 0 {
            state.write_due = state.last_ticket;
            self.shared.wake_writer.notify_one();
        }
        Ticket { number: state.last_ticket, must_sync: false, changed_bytes: 0 }
    }

    /// Has the copies synced. Unlike `flush`, it does not wait for the copying to catch up.
    pub fn sync_copies(&self) -> Ticket {
        self.flush_copies();
        Ticket { changed_bytes: 0, ..self.flush(true) }
    }

    /// Holds replies sooner than [`MOST_LAG_BYTES`](crate::MOST_LAG_BYTES) would, for a shorter log.
    pub fn limit_lag(&self, bytes: u64) {
        self.shared.lock().lag_bytes = bytes;
    }

    /// Begins a segment with the next frame, so that a round from now frees all before it.
    pub fn roll(&self) {
        self.shared.lock().must_roll = true;
    }

    /// Chooses a size of segments that suits so much data.
    pub fn fit_segments(&self, data_bytes: u64) {
        let bytes = (data_bytes / 16).clamp(LEAST_SEGMENT_BYTES, MOST_SEGMENT_BYTES);
        self.shared.lock().segment_bytes = bytes;
    }

    /// The bytes that a replay would need once all is synced.
    pub fn needed_bytes(&self) -> u64 {
        let state = self.shared.lock();
        state.written.position - state.start(state.copied.done)
    }

    /// The bytes of all changes so far.
    pub fn changed_bytes(&self) -> u64 {
        self.shared.lock().changed_bytes
    }

    /// Those of them that no copying has made up for.
    pub fn owed_bytes(&self) -> u64 {
        let state = self.shared.lock();
        state.changed_bytes.saturating_sub(state.paid_bytes)
    }

    pub fn pay(&self, bytes: u64) {
        self.shared.lock().paid_bytes += bytes;
        self.shared.progress.notify_waiters();
    }

    pub async fn until_owing(&self, bytes: u64) {
        loop {
            let progress = self.shared.progress.notified();
            if self.owed_bytes() >= bytes {
                return;
            }
            progress.await;
        }
    }
}
