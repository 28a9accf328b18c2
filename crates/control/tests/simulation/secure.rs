//! Secure aggregation with its real cryptography, while clients die and the coordinator is killed
//! in every phase. Each client adds a number of its own to the model.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use bytemuck::{cast_slice, pod_collect_to_vec};
use shardwell_federated::{
    Admission, Aggregator, Instruction, Member, Parts, Rounds, Rules, Source, Worth,
};
use shardwell_wire::federated::exchange::Step;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::{Ask, Drive, Ledger, Plan, Settings, Tensor, Upload, turn};

use crate::Trace;
use crate::network::Network;

const TICK: u64 = 20;
const DEADLINE: u64 = 2_000;
const RESEND: u64 = 100;
const FAULTS_END: u64 = 8_000;
const ROUNDS: u64 = 2;

const DEATHS: [&str; 4] =
    ["died with its keys", "died with its shares", "died with its update", "died while unmasking"];
const CRASHES: [&str; 4] =
    ["crashed amid keys", "crashed amid shares", "crashed amid updates", "crashed while unmasking"];
pub(crate) const EXPECTED: [[&str; 4]; 3] =
    [DEATHS, CRASHES, ["summed all", "summed some", "fell short", "finished"]];

#[derive(Clone)]
struct Masked(Arc<[u64]>);

impl Source for Masked {
    fn read<'a>(
        &'a self,
        bytes: std::ops::Range<usize>,
        _: &'a mut [u8],
    ) -> std::io::Result<&'a [u8]> {
        Ok(&cast_slice(&self.0)[bytes])
    }
}

#[derive(Clone)]
enum Message {
    Ask(usize, u64),
    Told(usize, Instruction),
    Step(usize, u64, Step),
    Turn(usize, u64, turn::Step),
    Upload(usize, Upload, Masked),
    Receipt(usize, u64, bool),
}

struct Task {
    ticket: u64,
    round: u64,
    rules: Arc<Rules>,
    member: Option<Member>,
    /// What it repeats until that is answered.
    says: Message,
}

impl Task {
    fn phase(&self) -> usize {
        match self.says {
            Message::Step(_, _, Step::Keys(_)) => 0,
            Message::Step(_, _, Step::Sealed(_)) => 1,
            Message::Upload(..) => 2,
            _ => 3,
        }
    }
}

#[derive(Default)]
struct Client {
    done: u64,
    task: Option<Task>,
    /// When it next sends.
    due: u64,
}

pub(crate) struct World {
    network: Network<Message>,
    settings: Arc<Settings>,
    machine: Rounds,
    /// The attempt that it is for.
    aggregator: (u64, Aggregator<Masked>),
    saved: Ledger,
    model: Vec<f64>,
    /// By ticket, the number of updates that its clients were asked to unmask.
    unmasked: BTreeMap<u64, u32>,
    clients: Vec<Client>,
    drive: Drive,
    trace: Trace,
}

fn change_of(client: usize) -> f64 {
    (client as f64 - 2.5) * 1000.25
}

fn examples_of(client: usize) -> u64 {
    10u64.pow(client as u32 % 5)
}

fn names(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|it| it.to_string())
}

impl World {
    pub(crate) fn new(seed: u64) -> Self {
        let mut network = Network::new(seed);
        let size = 3 + network.below(3) as usize;
        let weight = Tensor { name: "w".into(), dtype: "float64".into(), ..Tensor::default() };
        let settings = Arc::new(Settings {
            tensors: vec![weight],
            rounds: ROUNDS,
            clients_per_round: size as u32,
            min_clients: 1,
            threshold: 2 + network.below(size as u64 - 1) as u32,
            deadline: DEADLINE as f64 / 1e3,
            ..Settings::default()
        });
        Self {
            machine: Rounds::new(
                settings.clone(),
                Ledger::default(),
                names(size),
                [0; 32],
                Duration::ZERO,
            ),
            aggregator: Default::default(),
            saved: Ledger::default(),
            model: vec![0.0],
            unmasked: BTreeMap::new(),
            clients: (0..size).map(|_| Client::default()).collect(),
            drive: Drive::default(),
            trace: Trace::new(),
            network,
            settings,
        }
    }

    pub(crate) fn run(mut self) -> Trace {
        while self.saved.completed() < ROUNDS {
            self.network.millis += TICK;
            assert!(self.network.millis < FAULTS_END + 20 * ROUNDS * DEADLINE, "it never ends");
            while let Some(message) = self.network.arrived() {
                self.deliver(message);
            }
            self.coordinate();
            for (at, client) in self
                .clients
                .iter_mut()
                .enumerate()
                .filter(|it| it.1.due <= self.network.millis)
                .collect::<Vec<_>>()
            {
                client.due = self.network.millis + RESEND;
                self.network.send(
                    client
                        .task
                        .as_ref()
                        .map_or(Message::Ask(at, client.done), |it| it.says.clone()),
                );
            }
            if self.network.millis < FAULTS_END {
                self.disturb();
            }
        }
        self.note("finished");
        self.trace
    }

    fn now(&self) -> Duration {
        Duration::from_millis(self.network.millis)
    }

    fn note(&mut self, what: &'static str) {
        self.trace.push((self.network.millis, what));
    }

    fn entropy(&mut self) -> [u8; 32] {
        std::array::from_fn(|_| self.network.below(256) as u8)
    }

    fn disturb(&mut self) {
        let at = self.network.below(self.clients.len() as u64) as usize;
        let Some(phase) = self.clients[at].task.as_ref().map(Task::phase) else { return };
        if self.network.one_in(25) {
            let due = self.network.millis + self.network.below(2 * DEADLINE);
            self.clients[at] = Client { due, ..Client::default() };
            self.machine.handle_disconnect(&at.to_string(), self.now());
            self.note(DEATHS[phase]);
        } else if self.network.one_in(100) {
            let (clients, entropy) = (names(self.clients.len()), self.entropy());
            self.machine = Rounds::new(
                self.settings.clone(),
                self.saved.clone(),
                clients,
                entropy,
                self.now(),
            );
            self.note(CRASHES[phase]);
        }
    }

    fn coordinate(&mut self) {
        let now = self.now();
        self.machine.handle_tick(now);
        self.drive.round = self.saved.completed() + 1;
        match self.machine.handle_drive(&self.drive, now) {
            Some(Event::Offer(offer)) => {
                let join =
                    offer.candidates.into_iter().map(|it| (it.name, String::new())).collect();
                self.machine
                    .handle_plan(Plan { serial: offer.serial, join, ..Plan::default() }, now)
                    .unwrap();
            }
            Some(Event::Failure(_)) => {
                self.drive.id += 1;
                self.note("fell short");
            }
            _ => {}
        }
        let Some(closing) = self.machine.poll_closing() else { return };
        let old = self.model.clone();
        let closed = self.aggregator.1.conclude(
            closing,
            cast_slice(&old),
            bytemuck::cast_slice_mut(&mut self.model),
        );
        let closed = closed.unwrap().expect("the masks cancel");
        let counted = Vec::from_iter(
            closed.outcome.counted.iter().map(|name| name.parse::<usize>().unwrap()),
        );
        let examples: u64 = counted.iter().map(|&at| examples_of(at)).sum();
        let mean = counted.iter().map(|&at| change_of(at) * examples_of(at) as f64).sum::<f64>()
            / examples as f64;
        assert!(
            counted.len() >= self.settings.threshold as usize && closed.outcome.results.is_empty()
        );
        assert!(
            (self.model[0] - old[0] - mean).abs() < 1e-6
                && (closed.outcome.metrics["change"] - mean).abs() < 1e-6
        );
        assert_eq!(closed.outcome.examples, Some(examples));
        self.note(if counted.len() == self.clients.len() { "summed all" } else { "summed some" });
        self.saved = closed.ledger.clone();
        self.machine.handle_closed(Ok(closed), now);
    }

    fn deliver(&mut self, message: Message) {
        let now = self.now();
        let answer = match message {
            Message::Ask(at, done) => {
                self.machine.handle_ask(&at.to_string(), &Ask { done, ..Ask::default() }, now);
                self.machine.poll_instruction(&at.to_string()).map(|it| Message::Told(at, it))
            }
            Message::Step(at, ticket, step) => {
                self.machine.handle_exchange(&at.to_string(), ticket, &step, now);
                self.machine
                    .poll_turn(&at.to_string(), ticket, &step)
                    .map(|it| Message::Turn(at, ticket, it))
            }
            Message::Upload(at, upload, masked) => {
                Some(Message::Receipt(at, upload.ticket, self.take(at, &upload, masked)))
            }
            answer => return self.hear(answer),
        };
        answer.into_iter().for_each(|answer| self.network.send(answer));
    }

    /// Returns whether it has counted.
    fn take(&mut self, at: usize, upload: &Upload, masked: Masked) -> bool {
        let (name, serial) = (at.to_string(), self.machine.serial());
        let rules = self.machine.rules_of(&name, upload.ticket).cloned();
        let admission = self.machine.handle_update(&name, upload, self.now());
        if admission == Ok(Admission::Now) {
            if std::mem::replace(&mut self.aggregator.0, serial) != serial {
                self.aggregator.1.clear();
            }
            let worth = Worth { examples: upload.examples, staleness: 0, norm: 0.0 };
            self.aggregator.1.add(&rules.unwrap(), &[], &name, masked, worth).unwrap();
        }
        matches!(admission, Ok(Admission::Now | Admission::Counted))
    }

    fn hear(&mut self, answer: Message) {
        let (at, ticket) = match &answer {
            Message::Told(at, Instruction::Join { ticket, round, rules, .. })
                if self.clients[*at].task.is_none() && self.clients[*at].done != *ticket =>
            {
                let member = Member::new(*ticket, self.settings.threshold, self.entropy());
                let says = Message::Step(*at, *ticket, Step::Keys(member.keys()));
                self.clients[*at].task = Some(Task {
                    ticket: *ticket,
                    round: *round,
                    rules: rules.clone(),
                    member: Some(member),
                    says,
                });
                return;
            }
            Message::Turn(at, ticket, _) | Message::Receipt(at, ticket, _) => (*at, *ticket),
            _ => return,
        };
        let Some(mut task) = self.clients[at].task.take_if(|task| task.ticket == ticket) else {
            return;
        };
        match self.go_on(at, &mut task, answer) {
            Some(()) => self.clients[at].task = Some(task),
            None => self.clients[at].done = ticket,
        }
    }

    /// Nothing if the task is over. An answer to an earlier message changes nothing.
    fn go_on(&mut self, at: usize, task: &mut Task, answer: Message) -> Option<()> {
        let ticket = task.ticket;
        let says = |step| Message::Step(at, ticket, step);
        task.says = match (task.phase(), answer, &mut task.member) {
            (0, Message::Turn(_, _, turn::Step::Roster(roster)), Some(member)) => {
                says(Step::Sealed(member.deal(&roster).ok()?))
            }
            (1, Message::Turn(_, _, turn::Step::Sealed(sealed)), Some(member)) => {
                member.receive(sealed).ok()?;
                let metrics = [("change".into(), change_of(at))].into();
                let mut upload = Upload {
                    ticket,
                    round: task.round,
                    examples: examples_of(at),
                    metrics,
                    ..Upload::default()
                };
                let trained = [self.model[0] + change_of(at)];
                let parts = Parts::new(vec![cast_slice(&trained)]);
                let bytes =
                    task.rules.encode(cast_slice(&self.model), &parts, &mut upload, Some(member));
                assert_eq!((upload.examples, upload.metrics["change"]), (1, 0.0));
                Message::Upload(
                    at,
                    upload,
                    Masked(pod_collect_to_vec(&bytes.unwrap().unwrap().unwrap()).into()),
                )
            }
            (2, Message::Receipt(_, _, is_counted), _) => {
                is_counted.then(|| says(Step::IsReady(true)))?
            }
            (3, Message::Turn(_, _, turn::Step::Survivors(survivors)), member @ Some(_)) => {
                let shares = member.take()?.reveal(&survivors).expect("the sum has enough updates");
                assert_eq!(survivors.neighbours.len() + 1, survivors.count as usize);
                let earlier = self.unmasked.insert(ticket, survivors.count);
                assert!(
                    earlier.is_none_or(|count| count == survivors.count),
                    "two sums were unmasked"
                );
                says(Step::Revealed(shares))
            }
            (_, Message::Turn(_, _, turn::Step::Over(_)), _) => return None,
            _ => return Some(()),
        };
        Some(())
    }
}
