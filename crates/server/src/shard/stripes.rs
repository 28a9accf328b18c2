//! A server's rows, in a few ranges of slots that each have one lock.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::{Arc, RwLock, RwLockReadGuard, RwLockWriteGuard};

use shardwell_control::replication::Roles;
use shardwell_control::txn::Sessions;
use shardwell_model::{Error, SLOTS, SlotSet};
use shardwell_store::{Rows, Tier};
use shardwell_wire::messages::JobSnapshot;

use super::blobs::Blobs;
use super::cold::Cold;
use super::view::HeldTable;
use crate::sync::{read_lock, write_lock};

/// The error for a request about slots that this server does not lead.
pub(crate) fn moved() -> Error {
    Error::moved("some slots are moving to another server")
}

/// What a write has to tell of one stripe. It is kept for the write's resends.
#[derive(Clone, Default)]
pub(crate) struct WriteEffect {
    /// The position of a part, and its ids that found no memory.
    pub(crate) refused: Vec<(usize, Vec<i64>)>,
    /// The rows that a shrink removed, by slot, since a resend may be about only some of them.
    pub(crate) removed: Vec<(usize, u64)>,
}

impl WriteEffect {
    pub(crate) fn into_option(self) -> Option<Self> {
        (!self.refused.is_empty() || !self.removed.is_empty()).then_some(self)
    }
}

/// Its slots' graphs, prepared writes and log change only under its lock too.
pub(crate) struct Stripe {
    /// By table id.
    pub(crate) tables: HashMap<u64, Rows>,
    pub(crate) sessions: Sessions<WriteEffect>,
    /// They may be ahead of the current view's, while a newer state is being put into effect.
    pub(crate) roles: Arc<Roles>,
    /// Slots that this server has given up, and whose rows have yet to be removed.
    pub(crate) unswept: SlotSet,
    /// Part of slot 0.
    pub(crate) job_snapshot: (JobSnapshot, Vec<u8>),
    /// So are these.
    pub(crate) blobs: Blobs,
}

impl Stripe {
    pub(crate) fn check_leads(&self, slots: &SlotSet) -> Result<(), Error> {
        if slots.is_subset(&self.roles.led) { Ok(()) } else { Err(moved()) }
    }

    /// Forgets the sessions, the job snapshot and the blobs of slots whose history ends here.
    pub(crate) fn forget(&mut self, slots: &SlotSet) {
        self.sessions.handle_discarded(slots);
        if slots.contains(0) {
            self.job_snapshot = Default::default();
            self.blobs = Blobs::default();
        }
    }
}

pub(crate) struct Stripes {
    locks: Vec<RwLock<Stripe>>,
    /// On a server with a data folder.
    pub(crate) cold: Option<Cold>,
}

impl Stripes {
    pub(crate) fn new(cores: usize, cold: Option<Cold>) -> Self {
        // Enough to keep the cores busy, and few enough that each gets a batch worth prefetching.
        let count = (2 * cores).next_power_of_two().clamp(4, 64);
        let stripe = |index| Stripe {
            tables: HashMap::new(),
            sessions: Sessions::new(slots_of(index, count)),
            roles: Arc::default(),
            unswept: SlotSet::default(),
            job_snapshot: Default::default(),
            blobs: Blobs::default(),
        };
        Self { locks: (0..count).map(stripe).map(RwLock::new).collect(), cold }
    }

    pub(crate) fn tier(&self) -> Option<&Arc<Tier>> {
        self.cold.as_ref().map(|cold| &cold.tier)
    }

    /// Lets a table's rows go to the disk, if there is one and they may. Every step needs all of a
    /// dense table.
    pub(crate) fn set_tier(&self, rows: &mut Rows, held: &HeldTable) {
        if let Some(cold) = &self.cold {
            rows.set_tier(&cold.tier, held.size.is_none() && !held.table.settings.resident());
        }
    }

    pub(crate) fn count(&self) -> usize {
        self.locks.len()
    }

    pub(crate) fn read(&self, index: usize) -> RwLockReadGuard<'_, Stripe> {
        read_lock(&self.locks[index])
    }

    pub(crate) fn write(&self, index: usize) -> RwLockWriteGuard<'_, Stripe> {
        write_lock(&self.locks[index])
    }

    /// Locks one at a time.
    pub(crate) fn for_each(&self, mut change: impl FnMut(&mut Stripe)) {
        self.locks.iter().for_each(|stripe| change(&mut write_lock(stripe)));
    }

    pub(crate) fn is_poisoned(&self) -> bool {
        self.locks.iter().any(RwLock::is_poisoned)
            || self.cold.as_ref().is_some_and(Cold::is_poisoned)
    }

    pub(crate) fn slots_of(&self, index: usize) -> Range<usize> {
        slots_of(index, self.count())
    }

    /// Those of `slots` that are in one stripe.
    pub(crate) fn within(&self, index: usize, slots: &SlotSet) -> SlotSet {
        SlotSet::range(self.slots_of(index)).intersection(slots)
    }

    /// The stripes that have any of `slots`, each with those.
    pub(crate) fn split(&self, slots: &SlotSet) -> Vec<(usize, SlotSet)> {
        let all = (0..self.count()).map(|index| (index, self.within(index, slots)));
        all.filter(|(_, slots)| !slots.is_empty()).collect()
    }
}

fn slots_of(index: usize, stripes: usize) -> Range<usize> {
    index * SLOTS / stripes..(index + 1) * SLOTS / stripes
}
