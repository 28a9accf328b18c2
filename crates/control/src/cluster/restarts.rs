//! Lets in a server that has been started again from its data folder.
//!
//! It has every write that it acknowledged, or after a power cut nearly every one. But it no longer
//! knows what its secondaries have. So it keeps a slot only if no running server holds that slot, and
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
        let known = &self.state.servers[at];
        if known.address != member.address && known.is_up() && self.reports[&node_id].is_heard {
            let address = &known.address;
            let why = format!("a server with a copy of its folder is running at {address}");
            return Err(Error::moved(why));
        }
        let soundness = Soundness::of(join, known);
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
    /// cannot while their primary is away, or another server is catching up on them.
    pub(super) fn check_patience(&self, node_id: u64, join: &Join) -> Result<(), Error> {
        let kept = SlotSet::from_bytes(&join.kept);
        let is_away = |it| self.state.member(it).is_some_and(|it| it.is_durable() && !it.is_up());
        let is_needed =
            self.holders_of(&SlotSet::range(0..self.state.slots().len())).any(|it| it == node_id);
        let is_taken = |slot: &Slot| {
            let is_short = slot.holders().count() + 1 < self.state.replicas as usize;
            is_short && slot.learner.is_some_and(|it| it.catches_up && it.node_id != node_id)
                || slot.transfer_since > 0
        };
        let is_blocked = |slot: &Slot| is_away(slot.primary) || is_taken(slot);
        let must_wait = self.state.slots_where(is_blocked).meets(&kept);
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

#[cfg(test)]
mod tests {
    use shardwell_model::SLOTS;
    use shardwell_wire::messages::Heartbeat;

    use super::*;

    const LATE: Duration = FAILOVER_DELAY.saturating_mul(2);

    fn join(node_id: u64, incarnation: u64) -> Join {
        let address = format!("h:{node_id}");
        Join {
            member: Some(Member { node_id, address, incarnation, ..Member::default() }),
            incarnations: (1..=incarnation).collect(),
            kept: SlotSet::all().to_bytes(),
            ..Join::default()
        }
    }

    /// Two servers held every slot, and their coordinator has just been started again.
    fn restarted() -> Coordinator {
        let mut old = Coordinator::new(1, Member::default(), 2, 2);
        for node_id in [1, 2] {
            let first = Join { kept: Vec::new(), ..join(node_id, 1) };
            old.handle_join(first, Duration::ZERO).unwrap();
        }
        Coordinator::succeed(old.state, Member::default(), 0)
    }

    /// Each asks in turn until nothing more can change. Gives the servers that were let in.
    fn ask(coordinator: &mut Coordinator, joins: &[Join]) -> Vec<bool> {
        let mut round = |now| {
            let mut ask = |join: &Join| coordinator.handle_join(join.clone(), now).is_ok();
            Vec::from_iter(joins.iter().map(&mut ask))
        };
        [Duration::ZERO, LATE, LATE, LATE].map(&mut round)[3].clone()
    }

    fn assert_catches_up(coordinator: &Coordinator, learner: u64, primary: u64) {
        let slots = coordinator.state.slots_where(|slot| {
            slot.holders().eq([primary])
                && slot.learner.is_some_and(|it| it.node_id == learner && it.catches_up)
        });
        assert_eq!(slots.len(), SLOTS);
    }

    #[test]
    fn the_soundest_copy_wins_whichever_asks_first() {
        let flawed = [
            Join { may_be_behind: true, ..join(1, 2) },
            Join { is_damaged: true, ..join(1, 2) },
            Join { incarnations: vec![2], ..join(1, 2) },
        ];
        for flawed in flawed {
            for joins in [[flawed.clone(), join(2, 2)], [join(2, 2), flawed.clone()]] {
                let mut coordinator = restarted();
                assert_eq!(ask(&mut coordinator, &joins), [true, true]);
                assert_catches_up(&coordinator, 1, 2);
            }
        }
    }

    #[test]
    fn a_server_that_kept_running_wins_and_one_never_heard_from_takes_nothing() {
        let mut coordinator = restarted();
        let map = coordinator.state.map.clone();
        assert_eq!(ask(&mut coordinator, &[join(1, 2)]), [false]);
        coordinator.handle_tick(LATE);
        assert_eq!(coordinator.state.map, map);
        let heartbeat = Heartbeat { node_id: 2, incarnation: 1, ..Heartbeat::default() };
        coordinator.handle_heartbeat(&heartbeat, LATE).unwrap();
        coordinator.handle_tick(LATE);
        coordinator.handle_join(join(1, 2), LATE).unwrap();
        assert_catches_up(&coordinator, 1, 2);
    }

    #[test]
    fn without_tables_dead_servers_are_waited_for_only_while_they_keep_a_federation() {
        let mut coordinator = restarted();
        coordinator.handle_federation(7, true);
        coordinator.handle_join(Join { kept: Vec::new(), ..join(3, 1) }, LATE).unwrap();
        [1, 2].into_iter().for_each(|node_id| coordinator.handle_dead(node_id, LATE));
        coordinator.handle_tick(LATE);
        assert_eq!(coordinator.state.slots()[0].primary, 1);
        coordinator.handle_federation(7, false);
        coordinator.handle_tick(LATE);
        assert_eq!(coordinator.state.slots()[0].primary, 3);
    }

    #[test]
    fn a_damaged_server_waits_for_a_dead_one_and_two_are_refused() {
        let mut coordinator = restarted();
        let damaged = |node_id| Join { is_damaged: true, ..join(node_id, 2) };
        let map = coordinator.state.map.clone();
        coordinator.handle_dead(2, LATE);
        let mut refusal = |join| coordinator.handle_join(join, LATE).unwrap_err().kind;
        assert_eq!([1, 2].map(damaged).map(&mut refusal), [ErrorKind::Moved, ErrorKind::Corrupt]);
        assert_eq!(coordinator.state.map, map);
    }
}
