//! The gradients that wait on one server for their step to be committed.

use std::collections::{BTreeMap, HashMap};
use std::time::Instant;

use shardwell_wire::limits::{SESSION_LIFETIME, TASK_LIFETIME};
use shardwell_wire::messages::{Apply, Attempt, Refusal};

/// A write's session and sequence, by which a resend is known.
type WriteId = (u64, u64);

struct Caller<T> {
    member: u64,
    /// Attempts up to this one have been applied or dropped.
    closed: u64,
    /// There can be several: one that its caller gave up on may have been committed all the same.
    open: BTreeMap<u64, Vec<(WriteId, T)>>,
    /// Attempts up to this one were given up on.
    expired: u64,
    /// What applying the last one came to.
    outcome: u64,
    used: Instant,
}

pub struct Stages<T> {
    callers: HashMap<u64, Caller<T>>,
    gone: HashMap<u64, Instant>,
}

impl<T> Default for Stages<T> {
    fn default() -> Self {
        Self { callers: HashMap::new(), gone: HashMap::new() }
    }
}

impl<T> Stages<T> {
    /// Keeps a write, unless it has been here before.
    pub fn handle_stage(
        &mut self,
        member: u64,
        attempt: Attempt,
        id: WriteId,
        write: T,
        now: Instant,
    ) -> Result<(), Refusal> {
        if self.gone.contains_key(&member) {
            return Err(Refusal::invalid("this rank has finished or was lost"));
        }
        let new = || Caller {
            member,
            closed: 0,
            open: BTreeMap::new(),
            expired: 0,
            outcome: 0,
            used: now,
        };
        let caller = self.callers.entry(attempt.caller).or_insert_with(new);
        caller.used = now;
        if attempt.number <= caller.expired {
            return Err(Refusal::unavailable(format!(
                "the write was given up after {TASK_LIFETIME:?} of silence"
            )));
        }
        if attempt.number > caller.closed {
            let writes = caller.open.entry(attempt.number).or_default();
            if writes.iter().all(|(known, _)| *known != id) {
                writes.push((id, write));
            }
        }
        Ok(())
    }

    /// Gives the writes to apply, in order. A repeat gives none.
    pub fn handle_apply(&mut self, apply: &Apply, now: Instant) -> Vec<T> {
        let mut writes = Vec::new();
        for attempt in &apply.attempts {
            let Some(caller) = self.callers.get_mut(&attempt.caller) else { continue };
            let taken = caller.open.remove(&attempt.number).filter(|_| apply.ranks > 0);
            writes.extend(taken.into_iter().flatten().map(|(_, write)| write));
            (caller.closed, caller.used) = (caller.closed.max(attempt.number), now);
            caller.open.retain(|&number, _| number > attempt.number);
        }
        if let Some(member) = apply.gone {
            self.gone.insert(member, now);
            self.callers
                .values_mut()
                .filter(|it| it.member == member)
                .for_each(|it| it.open.clear());
        }
        writes
    }

    /// Whether an attempt waits here, or has been applied.
    pub fn knows(&self, attempt: Attempt) -> bool {
        let known =
            |it: &Caller<T>| attempt.number <= it.closed || it.open.contains_key(&attempt.number);
        self.callers.get(&attempt.caller).is_some_and(known)
    }

    /// Notes what applying a caller's attempt came to, if it was applied just now, and gives that.
    pub fn handle_outcome(&mut self, caller: u64, outcome: Option<u64>) -> u64 {
        let Some(caller) = self.callers.get_mut(&caller) else { return 0 };
        caller.outcome = outcome.unwrap_or(caller.outcome);
        caller.outcome
    }

    /// Shows that a caller with nothing for this server is still at work.
    pub fn handle_alive(&mut self, caller: u64, now: Instant) {
        self.callers.entry(caller).and_modify(|caller| caller.used = now);
    }

    pub fn handle_discard(&mut self, attempt: Attempt) {
        self.callers.get_mut(&attempt.caller).map(|caller| caller.open.remove(&attempt.number));
    }

    /// Forgets what is too old to be resent.
    pub fn handle_tick(&mut self, now: Instant) {
        // Nobody reports the death of a caller that is in no job.
        for caller in
            self.callers.values_mut().filter(|it| it.member == 0 && now - it.used > TASK_LIFETIME)
        {
            caller.expired =
                std::mem::take(&mut caller.open).into_keys().max().unwrap_or(caller.expired);
        }
        self.callers.retain(|_, it| !it.open.is_empty() || now - it.used < SESSION_LIFETIME);
        self.gone.retain(|_, &mut since| now - since < SESSION_LIFETIME);
    }

    pub fn waiting(&self) -> usize {
        self.callers.values().map(|caller| caller.open.len()).sum()
    }
}
