//! A coordinator that keeps its state in etcd, servers, and clients that count and read.

mod faults;
mod restarts;
mod server;

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use shardwell_control::cluster::Coordinator;
use shardwell_control::replication::{Entry, ReadLease};
use shardwell_model::{ErrorKind, SlotSet};
use shardwell_wire::messages::{Drain, Heartbeat, Join, LeaseGrant, Member, Open, Slot, State};
use shardwell_wire::table::settings::SparseSettings;

use self::restarts::Folder;
use self::server::{Record, Server};
use crate::Trace;
use crate::network::Network;

/// The map is cut down to these, which makes a run a hundred times shorter.
const SLOTS: usize = 8;
const CLIENTS: usize = 2;
const TICK: u64 = 40;
const FAULTS_END: u64 = 25_000;
const DEADLINE: u64 = FAULTS_END + 120_000;
/// Its node id. A server's is its position plus one.
const COORDINATOR: u64 = 0;

type Counters = [u64; CLIENTS];

/// A safeguard to take out.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Flaw {
    NoDeduplication,
    NoEpochs,
    NoLeases,
    LeasesOutlastFailover,
    LeasesOutlastLeadership,
    /// A server does not say that a power cut may have set it back.
    TrustsAReturn,
}

#[derive(Clone, Copy, Default)]
struct Request {
    client: usize,
    sequence: u64,
    slots: SlotSet,
    writes: bool,
}

/// With each message to a server goes the version of the state that it needs. A reply comes on a
/// connection, so it names the `life` of the process that asked.
#[derive(Clone)]
enum Message {
    Join(Join),
    Heartbeat(Heartbeat, u64),
    HeartbeatReply { state: Rc<State>, lease: Option<ReadLease>, is_member: bool, life: u64 },
    Request(Request, u64),
    Answer(Request, [Counters; SLOTS]),
    Replicate { entries: Vec<Entry<Record>>, stable: u64, version: u64, life: u64 },
    Replicated { index: u64, life: u64 },
}

struct Host {
    server: Server,
    has_ended: bool,
    is_member: bool,
    leaving: bool,
    paused_until: u64,
    troubled_until: u64,
    /// Until then a firewall refuses the coordinator's probes, so that it seems dead.
    refusing_until: u64,
    /// What came while it was paused.
    inbox: Vec<(u64, Message)>,
    folder: Option<Folder>,
    /// A copy of it, which may be put back.
    old_folder: Option<Folder>,
    /// Counts its processes.
    life: u64,
    started: u64,
    restart_at: Option<u64>,
    /// When a coordinator last heard this process ask to be let in.
    asked: Option<u64>,
}

impl Host {
    fn new(node_id: u64, flaw: Option<Flaw>, is_durable: bool) -> Self {
        let (has_ended, is_member, leaving, paused_until, troubled_until, inbox) =
            Default::default();
        Self {
            server: Server::new(node_id, flaw),
            has_ended,
            is_member,
            leaving,
            paused_until,
            troubled_until,
            refusing_until: 0,
            inbox,
            folder: is_durable.then(Folder::new),
            old_folder: None,
            life: 1,
            started: 0,
            restart_at: None,
            asked: None,
        }
    }
}

#[derive(Default)]
struct Client {
    map: Rc<State>,
    /// Its slots are those that have yet to answer.
    request: Request,
    /// What had been acknowledged when it began.
    floor: [Counters; SLOTS],
}

/// A coordinator that has lost its lease without knowing it, and that one server still follows.
struct Deposed {
    coordinator: Coordinator,
    since: u64,
    until: u64,
    secondary: u64,
    state: Rc<State>,
}

pub(crate) struct World {
    /// With the sender and the receiver.
    network: Network<(u64, u64, Message)>,
    flaw: Option<Flaw>,
    /// With the time at which it was elected.
    coordinator: Option<(Coordinator, u64)>,
    deposed: Option<Deposed>,
    vacant_until: u64,
    stored: Rc<State>,
    etcd_away_until: u64,
    hosts: Vec<Host>,
    clients: [Client; CLIENTS],
    /// By pair of nodes: until when they cannot reach each other.
    cuts: BTreeMap<(u64, u64), u64>,
    sent: [Counters; SLOTS],
    acknowledged: [Counters; SLOTS],
    /// Of those, how many power cuts may have taken.
    excused: [Counters; SLOTS],
    is_durable: bool,
    trace: Trace,
}

impl World {
    pub(crate) fn new(seed: u64, flaw: Option<Flaw>, is_durable: bool) -> Self {
        let mut network = Network::new(seed);
        let replicas = [1, 2, 2, 2, 3, 3][network.below(6) as usize];
        let servers = replicas + network.below(3);
        let mut first = Coordinator::new(1, Member::default(), servers as u32, replicas as u32);
        let hosts = Vec::from_iter((1..=servers).map(|it| Host::new(it, flaw, is_durable)));
        for (host, node_id) in hosts.iter().zip(1..) {
            first.handle_join(host.join(node_id, 0), Duration::ZERO).unwrap();
        }
        // Slots without a table would be given up as soon as their servers seemed dead.
        let table =
            Open { name: "t".into(), settings: Some(SparseSettings::new(1)), ..Open::default() };
        first.handle_open(table, 0).unwrap();
        let mut state = first.state().clone();
        state.map.as_mut().unwrap().slots.truncate(SLOTS);
        let (coordinator, vacant_until, etcd_away_until, clients, cuts, sent, acknowledged, trace) =
            Default::default();
        let stored = Rc::new(state);
        Self {
            network,
            flaw,
            coordinator,
            deposed: None,
            vacant_until,
            stored,
            etcd_away_until,
            hosts,
            clients,
            cuts,
            sent,
            acknowledged,
            excused: Default::default(),
            is_durable,
            trace,
        }
    }

    pub(crate) fn run(mut self) -> Result<Trace, String> {
        while self.network.millis < FAULTS_END || !self.is_whole() {
            self.network.millis += TICK;
            match self.network.millis {
                ..FAULTS_END => self.misbehave(),
                DEADLINE.. => return Err(format!("it never settles: {:?}", self.stored)),
                _ => {}
            }
            while let Some((from, to, message)) = self.network.arrived() {
                self.receive(from, to, message)?;
            }
            self.coordinate();
            (1..=self.hosts.len() as u64).try_for_each(|node_id| self.live(node_id))?;
            (0..CLIENTS).for_each(|client| self.train(client));
        }
        for (number, slot) in self.stored.slots().iter().enumerate() {
            let row = |node_id: u64| self.hosts[node_id as usize - 1].server.rows[number];
            self.check(number, row(slot.primary), self.acknowledged[number])?;
            if slot.holders().any(|it| row(it) != row(slot.primary)) {
                return Err(format!("a copy of slot {number} has lost step: {:?}", self.trace));
            }
        }
        Ok(self.trace)
    }

    fn check(&self, slot: usize, found: Counters, floor: Counters) -> Result<(), String> {
        let floor: Counters =
            std::array::from_fn(|it| floor[it].saturating_sub(self.excused[slot][it]));
        let what = match (0..CLIENTS)
            .find(|&it| !(floor[it]..=self.sent[slot][it]).contains(&found[it]))
        {
            Some(client) if found[client] < floor[client] => "lost",
            Some(_) => "doubled",
            None => return Ok(()),
        };
        Err(format!(
            "a write to slot {slot} is {what} at {} ms, after {:?}",
            self.network.millis, self.trace
        ))
    }

    /// Every client is done, and every slot has its copies on servers that stay.
    fn is_whole(&self) -> bool {
        let is_current = |host: &Host| {
            host.has_ended && host.restart_at.is_none()
                || host.is_member
                    && !host.leaving
                    && host.server.state.version == self.stored.version
        };
        let living = self.hosts.iter().filter(|host| !host.has_ended).count();
        let is_full = |slot: &Slot| {
            !slot.is_moving() && slot.holders().count() == living.min(self.stored.replicas as usize)
        };
        self.clients.iter().all(|client| client.request.slots.is_empty())
            && self.hosts.iter().all(is_current)
            && self.stored.servers.len() == living
            && self.stored.servers.iter().all(|it| !self.hosts[it.node_id as usize - 1].has_ended)
            && self.stored.slots().iter().all(is_full)
    }

    fn host(&mut self, node_id: u64) -> &mut Host {
        &mut self.hosts[node_id as usize - 1]
    }

    fn note(&mut self, what: &'static str) {
        self.trace.push((self.network.millis, what));
    }

    fn is_cut(&self, from: u64, to: u64) -> bool {
        self.cuts
            .get(&(from.min(to), from.max(to)))
            .is_some_and(|&until| self.network.millis < until)
    }

    fn coordinate(&mut self) {
        let millis = self.network.millis;
        let has_etcd = self.network.millis >= self.etcd_away_until;
        if self.coordinator.is_none() && millis >= self.vacant_until && has_etcd {
            let successor = Coordinator::succeed((*self.stored).clone(), Member::default(), 0);
            self.stored = Rc::new(successor.state().clone());
            self.coordinator = Some((successor, millis));
            self.trace.extend((millis > TICK).then_some((millis, "was elected")));
        }
        let Some((mut coordinator, since)) = self.coordinator.take() else { return };
        let now = Duration::from_millis(millis - since);
        for Member { node_id, .. } in coordinator.suspects(now) {
            if self.host(node_id).has_ended && !self.is_cut(COORDINATOR, node_id) {
                coordinator.handle_dead(node_id, now);
            } else if millis < self.host(node_id).refusing_until {
                coordinator.handle_dead(node_id, now);
                self.note("was taken for dead");
            }
        }
        coordinator.handle_tick(now);
        if has_etcd && coordinator.state().version > self.stored.version && self.network.one_in(2) {
            self.stored = Rc::new(coordinator.state().clone());
        }
        self.coordinator = Some((coordinator, since));
    }

    fn live(&mut self, node_id: u64) -> Result<(), String> {
        let millis = self.network.millis;
        self.start_if_due(node_id);
        if self.host(node_id).has_ended || millis < self.host(node_id).paused_until {
            return Ok(());
        }
        for (from, message) in std::mem::take(&mut self.host(node_id).inbox) {
            self.receive(from, node_id, message)?;
        }
        let host = &mut self.hosts[node_id as usize - 1];
        let network = &mut self.network;
        if millis.is_multiple_of(4 * TICK) {
            let message = if host.is_member {
                let incarnation = host.incarnation();
                Message::Heartbeat(Heartbeat { incarnation, ..host.server.heartbeat() }, millis)
            } else {
                Message::Join(host.join(node_id, millis))
            };
            network.send((node_id, COORDINATOR, message));
        }
        host.sync(millis);
        let (server, life) = (&mut host.server, host.life);
        server.copy();
        for secondary in server.state.servers.iter().map(|it| it.node_id) {
            let entries: Vec<_> = server
                .primary
                .log
                .ready(secondary)
                .take(1 + network.below(30) as usize)
                .cloned()
                .collect();
            if entries.is_empty() {
                server.primary.handle_idle(secondary);
                continue;
            }
            let now = Duration::from_millis(millis);
            server.primary.handle_no_ack(secondary, now, now);
            let stable = server.primary.log.stable();
            let version = server.state.version;
            network.send((
                node_id,
                secondary,
                Message::Replicate { entries, stable, version, life },
            ));
        }
        for (request, rows) in server.take_answers() {
            network.send((node_id, u64::MAX, Message::Answer(request, rows)));
        }
        Ok(())
    }

    fn train(&mut self, number: usize) {
        let client = &mut self.clients[number];
        let network = &mut self.network;
        // One client is slow to hear of a new map.
        if network.one_in([3, 60][number]) {
            client.map = self.stored.clone();
        }
        if client.request.slots.is_empty() && network.millis < FAULTS_END {
            let slots: SlotSet =
                (0..=network.below(2)).map(|_| network.below(SLOTS as u64) as usize).collect();
            let writes = !network.one_in(if number == 0 { 4 } else { 2 });
            client.request =
                Request { client: number, sequence: client.request.sequence + 1, slots, writes };
            client.floor = self.acknowledged;
            slots.iter().for_each(|slot| self.sent[slot][number] += u64::from(writes));
        } else if !network.one_in(4) {
            return;
        }
        for server in &client.map.servers {
            let slots = client
                .map
                .slots_where(|slot| slot.primary == server.node_id)
                .intersection(&client.request.slots);
            if !slots.is_empty() {
                let request =
                    Message::Request(Request { slots, ..client.request }, client.map.version);
                network.send((u64::MAX, server.node_id, request));
            }
        }
    }

    fn receive(&mut self, from: u64, to: u64, message: Message) -> Result<(), String> {
        match message {
            Message::Heartbeat(ref beat, asked) if self.answer_as_deposed(beat, asked) => {}
            _ if self.is_cut(from, to) => {}
            Message::Answer(request, rows) => return self.hear(request, rows),
            message if to == COORDINATOR => self.govern(from, message),
            _ if self.host(to).has_ended => {}
            message if self.network.millis < self.host(to).paused_until => {
                self.host(to).inbox.push((from, message))
            }
            message => self.attend(from, to, message),
        }
        Ok(())
    }

    fn lease(&self, mut grant: LeaseGrant, asked: u64) -> ReadLease {
        if self.flaw == Some(Flaw::LeasesOutlastFailover) {
            grant.micros *= 3;
        }
        ReadLease::new(grant, Duration::from_millis(asked))
    }

    /// Says whether the heartbeat went to a deposed coordinator.
    fn answer_as_deposed(&mut self, heartbeat: &Heartbeat, asked: u64) -> bool {
        let (from, life) = (heartbeat.node_id, heartbeat.incarnation.max(1));
        let millis = self.network.millis;
        let deposed = self.deposed.as_ref().filter(|it| it.secondary == from && millis < it.until);
        let Some(Deposed { coordinator, since, state, .. }) = deposed else { return false };
        let age = if self.flaw == Some(Flaw::LeasesOutlastLeadership) { 0 } else { millis - since };
        let lease = Some(self.lease(coordinator.grant_lease(Duration::from_millis(age)), asked));
        let reply = Message::HeartbeatReply { state: state.clone(), lease, is_member: true, life };
        self.network.send((u64::MAX, from, reply));
        true
    }

    fn govern(&mut self, from: u64, message: Message) {
        let millis = self.network.millis;
        let Some((coordinator, since)) = &mut self.coordinator else { return };
        let now = Duration::from_millis(millis - *since);
        let before = matches!(message, Message::Join(_)).then(|| coordinator.state().clone());
        let (outcome, incarnation, asked) = match message {
            Message::Heartbeat(heartbeat, asked) => {
                (coordinator.handle_heartbeat(&heartbeat, now), heartbeat.incarnation, Some(asked))
            }
            // A server in memory is never heard from once it has ended. With a folder, a join that
            // is read late can come after that of its next process.
            _ if self.hosts[from as usize - 1].has_ended && !self.is_durable => return,
            Message::Join(join) => {
                let incarnation = join.member.as_ref().expect("it has one").incarnation;
                let host = &mut self.hosts[from as usize - 1];
                if incarnation == host.life && !host.has_ended {
                    host.asked = Some(millis);
                }
                (coordinator.handle_join(join, now), incarnation, None)
            }
            _ => unreachable!("that is for a server"),
        };
        let is_member = match outcome {
            Ok(()) => true,
            Err(error) if error.kind == ErrorKind::NotFound => false,
            Err(_) => return,
        };
        let kept = coordinator.state().slots_where(|slot| slot.primary == from);
        let grant = coordinator.grant_lease(Duration::ZERO);
        if self.hosts[from as usize - 1].leaving && asked.is_some() {
            let _ = coordinator.handle_drain(Drain {
                node_id: from,
                is_ending: true,
                ..Drain::default()
            });
        }
        let lease = asked.filter(|_| is_member).map(|asked| self.lease(grant, asked));
        let state = self.stored.clone();
        if let Some(before) = before
            && before.member(from).is_some_and(|it| it.incarnation != incarnation)
        {
            let holders = Vec::from_iter(before.slots().iter().map(|it| it.holders().collect()));
            self.note_return(from, kept, &holders);
        }
        // Nobody hears that it is in or out before etcd has that.
        if state.member(from).map(|it| it.incarnation) == is_member.then_some(incarnation) {
            let life = incarnation.max(1);
            let reply = Message::HeartbeatReply { state, lease, is_member, life };
            self.network.send((COORDINATOR, from, reply));
        }
    }

    fn attend(&mut self, from: u64, to: u64, message: Message) {
        let host = &mut self.hosts[to as usize - 1];
        let millis = self.network.millis;
        let server = &mut host.server;
        let mut event = None;
        match message {
            Message::HeartbeatReply { state, lease, is_member, life }
                if life == host.life && state.version >= server.state.version =>
            {
                if is_member {
                    host.folder.iter_mut().for_each(Folder::note_admitted);
                }
                event = (host.is_member && !is_member).then_some(if host.leaving {
                    "drained"
                } else {
                    "came back"
                });
                (host.is_member, host.has_ended) = (is_member, host.leaving && !is_member);
                host.leaving |= state.member(to).is_some_and(|it| it.draining > 0);
                server.lease = lease.unwrap_or(server.lease);
                if state.version > server.state.version && (is_member || !self.is_durable) {
                    server.adopt(state);
                }
            }
            Message::Request(request, version) if version <= server.state.version => {
                event = server
                    .serve(request, Duration::from_millis(millis))
                    .then_some("read without a lease");
            }
            Message::Replicate { entries, stable, version, life }
                if version <= server.state.version =>
            {
                match server.follow(from, &entries, stable) {
                    true => self.network.send((
                        to,
                        from,
                        Message::Replicated { index: entries[entries.len() - 1].index, life },
                    )),
                    false => event = Some("refused an epoch"),
                }
            }
            Message::Replicated { index, life } if life == host.life => {
                server.primary.handle_ack(from, index);
            }
            _ => {}
        }
        if host.server.is_learning() {
            host.sync(millis);
        }
        self.trace.extend(
            event
                .filter(|&it| self.trace.last().is_none_or(|last| last.1 != it))
                .map(|it| (millis, it)),
        );
    }

    fn hear(&mut self, answered: Request, rows: [Counters; SLOTS]) -> Result<(), String> {
        let Client { request, floor, .. } = self.clients[answered.client];
        for slot in answered
            .slots
            .intersection(&request.slots)
            .iter()
            .filter(|_| answered.sequence == request.sequence)
        {
            match request.writes {
                true => self.acknowledged[slot][request.client] += 1,
                false => self.check(slot, rows[slot], floor[slot])?,
            }
            let left = &mut self.clients[request.client].request.slots;
            *left = left.difference(&SlotSet::from_iter([slot]));
        }
        Ok(())
    }
}
