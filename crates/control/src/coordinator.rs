//! Decides which servers and tables a cluster has. Each decision raises the state's version.

use std::collections::{BTreeMap, HashMap};

use shardwell_model::Error;
use shardwell_model::limits::{CLAIM_LIFETIME, MAX_TABLES};
use shardwell_wire::messages::{Member, Open, Schema, Shape, State, Table};
use shardwell_wire::table::dense::Blocks;
use shardwell_wire::table::settings::{self, SparseSettings};

use crate::leases::Leases;
use crate::membership::Report;

/// Its time is a duration since any start, which must stand still while its process does.
pub struct Coordinator {
    pub(crate) state: State,
    /// For each server, by node id.
    pub(crate) reports: BTreeMap<u64, Report>,
    /// Something has happened that the next tick may act on.
    pub(crate) unplanned: bool,
    pub(crate) held: bool,
    /// When the filler of each unfilled table was last heard from.
    claims: HashMap<u64, u64>,
    pub(crate) leases: Leases,
}

impl Coordinator {
    pub fn new(cluster_id: u64, coordinator: Member, expected_servers: u32, replicas: u32) -> Self {
        let coordinator = Some(coordinator);
        let state = State {
            cluster_id,
            version: 1,
            coordinator,
            expected_servers,
            replicas,
            ..State::default()
        };
        Self {
            state,
            reports: BTreeMap::new(),
            unplanned: true,
            held: false,
            claims: HashMap::new(),
            leases: Leases::default(),
        }
    }

    /// Goes on, at time zero, from the last state that another coordinator stored.
    pub fn succeed(mut state: State, coordinator: Member, micros: u64) -> Self {
        state.version += 1;
        (state.term, state.coordinator, state.staged) =
            (state.version, Some(coordinator), Vec::new());
        let reports = state.servers.iter().map(|it| (it.node_id, Report::default())).collect();
        let claims =
            state.tables.iter().filter(|it| it.filler != 0).map(|it| (it.id, micros)).collect();
        let leases = Leases::inherited(&state);
        Self { state, reports, unplanned: true, held: false, claims, leases }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Opens a table, creates it, or changes those of its settings that can change.
    pub fn handle_open(&mut self, open: Open, micros: u64) -> Result<Table, Error> {
        let Open {
            name,
            settings,
            shape,
            claim,
            filled,
            schema,
            graph_id,
            kept,
            replace,
            temporary,
        } = open;
        settings::check_name(&name).map_err(Error::invalid)?;
        if let Some(schema) = schema {
            return self.open_graph(name, &schema, graph_id, micros);
        }
        let find = |tables: &[Table]| tables.binary_search_by(|table| table.name.cmp(&name));
        if let Ok(at) = find(&self.state.tables)
            && let &Table { id, filler: filler @ 1.., .. } = &self.state.tables[at]
        {
            if filler == claim {
                self.claims.insert(id, micros);
            } else if micros.saturating_sub(self.claims[&id]) > CLAIM_LIFETIME.as_micros() as u64 {
                self.handle_drop(id);
            }
        }
        let old = find(&self.state.tables).ok().map(|at| &self.state.tables[at]);
        let Some(mut new) = settings else {
            return old.cloned().ok_or_else(|| Error::no_table(&name));
        };
        let replaced = old.filter(|it| replace && it.shape.is_none() && it.schema.is_none());
        if let (Some(old), None) = (old.and_then(|it| it.settings), replaced) {
            new = settings::keeping(&old, &new, &kept);
            // A dense table's blocks follow from its optimizer, so they stay if that does.
            if shape.is_some() && !kept.is_empty() {
                new.dim = old.dim;
            }
        }
        let named = |why| Error::invalid(format!("table {name:?}: {why}"));
        settings::check(&new).map_err(named)?;
        shape.as_ref().map(|it| Blocks::new(&name, &it.sizes, &new)).transpose().map_err(named)?;
        if let (Some(&Table { id, .. }), None) = (replaced, &shape) {
            self.handle_drop(id);
        }
        self.leases.unswept |= temporary;
        let tables = &mut self.state.tables;
        let at = match find(tables) {
            Ok(at) => {
                let (old, table) = (tables[at].settings.unwrap_or_default(), &mut tables[at]);
                check_change(table, &shape, &new)
                    .map_err(|why| Error::invalid(format!("table {name:?} exists {why}")))?;
                let ready = filled && table.filler == claim && claim != 0;
                if old == new && !ready {
                    return Ok(table.clone());
                }
                table.settings = Some(new);
                if ready {
                    table.filler = 0;
                    self.claims.remove(&table.id);
                }
                at
            }
            Err(_) if tables.len() == MAX_TABLES => {
                let why = format!("table {name:?} would be over the limit of {MAX_TABLES} tables");
                return Err(Error::invalid(why));
            }
            Err(_) if shape.is_some() && (claim == 0 || filled) => {
                return Err(Error::no_table(&name));
            }
            Err(at) => {
                self.state.last_table_id += 1;
                let (id, filler) =
                    (self.state.last_table_id, if shape.is_some() { claim } else { 0 });
                self.claims.extend((filler != 0).then_some((id, micros)));
                tables.insert(
                    at,
                    Table {
                        name,
                        id,
                        settings,
                        since_micros: micros,
                        shape,
                        filler,
                        temporary,
                        ..Table::default()
                    },
                );
                at
            }
        };
        self.state.version += 1;
        Ok(tables[at].clone())
    }

    /// Creates a graph, or adds types to it.
    fn open_graph(
        &mut self,
        name: String,
        more: &Schema,
        id: Option<u64>,
        micros: u64,
    ) -> Result<Table, Error> {
        let (tables, wrong) =
            (&mut self.state.tables, |why: &str| Error::invalid(format!("graph {name:?}{why}")));
        let position = tables.binary_search_by(|table| table.name.cmp(&name));
        let old = match position.map(|at| &tables[at]) {
            Ok(table) if id.is_some_and(|id| id != table.id) => {
                return Err(wrong(" was restored or made again after this write began"));
            }
            Ok(Table { schema: None, .. }) => return Err(wrong(" exists as a table")),
            Ok(Table { schema: Some(old), .. }) if more.in_edges && !old.in_edges => {
                return Err(wrong(" exists without in_edges"));
            }
            Ok(Table { schema: Some(old), .. }) => old.clone(),
            Err(_) if id.is_some() => return Err(Error::no_table(&name)),
            Err(_) if tables.len() == MAX_TABLES => {
                return Err(wrong(" would be over the limit of tables"));
            }
            Err(_) => Schema { in_edges: more.in_edges, ..Schema::default() },
        };
        let schema = Some(old.extended(more).map_err(|why| wrong(&format!(": {why}")))?);
        let at = position.unwrap_or_else(|at| {
            self.state.last_table_id += 1;
            tables.insert(
                at,
                Table {
                    name,
                    id: self.state.last_table_id,
                    since_micros: micros,
                    ..Table::default()
                },
            );
            at
        });
        self.state.version += u64::from(tables[at].schema != schema);
        tables[at].schema = schema;
        Ok(tables[at].clone())
    }

    /// Drops a table. Repeats are harmless.
    pub fn handle_drop(&mut self, table_id: u64) {
        if let Some(at) = self.state.tables.iter().position(|table| table.id == table_id) {
            self.state.tables.remove(at);
            self.claims.remove(&table_id);
            (self.state.version, self.unplanned) = (self.state.version + 1, true);
        }
    }

    pub fn handle_saved(&mut self, micros: u64) {
        (self.state.saved_micros, self.state.version) = (micros, self.state.version + 1);
    }

    /// Replaces the tables that a restore or a copy is filling. Each comes with what its clock showed.
    pub fn handle_stage(&mut self, tables: Vec<(Table, u64)>, micros: u64) {
        let stage = |(table, clock): (Table, u64)| {
            self.state.last_table_id += 1;
            let paused_micros = micros.wrapping_sub(clock) as i64;
            Table {
                id: self.state.last_table_id,
                since_micros: micros,
                paused_micros,
                filler: 0,
                ..table
            }
        };
        let staged = tables.into_iter().map(stage).collect();
        self.state.staged = staged;
        self.state.version += 1;
    }

    /// Gives the staged tables their names, all at one version.
    pub fn handle_restored(&mut self, micros: u64) -> Result<(), Error> {
        let mut tables = self.state.tables.clone();
        for mut table in self.state.staged.iter().cloned() {
            table.paused_micros =
                table.paused_micros.wrapping_add(micros.wrapping_sub(table.since_micros) as i64);
            table.since_micros = micros;
            table.fences = false;
            match tables.binary_search_by(|it| it.name.cmp(&table.name)) {
                Ok(at) => tables[at] = table,
                Err(at) => tables.insert(at, table),
            }
        }
        if tables.len() > MAX_TABLES {
            return Err(Error::invalid(format!("the cluster would have over {MAX_TABLES} tables")));
        }
        (self.state.tables, self.state.staged) = (tables, Vec::new());
        self.leases.unswept = true;
        self.state.version += 1;
        Ok(())
    }
}

fn check_change(table: &Table, shape: &Option<Shape>, new: &SparseSettings) -> Result<(), String> {
    let old = table.settings.unwrap_or_default();
    match (&table.shape, shape) {
        _ if table.schema.is_some() => return Err("as a graph".into()),
        (None, Some(_)) => return Err("as a sparse table".into()),
        (Some(_), None) => return Err("as a dense table".into()),
        (Some(old), Some(new)) if old != new => {
            return Err(format!("with shape {:?}, not {:?}", old.sizes, new.sizes));
        }
        _ => {}
    }
    // The size of a dense table's blocks follows from its optimizer, which is what to name.
    let renamed =
        settings::kind_of(old.optimizer.as_ref()) != settings::kind_of(new.optimizer.as_ref());
    let mut new = *new;
    new.dim = if shape.is_some() && renamed { old.dim } else { new.dim };
    settings::check_change(&old, &new).map_err(|why| format!("with {why}"))
}

#[cfg(test)]
mod tests {
    use shardwell_wire::table::settings::{Adam, Sgd};

    use super::*;

    fn member(node_id: u64, address: &str) -> Member {
        Member { node_id, address: address.into(), ..Member::default() }
    }

    fn open(coordinator: &mut Coordinator, settings: SparseSettings) -> Result<Table, Error> {
        coordinator
            .handle_open(Open { name: "t".into(), settings: Some(settings), ..Open::default() }, 0)
    }

    #[test]
    fn a_table_keeps_its_id_until_it_is_dropped() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        let sgd = |lr| SparseSettings::new(4).with_optimizer(Sgd { lr, ..Sgd::default() });
        let first = open(&mut coordinator, sgd(1.0)).unwrap();
        let changed = open(&mut coordinator, sgd(2.0)).unwrap();
        assert_eq!((changed.id, changed.settings), (first.id, Some(sgd(2.0))));
        let version = coordinator.state().version;
        open(&mut coordinator, sgd(2.0)).unwrap();
        let error = open(&mut coordinator, sgd(1.0).with_optimizer(Adam::default())).unwrap_err();
        assert_eq!(error.message, "table \"t\" exists with optimizer SGD, not Adam");
        assert_eq!(coordinator.state().version, version);

        coordinator.handle_drop(first.id);
        let second = open(&mut coordinator, SparseSettings::new(8)).unwrap();
        coordinator.handle_drop(first.id);
        assert_eq!(coordinator.state().tables, [second]);
    }

    #[test]
    fn a_dense_table_is_its_first_makers_unless_that_falls_silent() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        let mut open = |claim, filled, seconds: u64| {
            let (settings, shape) = (Some(SparseSettings::new(4)), Some(Shape { sizes: vec![4] }));
            let open = Open { name: "w".into(), settings, shape, claim, filled, ..Open::default() };
            coordinator.handle_open(open, seconds * 1_000_000).map(|it| (it.id, it.filler)).unwrap()
        };
        assert_eq!([open(7, false, 0), open(7, false, 15), open(8, false, 30)], [(1, 7); 3]);
        assert_eq!([open(8, false, 40), open(7, true, 41)], [(2, 8); 2]);
        assert_eq!([open(8, true, 42), open(9, false, 99)], [(2, 0); 2]);
    }

    #[test]
    fn a_restored_table_is_a_new_one_whose_clock_stood_still() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        let old = open(&mut coordinator, SparseSettings::new(4)).unwrap();
        coordinator.handle_stage(
            vec![(Table { settings: Some(SparseSettings::new(8)), ..old.clone() }, 30)],
            100,
        );
        assert_eq!(coordinator.state().tables, std::slice::from_ref(&old));
        coordinator.handle_restored(150).unwrap();
        let [new] = &coordinator.state().tables[..] else { panic!() };
        assert!(new.id != old.id && coordinator.state().staged.is_empty());
        assert_eq!((new.since_micros, new.paused_micros), (150, 120));
    }
}
