//! The writes that wait on one server for their txn to be committed.
//!
//! Each waits slot by slot, so that it can be copied, moved and applied along with the slot's rows.
//! Calls that concern a slot must be made under the lock of those.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use shardwell_model::limits::{SESSION_LIFETIME, TASK_LIFETIME};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::{Decision, TxnId};

/// A session and a sequence.
type WriteId = (u64, u64);

#[derive(Clone)]
pub struct Staged<T> {
    pub member: u64,
    pub txn: TxnId,
    pub id: WriteId,
    /// Those in which it still waits.
    pub slots: SlotSet,
    pub write: T,
}

struct Caller<T> {
    /// By txn and id. One that its caller gave up on may have been committed all the same.
    open: BTreeMap<(u64, WriteId), Vec<Staged<T>>>,
    /// Attempts up to this one were given up on.
    expired: u64,
    /// An txn, and what applying it has come to.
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
    /// Whether a primary may keep a write of this txn.
    pub fn check(&self, member: u64, txn: TxnId) -> Result<(), Error> {
        if self.gone.contains_key(&member) {
            return Err(Error::invalid("this rank has finished or was lost"));
        }
        match self.callers.get(&txn.caller).is_some_and(|it| txn.number <= it.expired) {
            true => Err(Error::unavailable(format!(
                "the write was given up after {TASK_LIFETIME:?} of silence"
            ))),
            false => Ok(()),
        }
    }

    /// Keeps a write for those of its slots in which it does not wait already.
    pub fn handle_stage(&mut self, mut staged: Staged<T>, now: Instant) {
        let new = || Caller { open: BTreeMap::new(), expired: 0, outcome: (0, 0), used: now };
        let caller = self.callers.entry(staged.txn.caller).or_insert_with(new);
        caller.used = now;
        let known = caller.open.entry((staged.txn.number, staged.id)).or_default();
        known.iter().for_each(|it| staged.slots = staged.slots.difference(&it.slots));
        match known.iter_mut().find(|it| it.write == staged.write) {
            Some(same) => same.slots = same.slots.union(&staged.slots),
            None => known.push(staged),
        }
    }

    /// What waits in some slots: of these txns in their order, or of all.
    pub fn waiting_in(&self, txns: Option<&[TxnId]>, slots: &SlotSet) -> Vec<Staged<T>> {
        let of = |txn: &TxnId| {
            let range = (txn.number, (0, 0))..=(txn.number, (u64::MAX, u64::MAX));
            self.callers.get(&txn.caller).map(|it| it.open.range(range))
        };
        let lists: Vec<_> = match txns {
            Some(txns) => txns.iter().filter_map(of).flatten().collect(),
            None => self.callers.values().flat_map(|it| &it.open).collect(),
        };
        let met = lists.into_iter().flat_map(|(_, list)| list).filter(|it| it.slots.meets(slots));
        met.map(|it| Staged { slots: it.slots.intersection(slots), ..it.clone() }).collect()
    }

    /// Ends txns in some slots. Gives the writes to
    /// apply, in order, and whether anything ended. A repeat gives none.
    pub fn handle_apply(
        &mut self,
        apply: &Decision,
        slots: &SlotSet,
        now: Instant,
    ) -> (Vec<Staged<T>>, bool) {
        let writes =
            if apply.ranks > 0 { self.waiting_in(Some(&apply.txns), slots) } else { Vec::new() };
        let mut ended = false;
        for txn in &apply.txns {
            let Some(caller) = self.callers.get_mut(&txn.caller) else { continue };
            ended |= caller.end(slots, |it| it.txn == *txn);
            caller.used = now;
            if apply.expired {
                caller.expired = caller.expired.max(txn.number);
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

    /// Adds to what applying an txn has come to, and gives all of that.
    pub fn handle_outcome(&mut self, txn: TxnId, more: u64) -> u64 {
        let Some(Caller { outcome, .. }) = self.callers.get_mut(&txn.caller) else { return 0 };
        *outcome = (txn.number, more + if outcome.0 == txn.number { outcome.1 } else { 0 });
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

    /// Forgets what is too old to be resent, and gives the txns that are to expire in `slots`.
    pub fn handle_tick(&mut self, slots: &SlotSet, now: Instant) -> Vec<TxnId> {
        self.callers.retain(|_, it| !it.open.is_empty() || now - it.used < SESSION_LIFETIME);
        self.gone.retain(|_, &mut since| now - since < SESSION_LIFETIME);
        // Nobody reports the death of a caller that is in no job.
        let silent = self.callers.values().filter(|it| now - it.used > TASK_LIFETIME);
        let writes = silent.flat_map(|it| it.open.values().flatten());
        let mut txns: Vec<_> =
            writes.filter(|it| it.member == 0 && it.slots.meets(slots)).map(|it| it.txn).collect();
        txns.dedup();
        txns
    }

    /// The number of txns that wait.
    pub fn waiting(&self) -> usize {
        let txns = |it: &Caller<T>| {
            Vec::from_iter(it.open.keys()).chunk_by(|left, right| left.0 == right.0).count()
        };
        self.callers.values().map(txns).sum()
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
