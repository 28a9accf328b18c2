//! Writes queued entries to the last segment. From then on they outlive the process.

use std::fs::File;
use std::io::{self, ErrorKind, IoSlice, Write};
use std::sync::Arc;
use std::time::Instant;

use crate::frame::{Entry, Header};
use crate::segment::{Point, Segment, shed_pages};
use crate::state::{INTERVAL, LEAST_SEGMENT_BYTES, Queued, Shared, State};

/// The disk is set to work after this much, so that a sync finds little left to do.
const WRITEBACK_BYTES: u64 = 2 << 20;

pub(crate) struct Writer {
    shared: Arc<Shared>,
    /// The last segment and its position. Each process begins a new one.
    file: Option<(Arc<File>, u64)>,
    /// The end of the last entries, unless a later frame says that they were synced.
    unvouched: Option<u64>,
}

impl Writer {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { shared, file: None, unvouched: None }
    }

    pub(crate) fn run(mut self) {
        let shared = self.shared.clone();
        loop {
            let is_idle = |state: &mut State| {
                !state.is_closing
                    && (state.full.is_some() || state.write_due <= state.written.ticket)
            };
            let (mut state, waited) = shared
                .wake_writer
                .wait_timeout_while(shared.lock(), INTERVAL, is_idle)
                .expect("nothing panics under it");
            if state.is_closing || waited.timed_out() && state.open_requests == 0 {
                self.tidy(&mut state);
            }
            let is_last = state.is_closing;
            let has_failed = state.failure.is_some();
            drop(state);
            if has_failed {
                return;
            }
            if let Err(error) = self.write() {
                return shared.fail(error);
            }
            if is_last {
                return;
            }
        }
    }

    /// Makes due what nobody waits for, and what only a further frame can put on record.
    pub(crate) fn tidy(&self, state: &mut State) {
        let start = state.start(state.synced.copied.done);
        state.must_roll |= start >= state.written.start + LEAST_SEGMENT_BYTES;
        // Without this frame, damage to the last entries would pass for a torn tail.
        let can_vouch = self.unvouched.is_some_and(|end| end <= state.synced.position);
        if state.queue.is_empty() && (state.must_roll || can_vouch) {
            state.push(None);
        }
        state.write_due = state.last_ticket;
    }

    /// Writes all that is due as one frame. If the disk is full, that stays in the queue.
    pub(crate) fn write(&mut self) -> io::Result<()> {
        let shared = self.shared.clone();
        let mut state = shared.lock();
        let count = (state.write_due - state.written.ticket) as usize;
        let batch: Vec<Queued> = state.queue.drain(..count).collect();
        let Some(last) = batch.last() else { return Ok(()) };
        let header = Header {
            position: state.written.position,
            synced: state.synced.position,
            start: state.start(state.synced.copied.done),
            boot: shared.place.boot,
            copied: last.copied,
            ..Header::default()
        };
        let is_long = |(_, base): &(_, u64)| header.position - base >= state.segment_bytes;
        if self.file.as_ref().is_some_and(is_long) | std::mem::take(&mut state.must_roll) {
            self.file = None;
        }
        drop(state);

        let written = self.append(header, batch.iter().flat_map(|it| &it.entry).collect());
        let mut state = shared.lock();
        match written {
            Ok(header) => self.note(&mut state, &header, count),
            Err(error) if is_full(&error) => {
                batch.into_iter().rev().for_each(|queued| state.queue.push_front(queued));
                state.full = Some(error.to_string());
            }
            Err(error) => return Err(error),
        }
        drop(state);
        shared.progress.notify_waiters();
        Ok(())
    }

    /// After an error, the files are as they were.
    fn append(&mut self, header: Header, entries: Vec<&Entry>) -> io::Result<Header> {
        let place = &self.shared.place;
        let lengths: Vec<_> = entries.iter().map(|entry| entry.lengths()).collect();
        let parts = entries.iter().zip(&lengths).flat_map(|(entry, lengths)| entry.parts(lengths));
        let body: Vec<_> = parts.filter(|part| !part.is_empty()).collect();
        let header = header.sealed(&body, place.seed);
        let (file, base) = match &self.file {
            Some(last) => last,
            None => self.file.insert((place.create(header.position)?.into(), header.position)),
        };
        let frame = std::iter::once(bytemuck::bytes_of(&header)).chain(body);
        let Err(error) = write_all(file, &mut Vec::from_iter(frame.map(IoSlice::new))) else {
            if header.position / WRITEBACK_BYTES != header.end() / WRITEBACK_BYTES {
                shed_pages(file);
            }
            return Ok(header);
        };
        let undone = match header.position - base {
            0 => std::fs::remove_file(place.path(*base)).map(|()| self.file = None),
            length => file.set_len(length),
        };
        Err(undone.map_or_else(io::Error::other, |()| error))
    }

    fn note(&mut self, state: &mut State, header: &Header, count: usize) {
        let (file, base) = self.file.as_ref().expect("a frame was written");
        let mut start = state.written.start;
        if *base == header.position {
            state.segments.push_back(Segment { base: *base, mark: header.copied.begun });
            state.has_new_file = true;
            start = header.start;
        }
        if !state.dirty.last().is_some_and(|last| Arc::ptr_eq(last, file)) {
            state.dirty.push(file.clone());
        }
        let ticket = state.written.ticket + count as u64;
        let entries_end =
            if header.body_bytes > 0 { header.end() } else { state.written.entries_end };
        state.written =
            Point { ticket, entries_end, position: header.end(), copied: header.copied, start };
        state.queued_bytes -= header.body_bytes;
        state.full = None;
        self.unvouched.take_if(|end| *end <= header.synced);
        if header.body_bytes > 0 {
            self.unvouched = Some(header.end());
        }
        let now = Instant::now();
        state.dirty_since.get_or_insert(now);
        state.unsynced_since.get_or_insert(now);
        if state.wants_sync() {
            self.shared.wake_syncer.notify_one();
        }
    }
}

fn is_full(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::StorageFull | ErrorKind::QuotaExceeded)
}

fn write_all(mut file: &File, mut slices: &mut [IoSlice<'_>]) -> io::Result<()> {
    while !slices.is_empty() {
        match file.write_vectored(slices) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(bytes) => IoSlice::advance_slices(&mut slices, bytes),
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
