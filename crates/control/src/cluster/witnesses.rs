//! Makes sure that a fixed coordinator goes on from the cluster's newest state.
//!
//! Its folder may be an old copy, or lost. But every server with a data folder stores a state before
//! it acts on it. So a coordinator that starts does nothing until its own server and one other have
//! vouched for its state. A server with a newer one offers that instead, and then all are heard.

use std::collections::BTreeSet;

use shardwell_model::Error;
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::state::Doubt;
use shardwell_wire::messages::{Member, State, Testimony};

use super::Coordinator;

const KEPT_STARTS: usize = 8;
/// Clients may know versions and tables that reached no server, whose numbers must not come again.
const SKIPPED_NUMBERS: u64 = 1 << 16;

#[derive(Default)]
pub(super) struct Witnesses {
    heard: BTreeSet<u64>,
    /// Another server than the coordinator's has vouched for the state.
    has_vouched: bool,
}

impl Coordinator {
    /// For a fixed coordinator that is started from its data folder. It must follow `succeed`.
    pub fn note_start(&mut self, micros: u64) {
        if self.state.is_in_doubt() {
            // No server has acted on the last start, so this one takes its place.
            self.state.start_micros.pop();
            self.state.start_micros.push(micros);
        } else {
            let stored_version = self.state.version - 1;
            add_start(&mut self.state, micros, stored_version);
            if self.state.map.is_some() {
                self.state.set_doubt(Doubt::Resumed);
            }
        }
        self.review_doubt();
    }

    /// An error means that the server cannot be part of this cluster.
    pub fn handle_testimony(&mut self, testimony: Testimony, micros: u64) -> Result<(), Error> {
        let Testimony { member, incarnations, term, vouches, offer } = testimony;
        let member = member.unwrap_or_default();
        if term != self.state.term {
            return Err(Error::moved("the coordinator has another state now"));
        }
        if let Some(offer) = offer {
            self.mend(offer, micros)?;
        }
        if !self.state.is_in_doubt() {
            return Ok(());
        }
        self.witnesses.heard.insert(member.node_id);
        if let Some(known) = self.state.member(member.node_id) {
            let is_old_copy = !incarnations.contains(&known.incarnation);
            self.witnesses.has_vouched |= vouches && !is_old_copy && !self.is_own(known);
        } else if !vouches {
            // An empty folder has taken the place of one that is awaited.
            let replaced = self.awaited().find(|(_, it)| it.address == member.address);
            replaced.map(|(at, _)| at).into_iter().for_each(|at| self.excuse(at));
        }
        self.review_doubt();
        Ok(())
    }

    fn mend(&mut self, mut offer: State, micros: u64) -> Result<(), Error> {
        let old = &self.state;
        let is_newer = old.is_in_doubt()
            && old.cluster_id == offer.cluster_id
            && old.start_versions.last().is_some_and(|&version| offer.version > version);
        if old.starts == 0 || old.map.is_some() && !is_newer {
            return Err(Error::invalid("the coordinator has gone on from another state"));
        }
        if offer.owners().is_none() || offer.version.max(offer.last_table_id) > u64::MAX / 2 {
            return Err(Error::invalid("the state that is offered is malformed"));
        }
        let offered_version = offer.version;
        add_start(&mut offer, micros, offered_version);
        offer.set_doubt(Doubt::Mended);
        offer.version = offer.version.max(old.version) + SKIPPED_NUMBERS;
        offer.last_table_id += SKIPPED_NUMBERS;
        offer.map.iter_mut().for_each(|map| map.version += SKIPPED_NUMBERS);
        let former = offer.coordinator.as_ref().and_then(|it| offer.position(it.node_id));
        *self = Self::succeed(offer, old.coordinator.clone().unwrap_or_default(), micros);
        if let Some(at) = former.filter(|&at| !self.is_own(&self.state.servers[at])) {
            self.excuse(at);
        }
        Ok(())
    }

    fn is_own(&self, server: &Member) -> bool {
        self.state.coordinator.as_ref().is_some_and(|own| own.node_id == server.node_id)
    }

    /// The servers that have yet to be heard, with their positions. One that drains may have left.
    fn awaited(&self) -> impl Iterator<Item = (usize, &Member)> {
        let is_one_enough = self.state.doubt() == Doubt::Resumed && self.witnesses.has_vouched;
        self.state.servers.iter().enumerate().filter(move |(_, it)| {
            it.is_durable()
                && !self.witnesses.heard.contains(&it.node_id)
                && (self.is_own(it) || it.draining == 0 && !is_one_enough)
        })
    }

    /// Takes a server's folder to be gone. If it comes back after all, it is let in as any other.
    fn excuse(&mut self, at: usize) {
        self.revise(|it| {
            it.state.servers[at].set_health(Health::Dead);
            it.state.servers[at].draining = it.state.version + 1;
        });
    }

    /// For a drain with `force`.
    pub(super) fn do_without(&mut self, node_id: u64) {
        let awaited = self.awaited().find(|(_, it)| it.node_id == node_id && !self.is_own(it));
        awaited.map(|(at, _)| at).into_iter().for_each(|at| self.excuse(at));
        self.review_doubt();
    }

    fn review_doubt(&mut self) {
        if self.state.is_in_doubt() && self.awaited().next().is_none() {
            self.state.set_doubt(Doubt::None);
            self.state.version += 1;
        }
    }

    /// While the state is in doubt, the error says which servers are waited for.
    pub fn check_certain(&self) -> Result<(), Error> {
        if !self.state.is_in_doubt() {
            return Ok(());
        }
        let others = self.awaited().filter(|(_, it)| !self.is_own(it));
        let names = Vec::from_iter(others.map(|(at, it)| format!("server {at} at {}", it.address)));
        if names.is_empty() {
            return Err(Error::moved("the coordinator is starting"));
        }
        let names = names.join(if self.state.doubt() == Doubt::Mended { " and " } else { " or " });
        Err(Error::moved(format!(
            "the coordinator cannot tell whether its data is current until it hears from {names}. \
             If a server is gone for good, run `shardwell drain --force` with its number"
        )))
    }
}

fn add_start(state: &mut State, micros: u64, version: u64) {
    state.starts += 1;
    for (list, last) in [(&mut state.start_micros, micros), (&mut state.start_versions, version)] {
        list.push(last);
        list.drain(..list.len().saturating_sub(KEPT_STARTS));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use shardwell_model::ErrorKind;
    use shardwell_wire::messages::{Drain, Join};

    use super::*;

    fn member(node_id: u64) -> Member {
        Member { node_id, address: format!("h:{node_id}"), incarnation: 1, ..Member::default() }
    }

    fn start(state: &State, node_id: u64, micros: u64) -> Coordinator {
        let mut coordinator = Coordinator::succeed(state.clone(), member(node_id), 0);
        coordinator.note_start(micros);
        coordinator
    }

    fn blank(cluster_id: u64, node_id: u64) -> Coordinator {
        start(&Coordinator::new(cluster_id, member(node_id), 3, 2).state, node_id, cluster_id)
    }

    /// A state of three servers of which the first coordinates, and two later versions of it.
    fn history() -> [State; 3] {
        let mut coordinator = blank(7, 1);
        for node_id in 1..=3 {
            let join = Join { member: Some(member(node_id)), ..Join::default() };
            coordinator.handle_join(join, Duration::ZERO).unwrap();
        }
        let state = coordinator.state;
        [0, 1, 2].map(|later| State { version: state.version + later, ..state.clone() })
    }

    /// Does as a server with that copy does. Returns whether the state is then certain.
    fn testify(coordinator: &mut Coordinator, node_id: u64, copy: &State) -> Result<bool, Error> {
        let vouches = coordinator.state.comes_from(copy);
        let testimony = Testimony {
            member: Some(member(node_id)),
            incarnations: vec![1],
            term: coordinator.state.term,
            vouches,
            offer: (!vouches).then(|| copy.clone()),
        };
        coordinator.handle_testimony(testimony, 100 + node_id)?;
        Ok(!coordinator.state.is_in_doubt())
    }

    #[test]
    fn its_own_server_and_one_other_vouch_for_a_state() {
        let [old, _, newest] = history();
        for order in [[1, 2], [3, 1]] {
            let mut coordinator = start(&newest, 1, 8);
            assert_eq!(order.map(|it| testify(&mut coordinator, it, &old).unwrap()), [false, true]);
        }
    }

    #[test]
    fn the_newest_copy_wins_in_any_order_however_often_an_old_one_is_started() {
        let copies = history();
        for order in [[1, 2, 3], [2, 3, 1], [3, 1, 2], [1, 3, 2]] {
            let mut coordinator = start(&copies[0], 1, 8);
            for micros in 9..30 {
                coordinator = start(&coordinator.state, 1, micros);
            }
            let mut ask = |it| testify(&mut coordinator, it, &copies[it as usize - 1]).unwrap();
            // The servers ask until the state is certain.
            assert!(order.iter().cycle().take(6).any(|&it| ask(it)));
            assert!(copies.iter().all(|copy| coordinator.state.comes_from(copy)));
        }
    }

    #[test]
    fn a_lost_folder_is_mended_from_all_the_others_or_those_that_are_not_given_up() {
        let [old, newer, _] = history();
        let mut coordinator = blank(9, 4);
        assert!(!testify(&mut coordinator, 2, &old).unwrap());
        let mut coordinator = start(&coordinator.state, 4, 10);
        assert!(!testify(&mut coordinator, 2, &old).unwrap());
        assert!(coordinator.check_certain().unwrap_err().message.contains("from server 2 at h:3."));
        let drain = Drain { node_id: 3, ..Drain::default() };
        assert_eq!(coordinator.handle_drain(drain).unwrap_err().kind, ErrorKind::Moved);
        coordinator.handle_drain(Drain { force: true, ..drain }).unwrap();
        assert_eq!((coordinator.state.cluster_id, coordinator.check_certain()), (7, Ok(())));
        let late = testify(&mut coordinator, 3, &newer);
        assert_eq!(late.unwrap_err().kind, ErrorKind::InvalidInput);
    }
}
