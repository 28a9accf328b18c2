//! Syncs what was written, so that it outlives the machine, and deletes what no replay needs.

use std::io;

use crate::folder::sync_folder;
use crate::horizon;
use crate::segment::shed_pages;
use crate::state::{INTERVAL, Shared, State};

pub(crate) fn run(shared: &Shared) {
    loop {
        let is_idle = |state: &mut State| {
            !state.is_closing && (state.dirty.is_empty() || !state.wants_sync())
        };
        let (state, _) = shared
            .wake_syncer
            .wait_timeout_while(shared.lock(), INTERVAL, is_idle)
            .expect("nothing panics under it");
        if state.is_closing || state.failure.is_some() {
            return;
        }
        drop(state);
        if let Err(error) = sync(shared).and_then(|()| delete(shared)) {
            return shared.fail(error);
        }
    }
}

pub(crate) fn sync(shared: &Shared) -> io::Result<()> {
    let mut state = shared.lock();
    let written = state.written;
    let has_entries = written.entries_end > state.synced.entries_end;
    let files = std::mem::take(&mut state.dirty);
    let has_new_file = std::mem::take(&mut state.has_new_file);
    state.dirty_since = None;
    drop(state);
    files.iter().try_for_each(|file| file.sync_data())?;
    if has_new_file {
        sync_folder(&shared.place.folder)?;
    }
    if has_entries {
        horizon::write(&shared.place, written.entries_end);
    }
    let mut state = shared.lock();
    state.synced = written;
    state.unsynced_since = state.dirty_since;
    drop(state);
    shared.progress.notify_waiters();
    // The last page of the last file would have to be read back for the next frame.
    files.iter().rev().skip(1).for_each(|file| shed_pages(file));
    Ok(())
}

pub(crate) fn delete(shared: &Shared) -> io::Result<()> {
    let mut state = shared.lock();
    let count = state.segments.partition_point(|it| it.base < state.synced.start);
    let unneeded: Vec<_> = state.segments.drain(..count).collect();
    drop(state);
    unneeded.iter().try_for_each(|segment| std::fs::remove_file(shared.place.path(segment.base)))
}
