//! Which server should hold which slot: enough copies, on different machines, in even shares, and
//! with no more moves than that takes.

use std::collections::BTreeMap;

use shardwell_model::{SLOTS, SlotSet};
use shardwell_wire::messages::{Member, Secondary, Slot, State};

/// The servers' shares, as they will be once what is under way is done.
pub(super) struct Planner<'a> {
    members: BTreeMap<u64, &'a Member>,
    /// Those that may be given more.
    takers: Vec<u64>,
    copies: BTreeMap<u64, usize>,
    leads: BTreeMap<u64, usize>,
    wanted: usize,
    /// Of the state that the plan goes into.
    version: u64,
}

impl<'a> Planner<'a> {
    pub(super) fn new(state: &'a State, is_banned: impl Fn(u64) -> bool) -> Self {
        let staying = || state.servers.iter().filter(|it| it.is_up() && it.draining == 0);
        let zeros = || state.servers.iter().map(|it| (it.node_id, 0)).collect();
        let mut planner = Self {
            members: state.servers.iter().map(|it| (it.node_id, it)).collect(),
            takers: staying().map(|it| it.node_id).filter(|&it| !is_banned(it)).collect(),
            copies: zeros(),
            leads: zeros(),
            wanted: staying().count().clamp(1, state.replicas as usize),
            version: state.version + 1,
        };
        for slot in state.slots() {
            let all = slot.holders().chain(slot.learner.map(|it| it.node_id));
            all.filter(|&it| it != slot.leaving).for_each(|it| count(&mut planner.copies, it, 1));
            count(
                &mut planner.leads,
                if slot.transfer_since > 0 { slot.transferee } else { slot.primary },
                1,
            );
        }
        planner
    }

    /// An empty slot, which needs no copying. Primaries are dealt in turn, so that every server has
    /// some in each of its stripes.
    pub(super) fn deal(&mut self, numbers: &[usize]) -> Option<Vec<Slot>> {
        let primary = |&number: &usize| Some(*self.takers.get(number % self.takers.len().max(1))?);
        let primaries: Vec<_> = numbers.iter().map(primary).collect::<Option<_>>()?;
        primaries.iter().for_each(|&it| count(&mut self.copies, it, 1));
        let fill = |(primary, &number)| {
            let mut slot = Slot { primary, ..Slot::default() };
            while slot.backups.len() + 1 < self.wanted
                && let Some(node_id) = self.best_taker(&slot, 0, number)
            {
                slot.backups.push(Secondary { node_id, since: 0, catches_up: false });
                count(&mut self.copies, node_id, 1);
            }
            slot
        };
        Some(primaries.into_iter().zip(numbers).map(fill).collect())
    }

    /// Takes each slot one step further.
    pub(super) fn plan(&mut self, slots: &mut [Slot]) {
        let share = (SLOTS * self.wanted).div_ceil(self.takers.len().max(1));
        self.each_idle(slots, Self::repair);
        self.each_idle(slots, |it, slot, number| it.spread(slot, number, share));
        self.each_idle(slots, |it, slot, number| it.spread(slot, number, 0));
        // Who leads is cheap to change, but only the final holders tell what is even.
        if slots.iter().all(|slot| slot.learner.is_none() && slot.leaving == 0) {
            self.each_idle(slots, Self::share_leads);
        }
    }

    /// Has a server that is back catch up on the slots that it has `kept`, where another copy is
    /// wanted or a holder has more than its share. That is quicker than any copy under way.
    pub(super) fn take_back(&mut self, slots: &mut [Slot], node_id: u64, kept: &SlotSet) {
        for (_, slot) in slots.iter_mut().enumerate().filter(|(number, _)| kept.contains(*number)) {
            let is_other_and_up = |it| it != node_id && self.members[&it].is_up();
            let is_busy = slot.transfer_since > 0
                || slot.learner.is_some_and(|it| it.catches_up && it.node_id != node_id);
            if is_busy || !slot.holders().all(is_other_and_up) {
                continue;
            }
            if let Some(learner) = slot.learner.take() {
                count(&mut self.copies, learner.node_id, -1);
            }
            self.set_leaving(slot, 0);
            let mut leaving = 0;
            if slot.holders().count() >= self.wanted {
                let load = |it: &u64| (self.members[it].draining > 0, self.copies[it]);
                leaving = slot.holders().max_by_key(load).expect("a slot has a primary");
                if load(&leaving) <= (false, self.copies[&node_id] + 1) {
                    continue;
                }
            }
            self.begin_copy(slot, node_id, leaving);
            slot.learner.iter_mut().for_each(|learner| learner.catches_up = true);
        }
    }

    fn each_idle(&mut self, slots: &mut [Slot], step: impl Fn(&mut Self, &mut Slot, usize)) {
        for (number, slot) in slots.iter_mut().enumerate() {
            if slot.learner.is_none()
                && slot.transfer_since == 0
                && slot.holders().all(|it| self.members[&it].is_up())
            {
                step(self, slot, number);
            }
        }
    }

    /// Adds a copy that is missing, or drops one too many.
    fn repair(&mut self, slot: &mut Slot, number: usize) {
        let draining = |it: &u64| self.members[it].draining > 0;
        let staying = slot.holders().filter(|it| !draining(it) && *it != slot.leaving).count();
        let leaving =
            slot.holders().find(|&it| it == slot.leaving).or(slot.holders().find(draining));
        let leaving = leaving.or(slot.holders().last().filter(|_| staying > self.wanted));
        if staying < self.wanted {
            let taker = self.best_taker(slot, leaving.unwrap_or(0), number);
            match taker {
                Some(taker) => self.begin_copy(slot, taker, leaving.unwrap_or(0)),
                None => self.set_leaving(slot, 0),
            }
            // A drain does not wait for a copy that nobody can take, if another copy stays.
            if taker.is_some()
                || staying == 0
                || leaving.is_none_or(|it| self.members[&it].draining == 0)
            {
                return;
            }
        }
        let Some(leaving) = leaving else { return };
        self.set_leaving(slot, leaving);
        if leaving == slot.primary {
            let candidates = slot.holders().skip(1).filter(|it| self.members[it].draining == 0);
            let transferee = candidates.min_by_key(|it| self.leads[it]).expect("some stay");
            return self.begin_transfer(slot, transferee);
        }
        slot.backups.retain(|it| it.node_id != leaving);
        slot.leaving = 0;
    }

    /// Moves a copy to another machine, or to a server with fewer from one with over `share`.
    fn spread(&mut self, slot: &mut Slot, number: usize, share: usize) {
        let giver =
            slot.holders().max_by_key(|&it| (self.neighbours(slot, it, it), self.copies[&it]));
        let Some(giver) = giver.filter(|_| slot.leaving == 0) else { return };
        let Some(taker) = self.best_taker(slot, giver, number) else { return };
        let [before, after] = [giver, taker].map(|it| self.neighbours(slot, giver, it));
        let evens = self.copies[&giver] > share.max(self.copies[&taker] + 1);
        if after < before || after == before && evens {
            self.begin_copy(slot, taker, giver);
        }
    }

    fn share_leads(&mut self, slot: &mut Slot, _: usize) {
        let candidates = slot.holders().skip(1).filter(|it| self.members[it].draining == 0);
        let transferee = candidates.min_by_key(|it| self.leads[it]);
        if let Some(transferee) =
            transferee.filter(|it| self.leads[it] + 1 < self.leads[&slot.primary])
        {
            self.begin_transfer(slot, transferee);
        }
    }

    /// The holders but one that are on this server's machine.
    fn neighbours(&self, slot: &Slot, but: u64, server: u64) -> usize {
        let machine = |it: u64| &self.members[&it].machine;
        slot.holders().filter(|&it| it != but && machine(it) == machine(server)).count()
    }

    fn best_taker(&self, slot: &Slot, instead_of: u64, number: usize) -> Option<u64> {
        // Ties go round, so that a dead server's load falls on all the others.
        let start = shardwell_model::mix(number as u64) as usize % self.takers.len().max(1);
        let takers = self.takers[start..].iter().chain(&self.takers[..start]).copied();
        let others = takers.filter(|&it| slot.holders().all(|holder| holder != it));
        others.min_by_key(|&it| (self.neighbours(slot, instead_of, it), self.copies[&it]))
    }

    fn set_leaving(&mut self, slot: &mut Slot, leaving: u64) {
        count(&mut self.copies, std::mem::replace(&mut slot.leaving, leaving), 1);
        count(&mut self.copies, leaving, -1);
    }

    fn begin_copy(&mut self, slot: &mut Slot, node_id: u64, leaving: u64) {
        slot.learner = Some(Secondary { node_id, since: self.version, catches_up: false });
        count(&mut self.copies, node_id, 1);
        self.set_leaving(slot, leaving);
    }

    fn begin_transfer(&mut self, slot: &mut Slot, transferee: u64) {
        slot.transfer_since = self.version;
        slot.transferee = transferee;
        count(&mut self.leads, slot.primary, -1);
        count(&mut self.leads, transferee, 1);
    }
}

fn count(counts: &mut BTreeMap<u64, usize>, server: u64, change: isize) {
    counts.entry(server).and_modify(|count| *count = count.saturating_add_signed(change));
}
