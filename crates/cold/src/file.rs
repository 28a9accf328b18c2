//! The file as its owner uses it.

use std::io;
use std::ops::Deref;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, OnceLock};

use crate::direct::{Blocks, DirectFile};
use crate::extent::{EXTENT_BYTES, Extent, Pool, Space, start_of};
use crate::read::{Damage, Misses, RowReader};
use crate::record::Run;

pub struct ColdFile {
    path: PathBuf,
    /// It is made by the first write.
    file: OnceLock<DirectFile>,
    pool: Arc<Pool>,
    /// The idle readers, and how many more there may be.
    readers: Mutex<(Vec<RowReader>, usize)>,
    has_reader: Condvar,
    reads: AtomicU64,
}

impl ColdFile {
    /// Until [`end_claims`](Self::end_claims), nothing that it has is written over. Each of the
    /// `readers` that run at once takes a megabyte.
    pub fn open(path: PathBuf, readers: usize) -> io::Result<Self> {
        let mut bytes = 0;
        let mut file = OnceLock::new();
        if path.try_exists()? {
            let opened = DirectFile::open(&path)?;
            bytes = opened.file.metadata()?.len();
            file = opened.into();
        }
        Ok(Self {
            path,
            file,
            pool: Pool::new(bytes),
            readers: Mutex::new((Vec::new(), readers)),
            has_reader: Condvar::new(),
            reads: 0.into(),
        })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn space(&self) -> Space {
        self.pool.lock().space
    }

    /// How many reads the disk has been asked for.
    pub fn reads(&self) -> u64 {
        self.reads.load(Relaxed)
    }

    /// An empty extent.
    pub fn allocate(&self) -> Arc<Extent> {
        self.pool.allocate()
    }

    /// An extent that the log names, if the file had it when it was opened.
    pub fn claim(&self, number: u32) -> Option<Arc<Extent>> {
        self.pool.claim(number)
    }

    /// Frees what the log has not named.
    pub fn end_claims(&self) {
        self.pool.end_claims();
    }

    /// How many extents wait for the log to forget them, or 0 if `release` has seen them all.
    pub fn retired_count(&self) -> usize {
        self.pool.retired_count()
    }

    /// Notes that the log does not name the first `count` of those after `log_end`, and frees the
    /// ones that it does not name from `log_start` on. One caller at a time.
    pub fn release(&self, count: usize, log_end: u64, log_start: u64) {
        self.pool.release(count, log_end, log_start);
    }

    /// Gives free extents back to the file system, but for `kept` bytes.
    pub fn trim(&self, kept: u64) {
        if let Some(file) = self.file.get() {
            self.pool.trim(kept, |number| file.punch(start_of(number), EXTENT_BYTES as u64));
        }
    }

    /// Returns once the runs would outlive a power cut. One caller at a time.
    pub fn write<'a>(&self, runs: impl IntoIterator<Item = &'a Run>) -> io::Result<()> {
        if self.file.get().is_none() {
            let _ = self.file.set(DirectFile::open(&self.path)?);
        }
        let file = self.opened();
        for run in runs {
            file.file.write_all_at(&run.blocks, run.extent.start() + run.offset as u64)?;
        }
        file.file.sync_data()?;
        file.shed_pages();
        Ok(())
    }

    /// Reads the rows of all the misses together. Those that it names are left as zeros.
    pub fn read(&self, all: &mut [&mut Misses]) -> Vec<Damage> {
        if all.iter().all(|misses| misses.is_empty()) {
            return Vec::new();
        }
        let lock = || self.readers.lock().expect("nothing panics under it");
        let is_busy = |(idle, more): &mut (Vec<RowReader>, usize)| idle.is_empty() && *more == 0;
        let mut readers = self.has_reader.wait_while(lock(), is_busy).expect("as above");
        let idle = readers.0.pop();
        readers.1 -= usize::from(idle.is_none());
        drop(readers);
        let mut reader = idle.unwrap_or_else(RowReader::new);
        let (damage, reads) = reader.read(self.opened(), all);
        self.reads.fetch_add(reads as u64, Relaxed);
        lock().0.push(reader);
        self.has_reader.notify_one();
        damage
    }

    /// All of an extent's records, current or not, and unchecked.
    pub fn read_extent(&self, extent: &Extent) -> io::Result<impl Deref<Target = [u8]> + use<>> {
        let mut blocks = Blocks::zeroed(extent.bytes());
        // A write that failed has left the file shorter, with no current row beyond its end.
        let file = self.opened();
        let mut filled = 0;
        let length = file.file.metadata()?.len().saturating_sub(extent.start());
        while filled < blocks.len().min(length as usize) {
            match file.file.read_at(&mut blocks[filled..], extent.start() + filled as u64)? {
                0 => break,
                bytes => filled += bytes,
            }
        }
        file.shed_pages();
        self.reads.fetch_add(1, Relaxed);
        Ok(blocks)
    }

    fn opened(&self) -> &DirectFile {
        self.file.get().expect("a file with rows has been opened")
    }
}
