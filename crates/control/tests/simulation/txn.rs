//! Clients write to one graph while some of them die, the coordinator changes, and saves are made.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use shardwell_control::txn::{Commits, Origin, Prepared, PreparedWrites, Standing};
use shardwell_model::SlotSet;
use shardwell_wire::messages::{Commit, Decision, TxnId};

use crate::Trace;
use crate::network::Network;

/// Server `i` holds slot `i`.
const SERVERS: usize = 3;
const CLIENTS: usize = 4;
const TICK: u64 = 50;
const FAULTS_END: u64 = 10_000;
/// Servers count time so much faster that dead clients' writes, and slow clients' too, expire.
const SPEED_UP: u32 = 200;
const DEADLINE: u64 = FAULTS_END + 60_000;

#[derive(Clone)]
enum Message {
    Prepare(TxnId, usize),
    Prepared(TxnId, usize),
    Commit(Commit),
    Outcome(TxnId, bool),
    /// With the term of its coordinator, its number there, and its server.
    Decide(Decision, (u64, u64, usize)),
    /// With whether the server says that the transaction had expired.
    Decided((u64, u64, usize), bool),
}

#[derive(Default)]
struct Server {
    prepared: PreparedWrites<()>,
    /// Stands in for the sessions, which keep a resent write from being prepared again.
    seen: BTreeSet<(u64, u64)>,
    applied: Vec<TxnId>,
}

struct Client {
    txn: TxnId,
    /// The servers that have yet to prepare it.
    unprepared: SlotSet,
}

pub(crate) struct World {
    network: Network<Message>,
    start: Instant,
    term: u64,
    commits: Commits,
    /// The decisions on their way, each with its number, the servers that have yet to answer, and
    /// whether any has called it expired.
    delivering: Vec<(u64, Decision, SlotSet, bool)>,
    /// What a successor would find.
    snapshot: Vec<(u64, Decision)>,
    /// The last decision that a save waits for.
    saving: Option<u64>,
    servers: [Server; SERVERS],
    clients: Vec<Client>,
    outcomes: Vec<(TxnId, bool)>,
    trace: Trace,
}

fn all_servers() -> SlotSet {
    SlotSet::range(0..SERVERS)
}

fn request(txn: TxnId, abort: bool) -> Message {
    Message::Commit(Commit {
        pace: None,
        txn: Some(txn),
        slots: all_servers().to_bytes(),
        abort,
        ..Commit::default()
    })
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let client =
            |caller| Client { txn: TxnId { caller, number: 1 }, unprepared: all_servers() };
        Self {
            network: Network::new(seed),
            start: Instant::now(),
            term: 0,
            commits: Commits::default(),
            delivering: Vec::new(),
            snapshot: Vec::new(),
            saving: None,
            servers: Default::default(),
            clients: (0..CLIENTS as u64).map(client).collect(),
            outcomes: Vec::new(),
            trace: Trace::new(),
        }
    }

    pub(crate) fn run(mut self) -> Trace {
        while self.network.millis < FAULTS_END || !self.is_quiet() {
            self.network.millis += TICK;
            assert!(self.network.millis < DEADLINE, "it never settles");
            if self.network.millis < FAULTS_END {
                self.misbehave();
            }
            while let Some(message) = self.network.arrived() {
                self.receive(message);
            }
            self.resend();
            self.coordinate();
        }
        self.assert_servers_agree();
        let applied = &self.servers[0].applied;
        for (txn, succeeded) in &self.outcomes {
            assert_eq!(
                applied.iter().filter(|&it| it == txn).count(),
                usize::from(*succeeded),
                "{txn:?}"
            );
        }
        self.trace
    }

    fn assert_servers_agree(&self) {
        assert!(self.servers.iter().all(|server| server.applied == self.servers[0].applied));
    }

    fn is_quiet(&self) -> bool {
        self.clients.is_empty()
            && self.delivering.is_empty()
            && self.servers.iter().all(|it| it.prepared.waiting() == 0)
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.network.millis)
    }

    fn note(&mut self, what: &'static str) {
        self.trace.push((self.network.millis, what));
    }

    fn misbehave(&mut self) {
        match self.network.below(100) {
            0..4 => {
                let txn = TxnId { caller: self.network.millis, number: 1 };
                let victim = self.network.below(CLIENTS as u64) as usize;
                self.clients[victim] = Client { txn, unprepared: all_servers() };
                self.note("died");
            }
            4 => {
                self.term += 1;
                self.commits = Commits::default();
                self.commits.import(self.snapshot.clone());
                self.delivering.clear();
                self.saving = None;
                self.note("was elected");
            }
            5..8 if self.saving.is_none() => self.saving = Some(self.commits.pause_graphs()),
            _ => {}
        }
    }

    fn resend(&mut self) {
        for &Client { txn, unprepared } in &self.clients {
            unprepared.iter().for_each(|server| self.network.send(Message::Prepare(txn, server)));
            if unprepared.is_empty() && self.network.one_in(3) {
                self.network.send(request(txn, false));
            }
        }
        let now = self.start + SPEED_UP * self.now();
        for (index, server) in self.servers.iter_mut().enumerate() {
            for txn in server.prepared.handle_tick(&SlotSet::from_iter([index]), now) {
                self.network.send(request(txn, true));
            }
        }
    }

    fn coordinate(&mut self) {
        let now = self.now();
        for delivery in self.commits.take_ready(now) {
            self.delivering.push((delivery.number, delivery.decision, all_servers(), false));
        }
        for (number, _, _, expired) in self.delivering.extract_if(.., |it| it.2.is_empty()) {
            let outcome = if expired { Err(shardwell_control::txn::expired()) } else { Ok(0) };
            self.commits.handle_delivered(number, outcome, now);
        }
        for (number, decision, left, _) in &self.delivering {
            for server in left.iter() {
                self.network.send(Message::Decide(decision.clone(), (self.term, *number, server)));
            }
        }
        if let Some(last) = self.saving
            && matches!(self.commits.standing_up_to(last, now), Standing::Ended(_))
        {
            self.assert_servers_agree();
            if self.network.one_in(4) {
                self.commits.resume_graphs();
                self.saving = None;
                self.note("saved");
            }
        }
    }

    fn receive(&mut self, message: Message) {
        let server_time = self.start + SPEED_UP * self.now();
        match message {
            Message::Prepare(txn, index) => {
                let server = &mut self.servers[index];
                if server.prepared.check(0, txn).is_err() {
                    return self.network.send(Message::Outcome(txn, false));
                }
                let id = (txn.caller, txn.number);
                if server.seen.insert(id) {
                    let slots = SlotSet::from_iter([index]);
                    server.prepared.handle_prepare(
                        Prepared { member: 0, txn, id, slots, write: () },
                        server_time,
                    );
                }
                self.network.send(Message::Prepared(txn, index));
            }
            Message::Prepared(txn, index) => {
                for client in self.clients.iter_mut().filter(|client| client.txn == txn) {
                    client.unprepared = client.unprepared.difference(&SlotSet::from_iter([index]));
                }
            }
            Message::Commit(commit) => {
                let txn = commit.txn.unwrap();
                self.commits.handle_commit(Origin::Graph { id: 1 }, &commit);
                self.snapshot = self.commits.export();
                match self.commits.standing(txn, self.now()).unwrap() {
                    _ if commit.abort => {}
                    Standing::Pending(number) | Standing::Overdue(number) => {
                        self.commits.handle_polled(number)
                    }
                    Standing::Ended(outcome) => {
                        self.network.send(Message::Outcome(txn, outcome.is_ok()))
                    }
                }
            }
            Message::Outcome(txn, succeeded) => {
                let Some(at) = self.clients.iter().position(|client| client.txn == txn) else {
                    return;
                };
                self.outcomes.push((txn, succeeded));
                self.note(if succeeded { "committed" } else { "expired" });
                self.clients[at] = Client {
                    txn: TxnId { number: txn.number + 1, ..txn },
                    unprepared: all_servers(),
                };
                if self.network.millis >= FAULTS_END {
                    self.clients.remove(at);
                }
            }
            Message::Decide(decision, route @ (.., index)) => {
                let server = &mut self.servers[index];
                let (writes, _) = server.prepared.handle_decision(
                    &decision,
                    &SlotSet::from_iter([index]),
                    server_time,
                );
                server.applied.extend(writes.iter().map(|write| write.txn));
                self.network
                    .send(Message::Decided(route, server.prepared.has_expired(decision.txns[0])));
            }
            Message::Decided((term, number, index), has_expired) => {
                let delivery =
                    self.delivering.iter_mut().find(|it| it.0 == number && term == self.term);
                if let Some((_, _, left, expired)) = delivery
                    && left.contains(index)
                {
                    *left = left.difference(&SlotSet::from_iter([index]));
                    *expired |= has_expired;
                }
            }
        }
    }
}
