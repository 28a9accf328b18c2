//! The writes that wait on one server for their attempt to be committed.
//!
//! Each waits slot by slot, so that it can be copied, moved and applied along with the slot's rows.
//! Calls that concern a slot must be made under the lock of those.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use shardwell_wire::SlotSet;
use shardwell_wire::limits::{SESSION_LIFETIME, TASK_LIFETIME};
use shardwell_wire::messages::{Apply, Attempt, Refusal};

/// A session and a sequence.
type WriteId = (u64, u64);

#[derive(Clone)]
pub struct Staged<T> {
    pub member: u64,
    pub attempt: Attempt,
    pub id: WriteId,
    /// Those in which it still waits.
    pub slots: SlotSet,
    pub write: T,
}

struct Caller<T> {
    /// By attempt and id. One that its caller gave up on may have been committed all the same.
    open: BTreeMap<(u64, WriteId), Vec<Staged<T>>>,
    /// Attempts up to this one were given up on.
    expired: u64,
    /// An attempt, and what applying it has come to.
    outcome: (u64, u64),
    used: Instant,
}

pub struct Stages<T> {
    callers: BTreeMap<u64, Caller<T>>,
    gone: HashMap<u64, Instant>,
}

impl<T> Default for Stages<T> {
    fn default() -> Self {
        Self { callers: BTreeMap::new(), gone: HashMap::new() }
    }
}

impl<T: Clone + PartialEq> Stages<T> {
    /// Whether a primary may keep a write of this attempt.
    pub fn check(&self, member: u64, attempt: Attempt) -> Result<(), Refusal> {
        if self.gone.contains_key(&member) {
            return Err(Refusal::invalid("this rank has finished or was lost"));
        }
        match self.callers.get(&attempt.caller).is_some_and(|it| attempt.number <= it.expired) {
            true => Err(Refusal::unavailable(format!(
                "the write was given up after {TASK_LIFETIME:?} of silence"
            ))),
            false => Ok(()),
        }
    }

    /// Keeps a write for those of its slots in which it does not wait already.
    pub fn handle_stage(&mut self, mut staged: Staged<T>, now: Instant) {
        let new = || Caller { open: BTreeMap::new(), expired: 0, outcome: (0, 0), used: now };
        let caller = self.callers.entry(staged.attempt.caller).or_insert_with(new);
        caller.used = now;
        let known = caller.open.entry((staged.attempt.number, staged.id)).or_default();
        known.iter().for_each(|it| staged.slots = staged.slots.difference(&it.slots));
        match known.iter_mut().find(|it| it.write == staged.write) {
            Some(same) => same.slots = same.slots.union(&staged.slots),
            None => known.push(staged),
        }
    }

    /// What waits in some slots: of these attempts in their order, or of all.
    pub fn waiting_in(&self, attempts: Option<&[Attempt]>, slots: &SlotSet) -> Vec<Staged<T>> {
        let of = |attempt: &Attempt| {
            let range = (attempt.number, (0, 0))..=(attempt.number, (u64::MAX, u64::MAX));
            self.callers.get(&attempt.caller).map(|it| it.open.range(range))
        };
        let lists: Vec<_> = match attempts {
            Some(attempts) => attempts.iter().filter_map(of).flatten().collect(),
            None => self.callers.values().flat_map(|it| &it.open).collect(),
        };
        let met = lists.into_iter().flat_map(|(_, list)| list).filter(|it| it.slots.meets(slots));
        met.map(|it| Staged { slots: it.slots.intersection(slots), ..it.clone() }).collect()
    }

    /// Ends attempts in some slots. Gives the writes to
    /// apply, in order, and whether anything ended. A repeat gives none.
    pub fn handle_apply(
        &mut self,
        apply: &Apply,
        slots: &SlotSet,
        now: Instant,
    ) -> (Vec<Staged<T>>, bool) {
        let writes = if apply.ranks > 0 {
            self.waiting_in(Some(&apply.attempts), slots)
        } else {
            Vec::new()
        };
        let mut ended = false;
        for attempt in &apply.attempts {
            let Some(caller) = self.callers.get_mut(&attempt.caller) else { continue };
            ended |= caller.end(slots, |it| it.attempt == *attempt);
            caller.used = now;
            if apply.expired {
                caller.expired = caller.expired.max(attempt.number);
            }
        }
        if let Some(member) = apply.gone {
            self.gone.insert(member, now);
            self.callers
                .values_mut()
                .for_each(|caller| ended |= caller.end(slots, |it| it.member == member));
        }
        (writes, ended)
    }

    /// Adds to what applying an attempt has come to, and gives all of that.
    pub fn handle_outcome(&mut self, attempt: Attempt, more: u64) -> u64 {
        let Some(Caller { outcome, .. }) = self.callers.get_mut(&attempt.caller) else { return 0 };
        *outcome = (attempt.number, more + if outcome.0 == attempt.number { outcome.1 } else { 0 });
        outcome.1
    }

    /// Shows that a caller with nothing for this server is still at work.
    pub fn handle_alive(&mut self, caller: u64, now: Instant) {
        self.callers.entry(caller).and_modify(|caller| caller.used = now);
    }

    /// Forgets what waits in slots that are `void`. Callers could not reach those that are new.
    pub fn handle_roles(&mut self, void: &SlotSet, has_new: bool, now: Instant) {
        for caller in self.callers.values_mut() {
            caller.end(void, |_| true);
            caller.used = if has_new { now } else { caller.used };
        }
    }

    /// Forgets what is too old to be resent, and gives the attempts that are to expire in `slots`.
    pub fn handle_tick(&mut self, slots: &SlotSet, now: Instant) -> Vec<Attempt> {
        self.callers.retain(|_, it| !it.open.is_empty() || now - it.used < SESSION_LIFETIME);
        self.gone.retain(|_, &mut since| now - since < SESSION_LIFETIME);
        // Nobody reports the death of a caller that is in no job.
        let silent = self.callers.values().filter(|it| now - it.used > TASK_LIFETIME);
        let writes = silent.flat_map(|it| it.open.values().flatten());
        let mut attempts: Vec<_> = writes
            .filter(|it| it.member == 0 && it.slots.meets(slots))
            .map(|it| it.attempt)
            .collect();
        attempts.dedup();
        attempts
    }

    /// The number of attempts that wait.
    pub fn waiting(&self) -> usize {
        let attempts = |it: &Caller<T>| {
            Vec::from_iter(it.open.keys()).chunk_by(|left, right| left.0 == right.0).count()
        };
        self.callers.values().map(attempts).sum()
    }
}

impl<T> Caller<T> {
    fn end(&mut self, slots: &SlotSet, is_over: impl Fn(&Staged<T>) -> bool) -> bool {
        let mut ended = false;
        self.open.retain(|_, list| {
            for staged in list.iter_mut().filter(|it| is_over(it) && it.slots.meets(slots)) {
                (staged.slots, ended) = (staged.slots.difference(slots), true);
            }
            list.retain(|it| !it.slots.is_empty());
            !list.is_empty()
        });
        ended
    }
}
