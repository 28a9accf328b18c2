//! Makes a write apply once, however often it arrives.
//!
//! A session sends its writes in ascending order of sequence, and resends them in that order.
//! The last sequence applied is kept per slot, not per server, because a write that is resent
//! under a new map is split differently.

use std::collections::HashMap;
use std::ops::Range;
use std::time::Instant;

use shardwell_model::SlotSet;
use shardwell_model::limits::SESSION_LIFETIME;

struct Session<T> {
    /// For each slot of the range.
    applied: Box<[u64]>,
    last_write: Instant,
    /// What a resend must be told, by sequence.
    outcomes: Vec<(u64, T)>,
}

/// What every session has applied to a range of slots. It must be under those slots' rows' lock.
pub struct Sessions<T> {
    slots: Range<usize>,
    sessions: HashMap<u64, Session<T>>,
}

impl<T> Sessions<T> {
    pub fn new(slots: Range<usize>) -> Self {
        Self { slots, sessions: HashMap::new() }
    }

    /// Records a write to `touched`, and gives those of the slots that must now apply it.
    pub fn handle_write(
        &mut self,
        session: u64,
        sequence: u64,
        touched: &SlotSet,
        now: Instant,
    ) -> SlotSet {
        let new = || Session {
            applied: vec![0; self.slots.len()].into(),
            last_write: now,
            outcomes: Vec::new(),
        };
        let session = self.sessions.entry(session).or_insert_with(new);
        session.last_write = now;
        let mut fresh = SlotSet::default();
        for slot in touched.iter() {
            let applied = &mut session.applied[slot - self.slots.start];
            if *applied < sequence {
                *applied = sequence;
                fresh.insert(slot);
            }
        }
        fresh
    }

    /// Adds to what a write has come to, if there is anything to tell, and gives all of that.
    /// What writes before `first_unanswered` came to is forgotten.
    pub fn handle_outcome(
        &mut self,
        session: u64,
        sequence: u64,
        first_unanswered: u64,
        outcome: Option<T>,
    ) -> impl Iterator<Item = &T> {
        let session = self.sessions.get_mut(&session).map(|session| {
            session.outcomes.retain(|&(it, _)| it >= first_unanswered);
            session.outcomes.extend(outcome.map(|outcome| (sequence, outcome)));
            &session.outcomes
        });
        session
            .into_iter()
            .flatten()
            .filter(move |(it, _)| *it == sequence)
            .map(|(_, outcome)| outcome)
    }

    /// Each session's last sequence in those of `slots` that it has written to, for a copy.
    pub fn export(&self, slots: &SlotSet) -> Vec<(u64, Vec<[u64; 2]>)> {
        let of = |it: &Session<T>| {
            let pairs = slots.iter().map(|slot| [slot as u64, it.applied[slot - self.slots.start]]);
            pairs.filter(|pair| pair[1] > 0).collect()
        };
        self.sessions.iter().map(|(&id, session)| (id, of(session))).collect()
    }

    /// Forgets what some slots have applied, along with their rows.
    pub fn handle_discarded(&mut self, slots: &SlotSet) {
        for session in self.sessions.values_mut() {
            slots.iter().for_each(|slot| session.applied[slot - self.slots.start] = 0);
        }
    }

    /// Forgets a session that has promised to send nothing more.
    pub fn handle_end(&mut self, session: u64) {
        self.sessions.remove(&session);
    }

    /// Forgets the sessions whose writes are too old to be resent.
    pub fn handle_tick(&mut self, now: Instant) {
        self.sessions.retain(|_, session| now - session.last_write < SESSION_LIFETIME);
    }

    pub fn ids(&self) -> impl Iterator<Item = u64> {
        self.sessions.keys().copied()
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;
    use shardwell_model::limits::RESEND_WINDOW;

    use super::*;

    #[test]
    fn a_session_outlives_its_resends_and_then_goes() {
        let mut sessions = Sessions::<()>::new(8..16);
        let start = Instant::now();
        let slots = SlotSet::from_iter([9]);
        assert_eq!(sessions.handle_write(1, 1, &slots, start), slots);
        assert_eq!(sessions.handle_write(2, 1, &slots, start), slots);
        sessions.handle_tick(start + RESEND_WINDOW);
        assert!(sessions.handle_write(1, 1, &slots, start + RESEND_WINDOW).is_empty());
        sessions.handle_tick(start + SESSION_LIFETIME);
        assert_eq!(sessions.ids().collect::<Vec<_>>(), [1]);
        sessions.handle_end(1);
        assert_eq!(sessions.ids().count(), 0);
    }

    #[test]
    fn an_outcome_is_kept_until_its_answer_has_arrived() {
        let mut sessions = Sessions::new(0..8);
        sessions.handle_write(1, 1, &SlotSet::from_iter([0]), Instant::now());
        let mut tell = |sequence, unanswered, new| {
            sessions.handle_outcome(1, sequence, unanswered, new).copied().collect::<String>()
        };
        assert_eq!(
            [tell(1, 1, Some('a')), tell(2, 1, None), tell(1, 1, Some('b'))],
            ["a", "", "ab"]
        );
        assert_eq!([tell(3, 3, None), tell(1, 1, None)], ["", ""]);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(1),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        /// Each write arrives in part, then whole, and then an earlier one arrives late.
        #[test]
        fn each_slot_applies_each_write_once(
            writes in prop::collection::vec(any::<(u8, u8, prop::sample::Index)>(), 1..40),
        ) {
            let set = |bits: u8| (0..8).filter(|slot| bits >> slot & 1 == 1).collect::<SlotSet>();
    let mut sessions = Sessions::<()>::new(0..8);
    let now = Instant::now();
            let mut applied = vec![[0; 8]; writes.len()];
            for (write, &(slots, part, late)) in writes.iter().enumerate() {
                let late = late.index(write + 1);
                for (write, slots) in [(write, slots & part), (write, slots), (late, writes[late].0)] {
                    let fresh = sessions.handle_write(7, write as u64 + 1, &set(slots), now);
                    fresh.iter().for_each(|slot| applied[write][slot] += 1);
                }
            }
            for (&(slots, ..), applied) in writes.iter().zip(applied) {
                prop_assert_eq!(applied, std::array::from_fn(|slot| slots >> slot & 1));
            }
        }
    }
}
