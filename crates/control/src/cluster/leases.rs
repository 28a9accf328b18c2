//! Temporary tables live for as long as some client's lease names them.

use std::collections::{HashMap, HashSet};
use std::time::Duration;

use shardwell_model::Error;
use shardwell_model::limits::{LEASE_GRACE, LEASE_LIFETIME, MAX_TABLES};
use shardwell_wire::messages::{Lease, State};

use super::Coordinator;

#[derive(Default)]
pub(super) struct Leases {
    /// By client, each with the time at which it ends.
    held: HashMap<u64, (Lease, Duration)>,
    /// A table may have lost its last lease since the last sweep.
    pub(super) unswept: bool,
}

impl Leases {
    /// Leases are not stored, so a new coordinator holds every table until clients have renewed.
    pub(super) fn inherited(state: &State) -> Self {
        let temporary = state.tables.iter().filter(|table| table.temporary);
        let tables = temporary.map(|table| table.name.clone()).collect();
        let lease = Lease { client: 0, serial: 0, tables };
        Self { held: HashMap::from([(0, (lease, LEASE_GRACE))]), unswept: false }
    }
}

impl Coordinator {
    /// Replaces the client's lease, and drops the temporary tables that have none now.
    pub fn handle_lease(&mut self, lease: Lease, now: Duration) -> Result<(), Error> {
        if lease.client == 0 || lease.tables.len() > 2 * MAX_TABLES {
            return Err(Error::invalid(format!("a cluster has at most {MAX_TABLES} tables")));
        }
        let old = self.leases.held.get(&lease.client).map(|(old, _)| old);
        if old.is_some_and(|old| old.serial >= lease.serial) {
            return Ok(());
        }
        self.leases.unswept |= old.is_some_and(|old| old.tables != lease.tables);
        // An empty one stays only to keep out those that were held up.
        let lifetime = if lease.tables.is_empty() { LEASE_GRACE } else { LEASE_LIFETIME };
        self.leases.held.insert(lease.client, (lease, now + lifetime));
        self.sweep_leases(now);
        Ok(())
    }

    /// The connection on which this lease came has been closed by its peer, which may have died.
    pub fn handle_lease_disconnect(&mut self, client: u64, serial: u64, now: Duration) {
        if let Some((lease, end)) = self.leases.held.get_mut(&client)
            && lease.serial == serial
        {
            *end = (*end).min(now + LEASE_GRACE);
        }
    }

    pub(super) fn sweep_leases(&mut self, now: Duration) {
        // A save that is under way would fail if one of its tables went.
        if self.is_pinned {
            return;
        }
        let before = self.leases.held.len();
        self.leases.held.retain(|_, (_, end)| now < *end);
        if !std::mem::take(&mut self.leases.unswept) && self.leases.held.len() == before {
            return;
        }
        let leased: HashSet<_> =
            self.leases.held.values().flat_map(|(lease, _)| &lease.tables).collect();
        let temporary = self.state.tables.iter().filter(|table| table.temporary);
        let unleased = temporary.filter(|table| !leased.contains(&table.name));
        for id in Vec::from_iter(unleased.map(|table| table.id)) {
            self.handle_drop(id);
        }
    }
}

#[cfg(test)]
mod tests {
    use shardwell_wire::messages::{Member, Open};
    use shardwell_wire::table::settings::SparseSettings;

    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn lease(coordinator: &mut Coordinator, client: u64, serial: u64, tables: &[&str]) {
        let tables = tables.iter().map(|&name| name.into()).collect();
        coordinator.handle_lease(Lease { client, serial, tables }, Duration::ZERO).unwrap();
    }

    /// With the table "kept", and the temporary "t", which client 1 leases.
    fn start() -> Coordinator {
        let mut coordinator = Coordinator::new(1, Member::default(), 1, 1);
        lease(&mut coordinator, 1, 1, &["t"]);
        for (name, temporary) in [("kept", false), ("t", true)] {
            let settings = Some(SparseSettings::new(1));
            let open = Open { name: name.into(), settings, temporary, ..Open::default() };
            coordinator.handle_open(open, 0).unwrap();
        }
        coordinator
    }

    fn tables_at(coordinator: &mut Coordinator, now: Duration) -> usize {
        coordinator.handle_tick(now);
        coordinator.state().tables.len()
    }

    #[test]
    fn a_table_goes_with_its_last_lease_and_a_late_one_changes_nothing() {
        let mut coordinator = start();
        lease(&mut coordinator, 2, 5, &["t"]);
        lease(&mut coordinator, 2, 4, &[]);
        lease(&mut coordinator, 1, 2, &[]);
        assert_eq!(coordinator.state().tables.len(), 2);
        lease(&mut coordinator, 2, 6, &[]);
        assert_eq!(coordinator.state().tables.len(), 1);
    }

    #[test]
    fn a_dead_client_loses_its_tables_long_before_a_silent_one() {
        let mut silent = start();
        silent.handle_lease_disconnect(1, 0, Duration::ZERO);
        assert_eq!(tables_at(&mut silent, LEASE_LIFETIME - SECOND), 2);
        assert_eq!(tables_at(&mut silent, LEASE_LIFETIME), 1);

        let mut dead = start();
        dead.handle_lease_disconnect(1, 1, Duration::ZERO);
        assert_eq!(tables_at(&mut dead, LEASE_GRACE - SECOND), 2);
        assert_eq!(tables_at(&mut dead, LEASE_GRACE), 1);
    }

    #[test]
    fn a_new_coordinator_waits_for_renewals() {
        for (renewed, left) in [(&["t"][..], 2), (&[], 1)] {
            let mut next = Coordinator::succeed(start().state().clone(), Member::default(), 0);
            lease(&mut next, 1, 2, renewed);
            assert_eq!(tables_at(&mut next, LEASE_GRACE - SECOND), 2);
            assert_eq!(tables_at(&mut next, LEASE_GRACE), left);
        }
    }
}
