//! Reads and writes that bypass the page cache, which would count against the server's cgroup.

use std::fs::File;
use std::io;
use std::ops::{Deref, DerefMut};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;

/// Writes begin and end at multiples of this, so that none touches a block of an earlier one.
pub(crate) const BLOCK_BYTES: usize = 4096;
const LEAST_SECTOR_BYTES: usize = 512;
/// The first block has this, and then zeros. The format's version is that of the data folder.
const MAGIC: &[u8; 8] = b"SHWLCOLD";

#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(4096))]
struct Block([u8; BLOCK_BYTES]);

/// Whole blocks, aligned as the disk needs them.
#[derive(Default)]
pub(crate) struct Blocks(Vec<Block>);

impl Blocks {
    pub(crate) fn zeroed(bytes: usize) -> Self {
        Self(vec![Block([0; BLOCK_BYTES]); bytes.div_ceil(BLOCK_BYTES)])
    }
}

impl Deref for Blocks {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

impl DerefMut for Blocks {
    fn deref_mut(&mut self) -> &mut [u8] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

pub(crate) struct DirectFile {
    pub(crate) file: File,
    /// Reads begin and end at multiples of this.
    pub(crate) sector_bytes: usize,
    is_cached: bool,
}

impl DirectFile {
    /// Makes the file if there is none.
    pub(crate) fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.read(true).write(true).create(true).mode(0o600).open(path)?;
        let is_cached = !bypass_cache(&file);
        let mut first = Blocks::zeroed(BLOCK_BYTES);
        if file.metadata()?.len() <= BLOCK_BYTES as u64 {
            first[..MAGIC.len()].copy_from_slice(MAGIC);
            file.write_all_at(&first, 0)?;
            file.sync_all()?;
            File::open(path.parent().unwrap_or(path))?.sync_all()?;
        }
        let sector = &mut first[LEAST_SECTOR_BYTES..][..LEAST_SECTOR_BYTES];
        let sector_bytes = match file.read_exact_at(sector, LEAST_SECTOR_BYTES as u64) {
            Ok(()) => LEAST_SECTOR_BYTES,
            Err(_) => BLOCK_BYTES,
        };
        Ok(Self { file, sector_bytes, is_cached })
    }

    /// For a file system that has no direct I/O. What was written must have been synced.
    pub(crate) fn shed_pages(&self) {
        #[cfg(target_os = "linux")]
        if self.is_cached {
            let _ = rustix::fs::fadvise(&self.file, 0, None, rustix::fs::Advice::DontNeed);
        }
    }

    /// Gives a stretch back to the file system, if that can take it.
    pub(crate) fn punch(&self, _offset: u64, _bytes: u64) {
        #[cfg(target_os = "linux")]
        {
            use rustix::fs::FallocateFlags as Flags;
            let flags = Flags::PUNCH_HOLE | Flags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, flags, _offset, _bytes);
        }
    }
}

#[cfg(target_os = "linux")]
fn bypass_cache(file: &File) -> bool {
    let _ = rustix::fs::fadvise(file, 0, None, rustix::fs::Advice::Random);
    rustix::fs::fcntl_setfl(file, rustix::fs::OFlags::DIRECT).is_ok()
}

#[cfg(not(target_os = "linux"))]
fn bypass_cache(_: &File) -> bool {
    false
}

/// One thread's means of reading.
pub(crate) struct Reader {
    #[cfg(target_os = "linux")]
    queue: Option<crate::aio::Queue>,
}

impl Reader {
    pub(crate) fn new() -> Self {
        Self {
            #[cfg(target_os = "linux")]
            queue: crate::aio::Queue::new(),
        }
    }

    /// Fills each buffer from its offset. What the queue has not filled is read by itself, which
    /// also tells why it fails.
    pub(crate) fn read(
        &mut self,
        file: &File,
        reads: &mut [(u64, &mut [u8])],
    ) -> Vec<io::Result<()>> {
        let mut filled = vec![false; reads.len()];
        #[cfg(target_os = "linux")]
        if let Some(queue) = &mut self.queue {
            filled = queue.read(file, reads);
        }
        let finish = |((offset, buffer), is_filled): (&mut (u64, &mut [u8]), bool)| {
            if is_filled { Ok(()) } else { file.read_exact_at(buffer, *offset) }
        };
        reads.iter_mut().zip(filled).map(finish).collect()
    }
}
