//! The log's files. Each is named after the position of its first frame.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::PathBuf;

use crate::frame::{Copied, Cursor};

/// Where a log is, and what its frames are stamped with.
#[derive(Clone, Debug)]
pub struct Place {
    pub folder: PathBuf,
    pub(crate) seed: u64,
    pub(crate) boot: u64,
}

impl Place {
    pub(crate) fn path(&self, base: u64) -> PathBuf {
        self.folder.join(format!("{base:020}.log"))
    }

    /// The segments' positions, in order.
    pub(crate) fn list(&self) -> io::Result<Vec<u64>> {
        let mut bases = Vec::new();
        for entry in fs::read_dir(&self.folder)? {
            let name = entry?.file_name();
            let base = name.to_str().and_then(|name| name.strip_suffix(".log")?.parse().ok());
            bases.extend(base.filter(|&base| self.path(base).ends_with(&name)));
        }
        bases.sort_unstable();
        Ok(bases)
    }

    pub(crate) fn create(&self, base: u64) -> io::Result<File> {
        File::options().append(true).create_new(true).mode(0o600).open(self.path(base))
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Segment {
    pub(crate) base: u64,
    /// Once the copying is a round past this, nothing before the segment is needed.
    pub(crate) mark: Cursor,
}

/// A place in the log, with what was so when the log ended there.
#[derive(Clone, Copy, Default)]
pub(crate) struct Point {
    /// Counts what this process has queued.
    pub(crate) ticket: u64,
    pub(crate) position: u64,
    /// The end of the last frame with entries that this process has written.
    pub(crate) entries_end: u64,
    pub(crate) copied: Copied,
    /// The start that the first frame of the last segment names. A replay finds only that one.
    pub(crate) start: u64,
}

/// Starts writing what is dirty and frees what is clean, so that the log does not fill the page
/// cache, which counts against the server's cgroup.
pub(crate) fn shed_pages(_file: &File) {
    #[cfg(target_os = "linux")]
    let _ = rustix::fs::fadvise(_file, 0, None, rustix::fs::Advice::DontNeed);
}
