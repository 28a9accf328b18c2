//! Who is in the cluster, and which slots each holds.

use shardwell_wire::SLOTS;
use shardwell_wire::messages::{Member, State};

use crate::net::Endpoint;
use crate::{Error, Result};

pub(crate) struct Topology {
    pub(crate) cluster_id: u64,
    pub(crate) coordinator: Endpoint,
    pub(crate) servers: Vec<Endpoint>,
    pub(crate) routes: Routes,
}

/// The slot map, arranged for sorting ids by server and then by slot.
pub(crate) struct Routes {
    pub(crate) map_version: u64,
    /// Each slot's server.
    pub(crate) owners: Vec<u32>,
    /// Each slot's place in that order.
    pub(crate) places: [u16; SLOTS],
    /// Server `i` holds the places from `bounds[i]` to `bounds[i + 1]`.
    pub(crate) bounds: Vec<usize>,
}

/// The coordinator and the servers of `state`. The node that answered at `via` keeps that
/// address, which may be a tunnel or a proxy that it knows nothing of.
pub(crate) fn endpoints(state: &State, via: &Endpoint) -> (Endpoint, Vec<Endpoint>) {
    let endpoint = |member: &Member, role: String| {
        let address =
            if Some(member.node_id) == via.node_id { &via.addresses[0] } else { &member.address };
        Endpoint::of_node(&role, address, member.node_id)
    };
    let coordinator = state.coordinator.clone().unwrap_or_default();
    let servers = state.servers.iter().enumerate();
    let servers = servers.map(|(index, member)| endpoint(member, format!("server {index}")));
    (endpoint(&coordinator, "the coordinator".into()), servers.collect())
}

impl Topology {
    /// `None` while the cluster waits for servers.
    pub(crate) fn new(state: &State, via: &Endpoint) -> Result<Option<Self>> {
        let Some(map) = &state.map else { return Ok(None) };
        let (coordinator, servers) = endpoints(state, via);
        let routes = Routes::new(map.version, &map.owners, servers.len())?;
        Ok(Some(Self { cluster_id: state.cluster_id, coordinator, servers, routes }))
    }
}

impl Routes {
    pub(crate) fn new(map_version: u64, owners: &[u32], servers: usize) -> Result<Self> {
        if owners.len() != SLOTS || owners.iter().any(|&owner| owner as usize >= servers) {
            return Err(Error::unexpected("a whole slot map"));
        }
        let mut slots: Vec<usize> = (0..SLOTS).collect();
        slots.sort_by_key(|&slot| owners[slot]);
        let mut places = [0; SLOTS];
        slots.iter().enumerate().for_each(|(place, &slot)| places[slot] = place as u16);
        let start = |server| slots.partition_point(|&slot| (owners[slot] as usize) < server);
        Ok(Self {
            map_version,
            owners: owners.into(),
            places,
            bounds: (0..=servers).map(start).collect(),
        })
    }
}
