//! What the fuzz targets share. `seed.py` writes their first inputs.

pub mod checkpoints;
pub mod files;

use std::alloc::{GlobalAlloc, Layout, System};
use std::path::{Path, PathBuf};

/// Inputs have a few kilobytes, which gzip can make a thousand times as many.
const MOST_BYTES: usize = 256 << 20;

/// libFuzzer's own limit on an allocation needs a sanitizer.
struct Capped;

#[global_allocator]
static ALLOCATOR: Capped = Capped;

// SAFETY: it is the system's allocator, but for failing sooner.
unsafe impl GlobalAlloc for Capped {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if layout.size() > MOST_BYTES {
            return std::ptr::null_mut();
        }
        // SAFETY: the caller's promises are passed on.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, start: *mut u8, layout: Layout) {
        // SAFETY: it came from `alloc`.
        unsafe { System.dealloc(start, layout) }
    }
}

/// An empty folder, in place of the last one of this name.
pub fn scratch(name: &str) -> PathBuf {
    let folder = std::env::temp_dir().join(format!("shardwell-fuzz-{}/{name}", std::process::id()));
    let _ = std::fs::remove_dir_all(&folder);
    std::fs::create_dir_all(&folder).unwrap();
    folder
}

pub fn write(path: &Path, bytes: impl AsRef<[u8]>) {
    std::fs::create_dir_all(path.parent().unwrap()).unwrap();
    std::fs::write(path, bytes).unwrap();
}

/// A copy that is aligned as a payload is.
pub struct Aligned(Vec<u64>, usize);

impl Aligned {
    pub fn new(bytes: &[u8]) -> Self {
        let mut words = vec![0; bytes.len().div_ceil(8)];
        bytemuck::cast_slice_mut(&mut words)[..bytes.len()].copy_from_slice(bytes);
        Self(words, bytes.len())
    }

    pub fn bytes(&self) -> &[u8] {
        &bytemuck::cast_slice(&self.0)[..self.1]
    }
}
