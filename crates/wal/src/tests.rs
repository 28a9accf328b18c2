//! A small store is run on a log by hand, and recovered from what a crash could leave at each step.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind, mix};

use crate::writer::Writer;
use crate::{Cursor, DataFolder, Entry, Log, Place, Recovered, recover, syncer};

const KEYS: usize = 4;
const ADD: u8 = 0;
const SET: u8 = 1;
type Counters = [u64; KEYS];
/// The segments, by name.
type Files = BTreeMap<PathBuf, Vec<u8>>;

fn scratch() -> tempfile::TempDir {
    // In memory, the many syncs cost nothing.
    tempfile::tempdir_in("/dev/shm").or_else(|_| tempfile::tempdir()).unwrap()
}

fn place(folder: &Path, boot: u64) -> Place {
    Place { folder: folder.into(), seed: 7, boot }
}

fn entry(kind: u8, key: usize, value: u64) -> Entry {
    let payload = Arc::new(Buffer::concat(&[&value.to_le_bytes()[..]]).unwrap());
    Entry { head: vec![kind, key as u8], payload, range: 0..8 }
}

fn replay(place: Place) -> Result<(Counters, Recovered), Error> {
    let mut counters = [0; KEYS];
    let recovered = recover(place, |entries| {
        for Entry { head, payload, range } in entries {
            let value: u64 = bytemuck::pod_read_unaligned(&payload[range]);
            let counter = &mut counters[usize::from(head[1])];
            *counter = if head[0] == ADD { *counter + value } else { value };
        }
        Ok(())
    })?;
    Ok((counters, recovered))
}

fn read_files(folder: &Path) -> Files {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let paths = paths.filter(|path| path.extension().is_some());
    paths.map(|path| (path.file_name().unwrap().into(), fs::read(path).unwrap())).collect()
}

fn write_files(folder: &Path, files: &Files) {
    fs::read_dir(folder).unwrap().for_each(|entry| fs::remove_file(entry.unwrap().path()).unwrap());
    files.iter().for_each(|(name, bytes)| fs::write(folder.join(name), bytes).unwrap());
}

struct Store {
    log: Log,
    writer: Writer,
    counters: Counters,
    /// The counters after each frame that a crash may keep, from the last one that was synced.
    history: Vec<Counters>,
    /// The files as they were at the last sync.
    synced: Files,
}

impl Store {
    fn open(place: Place) -> Self {
        let (counters, recovered) = replay(place.clone()).unwrap();
        let log = Log::without_threads(recovered).unwrap();
        log.shared.lock().segment_bytes = 400;
        let writer = Writer::new(log.shared.clone());
        Self { log, writer, counters, history: vec![counters], synced: read_files(&place.folder) }
    }

    fn files(&self) -> Files {
        read_files(&self.log.shared.place.folder)
    }

    fn write(&mut self) {
        self.log.flush(false);
        self.writer.write().unwrap();
        self.history.push(self.counters);
    }

    fn sync(&mut self) {
        syncer::sync(&self.log.shared).unwrap();
        self.history.drain(..self.history.len() - 1);
        // A deletion may be undone by a crash at any later time.
        self.synced.extend(self.files());
    }

    /// Copies the next counter. A frame may end before the log is told that this is done.
    fn copy(&mut self, is_cut: bool) {
        let Cursor { round, position, .. } = self.log.cursor();
        let key = position as usize;
        let next = position + 1;
        let end = Cursor { round: round + next / KEYS as u64, table_id: 0, position: next % 4 };
        self.log.append_copies(end, [entry(SET, key, self.counters[key])]);
        if is_cut {
            self.write();
        }
        self.log.note_copied(end);
    }

    fn step(&mut self, choice: u64) {
        let key = (choice >> 8) as usize % KEYS;
        match choice % 8 {
            0 | 1 => {
                self.counters[key] += 1;
                self.log.append([entry(ADD, key, 1)]);
            }
            2 | 3 => self.copy(key == 0),
            4 => self.write(),
            5 => self.sync(),
            6 => syncer::delete(&self.log.shared).unwrap(),
            _ => {
                self.writer.tidy(&mut self.log.shared.lock());
                self.write();
            }
        }
    }

    /// Each file keeps what was synced, and of the rest any length, with any stretches zeroed.
    fn after_power_cut(&self, mut seed: u64) -> Files {
        let mut draw = |below: usize| {
            seed = mix(seed + 1);
            seed as usize % below
        };
        let now = self.files();
        let mut left = self.synced.clone();
        left.retain(|name, _| now.contains_key(name) || draw(2) == 0);
        for (name, mut bytes) in now {
            let safe = self.synced.get(&name).map(Vec::len);
            if safe.is_none() && draw(4) == 0 {
                continue;
            }
            let safe = safe.unwrap_or(0);
            if draw(2) == 0 {
                bytes.truncate(safe + draw(bytes.len() - safe + 1));
            }
            bytes[safe..].chunks_mut(64).filter(|_| draw(8) == 0).for_each(|sector| sector.fill(0));
            left.insert(name, bytes);
        }
        left
    }
}

#[test]
fn a_power_cut_at_any_step_leaves_some_frame_since_the_last_sync() {
    let [live, copy] = [(); 2].map(|()| scratch());
    let mut boot = 0;
    let mut store = Store::open(place(live.path(), boot));
    let mut most_files = 0;
    for step in 0..1500 {
        store.step(mix(step));
        most_files = most_files.max(store.files().len());
        for seed in 0..3 {
            write_files(copy.path(), &store.after_power_cut(step << 8 | seed));
            let (counters, _) = replay(place(copy.path(), boot + 1)).unwrap();
            assert!(store.history.contains(&counters), "step {step}, seed {seed}");
        }
        if step % 100 == 99 {
            let left = store.after_power_cut(step);
            drop(store);
            write_files(live.path(), &left);
            boot += 1;
            store = Store::open(place(live.path(), boot));
        }
    }
    assert!(store.counters.iter().sum::<u64>() > 250);
    assert!(most_files < 25, "old segments stay: {most_files} files");
}

#[test]
fn a_kill_in_the_middle_of_any_frame_loses_only_that_frame() {
    let [live, copy] = [(); 2].map(|()| scratch());
    let mut store = Store::open(place(live.path(), 0));
    for step in 0..150 {
        let before = store.files();
        let kept = *store.history.last().unwrap();
        store.step(mix(step));
        let mut files = store.files();
        let Some((name, whole)) = files.pop_last() else { continue };
        for length in before.get(&name).map_or(0, Vec::len)..whole.len() {
            files.insert(name.clone(), whole[..length].into());
            write_files(copy.path(), &files);
            assert_eq!(replay(place(copy.path(), 0)).unwrap().0, kept, "step {step}");
        }
    }
}

/// Every entry is in a frame that a later one vouches for.
fn settled(folder: &Path) -> Store {
    let mut store = Store::open(place(folder, 0));
    (0..200).for_each(|step| store.step(mix(step)));
    [0, 4, 5, 7, 5, 6].into_iter().for_each(|choice| store.step(choice));
    store
}

#[test]
fn damage_to_any_byte_is_named_or_harmless_and_changes_no_file() {
    let [live, copy] = [(); 2].map(|()| scratch());
    let store = settled(live.path());
    let sound = store.files();
    let mut named = 0;
    for (name, bytes) in &sound {
        for at in 0..bytes.len() {
            let mut files = sound.clone();
            files.get_mut(name).unwrap()[at] ^= 1;
            write_files(copy.path(), &files);
            match replay(place(copy.path(), 1)) {
                Ok((counters, _)) => assert_eq!(counters, store.counters),
                Err(error) => {
                    assert_eq!(error.kind, ErrorKind::Corrupt);
                    assert!(error.message.contains(".log"), "{error}");
                    assert_eq!(read_files(copy.path()), files);
                    named += 1;
                }
            }
        }
    }
    assert!(named > 500);
}

#[test]
fn a_log_that_is_cut_short_after_its_sync_is_damaged() {
    let live = scratch();
    let mut store = settled(live.path());
    [0, 4, 5].into_iter().for_each(|choice| store.step(choice));
    let (name, whole) = store.files().pop_last().unwrap();
    for length in 0..whole.len() {
        fs::write(live.path().join(&name), &whole[..length]).unwrap();
        assert_eq!(replay(place(live.path(), 1)).err().unwrap().kind, ErrorKind::Corrupt);
    }
}

#[test]
fn a_missing_segment_is_named() {
    let [live, copy] = [(); 2].map(|()| scratch());
    let sound = settled(live.path()).files();
    assert!(sound.len() > 2);
    for name in sound.keys().rev().skip(1) {
        let mut files = sound.clone();
        files.remove(name);
        write_files(copy.path(), &files);
        let error = replay(place(copy.path(), 1)).err().unwrap();
        assert!(error.message.contains(name.to_str().unwrap()), "{error}");
    }
}

#[tokio::test]
async fn the_threads_write_what_is_flushed_and_closing_writes_the_rest() {
    let [live, copy] = [(); 2].map(|()| scratch());
    let log = Log::start(replay(place(live.path(), 0)).unwrap().1).unwrap();
    for (key, must_sync) in [(0, false), (1, true)] {
        log.append([entry(ADD, key, 5)]);
        log.wait(log.flush(must_sync)).await.unwrap();
        write_files(copy.path(), &read_files(live.path()));
        assert_eq!(replay(place(copy.path(), 0)).unwrap().0[key], 5);
    }
    assert!(log.shared.lock().synced.ticket >= 2);
    log.append([entry(ADD, 2, 5)]);
    log.close();
    log.append([entry(ADD, 3, 5)]);
    assert_eq!(log.wait(log.flush(false)).await.unwrap_err().kind, ErrorKind::Moved);
    let (counters, recovered) = replay(place(live.path(), 0)).unwrap();
    assert_eq!((counters, recovered.may_be_behind), ([5, 5, 5, 0], false));
}

#[tokio::test]
async fn lagging_copies_hold_replies_but_not_the_copying() {
    let live = scratch();
    let log = Log::start(replay(place(live.path(), 0)).unwrap().1).unwrap();
    log.limit_lag(4);
    log.append([entry(ADD, 0, 5)]);
    let reply = log.flush(true);
    log.wait(log.sync_copies()).await.unwrap();
    assert_eq!(log.shared.lock().synced.ticket, 2);
    assert!(tokio::time::timeout(Duration::ZERO, log.wait(reply)).await.is_err());
    log.pay(log.owed_bytes());
    log.wait(reply).await.unwrap();
}

#[test]
fn a_folder_is_private_locked_and_keeps_its_identity() {
    let root = scratch();
    let path = root.path().join("a/b");
    let folder = DataFolder::open(&path).unwrap();
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o700);
    assert!(DataFolder::open(&path).err().unwrap().contains("another server is using it"));
    assert!(!DataFolder::is_in_use(&path));
    folder.note_admitted(9).unwrap();
    folder.unlock();
    let again = DataFolder::open(&path).unwrap();
    assert_eq!((again.node_id(), again.cluster_id()), (folder.node_id(), 9));
    drop(again);

    let file = path.join("shardwell.json");
    let sound = fs::read_to_string(&file).unwrap();
    for (old, new, why) in [(":9,", ":8,", "is damaged"), (":1,", ":2,", "upgrade Shardwell")] {
        fs::write(&file, sound.replace(old, new)).unwrap();
        assert!(DataFolder::open(&path).err().unwrap().contains(why));
    }
    assert!(DataFolder::open(root.path()).err().unwrap().contains("give a new or empty folder"));
}
