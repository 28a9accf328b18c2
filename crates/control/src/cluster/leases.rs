//! Temporary tables live for as long as some client's lease names them.

use std::collections::hash_map::Entry;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::time::Duration;

use shardwell_model::limits::{LEASE_GRACE, LEASE_LIFETIME, MAX_TABLES};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::messages::{Lease, State};

use super::Coordinator;

#[derive(Default)]
pub(super) struct Leases {
    /// By client.
    held: HashMap<u64, Held>,
    /// By name: how many leases name the table, unless none does.
    holders: HashMap<String, usize>,
    /// The tables that may have no lease, for the next sweep to look at.
    suspects: BTreeSet<String>,
}

#[derive(Default)]
struct Held {
    serial: u64,
    tables: HashSet<String>,
    end: Duration,
}

impl Leases {
    /// Leases are not stored, so a new coordinator holds every table until clients have renewed.
    pub(super) fn inherited(state: &State) -> Self {
        let temporary = state.tables.iter().filter(|table| table.temporary);
        let mut leases = Self::default();
        let mut held = Held { end: LEASE_GRACE, ..Held::default() };
        leases.hold(&mut held, temporary.map(|table| table.name.clone()));
        leases.held.insert(0, held);
        leases
    }

    pub(super) fn suspect(&mut self, name: &str) {
        self.suspects.insert(name.into());
    }

    fn hold(&mut self, held: &mut Held, names: impl IntoIterator<Item = String>) {
        for name in names {
            if held.tables.insert(name.clone()) {
                *self.holders.entry(name).or_default() += 1;
            }
        }
    }

    /// Notes that one lease no longer names the table.
    fn release(&mut self, name: String) {
        if let Entry::Occupied(mut holders) = self.holders.entry(name) {
            *holders.get_mut() -= 1;
            if *holders.get() == 0 {
                self.suspects.insert(holders.remove_entry().0);
            }
        }
    }
}

impl Coordinator {
    /// Changes or replaces the client's lease, and drops the temporary tables that have none now.
    pub fn handle_lease(&mut self, lease: Lease, now: Duration) -> Result<(), Error> {
        let leases = &mut self.leases;
        let old = leases.held.get(&lease.client);
        if old.map_or(0, |old| old.serial) < lease.since {
            return Err(Error::new(ErrorKind::NotFound, "the lease must be sent whole"));
        }
        let base = if lease.since > 0 { old.map(|old| &old.tables) } else { None };
        let is_new = |name: &&String| base.is_none_or(|base| !base.contains(*name));
        let most = base.map_or(0, HashSet::len) + lease.tables.iter().filter(is_new).count();
        if lease.client == 0 || most.saturating_sub(lease.released.len()) > 2 * MAX_TABLES {
            return Err(Error::invalid(format!("a cluster has at most {MAX_TABLES} tables")));
        }
        if old.is_some_and(|old| old.serial >= lease.serial) {
            return Ok(());
        }
        let mut held = leases.held.remove(&lease.client).unwrap_or_default();
        if lease.since == 0 {
            held.tables.drain().for_each(|name| leases.release(name));
        }
        for name in lease.released {
            if held.tables.remove(&name) {
                leases.release(name);
            }
        }
        leases.hold(&mut held, lease.tables);
        held.serial = lease.serial;
        // An empty one stays only to keep out those that were held up.
        held.end = now + if held.tables.is_empty() { LEASE_GRACE } else { LEASE_LIFETIME };
        leases.held.insert(lease.client, held);
        self.sweep_leases(now);
        Ok(())
    }

    /// The connection on which this lease came has been closed by its peer, which may have died.
    pub fn handle_lease_disconnect(&mut self, client: u64, serial: u64, now: Duration) {
        if let Some(held) = self.leases.held.get_mut(&client)
            && held.serial == serial
        {
            held.end = held.end.min(now + LEASE_GRACE);
        }
    }

    pub(super) fn sweep_leases(&mut self, now: Duration) {
        // A save that is under way would fail if one of its tables went.
        if self.is_pinned {
            return;
        }
        let ended: Vec<_> = self.leases.held.extract_if(|_, held| now >= held.end).collect();
        for name in ended.into_iter().flat_map(|(_, held)| held.tables) {
            self.leases.release(name);
        }
        for name in std::mem::take(&mut self.leases.suspects) {
            let is_temporary = self.state.table(&name).is_some_and(|table| table.temporary);
            if is_temporary && !self.leases.holders.contains_key(&name) {
                self.remove(&name);
            }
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
        let lease = Lease { client, serial, tables, ..Lease::default() };
        coordinator.handle_lease(lease, Duration::ZERO).unwrap();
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
    fn a_change_needs_the_lease_that_it_changes() {
        let mut coordinator = start();
        let mut change = |client, since, serial, released: &str| {
            let tables = vec!["other".into()];
            let lease = Lease { client, serial, tables, since, released: vec![released.into()] };
            let changed = coordinator.handle_lease(lease, Duration::ZERO);
            changed.map(|()| coordinator.state().tables.len()).map_err(|error| error.kind)
        };
        assert_eq!(change(2, 1, 2, "t"), Err(ErrorKind::NotFound));
        assert_eq!(change(1, 2, 3, "t"), Err(ErrorKind::NotFound));
        assert_eq!(change(1, 1, 4, "kept"), Ok(2));
        assert_eq!(change(1, 1, 3, "t"), Ok(2));
        assert_eq!(change(1, 1, 5, "t"), Ok(1));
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
