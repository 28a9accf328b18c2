//! The coordinator's decisions about servers, slots and tables. Each raises the state's version.

mod catalog;
mod drains;
mod leases;
mod membership;
mod placement;
mod quotas;
mod restarts;
mod tokens;
mod witnesses;

use std::collections::{BTreeMap, HashMap};

use prost::Message;
use shardwell_model::limits::MAX_CATALOG_BYTES;
use shardwell_wire::messages::{Member, State};

use self::drains::Drains;
use self::leases::Leases;
use self::membership::Report;
pub use self::quotas::quota_of_server;
use self::witnesses::Witnesses;

/// Its time is a duration since any start, which must stand still while its process does.
pub struct Coordinator {
    state: State,
    /// For each server, by node id.
    reports: BTreeMap<u64, Report>,
    /// Something has happened that the next tick may act on.
    needs_planning: bool,
    /// A save, a restore or a copy is under way, so no slot may begin to move.
    is_pinned: bool,
    /// By table id: when the client that fills a new dense table was last heard from.
    claims: HashMap<u64, u64>,
    leases: Leases,
    drains: Drains,
    witnesses: Witnesses,
    /// The most bytes that the tables' descriptions may take together.
    catalog_limit: usize,
    /// What they take now.
    catalog_bytes: usize,
    /// The last version for which the need for quotas has been looked into.
    quotas_version: u64,
    quotas_changed_at: u64,
}

impl Coordinator {
    pub fn new(cluster_id: u64, coordinator: Member, expected_servers: u32, replicas: u32) -> Self {
        let state = State {
            cluster_id,
            version: 1,
            coordinator: Some(coordinator),
            expected_servers,
            replicas,
            ..State::default()
        };
        Self::with_state(state, 0)
    }

    /// Goes on from the last state that another coordinator stored. Its time starts at zero, which
    /// must be after that one has ceased to be the leader.
    pub fn succeed(mut state: State, coordinator: Member, micros: u64) -> Self {
        state.version += 1;
        state.term = state.version;
        state.coordinator = Some(coordinator);
        state.staged.clear();
        Self::with_state(state, micros)
    }

    fn with_state(state: State, micros: u64) -> Self {
        let unfilled = state.tables.iter().filter(|table| table.filler != 0);
        Self {
            reports: state.servers.iter().map(|it| (it.node_id, Report::default())).collect(),
            needs_planning: true,
            is_pinned: false,
            claims: unfilled.map(|table| (table.id, micros)).collect(),
            leases: Leases::inherited(&state),
            drains: Drains::default(),
            witnesses: Witnesses::default(),
            catalog_limit: MAX_CATALOG_BYTES,
            catalog_bytes: state.tables.iter().map(Message::encoded_len).sum(),
            quotas_version: 0,
            quotas_changed_at: 0,
            state,
        }
    }

    /// A cluster that has not formed yet can be started again with another size.
    pub fn expecting(mut self, servers: u32) -> Self {
        if self.state.map.is_none() {
            self.state.expected_servers = servers;
        }
        self
    }

    pub fn state(&self) -> &State {
        &self.state
    }
}
