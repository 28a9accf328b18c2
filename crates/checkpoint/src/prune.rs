//! Deletes, after a save, the checkpoints that are no longer wanted.

use std::collections::{BTreeMap, HashMap};

use crate::retention::Retention;
use crate::{Manifest, Result, Stamp, Storage, catalog, health, leftovers, names};

#[derive(Default)]
pub struct Pruned {
    /// The checkpoints that stay although `keep` alone would let them go, each with a table that
    /// needs it.
    pub spared: BTreeMap<u64, String>,
    /// The checkpoint that was just saved has turned out not to be restorable.
    pub saved_is_damaged: bool,
}

/// Deletes what failed saves left behind and, with `keep`, the checkpoints that [`Retention`] lets
/// go. What cannot be read is not known to be ours, and stays.
pub fn prune(storage: &Storage, saved: Stamp, keep: Option<u64>) -> Result<Pruned> {
    let mut listing = storage.list("")?.unwrap_or_default();
    let numbers = catalog::numbers_in(&listing);
    let Some(keep) = keep.filter(|&keep| keep < numbers.len() as u64) else {
        return leftovers::sweep(storage, &listing).map(|()| Pruned::default());
    };
    let mut manifests = BTreeMap::new();
    let mut pinned = Vec::new();
    for number in numbers {
        match health::unless_corrupt(Manifest::read(storage, number))? {
            Some(manifest) => drop(manifests.insert(number, manifest)),
            // A newer version may have written it, on top of the one before.
            None => pinned.push(number - 1),
        }
    }

    let mut verdicts = HashMap::new();
    let mut saved_is_damaged = false;
    let mut can_restore = |head: &Manifest| {
        let mut link = head;
        let is_sound = loop {
            let is_sound = match verdicts.get(&link.stamp) {
                Some(&known) => known,
                None => health::is_sound(storage, link, link.stamp != saved)?,
            };
            verdicts.insert(link.stamp, is_sound);
            let (true, Some(parent)) = (is_sound, link.parent) else { break is_sound };
            match manifests.get(&parent.number) {
                Some(manifest) if manifest.stamp == parent => link = manifest,
                _ => break false,
            }
        };
        saved_is_damaged |= head.stamp == saved && !is_sound;
        Ok(is_sound)
    };
    let retention = Retention::decide(&manifests, keep, &pinned, &mut can_restore)?;

    // Children first, so that an interruption leaves no checkpoint without its parent.
    for &number in manifests.keys().rev().filter(|&&number| !retention.keeps(number)) {
        let name = names::manifest(number);
        storage.delete(&name)?;
        listing.files.retain(|file| file.name != name);
    }
    leftovers::sweep(storage, &listing)?;
    Ok(Pruned { spared: retention.spared, saved_is_damaged })
}
