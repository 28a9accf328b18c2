//! Follows a cluster's state: which tables to copy, from which servers, and when to serve them.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use shardwell_model::limits::{FAILURE_TIMEOUT, HEARTBEAT_INTERVAL};
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::request::Call;
use shardwell_wire::messages::{Describe, Member, State, Table, Token};
use tokio::sync::watch;
use tokio::task::JoinHandle;
use tokio::time::{sleep, timeout};

use super::catalog::{Catalog, Served};
use super::follower::{Follower, Topic};
use super::link::{Link, Plan};
use crate::transport::peer::{Connector, Peer, PeerError};

/// Between looks at whether new copies are whole.
const COPYING_INTERVAL: Duration = Duration::from_millis(20);

/// A link that runs.
struct Linked {
    address: String,
    slots: SlotSet,
    task: JoinHandle<()>,
}

pub(super) struct Source {
    follower: Arc<Follower>,
    connector: Arc<Connector>,
    /// The addresses that the user gave.
    entrances: Vec<String>,
    /// The node that answered at one of them, which may be a tunnel or a proxy.
    via: Option<(u64, String)>,
    state: State,
    /// Those of earlier clusters at the source's address that it still admits.
    old_tokens: Vec<Token>,
    /// The node that is asked for the state, and its address.
    asked: Option<(Peer, String)>,
    /// Goes round the nodes while something is wrong.
    turn: usize,
    /// What it is to serve, once all of that has been copied.
    wanted: BTreeMap<String, Arc<Served>>,
    /// What it serves is not yet what is wanted.
    is_behind: bool,
    /// Some table is needed that cannot be copied now.
    lacks_table: bool,
    plan: watch::Sender<Plan>,
    /// By node id.
    links: HashMap<u64, Linked>,
}

impl Source {
    pub(super) fn new(
        follower: Arc<Follower>,
        connector: Arc<Connector>,
        entrances: Vec<String>,
    ) -> Self {
        Self {
            follower,
            connector,
            entrances,
            via: None,
            state: State::default(),
            old_tokens: Vec::new(),
            asked: None,
            turn: 0,
            wanted: BTreeMap::new(),
            is_behind: false,
            lacks_table: false,
            plan: watch::Sender::default(),
            links: HashMap::new(),
        }
    }

    pub(super) async fn run(mut self) {
        loop {
            let began = Instant::now();
            let address = self.choose_node();
            let was_admitted = self.asked.as_ref().is_some_and(|(_, at)| *at == address);
            match self.describe(&address).await {
                Ok(state) => {
                    self.follower.end_problems(|topic| *topic == Topic::Source);
                    self.follower.note_confirmed(began);
                    if let Some(state) = state
                        && let Err(error) = self.adopt(state).await
                    {
                        return self.follower.lifecycle.fail(error.message);
                    }
                }
                Err(PeerError::Refused(error)) if self.is_final(&error, was_admitted) => {
                    return self
                        .follower
                        .lifecycle
                        .fail(format!("cannot follow {address}: {error}"));
                }
                Err(error) => {
                    self.follower
                        .note_problem(Topic::Source, format!("cannot follow {address}: {error}"));
                }
            }
            if self.links.values().any(|link| link.task.is_finished()) {
                return self.follower.lifecycle.fail_after_panic();
            }
            self.serve_what_is_whole();
            self.follower.problems();
            let is_copying = self.is_behind && !self.has_trouble();
            sleep(if is_copying { COPYING_INTERVAL } else { HEARTBEAT_INTERVAL }).await;
        }
    }

    /// The source may start later, or lose its data, so few refusals are final. One on a connection
    /// that was admitted is a revocation, after which this follower must not admit that token either.
    fn is_final(&self, refusal: &Error, was_admitted: bool) -> bool {
        match refusal.kind {
            ErrorKind::Unauthorized => self.state.version == 0 || was_admitted,
            ErrorKind::InvalidInput => self.state.version == 0,
            _ => false,
        }
    }

    fn has_trouble(&self) -> bool {
        self.follower.has_problem(|topic| matches!(topic, Topic::Source | Topic::Server(_)))
    }

    fn address_of<'a>(&'a self, member: &'a Member) -> &'a str {
        match &self.via {
            Some((node_id, address)) if *node_id == member.node_id => address,
            _ => &member.address,
        }
    }

    /// The coordinator knows the newest state. But it may be down, or cut off without knowing.
    fn choose_node(&mut self) -> String {
        if let Some(coordinator) = self.state.coordinator.as_ref().filter(|_| !self.has_trouble()) {
            return self.address_of(coordinator).into();
        }
        // Every other turn goes to an entrance, since all the servers may have been replaced.
        self.turn += 1;
        let servers = &self.state.servers;
        if self.turn.is_multiple_of(2) && !servers.is_empty() {
            self.address_of(&servers[self.turn / 2 % servers.len()]).into()
        } else {
            self.entrances[self.turn / 2 % self.entrances.len()].clone()
        }
    }

    /// A newer state, if the node at `address` has one.
    async fn describe(&mut self, address: &str) -> Result<Option<State>, PeerError> {
        let kept = self.asked.take().filter(|(_, at)| at == address);
        let asking = async {
            // A new connection may lead to another cluster, whose versions are lower.
            let (mut peer, known) = match kept {
                Some((peer, _)) => (peer, self.state.version),
                None => (self.connector.dial(address).await?, 0),
            };
            let (answer, _) =
                peer.ask(Call::Describe(Describe { known, without_tables: false }), 0).await?;
            Ok::<_, PeerError>((peer, answer))
        };
        let (peer, answer) =
            timeout(FAILURE_TIMEOUT, asking).await.map_err(std::io::Error::from)??;
        let is_entrance = self.entrances.iter().any(|entrance| entrance == address);
        let state = match answer {
            Answer::State(state) if state.owners().is_none() => {
                return Err(Error::unavailable("it is not ready").into());
            }
            Answer::State(state) if state.cluster_id != self.state.cluster_id && !is_entrance => {
                return Err(Error::unavailable("another cluster's server is there now").into());
            }
            Answer::State(state) => Some(state),
            _ => None,
        };
        if is_entrance {
            self.via = Some((peer.node_id, address.into()));
        }
        self.asked = Some((peer, address.into()));
        Ok(state.filter(|state| {
            state.cluster_id != self.state.cluster_id || state.version > self.state.version
        }))
    }

    async fn adopt(&mut self, state: State) -> Result<(), Error> {
        let is_new_cluster = state.cluster_id != self.state.cluster_id;
        let old = std::mem::replace(&mut self.state, state);
        if is_new_cluster {
            self.old_tokens.extend(old.tokens);
        }
        self.choose_tables()?;
        self.admit_tokens();

        let shares =
            self.state.shares().into_iter().map(|led| led.intersection(&self.follower.share));
        let mut needed: HashMap<_, _> = (self.state.servers.iter().zip(shares))
            .filter(|(_, slots)| !slots.is_empty())
            .map(|(server, slots)| (server.node_id, (self.address_of(server).to_owned(), slots)))
            .collect();
        for (node_id, link) in std::mem::take(&mut self.links) {
            if !is_new_cluster && needed.get(&node_id) == Some(&(link.address.clone(), link.slots))
            {
                needed.remove(&node_id);
                self.links.insert(node_id, link);
                continue;
            }
            // Two links never write to one slot, or an older row could follow a newer.
            link.task.abort();
            let _ = link.task.await;
            self.follower.end_problems(|topic| {
                [Topic::Server(node_id), Topic::Memory(node_id)].contains(topic)
            });
        }
        let source_of = |(name, served): (&String, &Arc<Served>)| {
            let table = self.state.table(name).filter(|table| table.lost == 0)?;
            (self.state.seed_of(table.id) == served.copy.id)
                .then(|| (table.id, served.copy.clone()))
        };
        let tables = self.wanted.iter().filter_map(source_of).collect();
        self.plan.send_replace(Plan { version: self.state.version, tables });
        for (node_id, (address, slots)) in needed {
            let server = Member { node_id, address: address.clone(), ..Member::default() };
            let link = Link::new(self.follower.clone(), server, slots, self.plan.subscribe());
            let task = tokio::spawn(link.run(self.connector.clone()));
            self.links.insert(node_id, Linked { address, slots, task });
        }
        Ok(())
    }

    /// A cluster that has lost its data has lost its tokens. Each goes on reading the tables that
    /// are left of it, until the new cluster has a token of that name.
    fn admit_tokens(&mut self) {
        let Self { follower, state, wanted, old_tokens, .. } = self;
        let left = || wanted.iter().filter(|(_, it)| it.cluster_id != state.cluster_id);
        old_tokens.retain_mut(|old| {
            old.tables = left().map(|it| it.0).filter(|name| old.may_read(name)).cloned().collect();
            !old.tables.is_empty() && state.tokens.iter().all(|new| new.name != old.name)
        });
        follower.admit(&[&state.tokens[..], old_tokens].concat());
        if old_tokens.is_empty() {
            return follower.end_problems(|topic| *topic == Topic::Tokens);
        }
        let names = Vec::from_iter(old_tokens.iter().map(|old| &old.name));
        let why = format!(
            "the source is a new cluster without the tokens {names:?}, which will not read what is \
             restored there; create them again first"
        );
        follower.note_problem(Topic::Tokens, why);
    }

    fn choose_tables(&mut self) -> Result<(), Error> {
        let Self { follower, state, .. } = &*self;
        let served = follower.catalog().unwrap_or_default();
        let mut wanted = BTreeMap::new();
        let mut problems = BTreeMap::new();
        for table in state.tables.iter().filter(|table| follower.wants(table)) {
            let name = &table.name;
            let table = Table { origin: Some(state.origin_of(table)), ..table.to_table() };
            let old = served.tables.get(name);
            let origin = |table: &Table| table.origin.map(|origin| origin.id);
            let is_unrelated = |old: &Arc<Served>| {
                old.cluster_id != state.cluster_id && origin(&old.description) != origin(&table)
            };
            let chosen = if table.lost > 0 {
                problems.insert(name.clone(), Error::lost(name, table.lost).message);
                old.cloned()
            } else if old.is_some_and(is_unrelated) {
                None
            } else {
                let known = self.wanted.get(name).into_iter().chain(old);
                Some(follower.describe(
                    &table,
                    state.cluster_id,
                    state.seed_of(table.id),
                    known,
                    old,
                )?)
            };
            wanted.extend(chosen.map(|chosen| (name.clone(), chosen)));
        }
        // A cluster that has lost its data has not dropped its tables, and may yet be restored.
        for (name, old) in
            served.tables.iter().filter(|(_, old)| old.cluster_id != state.cluster_id)
        {
            wanted.entry(name.clone()).or_insert_with(|| {
                let why = format!(
                    "the source is a new cluster, so table {name:?} stays as it was until it is \
                     restored there, or this follower is started again"
                );
                problems.insert(name.clone(), why);
                old.clone()
            });
        }
        for name in follower.config.tables.iter().filter(|&name| !wanted.contains_key(name)) {
            let why = format!(
                "the source has no sparse or dense table {name:?} that this token may read"
            );
            problems.entry(name.clone()).or_insert(why);
        }
        follower.end_problems(
            |topic| matches!(topic, Topic::Table(name) if !problems.contains_key(name)),
        );
        let lacks_table = problems.keys().any(|name| !wanted.contains_key(name));
        for (name, why) in problems {
            follower.note_problem(Topic::Table(name), why);
        }
        self.lacks_table = lacks_table;
        self.wanted = wanted;
        self.is_behind = true;
        Ok(())
    }

    /// New copies are served together, so the tables of one restore are never mixed with older ones.
    fn serve_what_is_whole(&mut self) {
        if !self.is_behind {
            return;
        }
        let follower = &self.follower;
        let is_whole = self.wanted.values().all(|it| it.copy.current_at(&follower.share).is_some());
        let served = follower.catalog();
        if served.is_none() && (!is_whole || self.lacks_table) {
            // Only a newer state can bring the table.
            self.is_behind = !is_whole;
            return;
        }
        let mut tables = BTreeMap::new();
        for (name, wanted) in &self.wanted {
            let old = served.as_ref().and_then(|served| served.tables.get(name));
            let is_served = old.is_some_and(|old| Arc::ptr_eq(&old.copy, &wanted.copy));
            if is_whole && !is_served {
                wanted.copy.trim();
            }
            let chosen = if is_whole || is_served { Some(wanted) } else { old };
            tables.extend(chosen.map(|chosen| (name.clone(), chosen.clone())));
        }
        let is_same = |served: Arc<Catalog>| {
            served.tables.values().map(Arc::as_ptr).eq(tables.values().map(Arc::as_ptr))
        };
        if !served.is_some_and(is_same) {
            follower.serve(Catalog { tables, checkpoint: None });
        }
        self.is_behind = !is_whole;
    }
}
