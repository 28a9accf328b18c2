//! A checkpoint that is being written, and that nobody can see until it is committed.

use std::sync::{Mutex, PoisonError};

use shardwell_model::limits::MAX_CHAIN;
use shardwell_model::{Error, ErrorKind};
use xxhash_rust::xxh3::xxh3_64;

use crate::manifest::Blob;
use crate::storage::ClaimedFolder;
use crate::{
    Chain, Manifest, OriginId, Result, Stamp, Storage, TableEntry, catalog, health, leftovers,
    names,
};

/// A claim fails only if another save cleans up at that very moment.
const MOST_CLAIMS: usize = 8;

pub struct Draft {
    storage: Storage,
    pub stamp: Stamp,
    /// The latest checkpoint, if it was asked for and is fit to build on.
    pub parent: Option<Manifest>,
    /// What the latest checkpoint knows of dropped tables.
    dropped: Vec<OriginId>,
    /// Until the draft is committed or abandoned.
    claim: Mutex<Option<ClaimedFolder>>,
}

impl Draft {
    /// First deletes what dead saves have left. `builds_on` is asked about the latest checkpoint.
    pub fn begin(storage: &Storage, builds_on: impl FnOnce(&Manifest) -> bool) -> Result<Self> {
        let listing = storage.list("")?.unwrap_or_default();
        // What cannot be deleted must not keep a checkpoint from being saved.
        let _ = leftovers::sweep(storage, &listing);
        let number = catalog::numbers_in(&listing).pop();
        let latest = number.map(|number| health::unless_corrupt(Manifest::read(storage, number)));
        let latest = latest.transpose()?.flatten();
        let dropped = latest.as_ref().map_or(Vec::new(), |latest| latest.dropped.clone());
        let parent = match latest.filter(builds_on) {
            Some(latest) if can_be_parent(storage, &latest)? => Some(latest),
            _ => None,
        };
        for _ in 0..MOST_CLAIMS {
            let stamp =
                Stamp { number: number.unwrap_or(0) + 1, id: shardwell_model::random_u64() };
            if let Some(claim) = storage.claim(&stamp.path(names::DRAFT))? {
                let claim = Mutex::new(Some(claim));
                return Ok(Self { storage: storage.clone(), stamp, parent, dropped, claim });
            }
        }
        Err(Error::unavailable(format!("new folders in {} keep vanishing", storage.location())))
    }

    /// Writes `extra`, and checks that every file of the checkpoint has arrived, and that no other
    /// checkpoint has come first.
    pub fn complete(
        &self,
        mut tables: Vec<TableEntry>,
        extra: &[u8],
        exact: bool,
    ) -> Result<Manifest> {
        let blob = Blob { bytes: extra.len() as u64, checksum: xxh3_64(extra) };
        if !extra.is_empty() {
            self.storage.meter().expect(blob.bytes);
            let mut file = self.storage.create(self.stamp.path(names::EXTRA))?;
            file.write(extra).and_then(|()| file.finish())?;
        }
        tables.sort_by(|left, right| left.name.cmp(&right.name));
        let parent = match (tables.iter().find(|it| it.needs_parent()), &self.parent) {
            (None, _) => None,
            (Some(_), Some(parent)) => Some(parent.stamp),
            (Some(table), None) => {
                return Err(Error::unavailable(format!(
                    "some of table {:?} was not saved",
                    table.name
                )));
            }
        };
        let created = shardwell_model::wall_micros();
        let extra = (!extra.is_empty()).then_some(blob);
        let live = tables.iter().map(|table| table.origin().id).collect();
        let mut manifest = Manifest {
            stamp: self.stamp,
            parent,
            created,
            exact,
            steps: Vec::new(),
            extra,
            tables,
            dropped: Vec::new(),
        };
        manifest.note_drops(self.dropped.iter().copied(), live);
        let fingerprint = manifest.check_files(&self.storage);
        // A free name is not enough: `keep` may have deleted another's checkpoint of this number.
        if catalog::numbers(&self.storage)?.pop() >= Some(self.stamp.number) {
            return Err(self.overtaken());
        }
        let fingerprint = fingerprint.map_err(|error| match error.kind {
            ErrorKind::Corrupt => {
                Error::unavailable(format!("{error}; do all servers see the same storage?"))
            }
            _ => error,
        })?;
        health::note_written(&self.storage, self.stamp, fingerprint);
        Ok(manifest)
    }

    pub fn commit(&self, manifest: &Manifest) -> Result<()> {
        let claim = self.take_claim().ok_or_else(Error::cancelled)?;
        let was_free = claim.commit(&names::manifest(self.stamp.number), &manifest.to_bytes())?;
        if was_free { Ok(()) } else { Err(self.overtaken()) }
    }

    /// Deletes what it can after the save has failed with `error`, unless the manifest is there
    /// after all, or may yet arrive. The next save deletes the rest.
    pub fn abandon(&self, error: &Error) {
        drop(self.take_claim());
        if error.kind != ErrorKind::OutcomeUnknown {
            let _ = leftovers::discard(&self.storage, self.stamp);
        }
    }

    fn take_claim(&self) -> Option<ClaimedFolder> {
        self.claim.lock().unwrap_or_else(PoisonError::into_inner).take()
    }

    fn overtaken(&self) -> Error {
        let number = self.stamp.number;
        let place = self.storage.location();
        Error::unavailable(format!(
            "another cluster saved checkpoint {number} in {place} meanwhile; give each a place of its own"
        ))
    }
}

/// Whether a checkpoint's chain is sound, and has room for one more.
fn can_be_parent(storage: &Storage, latest: &Manifest) -> Result<bool> {
    match health::unless_corrupt(Chain::open(storage, latest.clone()))? {
        Some(chain) if chain.manifests().len() < MAX_CHAIN => health::seems_sound(storage, &chain),
        _ => Ok(false),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::sync::Arc;

    use tempfile::TempDir;

    use super::*;
    use crate::{Access, find, prune};

    fn place() -> (TempDir, Storage) {
        let folder = TempDir::new().unwrap();
        let url = folder.path().to_str().unwrap();
        let storage = Storage::open(url, &Access::Anywhere, Arc::default()).unwrap();
        (folder, storage)
    }

    fn completed(storage: &Storage, extra: &[u8]) -> (Draft, Manifest) {
        let draft = Draft::begin(storage, |_| false).unwrap();
        let manifest = draft.complete(Vec::new(), extra, true).unwrap();
        (draft, manifest)
    }

    fn latest_extra(storage: &Storage) -> Vec<u8> {
        find(storage, None).unwrap().read_extra(storage).unwrap()
    }

    #[test]
    fn a_link_that_fails_because_it_was_made_twice_commits() {
        let (folder, storage) = place();
        let (draft, manifest) = completed(&storage, b"kept");
        let path = |name| folder.path().join(name);
        fs::hard_link(path(draft.stamp.path(names::DRAFT)), path(names::manifest(1))).unwrap();
        draft.commit(&manifest).unwrap();
        assert_eq!(latest_extra(&storage), b"kept");
    }

    #[test]
    fn no_error_deletes_what_a_manifest_names() {
        let (folder, storage) = place();
        let (winner, manifest) = completed(&storage, b"kept");
        let (loser, lost) = completed(&storage, b"lost");
        winner.commit(&manifest).unwrap();
        let error = loser.commit(&lost).unwrap_err();
        winner.abandon(&error);
        loser.abandon(&error);
        assert_eq!(latest_extra(&storage), b"kept");
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn a_save_that_was_taken_for_dead_cannot_commit() {
        let (folder, storage) = place();
        let (draft, manifest) = completed(&storage, b"lost");
        fs::remove_file(folder.path().join(draft.stamp.path(names::DRAFT))).unwrap();
        Draft::begin(&storage, |_| false).unwrap();
        draft.commit(&manifest).unwrap_err();
        assert!(catalog::numbers(&storage).unwrap().is_empty());
    }

    #[test]
    fn a_slow_save_does_not_take_a_number_that_was_pruned() {
        let (folder, storage) = place();
        let slow = Draft::begin(&storage, |_| false).unwrap();
        for _ in 0..2 {
            let (draft, manifest) = completed(&storage, b"kept");
            draft.commit(&manifest).unwrap();
            prune(&storage, draft.stamp, Some(1)).unwrap();
        }
        assert!(!folder.path().join(names::manifest(1)).exists());
        let error = slow.complete(Vec::new(), b"", true).unwrap_err();
        assert!(error.message.contains("another cluster saved checkpoint 1"), "{error}");
    }
}
