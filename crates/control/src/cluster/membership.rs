//! How servers join, fail and leave, and what becomes of their slots.

use std::collections::{BTreeSet, HashMap};
use std::time::Duration;

use shardwell_model::limits::{
    FAILOVER_DELAY, FAILURE_TIMEOUT, HEARTBEAT_INTERVAL, MAX_NAME_BYTES, MAX_SERVERS, READ_LEASE,
    SECONDARY_BAN,
};
use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::{
    Heartbeat, Join, LeaseGrant, Member, Secondary, Slot, SlotMap, State, Table,
};

use super::Coordinator;
use super::placement::Planner;
use super::restarts::Returning;

/// Only a server that was heard from within this takes another's place. Of servers that die together,
/// none is so when the first is found dead, so no good copy on a disk is given up for a dead one.
const LIVELY: Duration = HEARTBEAT_INTERVAL.saturating_mul(2);

/// What is known of a server beside the state.
#[derive(Default)]
pub(super) struct Report {
    /// The version of the state that it has in effect.
    pub(super) version: u64,
    /// By table id: the rows that it led when it last set the table's quota, unless none.
    pub(super) row_counts: HashMap<u64, u64>,
    /// When its last heartbeat came.
    heard: Duration,
    /// Whether any has come to this coordinator.
    pub(super) is_heard: bool,
    /// It has been started again, and waits to be let in.
    pub(super) returning: Option<Returning>,
    /// Until then it is given no new copies.
    banned_until: Duration,
    /// Slots that it no longer holds, and whose rows it is still removing.
    unswept: SlotSet,
    /// The version at which it last lost a slot. An earlier report cannot know of those rows.
    discarded_at: u64,
}

impl Report {
    pub(super) fn new(now: Duration) -> Self {
        Self { heard: now, is_heard: true, ..Self::default() }
    }

    fn is_lively(&self, now: Duration) -> bool {
        self.is_heard && now - self.heard <= LIVELY
    }
}

impl Coordinator {
    /// Admits a server, and deals the slots once the expected ones have come. Repeats are harmless.
    pub fn handle_join(&mut self, join: Join, now: Duration) -> Result<(), Error> {
        self.check_certain()?;
        let member = Member { health: 0, draining: 0, ..join.member.clone().unwrap_or_default() };
        shardwell_wire::transport::check_address(&member.address).map_err(Error::invalid)?;
        if member.address.len().max(member.machine.len()) > MAX_NAME_BYTES {
            let why = format!("a server's address and machine have at most {MAX_NAME_BYTES} bytes");
            return Err(Error::invalid(why));
        }
        let state = &mut self.state;
        if let Some(replicas) = join.replicas.filter(|&it| it != state.replicas) {
            let why = format!("the cluster has --replicas {}, not {replicas}", state.replicas);
            return Err(Error::invalid(why));
        }
        match state.member(member.node_id) {
            Some(known) if known.incarnation == member.incarnation => return Ok(()),
            Some(_) => return self.handle_return(member, &join, now),
            None => {}
        }
        if state.servers.len() == MAX_SERVERS || member.node_id == 0 {
            return Err(Error::invalid(format!("a cluster has at most {MAX_SERVERS} servers")));
        }
        self.check_patience(member.node_id, &join)?;
        self.reports.insert(member.node_id, Report::new(now));
        self.revise(|it| {
            // Until there is a map nobody holds a row, so a restarted server can take its old place.
            it.state.servers.retain(|old| it.state.map.is_some() || old.address != member.address);
            let node_id = member.node_id;
            it.state.servers.push(member);
            it.take_back(node_id, &join);
            if it.state.map.is_none()
                && it.state.servers.len() >= it.state.expected_servers as usize
            {
                let slots = Planner::new(&it.state, |_| false).deal(&Vec::from_iter(0..SLOTS));
                it.state.map = slots.map(|slots| SlotMap { version: 0, slots });
            }
        });
        Ok(())
    }

    /// Notes that a server is alive, and how far it has come.
    pub fn handle_heartbeat(&mut self, heartbeat: &Heartbeat, now: Duration) -> Result<(), Error> {
        self.check_certain()?;
        let at = self.state.position(heartbeat.node_id);
        let at =
            at.ok_or_else(|| Error::new(ErrorKind::NotFound, "this server is not in the cluster"))?;
        let report = self.reports.entry(heartbeat.node_id).or_default();
        if heartbeat.incarnation != self.state.servers[at].incarnation {
            return Err(Error::moved("this server has been started again since"));
        }
        // A join can be read after its process has ended, and after that of the next.
        report.returning = None;
        // Others wait for a server that is late, and for the last word of one that drains.
        self.needs_planning |= !report.is_lively(now) || self.state.servers[at].draining > 0;
        report.heard = now;
        report.is_heard = true;
        if heartbeat.version > report.version {
            report.version = heartbeat.version;
            report.row_counts =
                heartbeat.row_counts.iter().map(|count| (count.table_id, count.rows)).collect();
        }
        if heartbeat.version >= report.discarded_at {
            report.unswept = SlotSet::from_bytes(&heartbeat.unswept);
        }
        self.follow_report(at, heartbeat, now);
        self.assign_quotas();
        Ok(())
    }

    /// The lease to answer a heartbeat with. `confirmation_age` is how long before the heartbeat
    /// came this coordinator was last known to be the leader. No lease outlasts that moment by more
    /// than `READ_LEASE`, so a successor need wait no longer than it would for its own.
    pub fn grant_lease(&self, confirmation_age: Duration) -> LeaseGrant {
        let micros = READ_LEASE.saturating_sub(confirmation_age).as_micros() as u64;
        LeaseGrant { version: self.state.version, micros }
    }

    /// Acts on the copies and transfers that a server has finished, and on its failing secondaries.
    fn follow_report(&mut self, at: usize, heartbeat: &Heartbeat, now: Duration) {
        let copied = SlotSet::from_bytes(&heartbeat.copied);
        let has_copied = |number, slot: &Slot| {
            copied.contains(number) && slot.learner.is_some_and(|it| it.since <= heartbeat.version)
        };
        let has_transferred = |slot: &Slot| {
            heartbeat.flushed && (1..=heartbeat.version).contains(&slot.transfer_since)
        };
        let is_failing = |it: &Secondary| {
            heartbeat.failing.contains(&it.node_id) && it.since <= heartbeat.version
        };
        let concerned = |(number, slot): (usize, &Slot)| {
            slot.primary == heartbeat.node_id
                && (has_copied(number, slot)
                    || has_transferred(slot)
                    || slot.secondaries().any(is_failing))
        };
        if self.state.servers[at].is_up() && !self.state.slots().iter().enumerate().any(concerned) {
            return;
        }
        for (_, report) in self.reports.iter_mut().filter(|(it, _)| heartbeat.failing.contains(it))
        {
            report.banned_until = now + SECONDARY_BAN;
        }
        self.revise(|it| {
            it.state.servers[at].set_health(Health::Up);
            for (number, slot) in
                it.slots().iter_mut().enumerate().filter(|(_, it)| it.primary == heartbeat.node_id)
            {
                drop_secondaries(slot, is_failing);
                if has_copied(number, slot) {
                    slot.backups.extend(slot.learner.take());
                }
                if has_transferred(slot) {
                    slot.backups.retain(|it| it.node_id != slot.transferee);
                    slot.backups.push(Secondary {
                        node_id: slot.primary,
                        since: 0,
                        catches_up: false,
                    });
                    slot.primary = std::mem::take(&mut slot.transferee);
                    slot.transfer_since = 0;
                }
            }
        });
    }

    /// The servers to probe, which shows a dead one sooner than its silence does.
    pub fn suspects(&self, now: Duration) -> Vec<Member> {
        let late = |it: &&Member| {
            it.health() != Health::Dead && self.silence(it.node_id, now) > FAILOVER_DELAY
        };
        self.state.servers.iter().filter(late).cloned().collect()
    }

    /// Nothing, or another process, listens at a suspect's address.
    pub fn handle_dead(&mut self, node_id: u64, now: Duration) {
        if let Some(at) = self.state.position(node_id)
            && self.silence(node_id, now) > FAILOVER_DELAY
        {
            self.revise(|it| it.state.servers[at].set_health(Health::Dead));
        }
    }

    /// Gives up the slots whose holders are all dead, so that a restore can fill the tables that it
    /// `replaces`. Those in a data folder are given up only if nothing else would lose by it.
    pub fn handle_give_up(&mut self, replaces: impl Fn(&str) -> bool) {
        let is_free = self.state.tables.iter().all(|table| table.lost > 0 || replaces(&table.name));
        self.revise(|it| it.give_up(&it.stranded(is_free)));
    }

    /// Notes whether slot 0 keeps the federation with this tag.
    pub fn handle_federation(&mut self, tag: u64, is_kept: bool) {
        if self.state.federations.contains(&tag) != is_kept {
            self.state.federations.retain(|&other| other != tag);
            self.state.federations.extend(is_kept.then_some(tag));
            self.state.version += 1;
            self.needs_planning = true;
        }
    }

    /// While the slots are pinned, no copy and no leader transfer begins.
    pub fn handle_pin(&mut self, is_pinned: bool) {
        self.is_pinned = is_pinned;
        self.needs_planning = true;
    }

    /// The time must stand still while the state is in doubt, since no server is heard meanwhile.
    pub fn handle_tick(&mut self, now: Duration) {
        if self.state.is_in_doubt() {
            return;
        }
        self.sweep_leases(now);
        self.review_drains(now);
        let silent = |it: &Self, server: &Member| {
            server.is_up() && it.silence(server.node_id, now) > FAILURE_TIMEOUT
        };
        for report in self
            .reports
            .values_mut()
            .filter(|it| (Duration::from_nanos(1)..=now).contains(&it.banned_until))
        {
            report.banned_until = Duration::ZERO;
            self.needs_planning = true;
        }
        if !std::mem::take(&mut self.needs_planning)
            && !self.state.servers.iter().any(|it| silent(self, it))
        {
            return;
        }
        self.revise(|it| {
            for at in 0..it.state.servers.len() {
                if silent(it, &it.state.servers[at]) {
                    it.state.servers[at].set_health(Health::Silent);
                }
            }
            it.fail_over(now);
            if it.state.tables.is_empty() {
                it.give_up(&it.stranded(true));
            }
            if !it.is_pinned {
                let mut slots = it.state.slots().to_vec();
                let banned = |id| it.reports[&id].banned_until > now;
                Planner::new(&it.state, banned).plan(&mut slots);
                // Writes would wait for a learner that has yet to remove the slot's old rows.
                let is_early = |(number, slot): (usize, &Slot)| {
                    slot.learner.is_some_and(|new| {
                        new.since > it.state.version
                            && it.reports[&new.node_id].unswept.contains(number)
                    })
                };
                match slots.iter().enumerate().any(is_early) {
                    true => it.needs_planning = true,
                    false => it.slots().clone_from_slice(&slots),
                }
            }
            it.expect_silent_servers(now);
            it.dismiss();
        });
    }

    /// Whether every server that is alive has put `version` into effect.
    pub fn is_settled(&self, version: u64, now: Duration) -> bool {
        self.reports
            .values()
            .all(|report| report.version >= version || now - report.heard > 2 * FAILOVER_DELAY)
    }

    pub(super) fn silence(&self, node_id: u64, now: Duration) -> Duration {
        now - self.reports[&node_id].heard
    }

    pub(super) fn slots(&mut self) -> &mut [Slot] {
        self.state.map.as_mut().map_or(&mut [], |map| &mut map.slots)
    }

    fn servers_where(&self, test: impl Fn(&Member) -> bool) -> BTreeSet<u64> {
        self.state.servers.iter().filter(|it| test(it)).map(|it| it.node_id).collect()
    }

    fn stranded(&self, even_on_disk: bool) -> SlotSet {
        let even_on_disk = even_on_disk && self.state.federations.is_empty();
        let dead = self
            .servers_where(|it| it.health() == Health::Dead && (even_on_disk || !it.is_durable()));
        self.state.slots_where(|slot| slot.holders().all(|it| dead.contains(&it)))
    }

    /// A copy is let go only for one that has just shown that it lives. So servers that stall
    /// together, or whose coordinator was cut off, lose nothing.
    fn fail_over(&mut self, now: Duration) {
        let down = self.servers_where(|it| !it.is_up());
        let lively =
            self.servers_where(|it| it.is_up() && self.reports[&it.node_id].is_lively(now));
        let lapsed = self.servers_where(|it| self.silence(it.node_id, now) > FAILOVER_DELAY);
        let mut is_waiting = false;
        for slot in self.slots() {
            // A new coordinator may inherit a server that is down, yet has a predecessor's lease.
            if down.contains(&slot.primary) && !lapsed.contains(&slot.primary) {
                is_waiting = true;
                continue;
            }
            if !slot.holders().find(|it| !down.contains(it)).is_some_and(|it| lively.contains(&it))
            {
                slot.learner
                    .take_if(|it| down.contains(&it.node_id) || down.contains(&slot.primary));
                continue;
            }
            drop_secondaries(slot, |it| down.contains(&it.node_id));
            if down.contains(&slot.primary) {
                let primary = slot.backups.remove(0).node_id;
                *slot =
                    Slot { primary, backups: std::mem::take(&mut slot.backups), ..Slot::default() };
            }
        }
        self.needs_planning |= is_waiting;
    }

    pub(super) fn give_up(&mut self, slots: &SlotSet) {
        let numbers: Vec<_> = slots.iter().collect();
        let Some(dealt) = Planner::new(&self.state, |_| false).deal(&numbers) else { return };
        numbers.into_iter().zip(dealt).for_each(|(number, slot)| self.slots()[number] = slot);
        let lose =
            |table: &mut Table| table.lost = (table.lost + slots.len() as u32).min(SLOTS as u32);
        self.change_tables(|_| !slots.is_empty(), lose);
    }

    /// Removes those that hold nothing, and are down or know that they are drained.
    fn dismiss(&mut self) {
        let holders = |slot: &'_ Slot| {
            slot.holders().chain(slot.learner.map(|it| it.node_id)).collect::<Vec<_>>()
        };
        let holding: BTreeSet<_> = self.state.slots().iter().flat_map(holders).collect();
        let reports = &mut self.reports;
        self.state.servers.retain(|it| {
            let drained = (1..=reports[&it.node_id].version).contains(&it.draining);
            holding.contains(&it.node_id) || it.is_up() && !drained
        });
        reports.retain(|&node_id, _| self.state.member(node_id).is_some());
    }

    /// Raises the versions of whatever `change` changes.
    pub(super) fn revise(&mut self, change: impl FnOnce(&mut Self)) {
        let servers = self.state.servers.clone();
        let map = self.state.map.clone();
        change(self);
        let slots = map.iter().flat_map(|map| &map.slots).zip(self.state.slots()).enumerate();
        for (number, (old, new)) in slots {
            for node_id in old.holders().filter(|&it| new.holders().all(|holder| holder != it)) {
                self.reports.entry(node_id).and_modify(|report| {
                    report.unswept.insert(number);
                    report.discarded_at = self.state.version + 1;
                });
            }
        }
        let primaries = |slots: &[Slot]| Vec::from_iter(slots.iter().map(|slot| slot.primary));
        let ids = |servers: &[Member]| Vec::from_iter(servers.iter().map(|it| it.node_id));
        let old_slots = map.as_ref().map_or(&[][..], |map| &map.slots);
        if primaries(old_slots) != primaries(self.state.slots())
            || ids(&servers) != ids(&self.state.servers)
        {
            self.change_tables(|table| !table.quotas.is_empty(), |table| table.quotas.clear());
        }
        debug_assert!(self.state.slots().iter().all(has_distinct_holders));
        let State { version, servers: new_servers, map: new_map, .. } = &mut self.state;
        let moved = *new_map != map;
        new_map.iter_mut().for_each(|map| map.version += u64::from(moved));
        if moved || *new_servers != servers {
            *version += 1;
            self.needs_planning = true;
        }
    }
}

fn has_distinct_holders(slot: &Slot) -> bool {
    let secondaries: BTreeSet<_> = slot.secondaries().map(|secondary| secondary.node_id).collect();
    secondaries.len() == slot.secondaries().count() && !secondaries.contains(&slot.primary)
}

fn drop_secondaries(slot: &mut Slot, doomed: impl Fn(&Secondary) -> bool) {
    let before = slot.secondaries().count();
    slot.backups.retain(|it| !doomed(it));
    slot.learner.take_if(|it| doomed(it));
    if slot.secondaries().count() < before {
        slot.leaving = 0;
        slot.transfer_since = 0;
        slot.transferee = 0;
    }
}

#[cfg(test)]
mod tests {
    use shardwell_wire::messages::Drain;

    use super::*;

    fn join(coordinator: &mut Coordinator, node_id: u64, machine: u64) {
        let address = format!("h:{node_id}");
        let machine = machine.to_string();
        let member = Some(Member { node_id, address, machine, ..Member::default() });
        coordinator.handle_join(Join { member, ..Join::default() }, Duration::ZERO).unwrap();
    }

    fn formed(servers: u64, replicas: u32, machines: u64) -> Coordinator {
        let mut coordinator = Coordinator::new(1, Member::default(), servers as u32, replicas);
        (1..=servers).for_each(|node_id| join(&mut coordinator, node_id, node_id % machines));
        coordinator
    }

    /// Plays servers that do all they are told, and gives the number of copies that were made.
    fn settle(coordinator: &mut Coordinator) -> usize {
        let mut copies = 0;
        for _ in 0..50 {
            coordinator.handle_tick(Duration::ZERO);
            let State { version, servers, .. } = coordinator.state().clone();
            copies += coordinator.state().slots_where(|slot| slot.learner.is_some()).len();
            for Member { node_id, .. } in servers {
                let copied = SlotSet::all().to_bytes();
                let heartbeat =
                    Heartbeat { node_id, version, flushed: true, copied, ..Heartbeat::default() };
                coordinator.handle_heartbeat(&heartbeat, Duration::ZERO).unwrap();
            }
            if !coordinator.needs_planning {
                return copies;
            }
        }
        panic!("it never settles")
    }

    fn assert_even(state: &State) {
        let servers = state.servers.len();
        for &Member { node_id, .. } in &state.servers {
            let copies = state.slots_where(|slot| slot.holders().any(|it| it == node_id)).len();
            assert!(
                copies.abs_diff(SLOTS * state.replicas as usize / servers) <= 2,
                "{copies} copies"
            );
            let leads = state.slots_where(|slot| slot.primary == node_id).len();
            assert!(leads.abs_diff(SLOTS / servers) <= 3, "{leads} leads of {servers} servers");
        }
    }

    #[test]
    fn a_join_or_a_drain_moves_one_share_and_leaves_all_even() {
        for (servers, replicas) in [(1, 1), (3, 1), (2, 2), (5, 2), (3, 3), (7, 3)] {
            let mut coordinator = formed(servers, replicas, 100);
            assert!(settle(&mut coordinator) <= 2);
            assert_even(coordinator.state());
            let share = SLOTS * replicas as usize / (servers as usize + 1);
            join(&mut coordinator, 99, 99);
            assert!(settle(&mut coordinator).abs_diff(share) <= 2);
            assert_even(coordinator.state());
            coordinator.handle_drain(Drain { node_id: 1, ..Drain::default() }).unwrap();
            assert!(settle(&mut coordinator).abs_diff(share) <= 4);
            assert_eq!(
                (coordinator.state().servers.len() as u64, coordinator.state().member(1)),
                (servers, None)
            );
            assert_even(coordinator.state());
        }
    }

    #[test]
    fn copies_go_to_different_machines_once_there_are_several() {
        let mut coordinator = formed(3, 2, 1);
        join(&mut coordinator, 4, 1);
        for mut coordinator in [coordinator, formed(4, 2, 2), formed(6, 3, 3)] {
            settle(&mut coordinator);
            let state = coordinator.state();
            let machines = |slot: &Slot| {
                BTreeSet::from_iter(slot.holders().map(|it| &state.member(it).unwrap().machine))
                    .len()
            };
            assert!(state.slots().iter().all(|slot| machines(slot) == state.replicas as usize));
        }
    }

    #[test]
    fn servers_that_all_fall_silent_keep_their_slots_and_the_last_cannot_drain() {
        let mut coordinator = formed(2, 2, 2);
        let before = coordinator.state().map.clone();
        coordinator.handle_tick(2 * FAILURE_TIMEOUT);
        assert_eq!((&coordinator.state().map, coordinator.state().servers.len()), (&before, 2));
        let drain = Drain { node_id: 1, ..Drain::default() };
        assert!(
            formed(1, 1, 1).handle_drain(drain).unwrap_err().message.contains("no other server")
        );
    }
}
