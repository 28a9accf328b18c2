//! The checkpoints in one place: which there are, and which can go.

use std::collections::{BTreeMap, HashSet};

use shardwell_model::{Error, ErrorKind};

use crate::storage::Listing;
use crate::{Manifest, Result, Stamp, Storage, names};

fn numbers_in(listing: &Listing) -> Vec<u64> {
    let numbers = listing.files.iter().filter_map(|(name, _)| names::number_of_manifest(name));
    let mut numbers: Vec<_> = numbers.collect();
    numbers.sort_unstable();
    numbers
}

/// Ascending. A folder or bucket that does not exist is an error.
pub fn numbers(storage: &Storage) -> Result<Vec<u64>> {
    let missing =
        || Error::new(ErrorKind::NotFound, format!("{} does not exist", storage.location()));
    Ok(numbers_in(&storage.list("")?.ok_or_else(missing)?))
}

/// Oldest first, without those that are pruned meanwhile.
pub fn list(storage: &Storage) -> Result<Vec<Manifest>> {
    let mut manifests = Vec::new();
    for number in numbers(storage)? {
        match Manifest::read(storage, number) {
            Err(_) if !numbers(storage)?.contains(&number) => {}
            read => manifests.push(read?),
        }
    }
    Ok(manifests)
}

/// The checkpoint with this number, or else the latest.
pub fn find(storage: &Storage, number: Option<u64>) -> Result<Manifest> {
    let numbers = numbers(storage)?;
    let place = storage.location();
    let why = match (number, numbers.last()) {
        (None, Some(&latest)) => return Manifest::read(storage, latest),
        (Some(number), _) if numbers.contains(&number) => return Manifest::read(storage, number),
        (Some(number), Some(latest)) => {
            format!("{place} has no checkpoint {number}; its latest is {latest}")
        }
        (_, None) => format!("{place} has no checkpoint"),
    };
    Err(Error::new(ErrorKind::NotFound, why))
}

/// Deletes what failed saves left behind and, with `keep`, every checkpoint but the newest few and
/// those that they build on. What cannot be read is not known to be ours, and stays.
pub fn prune(storage: &Storage, keep: Option<u64>) -> Result<()> {
    let listing = storage.list("")?.unwrap_or_default();
    let numbers = numbers_in(&listing);
    let folders: Vec<_> = listing.folders.iter().filter_map(|it| Stamp::of_folder(it)).collect();
    // A save that is under way has a number above all others.
    let ended = |stamp: &&Stamp| numbers.last().is_some_and(|&latest| stamp.number <= latest);
    let mut seen = HashSet::new();
    let accounted =
        |it: &Stamp| numbers.binary_search(&it.number).is_ok() && seen.insert(it.number);
    if keep.is_none() && folders.iter().filter(ended).all(accounted) {
        return Ok(());
    }

    let mut manifests = BTreeMap::new();
    for &number in &numbers {
        match Manifest::read(storage, number) {
            Err(error) if error.kind != ErrorKind::Corrupt => return Err(error),
            read => manifests.insert(number, read.ok()),
        };
    }
    let mut needed = HashSet::new();
    let mut kept = 0;
    // Children first, so that an interruption leaves no checkpoint without its parent.
    for (&number, manifest) in manifests.iter().rev() {
        let Some(manifest) = manifest else {
            needed.extend(folders.iter().filter(|it| it.number == number));
            // A newer version may have written it, on top of the one before.
            let before = manifests.range(..number).next_back();
            needed.extend(before.and_then(|(_, it)| it.as_ref()).map(|it| it.stamp));
            continue;
        };
        if kept < keep.unwrap_or(u64::MAX) || needed.contains(&manifest.stamp) {
            kept += 1;
            needed.extend([manifest.stamp].into_iter().chain(manifest.parent));
        } else {
            storage.delete(&names::manifest(number))?;
        }
    }
    let mut unneeded = folders.iter().filter(ended).filter(|it| !needed.contains(it));
    unneeded.try_for_each(|&stamp| delete_data(storage, stamp))
}

pub(crate) fn delete_data(storage: &Storage, stamp: Stamp) -> Result<()> {
    for (name, _) in storage.list(&stamp.folder())?.unwrap_or_default().files {
        if names::is_ours(&name) {
            storage.delete(&stamp.path(&name))?;
        }
    }
    storage.remove_folder(&stamp.folder());
    Ok(())
}
