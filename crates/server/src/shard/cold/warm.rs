//! Brings rows into memory and keeps them there, with room for those that a write will create.

use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use shardwell_cold::Misses;
use shardwell_model::{Error, ErrorKind, slot_of};

use super::spill::Stuck;
use super::{Cold, Owner, Pin};
use crate::memory::no_buffer;
use crate::shard::stripes::Stripes;
use crate::sync::Counted;

/// How long a write waits for others to end, or for the disk to have room again.
const ROOM_TIMEOUT: Duration = Duration::from_secs(20);
const RETRY_PAUSE: Duration = Duration::from_millis(2);

/// What rows are wanted for. That decides what happens when there is no room for them.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Need {
    /// They stay cold.
    Read,
    /// It is refused.
    Write,
    /// It is refused, also if what cannot be spilled has filled the memory.
    Load,
    /// It goes ahead, since it has been promised.
    Apply,
    /// The same, for a pass over a table, whose rows are the first to leave again.
    Copy,
}

/// Some ids, by owner.
#[derive(Default)]
pub(crate) struct Wanted {
    pieces: Vec<(Owner, Vec<i64>)>,
    /// Further memory that the work takes.
    bytes: usize,
}

impl Wanted {
    pub(crate) fn with_bytes(self, bytes: usize) -> Self {
        Self { bytes, ..self }
    }

    pub(crate) fn of(owner: Owner, ids: Vec<i64>) -> Self {
        Self { pieces: vec![(owner, ids)], bytes: 0 }
    }

    pub(crate) fn push(&mut self, owner: Owner, ids: Vec<i64>) {
        self.pieces.extend((!ids.is_empty()).then_some((owner, ids)));
    }

    /// The ids are in ascending order of slot.
    pub(crate) fn add(&mut self, stripes: &Stripes, table_id: u64, mut ids: &[i64]) {
        for stripe in 0..stripes.count() {
            let end = stripes.slots_of(stripe).end;
            let own;
            (own, ids) = ids.split_at(ids.partition_point(|&id| slot_of(id) < end));
            self.push(Owner::table(table_id, stripe), own.into());
        }
    }
}

/// Pinned ids, whose rows may not all be hot yet.
pub(super) struct Warming {
    pub(super) pin: Pin,
    pub(super) misses: Vec<(Owner, Misses)>,
    /// The part of the reservation that the misses take.
    miss_bytes: usize,
    need: Need,
}

impl Need {
    fn uses(self) -> u8 {
        u8::from(self != Self::Copy)
    }
}

impl Cold {
    /// Looks the ids up. It waits for locks, but not for the disk.
    pub(super) fn pin(
        &self,
        stripes: &Stripes,
        wanted: &Wanted,
        need: Need,
    ) -> Result<Warming, Error> {
        let mut pin = self.pins.pin();
        let mut misses = Vec::new();
        let (mut hits, mut miss_bytes, mut new_bytes, mut fixed_bytes) = (0, 0, 0, 0);
        let mut has_absent = false;
        for &(owner, ref ids) in &wanted.pieces {
            let pinned = self
                .with_rows(stripes, owner, |rows| (rows.pin(ids, need.uses()), rows.may_spill()));
            let Some((lack, may_spill)) = pinned else { continue };
            let lack = lack.map_err(no_buffer)?;
            hits += ids.len() - lack.absent - lack.misses.list.len();
            has_absent |= lack.absent > 0;
            miss_bytes += lack.bytes_to_read;
            let new = lack.bytes_to_write - lack.bytes_to_read;
            new_bytes += new;
            fixed_bytes += if may_spill { 0 } else { new };
            misses.extend((!lack.misses.is_empty()).then_some((owner, lack.misses)));
        }
        let creates = match need {
            Need::Write => has_absent && !self.assess(stripes, new_bytes, fixed_bytes),
            Need::Apply => true,
            Need::Read | Need::Load | Need::Copy => false,
        };
        if matches!(need, Need::Read | Need::Write) {
            self.counts.hits.fetch_add(hits as u64, Relaxed);
            let count: usize = misses.iter().map(|it| it.1.list.len()).sum();
            self.counts.misses.fetch_add(count as u64, Relaxed);
        }
        pin.reserve(miss_bytes + if creates { new_bytes } else { 0 } + wanted.bytes);
        if self.claimed() > self.limit() - self.margin() {
            self.is_short.notify_one();
        }
        Ok(Warming { pin, misses, miss_bytes, need })
    }

    pub(super) fn is_ready(&self, warming: &Warming) -> bool {
        warming.misses.is_empty() && !self.lacks_room(warming)
    }

    fn lacks_room(&self, warming: &Warming) -> bool {
        warming.pin.reserved() > 0 && self.claimed() > self.limit()
    }

    /// It blocks, and the caller must hold no lock. Says whether the rows are hot.
    pub(super) fn finish(
        &self,
        stripes: &Stripes,
        wanted: &Wanted,
        mut warming: Warming,
    ) -> Result<(Pin, bool), Error> {
        let start = Instant::now();
        let need = warming.need;
        while self.lacks_room(&warming) {
            let maker = Counted::new(&self.makers);
            let made = self.spill_to(stripes, self.limit() - self.margin() / 4, || {
                self.claimed() <= self.limit()
            });
            drop(maker);
            let (Err(stuck), true) = (made, self.lacks_room(&warming)) else { break };
            if need == Need::Read {
                warming.pin.reserve(0);
                return Ok((warming.pin, false));
            }
            if self.claimed() <= self.limit() + self.budgets.allowance.overdraft {
                break;
            }
            // This pin holds rows that others have used since, so it must not wait.
            drop(warming);
            let goes_ahead =
                self.decide(stripes, &stuck, need, wanted, start.elapsed() >= ROOM_TIMEOUT)?;
            if !goes_ahead {
                std::thread::sleep(RETRY_PAUSE);
            }
            warming = self.pin(stripes, wanted, need)?;
            if goes_ahead {
                break;
            }
        }
        let mut all =
            Vec::from_iter(warming.misses.iter_mut().map(|(owner, misses)| (*owner, misses)));
        self.read(&mut all)?;
        self.install(stripes, &warming)?;
        warming.pin.reserve(warming.pin.reserved() - warming.miss_bytes);
        self.counts.waited(start);
        Ok((warming.pin, true))
    }

    /// The misses must have been read.
    pub(super) fn install(&self, stripes: &Stripes, warming: &Warming) -> Result<(), Error> {
        warming.misses.iter().try_for_each(|(owner, misses)| {
            let installed =
                self.with_rows(stripes, *owner, |rows| rows.install(misses, warming.need.uses()));
            installed.unwrap_or(Ok(())).map_err(no_buffer)
        })
    }

    /// Whether work that has no room goes ahead all the same, or else waits.
    fn decide(
        &self,
        stripes: &Stripes,
        stuck: &Stuck,
        need: Need,
        wanted: &Wanted,
        is_late: bool,
    ) -> Result<bool, Error> {
        let full = |why: &str| {
            Err(Error::new(
                ErrorKind::MemoryFull,
                format!("a server has no room for the rows: {why}"),
            ))
        };
        let is_promised = matches!(need, Need::Apply | Need::Copy);
        match stuck {
            Stuck::Pinned if self.is_memory_full(&self.survey(stripes), wanted.bytes) => {
                let fixed = self.fixed_bytes(self.survey(stripes).spillable);
                let is_refused = need == Need::Load && fixed + wanted.bytes > self.limit();
                if is_refused { full(&self.why_full(stripes)) } else { Ok(true) }
            }
            // A request that is larger than the budget has to run at some time, so it runs alone.
            Stuck::Pinned => Ok(is_late || self.pins.is_empty()),
            Stuck::Freeing if !is_late => Ok(false),
            // The file system itself may have refused, and freed extents can be written over.
            Stuck::NoDisk if !is_late && self.file.space().retired > 0 => Ok(false),
            _ if is_promised => Ok(true),
            Stuck::Freeing | Stuck::NoDisk => full(&self.why_full(stripes)),
            Stuck::Failed(why) => full(&format!("cannot write {:?}: {why}", self.file.path())),
        }
    }

    /// For `SPILL_ALL`.
    pub(super) fn spill_all_if_asked(&self, stripes: &Stripes) {
        if self.spills_all {
            let _ = self.spill_to(stripes, 0, || false);
        }
    }
}

impl Stripes {
    /// A pin for work that takes at most `bytes`, if that needs no look at its rows. A server without
    /// a data folder needs no pin.
    pub(crate) fn pin_at_once(&self, bytes: usize) -> Result<Option<Pin>, &Cold> {
        let Some(cold) = &self.cold else { return Ok(None) };
        cold.pins.pin_all(bytes, cold.easy_room()).map(Some).ok_or(cold)
    }

    /// Until the pin ends, the wanted rows are hot, and there is room for the work, which takes at
    /// most `bytes`. It blocks, and the caller must hold no lock.
    pub(crate) fn warm(
        &self,
        need: Need,
        bytes: usize,
        wanted: impl FnOnce() -> Wanted,
    ) -> Result<Option<Pin>, Error> {
        self.pin_at_once(bytes).or_else(|cold| {
            cold.spill_all_if_asked(self);
            let wanted = wanted();
            let warming = cold.pin(self, &wanted, need)?;
            Ok(Some(cold.finish(self, &wanted, warming)?.0))
        })
    }
}
