//! Who is in the cluster, and which slots each holds, at one version of its state.

use std::sync::Arc;

use shardwell_model::limits::{BLOCK_BYTES, CACHED_BLOCK_BYTES};
use shardwell_model::{SLOTS, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::{Member, Secondary, Slot, State};
use shardwell_wire::transport::local::this_machine;

use crate::error::Role;
use crate::transport::Endpoint;
use crate::{Error, Result};

pub(crate) struct Topology {
    /// Without its tables.
    pub(crate) state: State,
    pub(crate) coordinator: Endpoint,
    pub(crate) servers: Vec<Endpoint>,
    /// The same pointer for as long as no slot changes its primary.
    pub(crate) routes: Arc<Routes>,
    /// The node that the user's address led to.
    pub(crate) via: Endpoint,
}

/// The slot map, arranged for sorting ids by server and then by slot.
#[derive(Debug, PartialEq)]
pub(crate) struct Routes {
    /// Each slot's server.
    pub(crate) owners: Vec<u32>,
    /// Each server's slots.
    pub(crate) slots: Vec<SlotSet>,
    /// Each slot's place when slots are sorted by server.
    pub(crate) places: [u16; SLOTS],
    /// Server `i` holds the places from `bounds[i]` to `bounds[i + 1]`.
    pub(crate) bounds: Vec<usize>,
    /// The size of a request for rows.
    pub(crate) chunk_bytes: usize,
}

/// The coordinator and the servers of `state`. The node that answered at `via` keeps that
/// address, which may be a tunnel or a proxy that it knows nothing of.
pub(crate) fn endpoints(state: &State, via: &Endpoint) -> (Endpoint, Vec<Endpoint>) {
    let endpoint = |member: &Member, title: &str, role| {
        let address =
            if Some(member.node_id) == via.node_id { &via.addresses[0] } else { &member.address };
        let is_follower = state.is_of_follower();
        Endpoint {
            role: Some(role),
            is_follower,
            ..Endpoint::of_node(title, address, member.node_id)
        }
    };
    let coordinator = state.coordinator.clone().unwrap_or_default();
    let servers = state.servers.iter().enumerate().map(|(index, server)| {
        endpoint(server, &format!("server {index}"), Role::Server { node_id: server.node_id })
    });
    (endpoint(&coordinator, "the coordinator", Role::Coordinator), servers.collect())
}

impl Topology {
    pub(crate) fn new(state: &State, via: &Endpoint, old: Option<&Self>) -> Result<Self> {
        let (coordinator, servers) = endpoints(state, via);
        let owners = state.owners().ok_or_else(|| Error::unexpected("a whole slot map"))?;
        let mut routes = Routes::new(owners, servers.len());
        let machine = this_machine();
        let is_any_local = state.servers.iter().any(|server| server.machine == machine);
        if is_any_local || state.servers.iter().all(Member::has_few_cores) {
            routes.chunk_bytes = CACHED_BLOCK_BYTES;
        }
        let same = old.map(|old| old.routes.clone()).filter(|old| **old == routes);
        let state =
            State { tables: Vec::new(), staged: Vec::new(), tokens: Vec::new(), ..state.clone() };
        Ok(Self {
            state,
            coordinator,
            servers,
            routes: same.unwrap_or_else(|| routes.into()),
            via: via.clone(),
        })
    }

    pub(crate) fn has_succession(&self) -> bool {
        self.state.has_succession()
    }

    /// The servers that lead any of `slots`, each with the ones that it leads.
    pub(crate) fn split(&self, slots: SlotSet) -> impl Iterator<Item = (usize, SlotSet)> {
        let parts = self.routes.slots.iter().map(move |led| led.intersection(&slots));
        parts.enumerate().filter(|(_, slots)| !slots.is_empty())
    }

    /// Whether some or all of a node's role has passed to another node in `newer`.
    pub(super) fn has_passed(&self, role: Role, newer: &Self) -> bool {
        let Role::Server { node_id } = role else { return newer.state.term != self.state.term };
        let led_before = self.led_by(node_id).unwrap_or_default();
        newer.led_by(node_id).is_none_or(|led| !led_before.is_subset(&led))
    }

    /// Whether a node that is away can be started again from its data folder.
    pub(super) fn may_return(&self, role: Role) -> bool {
        let member = match role {
            Role::Coordinator => self.state.coordinator.as_ref(),
            Role::Server { node_id } => self.state.member(node_id),
        };
        member.is_some_and(Member::is_durable)
    }

    /// Whether other nodes could take over all of a node's role.
    pub(super) fn has_successor(&self, role: Role) -> bool {
        let Role::Server { node_id } = role else { return self.has_succession() };
        let is_alive = |backup: &Secondary| {
            self.state.member(backup.node_id).is_some_and(|member| member.health() != Health::Dead)
        };
        let is_covered = |slot: &Slot| slot.primary != node_id || slot.backups.iter().any(is_alive);
        let keeps_coordinator = self.has_succession() || self.coordinator.node_id != Some(node_id);
        keeps_coordinator && self.state.slots().iter().all(is_covered)
    }

    fn led_by(&self, node_id: u64) -> Option<SlotSet> {
        self.state.position(node_id).map(|server| self.routes.slots[server])
    }
}

impl Routes {
    pub(crate) fn new(owners: Vec<u32>, servers: usize) -> Self {
        let mut sorted: Vec<usize> = (0..SLOTS).collect();
        sorted.sort_by_key(|&slot| owners[slot]);
        let mut places = [0; SLOTS];
        let mut slots = vec![SlotSet::default(); servers];
        for (place, &slot) in sorted.iter().enumerate() {
            places[slot] = place as u16;
            slots[owners[slot] as usize].insert(slot);
        }
        let start = |server| sorted.partition_point(|&slot| (owners[slot] as usize) < server);
        let bounds = (0..=servers).map(start).collect();
        Self { owners, slots, places, bounds, chunk_bytes: BLOCK_BYTES }
    }
}
