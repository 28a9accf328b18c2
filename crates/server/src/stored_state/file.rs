//! The cluster's state in a file.
//!
//! The file is `MAGIC`, the format as a `u32`, and then the records of a [`Journal`]. Before each
//! are its length as a `u32`, its XXH3 as a `u64`, and the low half of the XXH3 of those 12 bytes.
//! Numbers are little-endian. A new file is renamed into place, and a record is synced before the
//! next is written, so only the last record can be torn, and never the first.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate};
use shardwell_wire::messages::State;
use xxhash_rust::xxh3::xxh3_64;

use super::Journal;

const MAGIC: &[u8] = b"shardwell state\n";
const FORMAT: u32 = 1;
const RECORD_HEADER_BYTES: usize = 16;
/// A disk writes this much whole or not at all.
pub(crate) const SECTOR_BYTES: usize = 512;
/// Room that is kept beyond the file's end, so that a table can be dropped once rows fill the disk.
const RESERVED_BYTES: u64 = 256 << 10;

pub(crate) struct StateFile {
    pub(crate) path: PathBuf,
    journal: Journal,
    /// `None` if the next state must go into a new file.
    file: Option<File>,
    /// Where the last whole record ends.
    end: u64,
    /// Part of a record may lie beyond `end`.
    is_torn: bool,
}

impl StateFile {
    /// Reads the file, if there is one. Its folder must exist, and no other process may use it.
    pub(crate) fn open(path: PathBuf) -> Result<Self, String> {
        let mut store = Self::empty(path);
        store.read().map_err(|why| format!("the cluster's state in {:?} {why}", store.path))?;
        Ok(store)
    }

    /// Its first write replaces whatever file is there.
    pub(crate) fn empty(path: PathBuf) -> Self {
        Self { path, journal: Journal::default(), file: None, end: 0, is_torn: false }
    }

    pub(crate) fn state(&self) -> Option<&State> {
        self.journal.state()
    }

    fn read(&mut self) -> Result<(), String> {
        let unreadable = |error| format!("cannot be opened: {error}");
        let bytes = match fs::read(&self.path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
            read => read.map_err(unreadable)?,
        };
        let Some((format, _)) = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk)
        else {
            return Err("is damaged at its start, or is another program's file".into());
        };
        let format = u32::from_le_bytes(*format);
        if format != FORMAT {
            return Err(format!("is damaged, or is of a newer release: its format is {format}"));
        }
        let mut end = MAGIC.len() + size_of::<u32>();
        while let Some(record) = record_at(&bytes, end) {
            self.journal
                .replay(record)
                .map_err(|why| format!("is damaged at byte {end}: {why}"))?;
            end += RECORD_HEADER_BYTES + record.len();
        }
        if self.journal.state().is_none() || !is_torn_tail(&bytes, end) {
            return Err(format!("is damaged at byte {end}: the record there fails its checksum"));
        }
        let file = File::options().write(true).open(&self.path).map_err(unreadable)?;
        // A process that was killed may have left its last record, or the file's name, unsynced.
        file.sync_data().and_then(|()| sync_folder(&self.path)).map_err(unreadable)?;
        self.file = Some(file);
        self.end = end as u64;
        self.is_torn = end < bytes.len();
        Ok(())
    }

    pub(crate) fn write(&mut self, state: &State) -> io::Result<()> {
        let written = if self.file.is_none() || self.journal.is_long() {
            // A disk with no room for a second file may have room for one more record.
            self.rewrite(state)
                .or_else(|error| if self.file.is_some() { self.append(state) } else { Err(error) })
        } else {
            self.append(state)
        };
        if let Some(file) = &self.file {
            // Without the reserve, a full disk is only noticed sooner.
            let _ = fallocate(file, FallocateFlags::KEEP_SIZE, self.end, RESERVED_BYTES);
        }
        written
    }

    fn append(&mut self, state: &State) -> io::Result<()> {
        let file = self.file.as_ref().expect("the caller has looked");
        if self.is_torn {
            file.set_len(self.end)?;
            file.sync_data()?;
        }
        let record = self.journal.record(state);
        let bytes = with_header(&record);
        self.is_torn = true;
        file.write_all_at(&bytes, self.end)?;
        file.sync_data()?;
        self.is_torn = false;
        self.end += bytes.len() as u64;
        self.journal.advance(state.clone(), record.len());
        Ok(())
    }

    fn rewrite(&mut self, state: &State) -> io::Result<()> {
        let mut journal = Journal::default();
        let record = journal.record(state);
        journal.advance(state.clone(), record.len());
        let bytes = [MAGIC, &FORMAT.to_le_bytes(), &with_header(&record)].concat();
        let new_path = self.new_path();
        remove_if_present(&new_path)?;
        let file = File::options().write(true).create_new(true).mode(0o600).open(&new_path)?;
        let written = file.write_all_at(&bytes, 0).and_then(|()| file.sync_all());
        written.inspect_err(|_| drop(fs::remove_file(&new_path)))?;
        // Until the folder is synced, the name may lead to either file after a power cut.
        self.file = None;
        fs::rename(&new_path, &self.path)?;
        sync_folder(&self.path)?;
        self.file = Some(file);
        self.journal = journal;
        self.end = bytes.len() as u64;
        self.is_torn = false;
        Ok(())
    }

    pub(crate) fn remove(&mut self) -> io::Result<()> {
        self.file = None;
        self.journal = Journal::default();
        remove_if_present(&self.new_path())?;
        remove_if_present(&self.path)?;
        sync_folder(&self.path)
    }

    fn new_path(&self) -> PathBuf {
        let mut path = self.path.clone().into_os_string();
        path.push(".new");
        path.into()
    }
}

fn with_header(record: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(RECORD_HEADER_BYTES + record.len());
    bytes.extend((record.len() as u32).to_le_bytes());
    bytes.extend(xxh3_64(record).to_le_bytes());
    bytes.extend((xxh3_64(&bytes) as u32).to_le_bytes());
    bytes.extend(record);
    bytes
}

/// The length and checksum of the record at `start`, if its header is whole and sound.
fn header_at(bytes: &[u8], start: usize) -> Option<(usize, u64)> {
    let (length, rest) = bytes[start..].split_first_chunk()?;
    let (checksum, rest) = rest.split_first_chunk()?;
    let is_sound =
        u32::from_le_bytes(*rest.first_chunk()?) == xxh3_64(&bytes[start..][..12]) as u32;
    is_sound.then(|| (u32::from_le_bytes(*length) as usize, u64::from_le_bytes(*checksum)))
}

fn record_at(bytes: &[u8], start: usize) -> Option<&[u8]> {
    let (length, checksum) = header_at(bytes, start)?;
    let record = bytes[start + RECORD_HEADER_BYTES..].get(..length)?;
    (xxh3_64(record) == checksum).then_some(record)
}

/// Whether all from `start` on can be one record whose writing was cut off. It is then too short,
/// or has sectors that were never written, which read as zeros.
fn is_torn_tail(bytes: &[u8], start: usize) -> bool {
    let tail = &bytes[start..];
    let (first, rest) = tail.split_at(tail.len().min(SECTOR_BYTES - start % SECTOR_BYTES));
    let mut sectors = std::iter::once(first).chain(rest.chunks(SECTOR_BYTES));
    let has_hole = sectors.any(|sector| sector.iter().all(|&byte| byte == 0));
    match header_at(bytes, start).map(|(length, _)| RECORD_HEADER_BYTES + length) {
        Some(whole) => tail.len() < whole || tail.len() == whole && has_hole,
        None if tail.len() < RECORD_HEADER_BYTES => true,
        None => has_hole && (start..bytes.len()).all(|at| record_at(bytes, at).is_none()),
    }
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        removed => removed,
    }
}

fn sync_folder(path: &Path) -> io::Result<()> {
    File::open(path.with_file_name("."))?.sync_all()
}
