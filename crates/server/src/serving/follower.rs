//! A follower: what it serves, the state that it shows to clients, and how it is doing.
//!
//! Followers that split the rows need no coordinator. Each knows the others from its flags, so any
//! of them can be started again alone, or stand in for another that has the same flags.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex, RwLock};
use std::time::{Duration, Instant};

use shardwell_memory::Budget;
use shardwell_model::{Error, SLOTS, SlotSet, wall_micros};
use shardwell_store::serving::Layout;
use shardwell_wire::messages::{self, Following, Member, Slot, SlotMap, State, Token};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use super::catalog::{Catalog, Served, format_of};
use super::copy::TableCopy;
use crate::config::{FollowConfig, StartError};
use crate::coordinator::Leadership;
use crate::lifecycle::Lifecycle;
use crate::memory::Budgets;
use crate::observe::counters::Counters;
use crate::sync::{lock, read_lock, write_lock};

/// A problem that passes sooner, as that of a failover does, is not shown.
const PASSING: Duration = Duration::from_secs(1);

/// The followers that split the rows, and which of them this is.
pub(crate) struct Split {
    pub(crate) members: Vec<Member>,
    pub(crate) position: usize,
}

impl Split {
    /// `own` is this node, and `listen` the address that it was told to listen on.
    pub(crate) fn new(
        config: &FollowConfig,
        own: &Member,
        listen: &str,
    ) -> Result<Self, StartError> {
        let alone = [own.address.clone()];
        let addresses = if config.split.is_empty() { &alone[..] } else { &config.split };
        let find = |wanted: &str| addresses.iter().position(|address| address == wanted);
        let position = find(&own.address).or(find(listen)).ok_or_else(|| {
            StartError::Invalid(format!(
                "--split does not list this follower, which is at {}; say which it is with --advertise",
                own.address
            ))
        })?;
        // Followers whose flags differ get other ids, so that no answer mixes their rows.
        let mut flags = Vec::new();
        if addresses.len() > 1 {
            flags.extend([config.upstream.to_string(), addresses.len().to_string()]);
            flags.push(config.dtype.unwrap_or_default().name().into());
            flags.extend(BTreeSet::from_iter(config.tables.iter().cloned()));
        }
        let member = |(number, address): (usize, &String)| Member {
            node_id: xxh3_64_with_seed(flags.join("\n").as_bytes(), number as u64).max(1),
            address: address.clone(),
            // Clients then wait for it to be started again.
            incarnation: 1,
            ..if number == position { own.clone() } else { Member::default() }
        };
        Ok(Self { members: addresses.iter().enumerate().map(member).collect(), position })
    }

    pub(crate) fn own(&self) -> &Member {
        &self.members[self.position]
    }

    /// The position of the follower that has a slot.
    pub(super) fn owner(&self, slot: usize) -> usize {
        slot * self.members.len() / SLOTS
    }
}

/// What a problem is about. Each has one at a time.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Topic {
    Source,
    Tokens,
    Server(u64),
    Table(String),
    Memory(u64),
}

struct Problem {
    text: String,
    since: Instant,
    is_logged: bool,
}

#[derive(Default)]
struct Report {
    problems: BTreeMap<Topic, Problem>,
    /// When the source last showed that the catalog is its newest.
    confirmed: Option<Instant>,
    loaded: u64,
}

pub(crate) struct Follower {
    pub(super) config: FollowConfig,
    pub(super) split: Split,
    /// The slots whose rows it keeps.
    pub(super) share: SlotSet,
    pub(super) budgets: Budgets,
    pub(super) counters: Arc<Counters>,
    pub(super) lifecycle: Arc<Lifecycle>,
    leadership: Arc<Leadership>,
    /// Absent until it has everything.
    catalog: RwLock<Option<Arc<Catalog>>>,
    report: Mutex<Report>,
}

impl Follower {
    pub(crate) fn new(
        config: FollowConfig,
        split: Split,
        budgets: Budgets,
        counters: Arc<Counters>,
        lifecycle: Arc<Lifecycle>,
        leadership: Arc<Leadership>,
    ) -> Self {
        shardwell_memory::limit_idle_buffers(budgets.allowance.idle_buffers);
        let follows = config.upstream.to_string();
        leadership.shown.send_replace(Some(State {
            // Clients' handles then outlive this process.
            cluster_id: xxh3_64(follows.as_bytes()).max(1),
            coordinator: Some(split.own().clone()),
            expected_servers: split.members.len() as u32,
            servers: split.members.clone(),
            replicas: 1,
            follows,
            ..State::default()
        }));
        Self {
            share: (0..SLOTS).filter(|&slot| split.owner(slot) == split.position).collect(),
            config,
            split,
            budgets,
            counters,
            lifecycle,
            leadership,
            catalog: RwLock::default(),
            report: Mutex::default(),
        }
    }

    pub(super) fn catalog(&self) -> Option<Arc<Catalog>> {
        read_lock(&self.catalog).clone()
    }

    /// The error has a client try again.
    pub(super) fn ready_catalog(&self) -> Result<Arc<Catalog>, Error> {
        self.catalog().ok_or_else(|| {
            let problem = self.problems().into_iter().next();
            let why = problem.unwrap_or_else(|| "it is copying the tables".into());
            Error::moved(format!("the follower is not ready: {why}"))
        })
    }

    /// Whether it is to serve this table of its source.
    pub(super) fn wants(&self, table: &messages::Table) -> bool {
        let is_chosen = match &self.config.tables[..] {
            [] => !table.temporary,
            names => names.contains(&table.name),
        };
        is_chosen && !table.is_graph() && table.filler == 0
    }

    /// A table of the source, with the copy in `known` that has this id, or else with an empty one.
    pub(super) fn describe<'a>(
        &self,
        source: &messages::Table,
        cluster_id: u64,
        id: u64,
        known: impl IntoIterator<Item = &'a Arc<Served>>,
        predecessor: Option<&Arc<Served>>,
    ) -> Result<Arc<Served>, Error> {
        let known = known.into_iter().find(|known| known.copy.id == id);
        if let Some(known) = known.filter(|known| known.description.settings == source.settings) {
            return Ok(known.clone());
        }
        let new = |dim| {
            let layout = Layout::of_follower(dim, format_of(source, self.config.dtype));
            let stripes = (self.split.own().cores as usize).next_power_of_two().clamp(4, 16);
            let predecessor = predecessor.map(|old| &old.copy);
            let budget: &Budget = &self.budgets.tables;
            Arc::new(TableCopy::new(&source.name, id, layout, stripes, predecessor, budget))
        };
        let served = Served::new(source, cluster_id, |table| {
            known.map_or_else(|| new(table.dim()), |known| known.copy.clone())
        });
        served.map(Arc::new)
    }

    /// From now on requests read from this catalog.
    pub(super) fn serve(&self, catalog: Catalog) {
        let tables: Vec<_> = catalog.tables.values().map(|it| it.description.clone()).collect();
        // Returning the old tables' memory takes a while, so it is done without the lock.
        let old = write_lock(&self.catalog).replace(Arc::new(catalog));
        if old.is_none() {
            tracing::info!("ready, with {} tables", tables.len());
        }
        let slot = |slot| Slot {
            primary: self.split.members[self.split.owner(slot)].node_id,
            ..Slot::default()
        };
        self.show(|state| {
            state.map = Some(SlotMap { version: 1, slots: (0..SLOTS).map(slot).collect() });
            state.tables = tables;
        });
    }

    /// The state has a version from the first call on, which tells that the tokens are known.
    pub(super) fn admit(&self, tokens: &[Token]) {
        let is_known = |state: &State| state.version > 0 && state.tokens == tokens;
        if self.leadership.with_state(is_known) != Some(true) {
            self.show(|state| state.tokens = tokens.into());
        }
    }

    fn show(&self, change: impl FnOnce(&mut State)) {
        self.leadership.shown.send_modify(|state| {
            let state = state.as_mut().expect("it was set at the start");
            change(state);
            // Clients ignore a lower version, so a process that starts later must have higher ones.
            state.version = wall_micros().max(state.version + 1);
        });
    }

    pub(super) fn note_confirmed(&self, time: Instant) {
        lock(&self.report).confirmed = Some(time);
    }

    pub(super) fn note_loaded(&self, checkpoint: u64) {
        lock(&self.report).loaded = checkpoint;
    }

    pub(super) fn note_problem(&self, topic: Topic, text: String) {
        let mut report = lock(&self.report);
        let new = || Problem { text: String::new(), since: Instant::now(), is_logged: false };
        report.problems.entry(topic).or_insert_with(new).text = text;
    }

    pub(super) fn end_problems(&self, is_over: impl Fn(&Topic) -> bool) {
        lock(&self.report).problems.retain(|topic, problem| {
            if is_over(topic) && problem.is_logged {
                tracing::info!("no longer so: {}", problem.text);
            }
            !is_over(topic)
        });
    }

    pub(super) fn has_problem(&self, is_meant: impl Fn(&Topic) -> bool) -> bool {
        lock(&self.report).problems.keys().any(is_meant)
    }

    /// Those that have lasted. Each is logged once.
    pub(super) fn problems(&self) -> Vec<String> {
        let mut report = lock(&self.report);
        let lasting = report.problems.values_mut().filter(|it| it.since.elapsed() > PASSING);
        let show = |problem: &mut Problem| {
            if !std::mem::replace(&mut problem.is_logged, true) {
                tracing::warn!("{}", problem.text);
            }
            problem.text.clone()
        };
        lasting.map(show).collect()
    }

    /// A catalog has every change that is older than this.
    pub(super) fn lag(&self, catalog: &Catalog) -> Option<Duration> {
        let times = catalog.tables.values().filter_map(|it| it.copy.current_at(&self.share));
        times.min().or_else(|| lock(&self.report).confirmed).map(|time| time.elapsed())
    }

    pub(super) fn following(&self, catalog: Option<&Catalog>) -> Following {
        let loaded = lock(&self.report).loaded;
        Following {
            pid: std::process::id(),
            lag_micros: catalog.and_then(|it| self.lag(it)).map(|lag| lag.as_micros() as u64),
            problems: self.problems(),
            checkpoint: catalog.and_then(|it| it.checkpoint).map_or(0, |stamp| stamp.number),
            loaded,
        }
    }
}
