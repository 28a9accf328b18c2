//! Lets in a server that has been started again from its data folder.
//!
//! It has every write that it acknowledged, or after a power cut nearly every one. But it no longer
//! knows what its followers have. So it keeps a slot only if no running server holds that slot, and
//! is then its only holder. Every other copy catches up as a learner.

use std::collections::BTreeSet;
use std::time::Duration;

use shardwell_model::limits::{FAILOVER_DELAY, FAILURE_TIMEOUT};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::{Join, Member, Slot};

use super::Coordinator;
use super::membership::Report;
use super::placement::Planner;

pub(super) struct Returning {
    /// When it last asked to be let in.
    asked: Duration,
    soundness: Soundness,
}

/// Of several that return, the soundest keeps their slots.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Soundness {
    /// Or an old copy of the folder.
    Damaged,
    MayBeBehind,
    Whole,
}

impl Soundness {
    fn of(join: &Join, known: &Member) -> Self {
        let is_old_copy = !join.incarnations.contains(&known.incarnation);
        match (join.is_damaged || is_old_copy, join.may_be_behind) {
            (true, _) => Self::Damaged,
            (false, true) => Self::MayBeBehind,
            (false, false) => Self::Whole,
        }
    }
}

fn wait() -> Error {
    Error::moved("it waits for the other servers that hold its slots")
}

impl Coordinator {
    /// The server asks again for as long as the error is of kind `Moved`.
    pub(super) fn handle_return(
        &mut self,
        member: Member,
        join: &Join,
        now: Duration,
    ) -> Result<(), Error> {
        let node_id = member.node_id;
        let at = self.state.position(node_id).expect("it is a member");
        let soundness = Soundness::of(join, &self.state.servers[at]);
        self.reports.entry(node_id).or_default().returning =
            Some(Returning { asked: now, soundness });
        let held = self.state.slots_where(|slot| slot.holders().any(|it| it == node_id));
        let others: BTreeSet<_> = self.holders_of(&held).filter(|&it| it != node_id).collect();
        let is_outdone =
            |other: &u64| self.soundness(*other, now).is_some_and(|theirs| theirs > soundness);
        // Its read lease must have ended too.
        let is_down = |other: &u64| {
            self.state.member(*other).is_some_and(|it| !it.is_up())
                && self.silence(*other, now) > FAILOVER_DELAY
        };
        let may_keep = soundness > Soundness::Damaged
            && others.iter().all(is_down)
            && !others.iter().any(is_outdone);
        if !may_keep && !held.is_empty() {
            // Running servers then take its slots over, as from any that has died.
            if self.silence(node_id, now) > FAILOVER_DELAY {
                self.revise(|it| it.state.servers[at].set_health(Health::Dead));
            }
            return Err(self.beyond_mending(&held, now).unwrap_or_else(wait));
        }
        self.check_patience(node_id, join)?;
        self.reports.insert(node_id, Report::new(now));
        self.revise(|it| {
            it.state.servers[at] = member;
            for (number, slot) in it.slots().iter_mut().enumerate() {
                if held.contains(number) {
                    *slot = Slot { primary: node_id, ..Slot::default() };
                } else if slot.learner.take_if(|it| it.node_id == node_id).is_some() {
                    slot.leaving = 0;
                }
            }
            it.take_back(node_id, join);
        });
        Ok(())
    }

    fn holders_of<'a>(&'a self, slots: &SlotSet) -> impl Iterator<Item = u64> + use<'a> {
        slots.iter().flat_map(|number| self.state.slots()[number].holders())
    }

    /// `None` unless the server is asking to be let in.
    fn soundness(&self, node_id: u64, now: Duration) -> Option<Soundness> {
        let returning = self.reports[&node_id].returning.as_ref();
        returning.filter(|it| now - it.asked <= FAILURE_TIMEOUT).map(|it| it.soundness)
    }

    /// The error if every copy of some of these slots is damaged.
    fn beyond_mending(&self, slots: &SlotSet, now: Duration) -> Option<Error> {
        let is_damaged = |it| self.soundness(it, now) == Some(Soundness::Damaged);
        let lost = self.state.slots_where(|slot| slot.holders().all(is_damaged));
        let count = lost.intersection(slots).len();
        let why = format!("no other server has a sound copy of {count} of its slots");
        (count > 0).then(|| Error::new(ErrorKind::Corrupt, why))
    }

    /// A server that holds nothing could keep its old rows only by catching up on them, which it
    /// cannot while their primary is away.
    pub(super) fn check_patience(&self, node_id: u64, join: &Join) -> Result<(), Error> {
        let kept = SlotSet::from_bytes(&join.kept);
        let is_away = |it| self.state.member(it).is_some_and(|it| it.is_durable() && !it.is_up());
        let is_needed =
            self.holders_of(&SlotSet::range(0..self.state.slots().len())).any(|it| it == node_id);
        let must_wait = self.state.slots_where(|slot| is_away(slot.primary)).meets(&kept);
        if join.is_patient && !is_needed && must_wait { Err(wait()) } else { Ok(()) }
    }

    pub(super) fn take_back(&mut self, node_id: u64, join: &Join) {
        if !self.is_pinned {
            let mut slots = self.state.slots().to_vec();
            let kept = SlotSet::from_bytes(&join.kept);
            Planner::new(&self.state, |_| false).take_back(&mut slots, node_id, &kept);
            self.slots().clone_from_slice(&slots);
        }
    }
}
