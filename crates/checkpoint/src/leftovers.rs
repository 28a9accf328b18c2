//! Deletes the data of checkpoints that have no manifest: those of failed saves, and pruned ones.

use std::collections::HashMap;

use crate::storage::Listing;
use crate::{Manifest, Result, Stamp, Storage, catalog, health, names};

/// Goes through the folders in a listing of the location, and spares saves that are under way.
pub(crate) fn sweep(storage: &Storage, listing: &Listing) -> Result<()> {
    let numbers = catalog::numbers_in(listing);
    let mut folders = HashMap::<u64, Vec<Stamp>>::new();
    for stamp in listing.folders.iter().filter_map(|name| Stamp::of_folder(name)) {
        folders.entry(stamp.number).or_default().push(stamp);
    }
    folders.retain(|number, stamps| stamps.len() > 1 || numbers.binary_search(number).is_err());
    let mut outcome = Ok(());
    for &stamp in folders.values().flatten() {
        // A save whose number has been taken can no longer succeed, even if it is still running.
        let is_overtaken = numbers.last() >= Some(&stamp.number);
        let swept =
            if is_overtaken { discard(storage, stamp) } else { discard_if_dead(storage, stamp) };
        outcome = outcome.and(swept);
    }
    outcome
}

/// For a folder whose save is known to be over.
pub(crate) fn discard(storage: &Storage, stamp: Stamp) -> Result<()> {
    let Some(listing) = storage.list(&stamp.folder())? else { return Ok(()) };
    if listing.files.iter().any(|file| file.name == names::DRAFT) {
        storage.delete(&stamp.path(names::DRAFT))?;
    }
    delete_unless_named(storage, stamp, &listing)
}

fn discard_if_dead(storage: &Storage, stamp: Stamp) -> Result<()> {
    let Some(listing) = storage.list(&stamp.folder())? else { return Ok(()) };
    if storage.break_dead_claim(&stamp.path(names::DRAFT), &listing)? {
        delete_unless_named(storage, stamp, &listing)?;
    }
    Ok(())
}

/// The only place where data is deleted. It looks for the manifest itself, since a listing may be
/// out of date, and a write that reported failure may have succeeded.
fn delete_unless_named(storage: &Storage, stamp: Stamp, listing: &Listing) -> Result<()> {
    if may_be_named(storage, stamp)? {
        return Ok(());
    }
    for file in listing.files.iter().filter(|file| names::is_ours(&file.name)) {
        storage.delete(&stamp.path(&file.name))?;
    }
    storage.remove_folder(&stamp.folder());
    Ok(())
}

/// By its own manifest, or if that is missing, by the next as its parent. One that cannot be read
/// may name anything.
fn may_be_named(storage: &Storage, stamp: Stamp) -> Result<bool> {
    for number in [stamp.number, stamp.number.saturating_add(1)] {
        if storage.exists(&names::manifest(number))? {
            let manifest = health::unless_corrupt(Manifest::read(storage, number))?;
            let names_it =
                |manifest: Manifest| manifest.stamp == stamp || manifest.parent == Some(stamp);
            return Ok(manifest.is_none_or(names_it));
        }
    }
    Ok(false)
}
