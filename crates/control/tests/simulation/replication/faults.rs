//! Crashes, pauses, partitions, joins and drains: all but the end of a slot's last copy.

use shardwell_model::limits::FAILURE_TIMEOUT;
use shardwell_wire::messages::{Drain, State};

use super::{COORDINATOR, Deposed, Host, World};

const MOST_HOSTS: usize = 8;

impl World {
    pub(super) fn misbehave(&mut self) {
        let millis = self.network.millis;
        let hosts = self.hosts.len() as u64;
        let victim = 1 + self.network.below(hosts);
        let longest = if self.network.one_in(4) { 14_000 } else { 6_000 };
        let until = millis + self.network.below(longest);
        if self.is_durable {
            self.interrupt(victim, until);
        }
        match self.network.below(1200) {
            _ if self.host(victim).has_ended => {}
            0..3 if self.can_spare(victim) => {
                self.host(victim).has_ended = true;
                self.note("crashed");
            }
            3..5 => {
                self.host(victim).paused_until = until;
                self.host(victim).troubled_until = until.max(self.host(victim).troubled_until);
                self.note("paused");
            }
            5..9 => {
                // From the coordinator, from one other server, or from all of them. Clients still reach it.
                let one = self.network.below(hosts + 1);
                let others = if self.network.one_in(2) {
                    one..=one
                } else {
                    COORDINATOR..=MOST_HOSTS as u64
                };
                for other in others.filter(|&it| it != victim) {
                    self.cuts.insert((victim.min(other), victim.max(other)), until);
                }
                for node_id in [victim, one.max(1)] {
                    self.host(node_id).troubled_until =
                        until.max(self.host(node_id).troubled_until);
                }
                self.note("was cut off");
            }
            9..12 if self.hosts.len() < MOST_HOSTS => {
                self.hosts.push(Host::new(hosts + 1, self.flaw, self.is_durable));
                self.note("joined");
            }
            12..14
                if self
                    .stored
                    .servers
                    .iter()
                    .all(|it| !self.hosts[it.node_id as usize - 1].has_ended) =>
            {
                if let Some((coordinator, _)) = &mut self.coordinator {
                    let _ = coordinator.handle_drain(Drain { node_id: victim, ..Drain::default() });
                }
            }
            14 => (self.coordinator, self.vacant_until) = (None, until),
            15 => self.etcd_away_until = until,
            16..19 => self.firewall(victim, until),
            19..21 if self.host(victim).is_member && self.stored.member(victim).is_some() => {
                let Some((coordinator, _)) = self.coordinator.take() else { return };
                let state = self.stored.clone();
                self.deposed =
                    Some(Deposed { coordinator, since: millis, until, secondary: victim, state });
                self.firewall(victim, until);
                self.note("was deposed");
            }
            _ => {}
        }
    }

    /// Cuts a server off from the coordinator in a way that looks like its death.
    fn firewall(&mut self, victim: u64, until: u64) {
        self.cuts.insert((COORDINATOR, victim), until);
        let host = self.host(victim);
        host.refusing_until = until;
        host.troubled_until = host.troubled_until.max(until);
    }

    pub(super) fn is_calm(&self, host: &Host) -> bool {
        host.troubled_until + (FAILURE_TIMEOUT.as_millis() as u64) < self.network.millis
    }

    /// Whether each of its slots has another copy that stays, and that nobody is about to give up.
    pub(super) fn can_spare(&self, victim: u64) -> bool {
        let is_sound = |node_id: u64| {
            let host = &self.hosts[node_id as usize - 1];
            node_id != victim && !host.has_ended && host.is_member && self.is_calm(host)
        };
        let spares = |state: &State| {
            state.slots().iter().all(|slot| {
                slot.holders().any(|it| {
                    it != slot.leaving && is_sound(it) && state.member(it).unwrap().draining == 0
                })
            })
        };
        self.stored.replicas > 1
            && spares(&self.stored)
            && self.coordinator.iter().all(|(it, _)| spares(it.state()))
    }
}
