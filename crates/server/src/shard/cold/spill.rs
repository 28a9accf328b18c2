//! Makes room: in memory by spilling the rows that are used least, and on the disk by moving the
//! current rows out of extents that have few.
//!
//! A clock's hand goes over all hot rows, and takes one use from each. A row that has none leaves.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use shardwell_cold::Run;
use shardwell_store::{Pass, Pins, Rows};

use super::{Cold, Owner};
use crate::shard::stripes::Stripes;
use crate::sync::lock;

/// What is written, and synced, at once.
const LEAST_BATCH_BYTES: usize = 64 << 10;
const MOST_BATCH_BYTES: usize = 8 << 20;
/// What is copied under one hold of a lock.
const LOCKED_BYTES: usize = 512 << 10;
/// The uses that each lap of one spill takes. After the last, only pinned rows are left.
const USES_BY_LAP: [u8; 6] = [1, 1, 1, 2, 4, u8::MAX];
/// Moving a fuller extent's rows would free too little.
const SPARSE_SHARE: f32 = 0.9;

#[derive(Default)]
pub(super) struct Hand {
    owner: Owner,
    position: u64,
}

/// Why no more room could be made.
pub(super) enum Stuck {
    /// The hot rows that are left are in use.
    Pinned,
    /// The disk has no room now, but extents are on their way to being free.
    Freeing,
    NoDisk,
    Failed(String),
}

impl From<io::Error> for Stuck {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => Self::NoDisk,
            _ => Self::Failed(error.to_string()),
        }
    }
}

fn no_memory(_: shardwell_memory::OutOfMemory) -> Stuck {
    Stuck::Failed("the system has no memory".into())
}

impl Cold {
    /// Spills rows until at most `goal` is claimed, or `gives_way` says that others will go on.
    pub(super) fn spill_to(
        &self,
        stripes: &Stripes,
        goal: usize,
        gives_way: impl Fn() -> bool,
    ) -> Result<(), Stuck> {
        let mut hand = lock(&self.hand);
        let mut lap = 0;
        if goal == 0 {
            (*hand, lap) = (Hand::default(), USES_BY_LAP.len() - 1);
        }
        let mut is_first = true;
        while self.claimed() > goal && !gives_way() {
            let uses = *USES_BY_LAP.get(lap).ok_or(Stuck::Pinned)?;
            let pins = self.pins.begin_spill(std::mem::take(&mut is_first)).ok_or(Stuck::Pinned)?;
            let bytes = self.claimed().saturating_sub(goal).max(self.margin() / 4);
            let bytes =
                self.disk_room(stripes, bytes.min(self.batch_bytes()).max(LEAST_BATCH_BYTES))?;
            lap += usize::from(self.spill_batch(stripes, &mut hand, pins, uses, bytes)?);
            self.collect(stripes, 1.5, || false)?;
        }
        Ok(())
    }

    fn batch_bytes(&self) -> usize {
        (self.budgets.allowance.overdraft / 4).clamp(LEAST_BATCH_BYTES, MOST_BATCH_BYTES)
    }

    /// How many of these bytes the file may take.
    fn disk_room(&self, stripes: &Stripes, bytes: usize) -> Result<usize, Stuck> {
        // What the log holds had room once.
        if self.is_replaying.load(Relaxed) {
            return Ok(bytes);
        }
        let space = self.file.space();
        let taken = space.held + space.retired;
        let room = self.file_allowance().saturating_sub(taken);
        if room < 4 * bytes as u64 + space.idle {
            self.file.trim(0);
            self.wants_round.store(true, Relaxed);
        }
        if room < LEAST_BATCH_BYTES as u64 {
            self.collect(stripes, 1.0, || false)?;
            // Readers and the log let go of emptied extents at any moment, so only what the rows
            // keep can tell whether room is coming.
            let mut kept = 0;
            self.for_each_rows(stripes, |_, rows| kept += rows.extent_bytes());
            return Err(if kept < taken { Stuck::Freeing } else { Stuck::NoDisk });
        }
        Ok(room.min(bytes as u64) as usize)
    }

    /// Returns whether the hand has come round.
    fn spill_batch(
        &self,
        stripes: &Stripes,
        hand: &mut Hand,
        pins: Pins,
        uses: u8,
        mut bytes: usize,
    ) -> Result<bool, Stuck> {
        let mut owners = Vec::new();
        self.for_each_rows(stripes, |owner, _| {
            owners.extend((owner >= hand.owner).then_some(owner))
        });
        owners.sort_unstable();
        let mut owners = &owners[..];
        let mut runs = Vec::new();
        while let (Some(&owner), 1..) = (owners.first(), bytes) {
            let from = if owner == hand.owner { hand.position } else { 0 };
            let pass = Pass { pins, uses, most_bytes: bytes.min(LOCKED_BYTES) };
            let begun =
                self.with_rows(stripes, owner, |rows| rows.begin_spill(&self.file, from, pass));
            let (more, next) = begun.transpose().map_err(no_memory)?.unwrap_or_default();
            bytes = bytes.saturating_sub(more.iter().map(Run::bytes).sum());
            runs.push((owner, more));
            *hand = Hand { owner, position: next.unwrap_or(0) };
            if next.is_none() {
                owners = &owners[1..];
                hand.owner = owners.first().copied().unwrap_or_default();
            }
        }
        self.write(stripes, &runs, |rows, run| rows.end_spill(run).map(drop))?;
        runs.dedup_by_key(|(owner, _)| *owner);
        for (owner, _) in runs {
            while self.with_rows(stripes, owner, Rows::pack_spilled) == Some(true) {}
        }
        Ok(owners.is_empty())
    }

    fn write(
        &self,
        stripes: &Stripes,
        runs: &[(Owner, Vec<Run>)],
        end: impl Fn(&mut Rows, &Run) -> Result<(), shardwell_memory::OutOfMemory>,
    ) -> Result<(), Stuck> {
        let all = || runs.iter().flat_map(|(owner, runs)| runs.iter().map(|run| (*owner, run)));
        if all().next().is_some() {
            self.file.write(all().map(|(_, run)| run))?;
        }
        all().try_for_each(|(owner, run)| {
            self.with_rows(stripes, owner, |rows| end(rows, run))
                .unwrap_or(Ok(()))
                .map_err(no_memory)
        })
    }

    /// Empties the sparsest extents, until the file holds at most `ratio` times its current rows.
    /// The caller must have the hand.
    pub(super) fn collect(
        &self,
        stripes: &Stripes,
        ratio: f64,
        gives_way: impl Fn() -> bool,
    ) -> Result<(), Stuck> {
        // A replay could give a row a newer record while its old one is being moved.
        if self.is_replaying.load(Relaxed) {
            return Ok(());
        }
        let by_rows = (self.survey(stripes).cold_bytes as f64 * ratio) as u64;
        let mut excess =
            self.file.space().held.saturating_sub(by_rows.min(self.file_allowance() / 10 * 9));
        if excess == 0 {
            return Ok(());
        }
        let mut sparse = Vec::new();
        self.for_each_rows(stripes, |owner, rows| {
            sparse.extend(
                rows.sparse_extents(SPARSE_SHARE).map(|(share, extent)| (share, owner, extent)),
            );
        });
        sparse.sort_unstable_by(|left, right| right.0.total_cmp(&left.0));
        while excess > 0 && !sparse.is_empty() && !gives_way() {
            let mut runs = Vec::new();
            let mut bytes = 0;
            while excess > 0
                && bytes < self.batch_bytes()
                && let Some((_, owner, extent)) = sparse.pop()
            {
                // Its rows stay where they are, and whoever needs one learns why it cannot be read.
                let Ok(records) = self.file.read_extent(&extent) else { continue };
                let begin = |rows: &mut Rows| rows.begin_move(&self.file, &extent, &records);
                let more = self.with_rows(stripes, owner, begin).unwrap_or_default();
                let moved: usize = more.iter().map(Run::bytes).sum();
                excess = excess.saturating_sub(records.len().saturating_sub(moved) as u64);
                bytes += moved;
                runs.push((owner, more));
            }
            self.write(stripes, &runs, Rows::end_move)?;
            // Extents are free only once the log has forgotten them, so moving takes room at first.
            if self.file.space().total() > self.file_allowance() {
                self.wants_round.store(true, Relaxed);
                break;
            }
        }
        Ok(())
    }
}
