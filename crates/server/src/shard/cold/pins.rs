//! Which requests are running, and the memory that they are about to take.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::{Arc, Mutex};

use shardwell_store::{Pins, Tier};

use crate::sync::lock;

pub(super) struct PinBook {
    tier: Arc<Tier>,
    /// Until memory is short, requests do not look their rows up beforehand. It changes under the lock.
    is_active: AtomicBool,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The number of pins, by the generation in which they began. `None` holds all rows.
    counts: BTreeMap<Option<u32>, usize>,
    reserved: usize,
}

/// While it lives, no row that has been used since it began leaves memory.
pub(crate) struct Pin {
    book: Arc<PinBook>,
    generation: Option<u32>,
    reserved: usize,
}

impl PinBook {
    pub(super) fn new(tier: Arc<Tier>) -> Arc<Self> {
        Arc::new(Self { tier, is_active: false.into(), state: Mutex::default() })
    }

    pub(super) fn is_active(&self) -> bool {
        self.is_active.load(SeqCst)
    }

    pub(super) fn activate(&self) {
        let _state = lock(&self.state);
        self.is_active.store(true, SeqCst);
    }

    /// No row may be cold, or on its way there.
    pub(super) fn deactivate(&self) {
        let _state = lock(&self.state);
        self.is_active.store(false, SeqCst);
    }

    /// Pins all rows and reserves `bytes`, if no row is cold and all reservations fit in `room`.
    pub(super) fn pin_all(self: &Arc<Self>, bytes: usize, room: usize) -> Option<Pin> {
        let mut state = lock(&self.state);
        if self.is_active() || state.reserved.saturating_add(bytes) >= room {
            self.is_active.store(true, SeqCst);
            return None;
        }
        *state.counts.entry(None).or_default() += 1;
        state.reserved += bytes;
        Some(Pin { book: self.clone(), generation: None, reserved: bytes })
    }

    pub(super) fn pin(self: &Arc<Self>) -> Pin {
        let mut state = lock(&self.state);
        let generation = Some(self.tier.generation.load(Relaxed));
        *state.counts.entry(generation).or_default() += 1;
        Pin { book: self.clone(), generation, reserved: 0 }
    }

    pub(super) fn reserved(&self) -> usize {
        lock(&self.state).reserved
    }

    pub(super) fn is_empty(&self) -> bool {
        lock(&self.state).counts.is_empty()
    }

    /// Says which rows must stay during a spill, unless all must. One spill at a time.
    pub(super) fn begin_spill(&self, in_new_generation: bool) -> Option<Pins> {
        let state = lock(&self.state);
        self.is_active.store(true, SeqCst);
        let step = u32::from(in_new_generation);
        let newest = self.tier.generation.fetch_add(step, Relaxed).wrapping_add(step);
        let mut ages = state.counts.keys().map(|it| it.map(|then| newest.wrapping_sub(then)));
        let age = ages.try_fold(0, |most, age| Some(age?.max(most)))?;
        Some(Pins { oldest: newest.wrapping_sub(age), newest })
    }
}

impl Pin {
    pub(super) fn reserve(&mut self, bytes: usize) {
        let mut state = lock(&self.book.state);
        state.reserved = state.reserved - self.reserved + bytes;
        self.reserved = bytes;
    }

    pub(super) fn reserved(&self) -> usize {
        self.reserved
    }
}

impl Drop for Pin {
    fn drop(&mut self) {
        let mut state = lock(&self.book.state);
        state.reserved -= self.reserved;
        let count = state.counts.get_mut(&self.generation).expect("every pin is counted");
        *count -= 1;
        if *count == 0 {
            state.counts.remove(&self.generation);
        }
    }
}
