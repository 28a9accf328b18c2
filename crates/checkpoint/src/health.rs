//! Whether checkpoints are sound.
//!
//! Reading a whole chain would cost an incremental save more than it gains. So a process remembers
//! what it has written or read, and reads a checkpoint again only if its files have been changed or
//! a day has passed. Before older data is deleted, what replaces it is always read.

use std::collections::HashMap;
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use shardwell_model::ErrorKind;

use crate::{Chain, Location, Manifest, Result, Stamp, Storage, verify};

const VERDICT_LIFETIME: Duration = Duration::from_secs(24 * 60 * 60);
const MOST_VERDICTS: usize = 16_384;
/// So much of a chain in a folder is read anyway. It is quick, and a small checkpoint can be written
/// and damaged within one tick of the file system's clock.
const ALWAYS_READ_BYTES: u64 = 8 << 20;

struct Verdict {
    /// Of the files as they were then.
    fingerprint: u64,
    is_sound: bool,
    when: Instant,
}

/// By location and checkpoint.
type Verdicts = HashMap<(String, Stamp), Verdict>;

fn verdicts() -> MutexGuard<'static, Verdicts> {
    static VERDICTS: LazyLock<Mutex<Verdicts>> = LazyLock::new(Mutex::default);
    VERDICTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn remember(storage: &Storage, stamp: Stamp, fingerprint: u64, is_sound: bool) {
    let mut verdicts = verdicts();
    if verdicts.len() >= MOST_VERDICTS {
        let mut times: Vec<_> = verdicts.values().map(|verdict| verdict.when).collect();
        let (_, &mut median, _) = times.select_nth_unstable(MOST_VERDICTS / 2);
        verdicts.retain(|_, verdict| verdict.when > median);
    }
    let verdict = Verdict { fingerprint, is_sound, when: Instant::now() };
    verdicts.insert((storage.location().to_string(), stamp), verdict);
}

fn recall(storage: &Storage, stamp: Stamp, fingerprint: u64) -> Option<bool> {
    let verdicts = verdicts();
    let verdict = verdicts.get(&(storage.location().to_string(), stamp))?;
    let holds = verdict.fingerprint == fingerprint && verdict.when.elapsed() < VERDICT_LIFETIME;
    holds.then_some(verdict.is_sound)
}

pub(crate) fn note_written(storage: &Storage, stamp: Stamp, fingerprint: u64) {
    remember(storage, stamp, fingerprint, true);
}

/// Tells damage, which is `None`, from a failure of the storage.
pub(crate) fn unless_corrupt<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind == ErrorKind::Corrupt => Ok(None),
        result => result.map(Some),
    }
}

/// Whether a checkpoint's own files are whole. With `must_read`, no earlier good verdict counts.
pub(crate) fn is_sound(storage: &Storage, manifest: &Manifest, must_read: bool) -> Result<bool> {
    let Some(fingerprint) = unless_corrupt(manifest.check_files(storage))? else {
        return Ok(false);
    };
    match recall(storage, manifest.stamp, fingerprint) {
        Some(false) => return Ok(false),
        Some(true) if !must_read => return Ok(true),
        _ => {}
    }
    let is_sound = unless_corrupt(verify(storage, manifest))?.is_some();
    remember(storage, manifest.stamp, fingerprint, is_sound);
    Ok(is_sound)
}

/// Whether a whole chain is sound, going by earlier verdicts where there are any.
pub(crate) fn seems_sound(storage: &Storage, chain: &Chain) -> Result<bool> {
    let mut left = match storage.location() {
        Location::Folder(_) => ALWAYS_READ_BYTES,
        Location::Bucket { .. } => 0,
    };
    for manifest in chain.manifests() {
        let after = left.checked_sub(manifest.summary().bytes);
        left = after.unwrap_or(left);
        if !is_sound(storage, manifest, after.is_some())? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// A chain's files as they were before a restore read them, so that the next save learns from it.
pub struct Inspection {
    storage: Storage,
    fingerprints: Vec<(Stamp, u64)>,
}

impl Inspection {
    /// Leaves out a checkpoint that lacks a file, which the restore reports if it needs that file.
    pub fn begin(storage: &Storage, chain: &Chain) -> Self {
        let fingerprint =
            |manifest: &Manifest| Some((manifest.stamp, manifest.check_files(storage).ok()?));
        let fingerprints = chain.manifests().iter().filter_map(fingerprint).collect();
        Self { storage: storage.clone(), fingerprints }
    }

    /// Every table has been restored.
    pub fn pass(self) {
        for (stamp, fingerprint) in self.fingerprints {
            remember(&self.storage, stamp, fingerprint, true);
        }
    }

    /// The restore has met damage somewhere in the chain.
    pub fn fail(self) {
        let location = self.storage.location().to_string();
        let mut verdicts = verdicts();
        for (stamp, _) in self.fingerprints {
            verdicts.remove(&(location.clone(), stamp));
        }
    }
}
