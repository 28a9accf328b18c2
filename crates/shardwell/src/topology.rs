//! Who is in the cluster, and which slots each holds, at one version of its state.

use std::collections::BTreeMap;
use std::sync::Arc;

use shardwell_model::limits::{BLOCK_BYTES, CACHED_BLOCK_BYTES};
use shardwell_model::{SLOTS, SlotSet};
use shardwell_wire::messages::member::Health;
use shardwell_wire::messages::{Follower, Member, State};

use crate::error::Duty;
use crate::net::{Call, Conversation, Endpoint};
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
    pub(crate) shares: Vec<SlotSet>,
    /// Each slot's place in that order.
    pub(crate) places: [u16; SLOTS],
    /// Server `i` holds the places from `bounds[i]` to `bounds[i + 1]`.
    pub(crate) bounds: Vec<usize>,
    /// The size of a request for rows.
    pub(crate) block_bytes: usize,
}

/// The coordinator and the servers of `state`. The node that answered at `via` keeps that
/// address, which may be a tunnel or a proxy that it knows nothing of.
pub(crate) fn endpoints(state: &State, via: &Endpoint) -> (Endpoint, Vec<Endpoint>) {
    let endpoint = |member: &Member, role: String, duty| {
        let address =
            if Some(member.node_id) == via.node_id { &via.addresses[0] } else { &member.address };
        Endpoint { duty: Some(duty), ..Endpoint::of_node(&role, address, member.node_id) }
    };
    let coordinator = state.coordinator.clone().unwrap_or_default();
    let servers = state.servers.iter().enumerate();
    let servers = servers.map(|(index, it)| {
        endpoint(it, format!("server {index}"), Duty::Server { node_id: it.node_id })
    });
    (endpoint(&coordinator, "the coordinator".into(), Duty::Coordinator), servers.collect())
}

impl Topology {
    pub(crate) fn new(state: &State, via: &Endpoint, old: Option<&Self>) -> Result<Self> {
        let (coordinator, servers) = endpoints(state, via);
        let owners = state.owners().ok_or_else(|| Error::unexpected("a whole slot map"))?;
        let mut routes = Routes::new(owners, servers.len());
        if state.servers.iter().all(Member::has_few_cores) {
            routes.block_bytes = CACHED_BLOCK_BYTES;
        }
        let same = old.map(|old| old.routes.clone()).filter(|old| **old == routes);
        let state = State { tables: Vec::new(), staged: Vec::new(), ..state.clone() };
        Ok(Self {
            state,
            coordinator,
            servers,
            routes: same.unwrap_or_else(|| routes.into()),
            via: via.clone(),
        })
    }

    pub(crate) fn is_elected(&self) -> bool {
        self.state.term > 0
    }

    /// The servers that lead any of `slots`, each with those.
    pub(crate) fn split(&self, slots: SlotSet) -> impl Iterator<Item = (usize, SlotSet)> {
        let shares = self.routes.shares.iter().map(move |share| share.intersection(&slots));
        shares.enumerate().filter(|(_, slots)| !slots.is_empty())
    }

    /// Each server's calls, in the order given.
    pub(crate) fn conversations<'a>(
        &'a self,
        calls: impl IntoIterator<Item = (usize, Call<'a>)>,
    ) -> Vec<Conversation<'a>> {
        let mut lists = BTreeMap::<_, Vec<_>>::new();
        calls.into_iter().for_each(|(server, call)| lists.entry(server).or_default().push(call));
        lists
            .into_iter()
            .map(|(server, calls)| Conversation::new(&self.servers[server], calls))
            .collect()
    }

    /// Whether some of a node's duty is another's in `newer`.
    pub(crate) fn has_passed(&self, duty: Duty, newer: &Self) -> bool {
        let share = |it: &Self, node_id| it.state.position(node_id).map(|at| it.routes.shares[at]);
        match duty {
            Duty::Coordinator => newer.state.term != self.state.term,
            Duty::Server { node_id } => share(newer, node_id)
                .is_none_or(|new| !share(self, node_id).unwrap_or_default().is_subset(&new)),
        }
    }

    /// Whether another could take over all of a node's duty.
    pub(crate) fn has_successor(&self, duty: Duty) -> bool {
        let Duty::Server { node_id } = duty else { return self.is_elected() };
        let lives = |it: &Follower| {
            self.state.member(it.node_id).is_some_and(|it| it.health() != Health::Dead)
        };
        (self.is_elected() || self.coordinator.node_id != Some(node_id))
            && self
                .state
                .slots()
                .iter()
                .all(|slot| slot.primary != node_id || slot.backups.iter().any(lives))
    }
}

impl Routes {
    pub(crate) fn new(owners: Vec<u32>, servers: usize) -> Self {
        let mut slots: Vec<usize> = (0..SLOTS).collect();
        slots.sort_by_key(|&slot| owners[slot]);
        let (mut places, mut shares) = ([0; SLOTS], vec![SlotSet::default(); servers]);
        for (place, &slot) in slots.iter().enumerate() {
            places[slot] = place as u16;
            shares[owners[slot] as usize].insert(slot);
        }
        let start = |server| slots.partition_point(|&slot| (owners[slot] as usize) < server);
        Self {
            bounds: (0..=servers).map(start).collect(),
            owners,
            shares,
            places,
            block_bytes: BLOCK_BYTES,
        }
    }
}
