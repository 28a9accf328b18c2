//! Decides whether a server may begin to leave. Rows are given up only for a drain with `force`.

use std::collections::HashMap;
use std::time::Duration;

use shardwell_model::limits::MOVE_TIMEOUT;
use shardwell_model::{Error, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::{Drain, Member};

use super::Coordinator;

#[derive(Default)]
pub(super) struct Drains {
    /// By node id: the `draining` of each server that a signal is ending. Its drain is never called off.
    ending: HashMap<u64, u64>,
    /// By address: until when a silent server is expected back. One that holds nothing is soon out
    /// of the state, yet joins again and takes slots if it has only stalled.
    expected: HashMap<String, Duration>,
}

impl Drains {
    fn is_ending(&self, server: &Member) -> bool {
        self.ending.get(&server.node_id) == Some(&server.draining)
    }
}

impl Coordinator {
    /// Has a server hand over its slots and leave. An error of kind `Unavailable` may pass, and
    /// one of kind `InvalidInput` means that no server is left which could take the slots.
    pub fn handle_drain(&mut self, drain: Drain) -> Result<(), Error> {
        if self.state.is_in_doubt() && drain.force {
            self.do_without(drain.node_id);
            return self.check_certain().map_err(|error| Error::unavailable(error.message));
        }
        self.check_certain()?;
        let Some(at) = self.state.position(drain.node_id) else { return Ok(()) };
        let gives_up = drain.force && !self.state.servers[at].is_up();
        if self.state.map.is_some() {
            self.check_drain(at, drain, gives_up)?;
        }
        self.revise(|it| {
            let stays = |other: &Member| other.is_up() && other.draining == 0;
            let others = || it.state.servers.iter().filter(|other| other.node_id != drain.node_id);
            if it.state.map.is_some() && !others().any(stays) {
                it.call_off_drains(drain.node_id);
            }
            let server = &mut it.state.servers[at];
            if server.draining == 0 {
                server.draining = it.state.version + 1;
            }
            it.drains.expected.remove(&server.address);
            if drain.is_ending {
                it.drains.ending.insert(server.node_id, server.draining);
            }
            if gives_up {
                it.give_up(&it.lost_with(drain.node_id));
            }
        });
        match self.state.only_on(drain.node_id).len() {
            count @ 1.. if gives_up => Err(Error::unavailable(format!(
                "servers that are down have copies of {count} of its slots in their data folders; \
                 start them, or give them up too"
            ))),
            _ => Ok(()),
        }
    }

    /// The slots that have no copy left once a server is given up. One in a data folder counts
    /// until its own server is given up too.
    fn lost_with(&self, node_id: u64) -> SlotSet {
        let member = |it| self.state.member(it).expect("a holder is a member");
        let is_gone = |it: &Member| !it.is_up() && (it.draining > 0 || !it.is_durable());
        self.state.slots_where(|slot| {
            slot.holders().any(|it| it == node_id)
                && member(slot.primary).draining > 0
                && slot.holders().map(member).all(is_gone)
        })
    }

    fn check_drain(&self, at: usize, drain: Drain, gives_up: bool) -> Result<(), Error> {
        let server = &self.state.servers[at];
        // A server that has to go comes before those that were only asked to.
        let has_to_go = drain.is_ending || gives_up;
        let may_take = |other: &&Member| {
            other.node_id != server.node_id
                && other.health() != Health::Dead
                && (other.draining == 0 || has_to_go && !self.drains.is_ending(other))
        };
        let mut takers = self.state.servers.iter().filter(may_take).peekable();
        let is_any_expected = self.drains.expected.keys().any(|other| *other != server.address);
        if takers.peek().is_none() && !is_any_expected {
            let why = format!("no other server could take the slots of server {at}");
            return Err(Error::invalid(why));
        }
        if drain.is_ending {
            return Ok(());
        }
        let why = match self.state.describe_loss(server.node_id) {
            Some(loss) if !server.is_up() && !drain.force => {
                format!("server {at} at {} does not answer, and {loss}", server.address)
            }
            _ if takers.any(Member::is_up) => return Ok(()),
            _ => format!("the servers that could take the slots of server {at} do not answer"),
        };
        Err(Error::unavailable(why))
    }

    /// Must come before silent servers are dismissed.
    pub(super) fn expect_silent_servers(&mut self, now: Duration) {
        for server in &self.state.servers {
            if server.health() == Health::Silent && server.draining == 0 {
                self.drains.expected.insert(server.address.clone(), now + MOVE_TIMEOUT);
            } else {
                self.drains.expected.remove(&server.address);
            }
        }
    }

    /// Calls off the drains that nobody is left to complete, so that their servers can take slots again.
    pub(super) fn review_drains(&mut self, now: Duration) {
        let Self { state, drains, .. } = self;
        drains.expected.retain(|_, until| now < *until);
        drains.ending.retain(|&node_id, _| state.member(node_id).is_some());
        let may_take = |server: &Member| server.health() != Health::Dead && server.draining == 0;
        if state.map.is_some() && drains.expected.is_empty() && !state.servers.iter().any(may_take)
        {
            self.revise(|it| it.call_off_drains(0));
        }
    }

    fn call_off_drains(&mut self, except: u64) {
        for server in &mut self.state.servers {
            if server.node_id != except && server.is_up() && !self.drains.is_ending(server) {
                server.draining = 0;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwell_model::ErrorKind;
    use shardwell_model::limits::FAILURE_TIMEOUT;
    use shardwell_wire::messages::{Heartbeat, Join, Open};
    use shardwell_wire::table::settings::SparseSettings;

    use super::*;

    const LATE: Duration = FAILURE_TIMEOUT.saturating_mul(2);

    /// The slots are dealt to the first `holders` of two servers.
    fn start(holders: u32) -> Coordinator {
        let mut coordinator = Coordinator::new(1, Member::default(), holders, 1);
        for node_id in [1, 2] {
            let member = Member { node_id, address: format!("h:{node_id}"), ..Member::default() };
            let join = Join { member: Some(member), ..Join::default() };
            coordinator.handle_join(join, Duration::ZERO).unwrap();
        }
        let settings = Some(SparseSettings::new(1));
        coordinator.handle_open(Open { name: "t".into(), settings, ..Open::default() }, 0).unwrap();
        coordinator
    }

    fn hear_only_from_1(coordinator: &mut Coordinator, now: Duration) {
        coordinator
            .handle_heartbeat(&Heartbeat { node_id: 1, ..Heartbeat::default() }, now)
            .unwrap();
        coordinator.handle_tick(now);
    }

    fn asked(node_id: u64) -> Drain {
        Drain { node_id, ..Drain::default() }
    }

    fn signalled(node_id: u64) -> Drain {
        Drain { is_ending: true, ..asked(node_id) }
    }

    fn refusal(coordinator: &mut Coordinator, drain: Drain) -> ErrorKind {
        let before = coordinator.state.clone();
        let kind = coordinator.handle_drain(drain).unwrap_err().kind;
        assert_eq!(coordinator.state, before);
        kind
    }

    fn draining(coordinator: &Coordinator) -> Vec<bool> {
        coordinator.state.servers.iter().map(|server| server.draining > 0).collect()
    }

    #[test]
    fn only_force_gives_up_the_last_copy() {
        let mut coordinator = start(2);
        hear_only_from_1(&mut coordinator, LATE);
        assert_eq!(refusal(&mut coordinator, asked(2)), ErrorKind::Unavailable);
        assert_eq!(refusal(&mut coordinator, asked(1)), ErrorKind::Unavailable);
        coordinator.handle_drain(signalled(2)).unwrap();
        assert_eq!(coordinator.state.tables[0].lost, 0);
        coordinator.handle_drain(Drain { force: true, ..asked(2) }).unwrap();
        assert_eq!(coordinator.state.tables[0].lost, 512);
    }

    #[test]
    fn an_ending_server_waits_for_a_silent_taker_that_has_been_dismissed() {
        let mut coordinator = start(1);
        hear_only_from_1(&mut coordinator, LATE);
        assert_eq!(coordinator.state.servers.len(), 1);
        coordinator.handle_drain(signalled(1)).unwrap();
        hear_only_from_1(&mut coordinator, LATE + MOVE_TIMEOUT);
        assert_eq!(refusal(&mut coordinator, signalled(1)), ErrorKind::InvalidInput);
    }

    #[test]
    fn a_drain_is_called_off_when_its_last_taker_dies_or_has_to_go() {
        let mut coordinator = start(2);
        coordinator.handle_drain(asked(1)).unwrap();
        coordinator.handle_dead(2, LATE);
        hear_only_from_1(&mut coordinator, LATE);
        assert_eq!(draining(&coordinator), [false, false]);

        let mut coordinator = start(2);
        coordinator.handle_drain(asked(1)).unwrap();
        assert_eq!(refusal(&mut coordinator, asked(2)), ErrorKind::InvalidInput);
        coordinator.handle_drain(signalled(2)).unwrap();
        assert_eq!(draining(&coordinator), [false, true]);
        assert_eq!(refusal(&mut coordinator, signalled(1)), ErrorKind::InvalidInput);
    }
}
