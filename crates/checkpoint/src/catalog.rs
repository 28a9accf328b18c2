//! Finds the checkpoints in one place.

use shardwell_model::{Error, ErrorKind};

use crate::storage::Listing;
use crate::{Manifest, Result, Storage, names};

/// Ascending.
pub(crate) fn numbers_in(listing: &Listing) -> Vec<u64> {
    let numbers = listing.files.iter().filter_map(|file| names::number_of_manifest(&file.name));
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
