//! A coordinator, servers and ranks. Each rank passes a barrier, makes some steps, finishes, and
//! saves.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::time::{Duration, Instant};

use prost::Message as _;
use shardwell_control::job::{Effect, Jobs, Reply};
use shardwell_control::txn::{Prepared, PreparedWrites, Sessions};
use shardwell_model::{ErrorKind, SlotSet};
use shardwell_wire::messages::act::{Conclusion, Op, Plain, Step};
use shardwell_wire::messages::progress::End;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{
    Act, Checkpoint, Decision, Enter, JobMode, JobSettings, Pace, Progress, RankHeartbeat, TxnId,
};

use crate::network::Network;

const SERVERS: usize = 3;
const TICK: u64 = 10;
const HEARTBEAT_TIMEOUT: u64 = 6_000;
const STALL_TIMEOUT: u64 = 20_000;

/// A process is known by its position, which is also its member and its caller.
#[derive(Clone)]
enum Message {
    Enter(usize),
    Act(Act),
    RankHeartbeat(RankHeartbeat),
    Disconnect(RankHeartbeat),
    /// To a process, about its act of this number, or with 0 about its entry.
    Reply(usize, u64, Reply),
    Stage(usize, u64, u32),
    Prepared(usize, u64, u32, bool),
    Decision(u32, u64, Decision),
    Applied(u32, u64),
}

#[derive(Clone, PartialEq)]
enum State {
    Entering,
    /// With the servers that have yet to answer.
    Staging(Step, Vec<u32>),
    Acting(Op),
    Ended,
}

struct Process {
    rank: usize,
    state: State,
    acts: u64,
    txns: u64,
    beats: u64,
    pace: Pace,
    paused_until: u64,
    /// It beats, and does nothing else.
    stuck: bool,
}

/// It holds one slot, whose number is its position.
struct Server {
    sessions: Sessions<()>,
    stages: PreparedWrites<(usize, u64)>,
    applied: Vec<(usize, u64)>,
    /// What the coordinator has yet to deliver, and how much it has.
    queue: VecDeque<(Decision, Option<(u64, u64)>)>,
    delivered: u64,
}

impl Server {
    fn new() -> Self {
        let (stages, applied, queue, delivered) = Default::default();
        Self { sessions: Sessions::new(0..SERVERS), stages, applied, queue, delivered }
    }
}

fn servers_of(slots: &[u8]) -> impl Iterator<Item = u32> + use<> {
    SlotSet::from_bytes(slots).iter().map(|slot| slot as u32)
}

pub(crate) struct World {
    network: Network<Message>,
    jobs: Jobs,
    settings: JobSettings,
    faulty: bool,
    servers: Vec<Server>,
    processes: Vec<Process>,
    /// By rank: the steps that it has yet to make, and how often it may be restarted.
    left: Vec<u64>,
    restarts: Vec<u64>,
    /// Each txn's servers, and whether its rank was told that it was applied or that it was not.
    txns: BTreeMap<(usize, u64), (Vec<u32>, Option<bool>)>,
    /// For each checkpoint, the steps that each rank had yet to make when it was begun.
    checkpoints: Vec<Vec<u64>>,
    trace: Vec<(u64, &'static str)>,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut network = Network::new(seed);
        let size = 1 + network.below(5) as usize;
        let settings = JobSettings {
            name: "job".into(),
            size: size as u32,
            mode: if network.one_in(4) { JobMode::Bounded } else { JobMode::Sync }.into(),
            k: network.below(3),
            go_on: network.one_in(2),
            heartbeat_micros: HEARTBEAT_TIMEOUT * 1000,
            stall_micros: STALL_TIMEOUT * 1000,
        };
        let mut world = Self {
            jobs: Jobs::default(),
            settings,
            faulty: !network.one_in(4),
            servers: (0..=network.below(SERVERS as u64)).map(|_| Server::new()).collect(),
            processes: Vec::new(),
            left: (0..size).map(|_| 5 + network.below(10)).collect(),
            restarts: (0..size).map(|_| network.below(3)).collect(),
            txns: BTreeMap::new(),
            checkpoints: Vec::new(),
            trace: Vec::new(),
            network,
        };
        for rank in 0..size {
            if !(world.faulty && world.network.one_in(30)) {
                world.start(rank);
            }
        }
        world
    }

    pub(crate) fn run(mut self) -> Vec<(u64, &'static str)> {
        let mut busy = 0;
        // After the last process, until the coordinator has noticed and the servers have heard.
        while self.network.millis < busy + HEARTBEAT_TIMEOUT + 3_000 {
            assert!(self.network.millis < 20 * STALL_TIMEOUT, "somebody waits for ever");
            self.network.millis += TICK;
            self.jobs.handle_tick(self.now());
            while let Some(message) = self.network.arrived() {
                self.receive(message);
            }
            self.carry_effects();
            self.deliver();
            (0..self.processes.len()).for_each(|at| self.live(at));
            let undelivered = self.servers.iter().any(|server| !server.queue.is_empty());
            if undelivered || self.processes.iter().any(|it| it.state != State::Ended) {
                busy = self.network.millis;
            }
        }
        for (txn, (servers, told)) in &self.txns {
            let counts: BTreeSet<_> =
                servers.iter().map(|&it| self.times_applied(it, *txn)).collect();
            assert!(
                counts.len() <= 1 && counts.iter().all(|&it| it <= 1),
                "half-applied or doubled"
            );
            assert!(
                told.is_none_or(|told| counts.iter().all(|&it| told == (it == 1))),
                "misreported"
            );
        }
        assert!(self.servers.iter().all(|server| server.stages.waiting() == 0), "gradients leak");
        assert!(self.faulty || self.left.iter().all(|&left| left == 0));
        self.trace
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.network.millis)
    }

    fn note(&mut self, what: &'static str) {
        self.trace.push((self.network.millis, what));
    }

    fn times_applied(&self, server: u32, txn: (usize, u64)) -> usize {
        self.servers[server as usize].applied.iter().filter(|&&it| it == txn).count()
    }

    fn start(&mut self, rank: usize) {
        let paused_until = self.network.millis + self.network.below(1500);
        let state = State::Entering;
        let pace = Pace::default();
        self.processes.push(Process {
            rank,
            state,
            acts: 0,
            txns: 0,
            beats: 0,
            pace,
            paused_until,
            stuck: false,
        });
    }

    fn die(&mut self, at: usize) {
        let beat = self.beat(at);
        let rank = self.processes[at].rank;
        self.processes[at].state = State::Ended;
        self.network.send(Message::Disconnect(beat));
        if self.restarts[rank] > 0 {
            self.restarts[rank] -= 1;
            self.start(rank);
        }
    }

    fn beat(&self, at: usize) -> RankHeartbeat {
        RankHeartbeat {
            member: at as u64,
            number: self.processes[at].beats,
            pace: Some(self.processes[at].pace),
        }
    }

    fn act(&mut self, at: usize, op: Op) {
        self.processes[at].acts += 1;
        self.processes[at].state = State::Acting(op);
    }

    /// One tick of a process: faults, its heartbeat, and the request that it keeps repeating.
    fn live(&mut self, at: usize) {
        let millis = self.network.millis;
        let process = &mut self.processes[at];
        if process.state == State::Ended || millis < process.paused_until {
            return;
        }
        match if self.faulty { self.network.below(1500) } else { u64::MAX } {
            0 | 1 => {
                self.note("killed");
                return self.die(at);
            }
            2 => process.paused_until = millis + self.network.below(2 * HEARTBEAT_TIMEOUT),
            3 => process.stuck = !process.stuck && process.state != State::Entering,
            4..12 if matches!(process.state, State::Acting(Op::Step(_))) => {
                self.note("withdrew");
                self.act(at, Op::Withdraw(Plain {}));
            }
            _ => {}
        }
        if millis.is_multiple_of(500) && self.processes[at].state != State::Entering {
            self.processes[at].beats += 1;
            self.network.send(Message::RankHeartbeat(self.beat(at)));
        }
        let Process { acts: number, pace, stuck, .. } = self.processes[at];
        match self.processes[at].state.clone() {
            _ if stuck || !millis.is_multiple_of(30) => {}
            State::Entering => self.network.send(Message::Enter(at)),
            State::Staging(step, left) => {
                left.iter().for_each(|&it| self.network.send(Message::Stage(at, step.txn, it)))
            }
            State::Acting(op) => {
                let member = at as u64;
                let caller = at as u64;
                let pace = Some(pace);
                let op = Some(op);
                self.network.send(Message::Act(Act {
                    member,
                    caller,
                    number,
                    wait_millis: 0,
                    pace,
                    op,
                }));
            }
            State::Ended => {}
        }
    }

    fn carry_effects(&mut self) {
        for effect in self.jobs.take_effects() {
            let Effect::Decision { job, apply, commit } = effect else { continue };
            if commit.is_some() {
                let ranks: Vec<_> =
                    apply.txns.iter().map(|it| self.processes[it.caller as usize].rank).collect();
                assert!(
                    ranks.is_sorted_by(|left, right| left < right),
                    "not in the order of ranks"
                );
                let unfinished = self.left.iter().filter(|&&left| left > 0).count();
                assert!(self.faulty || apply.ranks as usize == unfinished, "a rank was left out");
            }
            let commit = commit.map(|commit| (job, commit));
            for server in servers_of(&apply.slots).take(self.servers.len()) {
                self.servers[server as usize].queue.push_back((apply.clone(), commit));
            }
            self.confirm(commit);
        }
    }

    fn confirm(&mut self, commit: Option<(u64, u64)>) {
        let awaited = self.servers.iter().flat_map(|it| &it.queue).any(|it| it.1 == commit);
        if let Some((job, commit)) = commit.filter(|_| !awaited) {
            self.jobs.handle_applied(job, commit, Ok(()), self.now());
        }
    }

    fn deliver(&mut self) {
        for (index, server) in (0..).zip(&self.servers) {
            if let Some((apply, _)) =
                server.queue.front().filter(|_| self.network.millis.is_multiple_of(30))
            {
                self.network.send(Message::Decision(index, server.delivered, apply.clone()));
            }
        }
    }

    fn receive(&mut self, message: Message) {
        let now = self.now();
        match message {
            Message::Enter(at) => {
                let rank = self.processes[at].rank;
                let settings = Some(self.settings.clone());
                let restarted = self.processes[..at].iter().any(|it| it.rank == rank);
                let enter = Enter { settings, rank: rank as u32, member: at as u64, restarted };
                let reply = self.jobs.handle_enter(&enter, now).map(|verdict| (verdict, None));
                self.network.send(Message::Reply(at, 0, reply));
            }
            Message::Act(act) => {
                let at = act.member as usize;
                let number = act.number;
                self.network.send(Message::Reply(at, number, self.jobs.handle_act(act, &[], now)));
            }
            Message::RankHeartbeat(beat) => {
                let at = beat.member as usize;
                // A stuck process that has been given up on is killed by whoever started it.
                if self.jobs.handle_beat(&beat, now).is_err()
                    && std::mem::take(&mut self.processes[at].stuck)
                {
                    self.processes[at].state = State::Ended;
                }
            }
            Message::Disconnect(beat) => self.jobs.handle_disconnect(&beat, now),
            Message::Reply(at, number, reply) => self.hear(at, number, reply),
            Message::Stage(at, number, server) => {
                let Server { stages, sessions, .. } = &mut self.servers[server as usize];
                let member = at as u64;
                let now = Instant::now();
                let txn = TxnId { caller: member, number };
                let staged = stages.check(member, txn).map(|()| {
                    let slots = sessions.handle_write(
                        member,
                        number,
                        &SlotSet::from_iter([server as usize]),
                        now,
                    );
                    let staged =
                        Prepared { member, txn, id: (member, number), slots, write: (at, number) };
                    (!slots.is_empty()).then(|| stages.handle_prepare(staged, now))
                });
                self.network.send(Message::Prepared(at, number, server, staged.is_ok()));
            }
            Message::Prepared(at, number, server, accepted) => {
                match &mut self.processes[at].state {
                    State::Staging(step, _) if step.txn == number && !accepted => self.die(at),
                    State::Staging(step, left) if step.txn == number => {
                        left.retain(|&it| it != server);
                        self.arrive(at);
                    }
                    _ => {}
                }
            }
            Message::Decision(index, turn, apply) => {
                let server = &mut self.servers[index as usize];
                let (writes, _) =
                    server.stages.handle_decision(&apply, &SlotSet::all(), Instant::now());
                server.applied.extend(writes.into_iter().map(|it| it.write));
                self.network.send(Message::Applied(index, turn));
            }
            Message::Applied(index, turn) if turn == self.servers[index as usize].delivered => {
                self.servers[index as usize].delivered += 1;
                let delivered = self.servers[index as usize].queue.pop_front();
                self.confirm(delivered.and_then(|it| it.1));
            }
            Message::Applied(..) => {}
        }
        self.carry_effects();
    }

    fn hear(&mut self, at: usize, number: u64, reply: Reply) {
        let process = &self.processes[at];
        let rank = process.rank;
        let state = process.state.clone();
        let awaited = matches!(state, State::Entering | State::Acting(_)) && number == process.acts;
        if !awaited || process.stuck || self.network.millis < process.paused_until {
            return;
        }
        let verdict = match reply {
            Ok((verdict, _)) if matches!(verdict.kind(), Kind::Pending | Kind::Applying) => return,
            Ok((verdict, _)) => verdict,
            Err(error) => {
                assert!(self.faulty, "{error}");
                if error.kind == ErrorKind::WorkerLost && !error.message.contains("out of the job")
                {
                    assert!(!self.settings.go_on);
                    self.note("told of a loss");
                    if let State::Acting(Op::Step(step)) = state {
                        self.txns.get_mut(&(at, step.txn)).unwrap().1 = Some(false);
                    }
                }
                return self.die(at);
            }
        };
        match state {
            State::Entering => {
                let again = self.processes[..at].iter().any(|it| it.rank == rank);
                self.note(if again { "rejoined" } else { "joined" });
                self.processes[at].pace.steps = verdict.steps;
                return self.act(at, Op::Barrier(Plain {}));
            }
            State::Acting(Op::Barrier(_)) => {
                assert!(
                    self.faulty || self.processes.iter().all(|it| it.acts > 0),
                    "a barrier leaked"
                );
                self.note("passed");
            }
            State::Acting(Op::Step(step)) => {
                let txn = (at, step.txn);
                assert!(
                    servers_of(&step.slots).all(|it| self.times_applied(it, txn) == 1),
                    "told too soon"
                );
                self.txns.get_mut(&txn).unwrap().1 = Some(true);
                self.left[rank] -= 1;
                self.note("stepped");
            }
            State::Acting(Op::Check(_)) if !self.faulty => {
                let unfinished = self.processes.iter().filter(|it| self.left[it.rank] > 0);
                let slowest = unfinished.map(|it| it.pace.steps).min().unwrap_or(u64::MAX);
                assert!(
                    self.processes[at].pace.steps.saturating_sub(slowest) <= self.settings.k,
                    "too far ahead"
                );
            }
            State::Acting(Op::Finish(_)) => {
                self.note("finished");
                return self.act(at, Op::Save("url".into()));
            }
            State::Acting(Op::Save(_)) if verdict.kind() == Kind::Lead => {
                self.checkpoints.push(self.left.clone());
                let number = self.checkpoints.len() as u64;
                let end = Some(End::Checkpoint(Checkpoint { number, ..Checkpoint::default() }));
                let outcome = Progress { end, ..Progress::default() }.encode_to_vec();
                return self.act(at, Op::Conclude(Conclusion { outcome, steps: Vec::new() }));
            }
            State::Acting(Op::Save(_)) => {
                let Some(End::Checkpoint(saved)) = Progress::decode(&*verdict.outcome).unwrap().end
                else {
                    panic!("the save gave no checkpoint");
                };
                let unsaved = self.checkpoints[saved.number as usize - 1][rank];
                assert_eq!(unsaved, 0, "the checkpoint is from before the caller's steps");
                self.processes[at].state = State::Ended;
                return self.note("shared a save");
            }
            State::Acting(Op::Conclude(_)) => {
                self.processes[at].state = State::Ended;
                return self.note(if self.checkpoints.len() > 1 { "saved again" } else { "saved" });
            }
            _ => {}
        }
        self.next(at);
    }

    fn next(&mut self, at: usize) {
        let process = &mut self.processes[at];
        if self.left[process.rank] == 0 {
            return self.act(at, Op::Finish(Plain {}));
        }
        if self.settings.mode() == JobMode::Bounded {
            process.pace =
                Pace { activity: process.pace.activity + 1, steps: process.pace.steps + 1 };
            self.left[process.rank] -= 1;
            return self.act(at, Op::Check(Plain {}));
        }
        process.txns += 1;
        let servers: Vec<_> =
            (0..self.servers.len() as u32).filter(|_| !self.network.one_in(3)).collect();
        self.txns.insert((at, process.txns), (servers.clone(), None));
        process.state = State::Staging(
            Step {
                txn: process.txns,
                slots: SlotSet::from_iter(servers.iter().map(|&it| it as usize)).to_bytes(),
                ..Step::default()
            },
            servers,
        );
        self.arrive(at);
    }

    fn arrive(&mut self, at: usize) {
        if let State::Staging(step, left) = self.processes[at].state.clone()
            && left.is_empty()
        {
            self.act(at, Op::Step(step));
        }
    }
}
