//! A federation with clients that dawdle, fail and die, and a coordinator that is killed.
//!
//! The model is the list of the updates that went into it.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_federated::{Admission, Aggregator, Instruction, Rounds};
use shardwell_model::Error;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{Ask, Drive, Ledger, Plan, Settings, Strategy, Terms, Upload};

use crate::Trace;
use crate::network::Network;

const TICK: u64 = 10;
const DEADLINE: u64 = 2_000;
const RESEND: u64 = 100;
const FAULTS_END: u64 = 20_000;
const ROUNDS: u64 = 12;

#[derive(Clone)]
enum Message {
    Ask(usize, Ask),
    Told(usize, Instruction),
    Upload(usize, Upload, bool),
    Receipt(usize, u64, Result<Admission, Error>),
    Drive(Drive, Option<Plan>),
    RoundEvent(u64, Event),
}

#[derive(Default)]
struct Client {
    done: u64,
    /// With whether it is sound.
    update: Option<(Upload, bool)>,
    /// When it next sends.
    due: u64,
    is_finished: bool,
}

/// A client, and its task's ticket.
type Update = (String, u64);

pub(crate) struct World {
    network: Network<Message>,
    settings: Arc<Settings>,
    machine: Rounds,
    enrolled: BTreeSet<String>,
    /// The attempt, and its updates.
    pot: (u64, Vec<Update>),
    saved: (Ledger, Vec<Update>),
    folded: BTreeSet<Update>,
    /// Those that answer evaluations.
    scores: BTreeSet<Update>,
    /// The machine's epoch, and since when.
    phase: (u64, u64),
    clients: Vec<Client>,
    driver: Option<(Drive, Option<Plan>)>,
    trace: Trace,
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut network = Network::new(seed);
        let size = 5 + network.below(4);
        let each = 2 + network.below(3) as u32;
        let kind = if network.one_in(3) { Kind::FedBuff } else { Kind::FedAvg };
        let settings = Arc::new(Settings {
            rounds: ROUNDS,
            clients_per_round: each,
            min_clients: 1 + network.below(2) as u32,
            retries: network.below(3) as u32,
            deadline: DEADLINE as f64 / 1e3,
            strategy: Some(Strategy { kind: kind.into(), buffer_size: 2, ..Strategy::default() }),
            ..Settings::default()
        });
        let enrolled: BTreeSet<_> = (0..size).map(|it| it.to_string()).collect();
        Self {
            machine: Rounds::new(
                settings.clone(),
                Ledger::default(),
                enrolled.clone(),
                [0; 32],
                Duration::ZERO,
            ),
            clients: (0..size).map(|_| Client::default()).collect(),
            driver: Some((Drive { round: 1, ..Drive::default() }, None)),
            pot: Default::default(),
            saved: Default::default(),
            folded: BTreeSet::new(),
            scores: BTreeSet::new(),
            phase: (0, 0),
            trace: Trace::new(),
            network,
            settings,
            enrolled,
        }
    }

    pub(crate) fn run(mut self) -> Trace {
        while self.driver.is_some() || self.is_anyone_left() {
            self.network.millis += TICK;
            assert!(self.network.millis < FAULTS_END + 10 * ROUNDS * DEADLINE, "it never ends");
            while let Some(message) = self.network.arrived() {
                self.deliver(message);
            }
            self.coordinate();
            self.speak();
            if self.network.millis < FAULTS_END {
                self.disturb();
            }
        }
        let (ledger, model) = &self.saved;
        assert!(ledger.history.iter().map(|it| it.round).eq(1..=ROUNDS));
        assert_eq!(ledger.history.iter().map(|it| it.counted as usize).sum::<usize>(), model.len());
        self.trace
    }

    fn is_anyone_left(&self) -> bool {
        self.clients
            .iter()
            .enumerate()
            .any(|(at, it)| !it.is_finished && self.enrolled.contains(&at.to_string()))
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.network.millis)
    }

    fn note(&mut self, what: &'static str) {
        self.trace.push((self.network.millis, what));
    }

    fn is_unlucky(&mut self, one_in: u64) -> bool {
        self.network.millis < FAULTS_END && self.network.one_in(one_in)
    }

    fn disturb(&mut self) {
        let at = self.network.below(self.clients.len() as u64) as usize;
        if self.network.one_in(300) {
            let due = self.network.millis + self.network.below(3 * DEADLINE);
            self.clients[at] = Client { due, ..Client::default() };
            self.machine.handle_disconnect(&at.to_string(), self.now());
            self.note("died");
        } else if self.network.one_in(1000) && self.enrolled.len() > 4 {
            self.enrolled.remove(&at.to_string());
            self.machine.handle_revoke(&at.to_string(), self.now());
            self.note("was revoked");
        } else if self.network.one_in(800) {
            let ledger = self.saved.0.clone();
            let life = std::array::from_fn(|_| self.network.below(256) as u8);
            self.machine =
                Rounds::new(self.settings.clone(), ledger, self.enrolled.clone(), life, self.now());
            self.phase = (u64::MAX, self.network.millis);
            self.note("resumed");
        }
    }

    fn coordinate(&mut self) {
        self.machine.handle_tick(self.now());
        if self.phase.0 != self.machine.epoch() {
            self.phase = (self.machine.epoch(), self.network.millis);
        }
        let is_training = self.machine.usage().state == "training";
        assert!(
            !is_training || self.network.millis - self.phase.1 <= DEADLINE,
            "a round outlasted its deadline"
        );
        let Some(closing) = self.machine.poll_closing().filter(|_| self.network.one_in(5)) else {
            return;
        };
        if self.is_unlucky(20) {
            return self
                .machine
                .handle_closed(Err(Error::unavailable("the disk is full")), self.now());
        }
        // A state is aligned for float64, even an empty one.
        let (old, new) = (cast_slice::<f64, _>(&[]), cast_slice_mut::<f64, _>(&mut []));
        let closed = Aggregator::<&[u8]>::default().conclude(closing, old, new).unwrap().unwrap();
        let (serial, mut updates) = std::mem::take(&mut self.pot);
        updates.sort();
        assert!(
            serial == self.machine.serial()
                && updates.iter().map(|it| &it.0).eq(&closed.outcome.counted)
        );
        if closed.ledger.completed() == self.saved.0.completed() {
            assert!(updates.iter().all(|update| self.scores.contains(update)));
            self.note("evaluated");
        } else {
            let sizes = self.settings.min_clients as usize..=self.settings.enough();
            assert!(
                sizes.contains(&updates.len())
                    && !updates.iter().any(|it| self.scores.contains(it))
            );
            self.saved.1.extend(updates);
            self.saved.0 = closed.ledger.clone();
        }
        self.machine.handle_closed(Ok(closed), self.now());
    }

    fn speak(&mut self) {
        for (at, client) in self.clients.iter_mut().enumerate() {
            if !client.is_finished && self.network.millis >= client.due {
                client.due = self.network.millis + RESEND;
                self.network.send(match client.update.clone() {
                    Some((upload, is_sound)) => Message::Upload(at, upload, is_sound),
                    None => Message::Ask(at, Ask { done: client.done, ..Ask::default() }),
                });
            }
        }
        if let Some((drive, plan)) =
            self.driver.clone().filter(|_| self.network.millis.is_multiple_of(RESEND))
        {
            self.network.send(Message::Drive(drive, plan));
        }
    }

    fn deliver(&mut self, message: Message) {
        let now = self.now();
        match message {
            Message::Ask(at, _) | Message::Upload(at, ..)
                if !self.enrolled.contains(&at.to_string()) => {}
            Message::Ask(at, ask) => {
                self.machine.handle_ask(&at.to_string(), &ask, now);
                self.machine
                    .poll_instruction(&at.to_string())
                    .into_iter()
                    .for_each(|it| self.network.send(Message::Told(at, it)));
            }
            Message::Upload(at, upload, is_sound) => {
                let admission = self.take(at.to_string(), &upload, is_sound);
                self.network.send(Message::Receipt(at, upload.id, admission));
            }
            Message::Drive(drive, plan) => {
                // Only a plan from before a crash can name a stranger, and its serial is another.
                plan.into_iter().for_each(|plan| self.machine.handle_plan(plan, now).unwrap());
                self.machine
                    .handle_drive(&drive, now)
                    .into_iter()
                    .for_each(|it| self.network.send(Message::RoundEvent(drive.id, it)));
            }
            Message::Told(at, Instruction::Join { ticket, round, rules, .. })
                if ticket != self.clients[at].done =>
            {
                self.scores.extend(rules.terms.evaluates.then(|| (at.to_string(), ticket)));
                let most = if self.is_unlucky(6) { 2 * DEADLINE } else { DEADLINE / 4 };
                let upload = Upload {
                    ticket,
                    round,
                    id: self.network.below(u64::MAX),
                    examples: 1,
                    ..Upload::default()
                };
                let update = Some((upload, !self.is_unlucky(10))).filter(|_| !self.is_unlucky(10));
                self.clients[at] = Client {
                    done: ticket,
                    update,
                    due: self.network.millis + self.network.below(most),
                    is_finished: false,
                };
            }
            Message::Told(at, told) => {
                self.clients[at].is_finished |= matches!(told, Instruction::Finish)
            }
            Message::Receipt(_, _, Ok(Admission::Later)) => {}
            Message::Receipt(at, id, _) => _ = self.clients[at].update.take_if(|it| it.0.id == id),
            Message::RoundEvent(id, event)
                if self.driver.as_ref().is_some_and(|it| it.0.id == id) =>
            {
                self.drive(event)
            }
            Message::RoundEvent(..) => {}
        }
    }

    fn take(&mut self, name: String, upload: &Upload, is_sound: bool) -> Result<Admission, Error> {
        let serial = self.machine.serial();
        let round = self.machine.completed() + 1;
        let update = (name.clone(), upload.ticket);
        if !is_sound && self.machine.admit(&name, upload) == Ok(Admission::Now) {
            self.note("sent a NaN");
            return Err(self.machine.handle_flaw(&name, upload, "a NaN"));
        }
        let admission = self.machine.handle_update(&name, upload, self.now());
        match admission {
            Ok(Admission::Now) => {
                assert!(is_sound && self.folded.insert(update.clone()), "{update:?} counted twice");
                assert!(
                    upload.round == round
                        || self.settings.is_async()
                        || self.scores.contains(&update)
                );
                if std::mem::replace(&mut self.pot.0, serial) != serial {
                    self.pot.1.clear();
                }
                self.pot.1.push(update);
                self.note(if upload.round == round { "counted" } else { "counted late" });
            }
            Ok(Admission::Counted) => {
                assert!(
                    self.pot.1.contains(&update)
                        || self.saved.1.contains(&update)
                        || self.scores.contains(&update)
                )
            }
            Ok(Admission::Superseded) => self.note("was spared"),
            Ok(Admission::Later) => assert!(self.settings.is_async()),
            Err(_) => self.note("was too late"),
        }
        admission
    }

    fn drive(&mut self, event: Event) {
        let (drive, _) = self.driver.take().expect("it drives");
        let terms = self.is_unlucky(3).then(|| Terms { evaluates: true, ..Terms::default() });
        let (id, round, evaluates) = (drive.id + 1, drive.round, drive.terms.is_some());
        let next = |round| Some((Drive { round, id, terms, ..Drive::default() }, None));
        self.driver = match event {
            Event::Offer(offer) => {
                let count = offer.wanted as usize + self.network.below(2) as usize;
                let start = self.network.below(8) as usize;
                let names = offer.candidates.iter().cycle().skip(start).take(count);
                let join = names.map(|it| (it.name.clone(), String::new())).collect();
                Some((drive, Some(Plan { serial: offer.serial, join, ..Plan::default() })))
            }
            Event::Outcome(_) if evaluates => next(round),
            Event::Updates(_) => panic!("the strategy is built in"),
            Event::Outcome(outcome) => {
                assert!(outcome.round >= drive.round && outcome.round <= self.saved.0.completed());
                next(outcome.round + 1)
            }
            Event::Failure(_) => (self.note("fell short"), next(round)).1,
            Event::Finished(_) => (self.note("finished"), None).1,
        };
    }
}
