//! The types of `proto/messages.proto`, and a few shorthands for them.
#![allow(clippy::large_enum_variant, reason = "headers are short-lived")]

mod shared_table;
mod state_change;

use std::collections::HashMap;
use std::fmt;

use shardwell_model::{Error, ErrorKind, SLOTS, SlotSet};

pub use self::shared_table::SharedTable;

include!(concat!(env!("OUT_DIR"), "/messages.rs"));

impl Request {
    pub fn new(state_version: u64, call: request::Call) -> Self {
        Self { state_version, call: Some(call), window: None }
    }
}

impl From<reply::Answer> for Reply {
    fn from(answer: reply::Answer) -> Self {
        Self { answer: Some(answer), window_bytes: 0 }
    }
}

impl From<Error> for Refusal {
    fn from(Error { kind, message, ranks }: Error) -> Self {
        Self { kind: kind.into(), message, ranks }
    }
}

impl From<Refusal> for Error {
    fn from(Refusal { kind, message, ranks }: Refusal) -> Self {
        Self { kind: kind.into(), message, ranks }
    }
}

impl Refusal {
    pub fn kind(&self) -> ErrorKind {
        self.kind.into()
    }
}

/// What a name in the cluster's catalog stands for.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TableKind<'a> {
    Sparse,
    Dense(&'a Shape),
    Graph(&'a Schema),
}

impl Table {
    pub fn kind(&self) -> TableKind<'_> {
        match (&self.schema, &self.shape) {
            (Some(schema), _) => TableKind::Graph(schema),
            (None, Some(shape)) => TableKind::Dense(shape),
            (None, None) => TableKind::Sparse,
        }
    }

    pub fn is_graph(&self) -> bool {
        matches!(self.kind(), TableKind::Graph(_))
    }
}

/// With its article, as in "exists as a graph".
impl fmt::Display for TableKind<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Sparse => "a sparse table",
            Self::Dense(_) => "a dense table",
            Self::Graph(_) => "a graph",
        })
    }
}

impl Part {
    pub fn row_bytes(&self) -> usize {
        self.dim as usize * size_of::<f32>()
    }

    /// Sums a size over all of the parts' ids. It saturates, since the counts come from outside.
    pub fn total(parts: &[Self], per_id: impl Fn(&Self) -> usize) -> usize {
        let sizes = parts.iter().map(|part| per_id(part).saturating_mul(part.count as usize));
        sizes.fold(0, usize::saturating_add)
    }
}

impl Slot {
    /// In the order in which a change reaches them.
    pub fn secondaries(&self) -> impl Iterator<Item = &Secondary> + Clone {
        self.backups.iter().chain(&self.learner)
    }

    pub fn is_moving(&self) -> bool {
        self.learner.is_some() || self.leaving != 0 || self.transfer_since != 0
    }

    pub fn missing_copies(&self, replicas: u32, is_there: impl Fn(&u64) -> bool) -> usize {
        (replicas as usize).saturating_sub(self.holders().filter(is_there).count())
    }

    /// Those with a whole copy, the primary first.
    pub fn holders(&self) -> impl Iterator<Item = u64> + Clone {
        std::iter::once(self.primary).chain(self.backups.iter().map(|it| it.node_id))
    }
}

impl Member {
    pub fn has_few_cores(&self) -> bool {
        (1..=shardwell_model::limits::FEW_CORES).contains(&self.cores)
    }

    /// Whether it has a data folder, and so may come back with all that it held.
    pub fn is_durable(&self) -> bool {
        self.incarnation != 0
    }

    pub fn is_up(&self) -> bool {
        self.health() == member::Health::Up
    }
}

impl State {
    /// Empty until every expected server has joined.
    pub fn slots(&self) -> &[Slot] {
        self.map.as_ref().map_or(&[], |map| &map.slots)
    }

    pub fn table(&self, name: &str) -> Option<&Table> {
        self.find_table(name).ok().map(|at| &*self.tables[at])
    }

    /// Adds a table, and returns the one of its name that it replaces.
    pub fn put_table(&mut self, table: SharedTable) -> Option<SharedTable> {
        match self.find_table(&table.name) {
            Ok(at) => Some(std::mem::replace(&mut self.tables[at], table)),
            Err(at) => {
                self.tables.insert(at, table);
                None
            }
        }
    }

    pub fn remove_table(&mut self, name: &str) -> Option<SharedTable> {
        self.find_table(name).ok().map(|at| self.tables.remove(at))
    }

    fn find_table(&self, name: &str) -> Result<usize, usize> {
        self.tables.binary_search_by(|table| table.name.as_str().cmp(name))
    }

    /// The tables, and then the staged ones.
    pub fn all_tables(&self) -> impl Iterator<Item = &Table> + Clone {
        self.tables.iter().map(|table| &**table).chain(&self.staged)
    }

    pub fn origin_of(&self, table: &Table) -> Origin {
        let id = shardwell_model::mix(self.cluster_id ^ shardwell_model::mix(table.id));
        table.origin.unwrap_or(Origin { id, created_micros: table.since_micros })
    }

    /// Whether a coordinator that fails can have a successor: another server, or itself after a restart.
    pub fn has_succession(&self) -> bool {
        self.term > 0
    }

    /// The number and the time of the fixed coordinator's last start, or zeros.
    pub fn last_start(&self) -> [u64; 2] {
        [self.starts, self.start_micros.last().copied().unwrap_or(0)]
    }

    /// Whether this state comes from one with that last start, as far as it can tell.
    pub fn descends_from(&self, [number, micros]: [u64; 2]) -> bool {
        let known = |age| self.start_micros.iter().rev().nth(age as usize);
        self.starts.checked_sub(number).is_some_and(|age| known(age).is_none_or(|&it| it == micros))
    }

    /// Whether this state comes from `copy`, as far as it can tell.
    pub fn comes_from(&self, copy: &State) -> bool {
        let later_starts = self.starts.saturating_sub(copy.starts) as usize;
        let went_on_from =
            later_starts.checked_sub(1).and_then(|age| self.start_versions.iter().rev().nth(age));
        self.cluster_id == copy.cluster_id
            && self.descends_from(copy.last_start())
            && copy.version <= *went_on_from.unwrap_or(&self.version)
    }

    pub fn is_in_doubt(&self) -> bool {
        self.doubt() != state::Doubt::None
    }

    pub fn position(&self, node_id: u64) -> Option<usize> {
        self.servers.iter().position(|server| server.node_id == node_id)
    }

    pub fn member(&self, node_id: u64) -> Option<&Member> {
        self.servers.iter().find(|server| server.node_id == node_id)
    }

    /// For each slot, its primary's position among the servers, unless the map is not whole.
    pub fn owners(&self) -> Option<Vec<u32>> {
        let positions: HashMap<_, _> = self.servers.iter().map(|it| it.node_id).zip(0..).collect();
        let owners = self.slots().iter().map(|slot| positions.get(&slot.primary).copied());
        owners.collect::<Option<Vec<_>>>().filter(|owners| owners.len() == SLOTS)
    }

    /// For each server, the slots of which it is the primary.
    pub fn shares(&self) -> Vec<SlotSet> {
        let mut shares = vec![SlotSet::default(); self.servers.len()];
        let owners = self.owners().unwrap_or_default().into_iter().enumerate();
        owners.for_each(|(slot, owner)| shares[owner as usize].insert(slot));
        shares
    }

    pub fn map_version(&self) -> u64 {
        self.map.as_ref().map_or(0, |map| map.version)
    }

    pub fn slots_where(&self, test: impl Fn(&Slot) -> bool) -> SlotSet {
        let slots = self.slots().iter().take(SLOTS).enumerate();
        slots.filter(|(_, slot)| test(slot)).map(|(number, _)| number).collect()
    }

    /// A server's slots of which no other that is up has a copy.
    pub fn only_on(&self, node_id: u64) -> SlotSet {
        let is_up = |it: &Secondary| self.member(it.node_id).is_some_and(Member::is_up);
        self.slots_where(|slot| slot.primary == node_id && !slot.backups.iter().any(is_up))
    }

    /// What it means that this server cannot be reached, unless others can take its place.
    pub fn describe_loss(&self, node_id: u64) -> Option<String> {
        let index = self.position(node_id).filter(|_| self.follows.is_empty())?;
        let count = self.only_on(node_id).len();
        let advice = match self.servers[index].is_durable() {
            true => ", in its data folder, so start it again with that",
            false => "",
        };
        (count > 0).then(|| {
            format!(
                "it has the only copy of {count} of every table's {SLOTS} slots{advice}. If it is gone for \
                 good they are lost: run `shardwell drain --force {index}`, and restore a checkpoint \
                 with cluster.restore(url)"
            )
        })
    }
}

impl JobSettings {
    /// As Python spells it.
    pub fn describe_mode(&self) -> String {
        match self.mode() {
            JobMode::Sync => "sync".into(),
            JobMode::Async => "async".into(),
            JobMode::Bounded => format!("Bounded({})", self.k),
            JobMode::Geo => format!("Geo({})", self.k),
        }
    }
}

impl Verdict {
    pub fn of(kind: verdict::Kind) -> Self {
        Self { kind: kind.into(), ..Self::default() }
    }
}

impl write::Action {
    /// Whether it goes to every row, and names no ids.
    pub fn is_whole_table(self) -> bool {
        matches!(self, Self::Clear | Self::Shrink)
    }

    /// The largest value that it takes for a table of this dtype.
    pub fn largest(self, dtype: crate::table::settings::Dtype) -> f32 {
        if matches!(self, Self::Assign | Self::Add) {
            crate::table::settings::largest(dtype)
        } else {
            f32::MAX
        }
    }

    /// The numbers that go with each id of a table of this `dim`.
    pub fn values_per_id(self, dim: usize) -> usize {
        match self {
            Self::Push | Self::Assign | Self::Add => dim,
            Self::Remove | Self::Clear | Self::Shrink => 0,
        }
    }
}
