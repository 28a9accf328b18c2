//! The cluster's tables and graphs: how they are opened, changed, replaced and dropped.

use prost::Message;
use shardwell_model::Error;
use shardwell_model::limits::{CLAIM_LIFETIME, MAX_TABLES};
use shardwell_wire::messages::{Open, Schema, Shape, Table, TableKind, Terms};
use shardwell_wire::table::dense::Blocks;
use shardwell_wire::table::settings::{self, SparseSettings};

use super::Coordinator;

impl Coordinator {
    /// Opens a table, creates it, or changes those of its settings that can change.
    pub fn handle_open(&mut self, open: Open, micros: u64) -> Result<Table, Error> {
        let name = &open.name;
        settings::check_name(name).map_err(Error::invalid)?;
        if let Some(schema) = &open.schema {
            return self.open_graph(name, schema, open.graph_id, micros);
        }
        self.renew_or_end_claim(name, open.claim, micros);
        let old = self.state.table(name);
        let Some(mut settings) = open.settings else {
            return old.cloned().ok_or_else(|| Error::no_table(name));
        };
        let may_replace = open.replace && open.shape.is_none();
        let old = old.filter(|old| !(may_replace && old.kind() == TableKind::Sparse));
        if let Some(old) = old.and_then(|old| old.settings) {
            settings = settings::keeping(&old, &settings, &open.kept);
            // A dense table's blocks follow from its optimizer, so they stay if that does.
            if open.shape.is_some() && !open.kept.is_empty() {
                settings.dim = old.dim;
            }
        }
        let invalid = |why| Error::invalid(format!("table {name:?}: {why}"));
        settings::check(&settings).map_err(invalid)?;
        if let Some(shape) = &open.shape {
            Blocks::new(name, &shape.sizes, &settings).map_err(invalid)?;
        }
        let table = match old {
            Some(old) => {
                check_change(old, &open.shape, &settings)
                    .map_err(|why| Error::invalid(format!("table {name:?} exists {why}")))?;
                let mut table = Table { settings: Some(settings), ..old.clone() };
                if open.filled && table.filler == open.claim {
                    table.filler = 0;
                }
                if old.settings.is_some_and(|old| old.max_rows != settings.max_rows) {
                    table.quotas.clear();
                }
                table
            }
            None if open.shape.is_some() && (open.claim == 0 || open.filled) => {
                return Err(Error::no_table(name));
            }
            None => Table {
                settings: Some(settings),
                filler: if open.shape.is_some() { open.claim } else { 0 },
                shape: open.shape,
                temporary: open.temporary,
                ..self.new_table(name, micros)
            },
        };
        let table = self.put(table)?;
        if table.filler == 0 {
            self.claims.remove(&table.id);
        } else {
            self.claims.entry(table.id).or_insert(micros);
        }
        Ok(table)
    }

    /// A dense table whose maker has fallen silent before filling it is dropped.
    fn renew_or_end_claim(&mut self, name: &str, claim: u64, micros: u64) {
        let Some(&Table { id, filler: filler @ 1.., .. }) = self.state.table(name) else { return };
        if filler == claim {
            self.claims.insert(id, micros);
        } else if micros.saturating_sub(self.claims[&id]) > CLAIM_LIFETIME.as_micros() as u64 {
            self.remove(name);
        }
    }

    /// Creates a graph, or adds types to it.
    fn open_graph(
        &mut self,
        name: &str,
        more: &Schema,
        id: Option<u64>,
        micros: u64,
    ) -> Result<Table, Error> {
        let invalid = |why: &str| Error::invalid(format!("graph {name:?}{why}"));
        let graph = match self.state.table(name) {
            Some(table) if id.is_some_and(|id| id != table.id) => {
                return Err(invalid(" was restored or made again after this write began"));
            }
            Some(table) => table.clone(),
            None if id.is_some() => return Err(Error::no_table(name)),
            None => {
                let schema = Schema { in_edges: more.in_edges, ..Schema::default() };
                Table { schema: Some(schema), ..self.new_table(name, micros) }
            }
        };
        let TableKind::Graph(schema) = graph.kind() else {
            return Err(invalid(" exists as a table"));
        };
        if more.in_edges && !schema.in_edges {
            return Err(invalid(" exists without in_edges; drop it, or use another name"));
        }
        let schema = schema.extended(more).map_err(|why| invalid(&format!(": {why}")))?;
        self.put(Table { schema: Some(schema), ..graph })
    }

    /// The graph as a write would leave it, if that changes its schema.
    pub fn graph_after(&self, id: u64, terms: &Terms) -> Result<Option<Table>, Error> {
        // A write to a graph that has been dropped is applied nowhere.
        let Some(graph) = self.state.tables.iter().find(|table| table.id == id) else {
            return Ok(None);
        };
        let Some(old) = &graph.schema else { return Ok(None) };
        let invalid = |why| Error::invalid(format!("graph {:?}: {why}", graph.name));
        let new = old.after(terms).map_err(invalid)?;
        Ok((new != *old).then(|| Table { schema: Some(new), ..Table::clone(graph) }))
    }

    /// It takes up its id only if it is `put`.
    fn new_table(&self, name: &str, micros: u64) -> Table {
        let id = self.state.last_table_id + 1;
        Table { name: name.into(), id, since_micros: micros, ..Table::default() }
    }

    /// Adds a table, or replaces the one of its name, if the catalog has room for that.
    pub fn put(&mut self, table: Table) -> Result<Table, Error> {
        if self.state.table(&table.name) != Some(&table) {
            self.check_room(std::slice::from_ref(&table))?;
            self.state.last_table_id = self.state.last_table_id.max(table.id);
            self.insert(table.clone());
            self.state.version += 1;
            self.needs_planning = true;
        }
        Ok(table)
    }

    pub(super) fn insert(&mut self, table: Table) {
        if table.temporary {
            self.leases.suspect(&table.name);
        }
        self.catalog_bytes += table.encoded_len();
        let replaced = self.state.put_table(table.into());
        self.catalog_bytes -= replaced.map_or(0, |old| old.encoded_len());
    }

    /// Changes each table that `is_concerned`. The others stay shared with earlier states.
    pub(super) fn change_tables(
        &mut self,
        is_concerned: impl Fn(&Table) -> bool,
        change: impl Fn(&mut Table),
    ) {
        for table in self.state.tables.iter_mut().filter(|table| is_concerned(table)) {
            self.catalog_bytes -= table.encoded_len();
            change(table.make_mut());
            self.catalog_bytes += table.encoded_len();
        }
    }

    /// Every node gets the whole state in one frame, so one that is too large would stop them all.
    pub(super) fn check_room(&self, new: &[Table]) -> Result<(), Error> {
        let Some(Table { name, .. }) = new.first() else { return Ok(()) };
        let replaced: Vec<_> = new.iter().filter_map(|it| self.state.table(&it.name)).collect();
        if self.state.tables.len() + new.len() - replaced.len() > MAX_TABLES {
            let why = format!("{name:?} would be over the limit of {MAX_TABLES} tables");
            return Err(Error::invalid(why));
        }
        let added: usize = new.iter().map(Table::encoded_len).sum();
        let freed: usize = replaced.into_iter().map(Table::encoded_len).sum();
        let before = self.catalog_bytes;
        let after = before + added - freed;
        if after > self.catalog_limit.max(before) {
            return Err(Error::invalid(format!(
                "with {name:?}, the names, settings and schemas of all tables and graphs would \
                 take {after} bytes, over the limit of {}; use shorter names, or drop some",
                self.catalog_limit
            )));
        }
        Ok(())
    }

    /// Drops a table. Repeats are harmless.
    pub fn handle_drop(&mut self, table_id: u64) {
        if let Some(table) = self.state.tables.iter().find(|table| table.id == table_id) {
            let table = table.clone();
            self.note_drop(&table);
            self.remove(&table.name);
        }
    }

    pub(super) fn remove(&mut self, name: &str) {
        if let Some(table) = self.state.remove_table(name) {
            self.catalog_bytes -= table.encoded_len();
            self.claims.remove(&table.id);
            self.state.version += 1;
            self.needs_planning = true;
        }
    }

    /// Lets `keep` delete the table's last checkpoint. A temporary table also goes when its client
    /// crashes, and then that checkpoint is needed.
    fn note_drop(&mut self, table: &Table) {
        let may_be_saved = table.origin.is_some()
            || table.since_micros <= self.state.saved_micros
            || self.is_pinned;
        if may_be_saved && !table.temporary {
            let origin = self.state.origin_of(table);
            let dropped = &mut self.state.dropped;
            dropped.retain(|&id| id != origin.id);
            dropped.push(origin.id);
            dropped.drain(..dropped.len().saturating_sub(MAX_TABLES));
        }
    }

    pub fn handle_saved(&mut self, micros: u64) {
        self.state.saved_micros = micros;
        self.state.version += 1;
    }

    /// Replaces the tables that a restore or a copy is filling. Each comes with what its clock showed.
    pub fn handle_stage(&mut self, tables: Vec<(Table, u64)>, micros: u64) -> Result<(), Error> {
        let stage = |((table, clock), id): ((Table, u64), u64)| {
            let paused_micros = micros.wrapping_sub(clock) as i64;
            Table { id, since_micros: micros, paused_micros, filler: 0, ..table }
        };
        let ids = self.state.last_table_id + 1..;
        let staged: Vec<_> = tables.into_iter().zip(ids).map(stage).collect();
        self.check_room(&staged)?;
        self.state.last_table_id += staged.len() as u64;
        self.state.staged = staged;
        self.state.version += 1;
        Ok(())
    }

    pub fn handle_unstage(&mut self) {
        self.state.staged.clear();
        self.state.version += 1;
    }

    /// Gives the staged tables their names, all at one version.
    pub fn handle_restored(&mut self, micros: u64) -> Result<(), Error> {
        self.check_room(&self.state.staged)?;
        for mut table in std::mem::take(&mut self.state.staged) {
            let filling_micros = micros.wrapping_sub(table.since_micros) as i64;
            table.paused_micros = table.paused_micros.wrapping_add(filling_micros);
            table.since_micros = micros;
            table.fences = false;
            self.state.dropped.retain(|&id| table.origin.is_none_or(|origin| origin.id != id));
            self.insert(table);
        }
        self.state.version += 1;
        Ok(())
    }
}

fn check_change(table: &Table, shape: &Option<Shape>, new: &SparseSettings) -> Result<(), String> {
    let old = table.settings.unwrap_or_default();
    match (table.kind(), shape) {
        (TableKind::Dense(old), Some(new)) if old != new => {
            return Err(format!("with shape {:?}, not {:?}", old.sizes, new.sizes));
        }
        (TableKind::Dense(_), Some(_)) | (TableKind::Sparse, None) => {}
        (kind, _) => return Err(format!("as {kind}")),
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
    use shardwell_wire::messages::Member;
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
        assert_eq!(coordinator.state().tables, [second.into()]);
    }

    #[test]
    fn a_dense_table_is_its_first_makers_unless_that_falls_silent() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        let mut open = |claim, filled, seconds: u64| {
            let settings = Some(SparseSettings::new(4));
            let shape = Some(Shape { sizes: vec![4] });
            let open = Open { name: "w".into(), settings, shape, claim, filled, ..Open::default() };
            coordinator.handle_open(open, seconds * 1_000_000).map(|it| (it.id, it.filler)).unwrap()
        };
        assert_eq!([open(7, false, 0), open(7, false, 15), open(8, false, 30)], [(1, 7); 3]);
        assert_eq!([open(8, false, 40), open(7, true, 41)], [(2, 8); 2]);
        assert_eq!([open(8, true, 42), open(9, false, 99)], [(2, 0); 2]);
    }

    #[test]
    fn a_full_catalog_refuses_to_grow_and_changes_nothing() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        coordinator.catalog_limit = 200;
        let first = open(&mut coordinator, SparseSettings::new(4)).unwrap();
        let before = coordinator.state().clone();
        let schema = Schema { node_types: vec!["n".repeat(200)], ..Schema::default() };
        let graph = Open { name: "g".into(), schema: Some(schema), ..Open::default() };
        assert!(coordinator.handle_open(graph, 0).unwrap_err().message.contains("limit of 200"));
        let long = Table { name: "t".repeat(200), ..first.clone() };
        assert!(coordinator.handle_stage(vec![(long, 0)], 0).is_err());
        assert_eq!(coordinator.state(), &before);
        coordinator.handle_stage(vec![(first, 0)], 0).unwrap();
        coordinator.handle_restored(0).unwrap();
        coordinator.change_tables(|_| true, |table| table.lost = 1000);
        assert_eq!(coordinator.catalog_bytes, coordinator.state.tables[0].encoded_len());
        coordinator.remove("t");
        assert_eq!(coordinator.catalog_bytes, 0);
    }

    #[test]
    fn a_restored_table_is_a_new_one_whose_clock_stood_still() {
        let mut coordinator = Coordinator::new(1, member(9, "c"), 1, 1);
        let old = open(&mut coordinator, SparseSettings::new(4)).unwrap();
        coordinator
            .handle_stage(
                vec![(Table { settings: Some(SparseSettings::new(8)), ..old.clone() }, 30)],
                100,
            )
            .unwrap();
        assert_eq!(coordinator.state().tables, [old.clone().into()]);
        coordinator.handle_restored(150).unwrap();
        let [new] = &coordinator.state().tables[..] else { panic!() };
        assert!(new.id != old.id && coordinator.state().staged.is_empty());
        assert_eq!((new.since_micros, new.paused_micros), (150, 120));
    }
}
