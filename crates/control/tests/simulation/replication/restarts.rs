//! Servers with data folders, which come back after kills, power cuts and harm to their disks.

use shardwell_model::SlotSet;
use shardwell_model::limits::JOIN_TIMEOUT;
use shardwell_wire::messages::{Join, Member};

use super::server::{Record, Server};
use super::{CLIENTS, Counters, Flaw, Host, SLOTS, TICK, World};

const SYNC_INTERVAL: u64 = 12 * TICK;

#[derive(Clone)]
pub(super) struct Folder {
    /// The last that the cluster has let in, and those that have asked since.
    incarnations: Vec<u64>,
    /// What a power cut leaves.
    synced: Record,
    /// What a start finds.
    log: Record,
    may_be_behind: bool,
    is_damaged: bool,
    is_old_copy: bool,
    /// Since the server was last let in.
    power_cuts: u32,
    /// What they have taken.
    lost: [Counters; SLOTS],
}

impl Folder {
    pub(super) fn new() -> Self {
        Self {
            incarnations: vec![1],
            synced: Record::default(),
            log: Record::default(),
            may_be_behind: false,
            is_damaged: false,
            is_old_copy: false,
            power_cuts: 0,
            lost: Default::default(),
        }
    }
}

impl Host {
    pub(super) fn incarnation(&self) -> u64 {
        if self.folder.is_some() { self.life } else { 0 }
    }

    pub(super) fn join(&self, node_id: u64, millis: u64) -> Join {
        let address = format!("h:{node_id}");
        let machine = (node_id % 3).to_string();
        let incarnation = self.incarnation();
        let member = Some(Member { node_id, address, machine, incarnation, ..Member::default() });
        let Some(folder) = &self.folder else { return Join { member, ..Join::default() } };
        Join {
            member,
            kept: self.server.kept().to_bytes(),
            may_be_behind: folder.may_be_behind,
            is_damaged: folder.is_damaged,
            is_patient: millis < self.started + JOIN_TIMEOUT.as_millis() as u64,
            incarnations: folder.incarnations.clone(),
            ..Join::default()
        }
    }

    /// A learner's copy is synced before it is acknowledged.
    pub(super) fn sync(&mut self, millis: u64) {
        if let Some(folder) = &mut self.folder
            && (millis.is_multiple_of(SYNC_INTERVAL) || self.server.is_learning())
        {
            folder.synced = self.server.log();
        }
    }
}

impl World {
    pub(super) fn interrupt(&mut self, victim: u64, until: u64) {
        let hosts = 1..=self.hosts.len() as u64;
        let until = if self.network.one_in(3) { self.network.millis } else { until };
        match self.network.below(1200) {
            // As in a loop of crashes.
            ..150 if !self.host(victim).is_member => self.end(victim, self.network.millis, false),
            0..5 => self.end(victim, until, false),
            5..9 => self.end(victim, until, true),
            9 | 10 => {
                let cuts_power = self.network.one_in(2);
                for node_id in hosts {
                    let until = self.network.millis + self.network.below(4_000);
                    let cuts_power = cuts_power && !self.network.one_in(3);
                    self.end(node_id, until, cuts_power);
                }
                self.coordinator = None;
                self.vacant_until = self.network.millis + self.network.below(4_000);
                self.note("all ended at once");
            }
            11..14 if self.host(victim).is_member && self.can_spare(victim) => {
                self.end(victim, until, false);
                let host = self.host(victim);
                let older = host.old_folder.take();
                let folder = host.folder.as_mut().expect("the world has folders");
                match older.filter(|it| !it.incarnations.contains(&host.life)) {
                    Some(older) => *folder = Folder { is_old_copy: true, ..older },
                    None => (folder.is_damaged, folder.log) = (true, Record::default()),
                }
                self.note("had its folder harmed");
            }
            _ => {}
        }
    }

    fn end(&mut self, node_id: u64, until: u64, cuts_power: bool) {
        let keeps_unwritten = self.network.one_in(2);
        let hides_cut = self.flaw == Some(Flaw::TrustsAReturn);
        let host = self.host(node_id);
        let Some(folder) = host.folder.as_mut().filter(|_| !host.has_ended) else { return };
        let unwritten = host.server.unwritten.take().filter(|_| !keeps_unwritten);
        folder.log = unwritten.unwrap_or_else(|| host.server.log());
        if cuts_power {
            folder.log = folder.synced.clone();
            folder.may_be_behind = !hides_cut;
            folder.power_cuts += 1;
            let mut left = Server::new(node_id, None);
            left.replay(&folder.log);
            for (slot, client) in (0..SLOTS).flat_map(|it| (0..CLIENTS).map(move |by| (it, by))) {
                let had = host.server.rows[slot][client];
                folder.lost[slot][client] += had.saturating_sub(left.rows[slot][client]);
            }
        }
        host.old_folder.get_or_insert_with(|| folder.clone());
        (host.has_ended, host.is_member, host.leaving) = (true, false, false);
        (host.restart_at, host.asked) = (Some(until), None);
        host.troubled_until = host.troubled_until.max(until);
        self.note(if cuts_power { "lost power" } else { "was killed" });
    }

    pub(super) fn start_if_due(&mut self, node_id: u64) {
        let (millis, flaw) = (self.network.millis, self.flaw);
        let host = self.host(node_id);
        if host.restart_at.take_if(|due| *due <= millis).is_none() {
            return;
        }
        let folder = host.folder.as_mut().expect("only a server with one comes back");
        host.life += 1;
        folder.incarnations.push(host.life);
        folder.synced = folder.log.clone();
        host.server = Server::new(node_id, flaw);
        host.server.replay(&folder.log);
        host.inbox.clear();
        (host.has_ended, host.paused_until, host.started) = (false, 0, millis);
    }

    /// Excuses what a power cut has taken from the slots that a server has just been let keep,
    /// unless a better copy was at hand. `before` are the holders that each slot had.
    pub(super) fn note_return(&mut self, node_id: u64, kept: SlotSet, before: &[Vec<u64>]) {
        let Some(Folder { lost, .. }) = self.host(node_id).folder else { return };
        let elected = self.coordinator.as_ref().map_or(0, |(_, since)| *since);
        let recently = self.network.millis.saturating_sub(1_000).max(elected + 1);
        for slot in kept.iter() {
            let is_better = |&other: &u64| {
                let host = &self.hosts[other as usize - 1];
                let is_at_hand = self.is_calm(host) && host.is_member
                    || host.asked.is_some_and(|asked| asked >= recently);
                let is_whole =
                    |it: &Folder| !it.is_damaged && !it.is_old_copy && it.power_cuts == 0;
                other != node_id && is_at_hand && host.folder.as_ref().is_some_and(is_whole)
            };
            if !before[slot].iter().any(is_better) {
                (0..CLIENTS).for_each(|it| self.excused[slot][it] += lost[slot][it]);
            }
        }
        self.note(if kept.is_empty() { "was let in without slots" } else { "kept its slots" });
    }
}

impl Folder {
    pub(super) fn note_admitted(&mut self) {
        self.incarnations.drain(..self.incarnations.len() - 1);
        (self.may_be_behind, self.is_damaged, self.is_old_copy) = Default::default();
        (self.power_cuts, self.lost) = Default::default();
    }
}
