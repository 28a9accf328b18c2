//! A small file that says how far the log's entries have been synced, so that a log which has been
//! cut short does not pass for one with a torn tail. It is not synced itself, and so may say too little.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::PathBuf;

use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::segment::Place;

fn path(place: &Place) -> PathBuf {
    place.folder.join("horizon")
}

fn record(place: &Place, position: u64) -> [u64; 2] {
    [position, xxh3_64_with_seed(&position.to_le_bytes(), place.seed)]
}

/// A failure leaves an earlier position or none, and either is true.
pub(crate) fn write(place: &Place, position: u64) {
    let file =
        File::options().write(true).create(true).truncate(false).mode(0o600).open(path(place));
    let _ =
        file.and_then(|file| file.write_all_at(bytemuck::bytes_of(&record(place, position)), 0));
}

pub(crate) fn read(place: &Place) -> u64 {
    let mut found = [0; 2];
    let file = File::open(path(place));
    let read = file.and_then(|file| file.read_exact_at(bytemuck::bytes_of_mut(&mut found), 0));
    if read.is_ok() && found == record(place, found[0]) { found[0] } else { 0 }
}
