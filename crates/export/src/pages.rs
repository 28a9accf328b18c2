//! A mapped file whose pages are checked when they are first read, so that opening reads none.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use memmap2::Mmap;
use shardwell_model::{Error, ErrorKind};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::Result;

pub const PAGE_BYTES: usize = 4096;

/// Of the page with this number.
pub fn checksum(page: usize, bytes: &[u8]) -> [u8; 4] {
    (xxh3_64_with_seed(bytes, page as u64) as u32).to_le_bytes()
}

pub(crate) struct Pages {
    path: PathBuf,
    file: File,
    map: Mmap,
    /// Where the checksums of all bytes before them begin, if there are any.
    checksums: Option<usize>,
    /// A bit for each page.
    checked: Vec<AtomicU64>,
    fingerprint: u64,
}

impl Pages {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let unreadable = |error: io::Error| {
            let is_absent = error.kind() == io::ErrorKind::NotFound;
            let kind = if is_absent { ErrorKind::NotFound } else { ErrorKind::Unavailable };
            Error::new(kind, format!("cannot read {path:?}: {error}"))
        };
        // Opening a pipe would wait.
        if !path.metadata().map_err(unreadable)?.is_file() {
            return Err(Error::invalid(format!("{path:?} is not a file")));
        }
        let file = File::open(path).map_err(unreadable)?;
        // SAFETY: exports are replaced by renaming, which leaves this file as it is. Should someone
        // write into it all the same, `check_unchanged` refuses later calls, and no position that
        // is read from the bytes is used without a check of its bounds.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let fingerprint = fingerprint(&map);
        Ok(Self { path: path.into(), file, map, checksums: None, checked: Vec::new(), fingerprint })
    }

    /// Has [`get`](Self::get) go by the checksums, which run from `start` to the file's end.
    pub(crate) fn use_checksums(&mut self, start: usize) {
        self.checksums = Some(start);
        self.checked.resize_with(start.div_ceil(PAGE_BYTES).div_ceil(64), AtomicU64::default);
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    pub(crate) fn unchecked(&self) -> &[u8] {
        &self.map
    }

    pub(crate) fn damaged(&self, why: impl std::fmt::Display) -> Error {
        Error::corrupt(format_args!("{:?}", self.path), why)
    }

    /// It comes before each call, since a read beyond a shortened file would kill the process.
    pub(crate) fn check_unchanged(&self) -> Result<()> {
        let is_as_long = self.file.metadata().is_ok_and(|now| now.len() == self.map.len() as u64);
        if is_as_long && fingerprint(&self.map) == self.fingerprint {
            return Ok(());
        }
        Err(self.damaged("it was overwritten while open. Open it again, and replace exports by mv"))
    }

    #[inline]
    pub(crate) fn get(&self, bytes: Range<usize>) -> Result<&[u8]> {
        if let Some(checksums) = self.checksums {
            for page in bytes.start / PAGE_BYTES..bytes.end.div_ceil(PAGE_BYTES) {
                if self.checked[page / 64].load(Relaxed) >> (page % 64) & 1 == 0 {
                    self.check(page, checksums)?;
                }
            }
        }
        Ok(&self.map[bytes])
    }

    #[cold]
    fn check(&self, page: usize, checksums: usize) -> Result<()> {
        let bytes = page * PAGE_BYTES..checksums.min((page + 1) * PAGE_BYTES);
        if checksum(page, &self.map[bytes.clone()]) != self.map[checksums + 4 * page..][..4] {
            return Err(self.damaged(format_args!("it is damaged within the bytes {bytes:?}")));
        }
        self.checked[page / 64].fetch_or(1 << (page % 64), Relaxed);
        Ok(())
    }
}

/// Of a file's last bytes, which are the checksums of its last pages.
fn fingerprint(file: &[u8]) -> u64 {
    xxh3_64(&file[file.len().saturating_sub(1024)..])
}
