//! The file of cold rows: those that memory has no room for.
//!
//! The file is cut into **extents**, each of which holds rows of one width. Rows are appended to an
//! extent in **runs**, and never changed there, so whoever holds an extent can read it with no lock.
//! The file says nothing of which rows are current. That is for its owner's index and log to know.

#[cfg(target_os = "linux")]
mod aio;
mod direct;
mod extent;
mod file;
mod read;
mod record;
#[cfg(test)]
mod tests;

pub use extent::{EXTENT_BYTES, Extent, Space};
pub use file::ColdFile;
pub use read::{Damage, Miss, Misses};
pub use record::{Layout, Run};
