//! Decides which servers and tables a cluster has. Each decision raises the state's version.

use std::time::{Duration, Instant};

use shardwell_wire::limits::{HEARTBEAT, MAX_TABLES};
use shardwell_wire::messages::{Member, Open, Refusal, State, Table, Watch};
use shardwell_wire::settings::{self, SparseSettings};

use crate::placement::first_map;

/// A server that has been silent this long is not waited for.
const SILENCE: Duration = HEARTBEAT.saturating_mul(2);

/// What a server last told the coordinator.
#[derive(Clone, Copy)]
struct Report {
    version: u64,
    at: Instant,
}

pub struct Coordinator {
    state: State,
    /// Beside `state.servers`.
    reports: Vec<Report>,
    last_table_id: u64,
}

impl Coordinator {
    pub fn new(cluster_id: u64, coordinator: Member, expected_servers: u32) -> Self {
        let coordinator = Some(coordinator);
        let state =
            State { cluster_id, version: 1, coordinator, expected_servers, ..State::default() };
        Self { state, reports: Vec::new(), last_table_id: 0 }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Admits a server, and deals the slots once the last one has come. Repeats are harmless.
    pub fn handle_join(&mut self, member: Member, now: Instant) -> Result<(), Refusal> {
        let state = &mut self.state;
        if state.servers.iter().any(|server| server.node_id == member.node_id) {
            return Ok(());
        }
        let predecessor = state.servers.iter().position(|server| server.address == member.address);
        if state.map.is_some() {
            return Err(Refusal::invalid(match predecessor {
                Some(index) => format!(
                    "server {index} at {} held rows that a new process does not have; \
                     start the whole cluster again",
                    member.address
                ),
                None => format!("the cluster already has all its {} servers", state.servers.len()),
            }));
        }
        // Until there is a map nobody holds a row, so a restarted server can take its old place.
        if let Some(index) = predecessor {
            state.servers[index] = member;
        } else {
            state.servers.push(member);
            self.reports.push(Report { version: 0, at: now });
        }
        if state.servers.len() == state.expected_servers as usize {
            state.map = Some(first_map(state.servers.len()));
        }
        state.version += 1;
        Ok(())
    }

    /// Notes that a server is alive, and which version it has put into effect.
    pub fn handle_watch(&mut self, watch: Watch, now: Instant) -> Result<(), Refusal> {
        let index = self.state.servers.iter().position(|server| server.node_id == watch.node_id);
        let index = index.ok_or_else(|| Refusal::invalid("this server is not in the cluster"))?;
        self.reports[index] = Report { version: watch.version, at: now };
        Ok(())
    }

    /// Whether every server that is alive has put `version` into effect.
    pub fn is_settled(&self, version: u64, now: Instant) -> bool {
        self.reports.iter().all(|report| report.version >= version || now - report.at >= SILENCE)
    }

    /// Opens a table, creates it, or changes those of its settings that can change.
    pub fn handle_open(&mut self, open: Open, micros: u64) -> Result<Table, Refusal> {
        let Open { name, settings } = open;
        settings::check_name(&name).map_err(Refusal::invalid)?;
        let tables = &mut self.state.tables;
        let position = tables.binary_search_by(|table| table.name.cmp(&name));
        let Some(mut new) = settings else {
            return position.map(|at| tables[at].clone()).map_err(|_| Refusal::no_table(&name));
        };
        settings::check(&new).map_err(|why| Refusal::invalid(format!("table {name:?}: {why}")))?;
        // Counts that took a whole run to gather must not be lost to a script that only reads.
        new.track_scores |=
            position.is_ok_and(|at| tables[at].settings.is_some_and(|it| it.track_scores));
        let settings = Some(new);
        let at = match position {
            Ok(at) if tables[at].settings == settings => return Ok(tables[at].clone()),
            Ok(at) => {
                settings::check_change(&tables[at].settings.unwrap_or_default(), &new)
                    .map_err(|why| Refusal::invalid(format!("table {name:?} exists with {why}")))?;
                tables[at].settings = settings;
                at
            }
            Err(_) if tables.len() == MAX_TABLES => {
                let why = format!("table {name:?} would be over the limit of {MAX_TABLES} tables");
                return Err(Refusal::invalid(why));
            }
            Err(at) => {
                self.last_table_id += 1;
                let id = self.last_table_id;
                tables.insert(
                    at,
                    Table { name, id, settings, since_micros: micros, paused_micros: 0 },
                );
                at
            }
        };
        self.state.version += 1;
        Ok(tables[at].clone())
    }

    /// Drops a table. Repeats are harmless.
    pub fn handle_drop(&mut self, table_id: u64) {
        if let Some(at) = self.state.tables.iter().position(|table| table.id == table_id) {
            self.state.tables.remove(at);
            self.state.version += 1;
        }
    }

    /// Replaces the tables that a restore is filling. Each comes with what its clock showed.
    pub fn handle_stage(&mut self, tables: Vec<(String, SparseSettings, u64)>, micros: u64) {
        let stage = |(name, settings, clock): (String, SparseSettings, u64)| {
            self.last_table_id += 1;
            let paused_micros = micros.wrapping_sub(clock) as i64;
            Table {
                name,
                id: self.last_table_id,
                settings: Some(settings),
                since_micros: micros,
                paused_micros,
            }
        };
        self.state.staged = tables.into_iter().map(stage).collect();
        self.state.version += 1;
    }

    /// Gives the staged tables their names, all at one version.
    pub fn handle_restored(&mut self, micros: u64) -> Result<(), Refusal> {
        let mut tables = self.state.tables.clone();
        for mut table in self.state.staged.iter().cloned() {
            table.paused_micros =
                table.paused_micros.wrapping_add(micros.wrapping_sub(table.since_micros) as i64);
            table.since_micros = micros;
            match tables.binary_search_by(|it| it.name.cmp(&table.name)) {
                Ok(at) => tables[at] = table,
                Err(at) => tables.insert(at, table),
            }
        }
        if tables.len() > MAX_TABLES {
            return Err(Refusal::invalid(format!(
                "the cluster would have over {MAX_TABLES} tables"
            )));
        }
        (self.state.tables, self.state.staged) = (tables, Vec::new());
        self.state.version += 1;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use shardwell_wire::settings::{Adam, Sgd};

    use super::*;

    fn member(node_id: u64, address: &str) -> Member {
        Member { node_id, address: address.into(), pid: 0 }
    }

    fn open(coordinator: &mut Coordinator, settings: SparseSettings) -> Result<Table, Refusal> {
        coordinator.handle_open(Open { name: "t".into(), settings: Some(settings) }, 0)
    }

    #[test]
    fn the_map_is_dealt_once_and_an_empty_newcomer_gets_no_slots() {
        let (mut coordinator, now) = (Coordinator::new(1, member(9, "c"), 2), Instant::now());
        for (node_id, address) in [(1, "a"), (1, "a"), (2, "a")] {
            coordinator.handle_join(member(node_id, address), now).unwrap();
            assert_eq!((coordinator.state().servers.len(), &coordinator.state().map), (1, &None));
        }
        coordinator.handle_join(member(3, "b"), now).unwrap();
        let formed = coordinator.state().clone();
        assert_eq!(formed.map.as_ref().unwrap().owners[..3], [0, 1, 0]);
        let mut refusal = |address| coordinator.handle_join(member(4, address), now).unwrap_err();
        assert!(refusal("b").message.contains("server 1 at b held rows"));
        assert!(refusal("d").message.contains("all its 2 servers"));
        assert_eq!(coordinator.state(), &formed);
    }

    #[test]
    fn a_change_settles_when_the_living_have_it() {
        let (mut coordinator, now) = (Coordinator::new(1, member(9, "c"), 2), Instant::now());
        coordinator.handle_join(member(1, "a"), now).unwrap();
        coordinator.handle_join(member(2, "b"), now).unwrap();
        let version = coordinator.state().version;
        coordinator.handle_watch(Watch { node_id: 1, version }, now).unwrap();
        assert!(!coordinator.is_settled(version, now));
        assert!(coordinator.is_settled(version, now + SILENCE));
        coordinator.handle_watch(Watch { node_id: 2, version }, now).unwrap();
        assert!(coordinator.is_settled(version, now));
    }

    #[test]
    fn a_table_keeps_its_id_until_it_is_dropped() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1);
        let sgd = |lr| SparseSettings::new(4).with_optimizer(Sgd { lr, ..Sgd::default() });
        let first = open(&mut coordinator, sgd(1.0)).unwrap();
        let changed = open(&mut coordinator, sgd(2.0)).unwrap();
        assert_eq!((changed.id, changed.settings), (first.id, Some(sgd(2.0))));
        let version = coordinator.state().version;
        open(&mut coordinator, sgd(2.0)).unwrap();
        let refusal = open(&mut coordinator, sgd(1.0).with_optimizer(Adam::default())).unwrap_err();
        assert_eq!(refusal.message, "table \"t\" exists with optimizer SGD, not Adam");
        assert_eq!(coordinator.state().version, version);

        coordinator.handle_drop(first.id);
        let second = open(&mut coordinator, SparseSettings::new(8)).unwrap();
        coordinator.handle_drop(first.id);
        assert_eq!(coordinator.state().tables, [second]);
    }

    #[test]
    fn a_restored_table_is_a_new_one_whose_clock_stood_still() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1);
        let old = open(&mut coordinator, SparseSettings::new(4)).unwrap();
        coordinator.handle_stage(vec![("t".into(), SparseSettings::new(8), 30)], 100);
        assert_eq!(coordinator.state().tables, std::slice::from_ref(&old));
        coordinator.handle_restored(150).unwrap();
        let [new] = &coordinator.state().tables[..] else { panic!() };
        assert!(new.id != old.id && coordinator.state().staged.is_empty());
        assert_eq!((new.since_micros, new.paused_micros), (150, 120));
    }
}
