//! The writes that wait on one server for their transaction to be decided.
//!
//! Each waits slot by slot, so that it can be copied, moved and applied along with the slot's rows.
//! Calls that concern a slot must be made under the lock of those.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use shardwell_model::limits::{SESSION_LIFETIME, TASK_LIFETIME};
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::{Decision, TxnId};

pub fn expired() -> Error {
    Error::unavailable(format!("the write was given up after {TASK_LIFETIME:?} of silence"))
}

/// A session and a sequence.
type WriteId = (u64, u64);

#[derive(Clone)]
pub struct Prepared<T> {
    pub member: u64,
    pub txn: TxnId,
    pub id: WriteId,
    /// Those in which it still waits.
    pub slots: SlotSet,
    pub write: T,
}

struct Caller<T> {
    /// By transaction and id. One that its caller gave up on may have been committed all the same.
    open: BTreeMap<(u64, WriteId), Vec<Prepared<T>>>,
    /// Transactions up to this one were aborted because their caller fell silent.
    expired: u64,
    /// The last transaction that added nodes, and how many it added in each slot.
    added: (u64, Vec<(usize, u64)>),
    used: Instant,
}

pub struct PreparedWrites<T> {
    callers: BTreeMap<u64, Caller<T>>,
    gone: HashMap<u64, Instant>,
}

impl<T> Default for PreparedWrites<T> {
    fn default() -> Self {
        Self { callers: BTreeMap::new(), gone: HashMap::new() }
    }
}

impl<T: Clone + PartialEq> PreparedWrites<T> {
    /// Whether a primary may keep a write of this transaction.
    pub fn check(&self, member: u64, txn: TxnId) -> Result<(), Error> {
        if self.gone.contains_key(&member) {
            return Err(Error::invalid("this rank has finished or was lost"));
        }
        if self.has_expired(txn) { Err(expired()) } else { Ok(()) }
    }

    /// Keeps a write for those of its slots in which it does not wait already.
    pub fn handle_prepare(&mut self, mut prepared: Prepared<T>, now: Instant) {
        let new =
            || Caller { open: BTreeMap::new(), expired: 0, added: (0, Vec::new()), used: now };
        let caller = self.callers.entry(prepared.txn.caller).or_insert_with(new);
        caller.used = now;
        let known = caller.open.entry((prepared.txn.number, prepared.id)).or_default();
        known.iter().for_each(|it| prepared.slots = prepared.slots.difference(&it.slots));
        match known.iter_mut().find(|it| it.write == prepared.write) {
            Some(same) => same.slots = same.slots.union(&prepared.slots),
            None => known.push(prepared),
        }
    }

    /// What waits in some slots: of these transactions in their order, or of all.
    pub fn waiting_in(&self, txns: Option<&[TxnId]>, slots: &SlotSet) -> Vec<Prepared<T>> {
        let of = |txn: &TxnId| {
            let range = (txn.number, (0, 0))..=(txn.number, (u64::MAX, u64::MAX));
            self.callers.get(&txn.caller).map(|it| it.open.range(range))
        };
        let lists: Vec<_> = match txns {
            Some(txns) => txns.iter().filter_map(of).flatten().collect(),
            None => self.callers.values().flat_map(|it| &it.open).collect(),
        };
        let met = lists.into_iter().flat_map(|(_, list)| list).filter(|it| it.slots.meets(slots));
        met.map(|it| Prepared { slots: it.slots.intersection(slots), ..it.clone() }).collect()
    }

    /// Ends transactions in some slots. Returns the writes to apply, in order,
    /// and whether anything ended. A repeat gives none.
    pub fn handle_decision(
        &mut self,
        decision: &Decision,
        slots: &SlotSet,
        now: Instant,
    ) -> (Vec<Prepared<T>>, bool) {
        let writes = if decision.ranks > 0 {
            self.waiting_in(Some(&decision.txns), slots)
        } else {
            Vec::new()
        };
        let mut ended = false;
        for txn in &decision.txns {
            let Some(caller) = self.callers.get_mut(&txn.caller) else { continue };
            let was_waiting = caller.end(slots, |it| it.txn == *txn);
            ended |= was_waiting;
            caller.used = now;
            if decision.expired && was_waiting {
                caller.expired = caller.expired.max(txn.number);
            }
        }
        if let Some(member) = decision.gone {
            self.gone.insert(member, now);
            self.callers
                .values_mut()
                .for_each(|caller| ended |= caller.end(slots, |it| it.member == member));
        }
        (writes, ended)
    }

    /// Remembers the nodes that a transaction has added, by slot, for when its decision is repeated.
    pub fn handle_added(&mut self, txn: TxnId, counts: Vec<(usize, u64)>) {
        let Some(Caller { added, .. }) = self.callers.get_mut(&txn.caller) else { return };
        if added.0 != txn.number {
            *added = (txn.number, Vec::new());
        }
        added.1.extend(counts);
    }

    pub fn added(&self, txn: TxnId, slots: &SlotSet) -> u64 {
        let added = self.callers.get(&txn.caller).map(|caller| &caller.added);
        let counts = added.filter(|added| added.0 == txn.number).map_or(&[][..], |added| &added.1);
        counts.iter().filter(|(slot, _)| slots.contains(*slot)).map(|(_, count)| count).sum()
    }

    pub fn has_expired(&self, txn: TxnId) -> bool {
        self.callers.get(&txn.caller).is_some_and(|caller| txn.number <= caller.expired)
    }

    /// Shows that a caller with nothing for this server is still at work.
    pub fn handle_alive(&mut self, caller: u64, now: Instant) {
        self.callers.entry(caller).and_modify(|caller| caller.used = now);
    }

    /// Forgets what waits in slots that are `discarded`. Callers could not reach those that are new.
    pub fn handle_roles(&mut self, discarded: &SlotSet, has_new: bool, now: Instant) {
        for caller in self.callers.values_mut() {
            caller.end(discarded, |_| true);
            caller.used = if has_new { now } else { caller.used };
        }
    }

    /// Forgets what is too old to be resent, and returns the transactions that are to expire in `slots`.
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

    /// The number of transactions that wait.
    pub fn waiting(&self) -> usize {
        let txns = |it: &Caller<T>| {
            Vec::from_iter(it.open.keys()).chunk_by(|left, right| left.0 == right.0).count()
        };
        self.callers.values().map(txns).sum()
    }
}

impl<T> Caller<T> {
    fn end(&mut self, slots: &SlotSet, is_over: impl Fn(&Prepared<T>) -> bool) -> bool {
        let mut ended = false;
        self.open.retain(|_, list| {
            for prepared in list.iter_mut().filter(|it| is_over(it) && it.slots.meets(slots)) {
                prepared.slots = prepared.slots.difference(slots);
                ended = true;
            }
            list.retain(|it| !it.slots.is_empty());
            !list.is_empty()
        });
        ended
    }
}
