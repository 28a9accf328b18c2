//! Rows that memory has no room for, on a server with a data folder.
//!
//! A request pins its rows and brings them into memory before it runs. Other rows make room for
//! them, in the background if that keeps up. No stripe's lock is held while the disk works.

mod limits;
mod mend;
mod owner;
mod pins;
mod requests;
mod spill;
mod tend;
mod warm;

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::Path;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Instant;

use shardwell_cold::{ColdFile, Misses};
use shardwell_model::{Error, ErrorKind};
use shardwell_store::{Export, Tier};
use shardwell_wire::messages::{DiskUsage, Edit};
use tokio::sync::Notify;

use self::mend::Mender;
pub(crate) use self::owner::Owner;
pub(crate) use self::pins::Pin;
use self::pins::PinBook;
pub(crate) use self::requests::GROWTH_A_BYTE;
use self::spill::Hand;
pub(crate) use self::warm::{Need, Wanted};
use super::graph::Graphs;
use super::stripes::Stripes;
use crate::memory::Budgets;
use crate::sync::lock;

/// For tests: with this set, a row goes to the disk as soon as no request needs it.
pub const SPILL_ALL: &str = "SHARDWELL_SPILL_ALL";
const MOST_DAMAGE_NOTED: usize = 1 << 16;

pub(crate) struct Cold {
    pub(crate) file: ColdFile,
    pub(crate) tier: Arc<Tier>,
    /// The log's files count against `max_disk` too.
    pub(crate) log_size: OnceLock<shardwell_wal::Size>,
    /// The disk is short of room, so the log should let go of retired extents at once.
    pub(crate) wants_round: AtomicBool,
    /// The log may yet name any record, and no other server can be asked.
    pub(crate) is_replaying: AtomicBool,
    budgets: Budgets,
    graphs: Graphs,
    max_disk: Option<u64>,
    folder: File,
    spills_all: bool,
    pins: Arc<PinBook>,
    /// Held while rows are being spilled or moved.
    hand: Mutex<Hand>,
    /// The requests that are making room, or waiting to.
    makers: Arc<AtomicUsize>,
    is_short: Notify,
    mender: Mender,
    counts: Counts,
}

#[derive(Default)]
struct Counts {
    hits: AtomicU64,
    misses: AtomicU64,
    waited_micros: AtomicU64,
    mended: AtomicU64,
    /// The offsets of the damaged rows that have been met.
    damaged: Mutex<HashSet<u64>>,
}

impl Counts {
    fn waited(&self, since: Instant) {
        self.waited_micros.fetch_add(since.elapsed().as_micros() as u64, Relaxed);
    }
}

impl Cold {
    pub(crate) fn open(
        path: &Path,
        max_disk: Option<u64>,
        cores: usize,
        budgets: Budgets,
        graphs: Graphs,
    ) -> io::Result<Self> {
        let tier = Arc::<Tier>::default();
        let readers = (2 * cores).min(budgets.allowance.most_readers()).max(4);
        Ok(Self {
            file: ColdFile::open(path.into(), readers)?,
            folder: File::open(path.parent().unwrap_or(path))?,
            pins: PinBook::new(tier.clone()),
            tier,
            log_size: OnceLock::new(),
            wants_round: false.into(),
            is_replaying: false.into(),
            budgets,
            graphs,
            max_disk,
            spills_all: std::env::var_os(SPILL_ALL).is_some(),
            hand: Mutex::default(),
            makers: Arc::default(),
            is_short: Notify::new(),
            mender: Mender::default(),
            counts: Counts::default(),
        })
    }

    /// Whether any row may be cold.
    pub(crate) fn is_active(&self) -> bool {
        self.pins.is_active()
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.hand.is_poisoned()
    }

    /// Must come before the log makes rows cold.
    pub(crate) fn activate(&self) {
        self.pins.activate();
    }

    pub(crate) fn usage(&self) -> DiskUsage {
        let counts = &self.counts;
        DiskUsage {
            bytes: self.folder_bytes(),
            max_bytes: self.allowance(),
            hits: counts.hits.load(Relaxed),
            misses: counts.misses.load(Relaxed),
            reads: self.file.reads(),
            waited_micros: counts.waited_micros.load(Relaxed),
            damaged: lock(&counts.damaged).len() as u64,
            mended: counts.mended.load(Relaxed),
        }
    }

    /// Reads misses, all together. A damaged row comes from a replica.
    fn read(&self, all: &mut [(Owner, &mut Misses)]) -> Result<(), Error> {
        let mut damage = self.file.read(&mut Vec::from_iter(all.iter_mut().map(|it| &mut *it.1)));
        damage.sort_by_key(|it| it.batch);
        for damage in damage.chunk_by(|left, right| left.batch == right.batch) {
            let first = &damage[0];
            let (owner, misses) = &mut all[first.batch];
            let ids = Vec::from_iter(damage.iter().map(|it| misses.list[it.position].id));
            let why = format!(
                "{:?} is damaged at byte {}: the row of id {} cannot be read, since {}",
                self.file.path(),
                first.offset,
                ids[0],
                first.why
            );
            let mut known = lock(&self.counts.damaged);
            let before = known.len();
            known.extend(damage.iter().map(|it| it.offset).take(MOST_DAMAGE_NOTED - before));
            if known.len() > before {
                tracing::error!("{why}");
            }
            drop(known);
            if self.is_replaying.load(Relaxed) {
                return Err(Error::new(ErrorKind::Corrupt, why));
            }
            let checksums = Vec::from_iter(damage.iter().map(|it| it.checksum));
            let words = self.mender.mend(*owner, misses.layout, ids, checksums, why)?;
            for (row, words) in damage.iter().zip(words.chunks_exact(misses.layout.width)) {
                misses.row_mut(row.position).copy_from_slice(words);
            }
        }
        Ok(())
    }
}

impl Stripes {
    /// Whether a request may have to wait for the disk.
    pub(crate) fn has_cold_rows(&self) -> bool {
        self.cold.as_ref().is_some_and(Cold::is_active)
    }

    /// Reads rows that stay cold. It blocks, and the caller must hold no lock.
    pub(crate) fn read_cold(&self, owner: Owner, misses: &mut Misses) -> Result<(), Error> {
        match &self.cold {
            Some(cold) if !misses.is_empty() => cold.read(&mut [(owner, misses)]),
            _ => Ok(()),
        }
    }

    /// The edits that add all that a graph's slot held. It blocks likewise.
    pub(crate) fn finish_export(
        &self,
        graph_id: u64,
        mut export: Export,
    ) -> Result<Vec<(Edit, Vec<u8>)>, Error> {
        for (class, _, misses) in &mut export.missed {
            self.read_cold(Owner::feature(graph_id, *class), misses)?;
        }
        Ok(export.finish())
    }
}
