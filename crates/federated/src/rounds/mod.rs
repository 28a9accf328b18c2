//! A federation's rounds. An attempt at one gathers reports, has the driver choose, takes updates,
//! and is closed by whoever holds the model. An evaluation is an attempt whose updates are only
//! metrics. Every message may be lost, late or repeated.

mod clients;
mod closing;
mod driver;
mod masking;
mod plan;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use chacha20::ChaCha20Rng;
use rand::{Rng, SeedableRng};
use shardwell_model::Error;
use shardwell_model::limits::CLOSE_TIMEOUT;
use shardwell_wire::federated::{
    Drive, Failure, Ledger, Outcome, Settings, Spending, Terms, Usage,
};

pub use self::clients::{Admission, Instruction};
pub use self::closing::{Closed, Closing};
use self::tally::Tally;
use crate::Rules;
use crate::privacy::{self, Accountant};
use crate::secure::{Exchange, Stage};

#[derive(Debug)]
enum Phase {
    Idle,
    /// It is patient if the selector found too few, who may yet come or change.
    Gathering {
        until: Duration,
        is_patient: bool,
    },
    Choosing {
        since: Duration,
    },
    /// In secure aggregation, each stage has a deadline of its own.
    Training {
        until: Duration,
    },
    Unmasking {
        until: Duration,
    },
    /// A custom strategy has yet to say what the updates come to.
    Collecting,
    Closing,
    /// With the driver's call that has heard of it.
    Failed(Failure, Option<u64>),
    Over {
        until: Duration,
    },
}

/// A client's task, from its selection until its update counts or it is dropped.
struct Assignment {
    ticket: u64,
    round: u64,
    since: Duration,
    until: Duration,
    rules: Arc<Rules>,
    /// The round's, and its own.
    configs: (Arc<str>, String),
    /// Its update is here, and waits for a round to take it.
    has_arrived: bool,
    error: Option<String>,
}

pub struct Rounds {
    settings: Arc<Settings>,
    ledger: Ledger,
    /// By enrolled client.
    reports: BTreeMap<String, String>,
    /// Clients that were there a round ago, or have never had the chance. Others are not waited for.
    awaited: BTreeSet<String>,
    reported: BTreeSet<String>,
    /// With the time when they stop being awaited.
    disconnected: BTreeMap<String, Duration>,
    /// Revoked since the offer, which may name them.
    revoked: BTreeSet<String>,
    assignments: BTreeMap<String, Assignment>,
    /// Those that go on from round to round, while there is an evaluation.
    paused: BTreeMap<String, Assignment>,
    finished: BTreeSet<String>,
    /// Those who have yet to hear that they are finished.
    untold: BTreeSet<String>,
    tally: Tally,
    /// For those who are dropped between attempts.
    next_tally: Tally,
    phase: Phase,
    /// What the attempt was begun for.
    drive: Drive,
    /// The attempt's, once it has its clients.
    rules: Arc<Rules>,
    exchange: Option<Exchange>,
    /// The last evaluation's id, outcome and updates.
    evaluated: Option<(u64, Outcome, Tally)>,
    accountant: Accountant,
    /// The model is being replaced, so no attempt begins.
    is_replacing: bool,
    /// After the last round, its clients wait for a driver that may have gone, but only until then.
    idle_until: Option<Duration>,
    random: ChaCha20Rng,
    /// Of the attempt, and the ticket of its tasks. Its upper half tells this life from others.
    serial: u64,
    failed_attempts: u32,
    epoch: u64,
}

impl Rounds {
    /// `entropy` must be secret, and new.
    pub fn new(
        settings: Arc<Settings>,
        ledger: Ledger,
        clients: impl IntoIterator<Item = String>,
        entropy: [u8; 32],
        now: Duration,
    ) -> Self {
        let reports: BTreeMap<_, _> = clients.into_iter().map(|name| (name, "{}".into())).collect();
        let finished: BTreeSet<_> =
            ledger.finished.iter().filter(|it| reports.contains_key(*it)).cloned().collect();
        let mut random = ChaCha20Rng::from_seed(entropy);
        let mut rounds = Self {
            awaited: reports.keys().filter(|it| !finished.contains(*it)).cloned().collect(),
            reported: BTreeSet::new(),
            disconnected: BTreeMap::new(),
            revoked: BTreeSet::new(),
            assignments: BTreeMap::new(),
            paused: BTreeMap::new(),
            untold: BTreeSet::new(),
            tally: Tally::default(),
            next_tally: Tally::default(),
            phase: Phase::Idle,
            drive: Drive::default(),
            rules: Rules::new(settings.clone(), Terms::default()).into(),
            exchange: None,
            evaluated: None,
            accountant: Accountant::new(&ledger.releases),
            is_replacing: false,
            idle_until: Some(now + settings.round_deadline()),
            serial: u64::from(random.next_u32()) << 32,
            random,
            failed_attempts: 0,
            epoch: 0,
            settings,
            ledger,
            reports,
            finished,
        };
        rounds.handle_tick(now);
        rounds
    }

    pub fn settings(&self) -> &Arc<Settings> {
        &self.settings
    }

    pub fn completed(&self) -> u64 {
        self.ledger.completed()
    }

    pub fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub fn spending(&self) -> Option<Spending> {
        self.settings.privacy.map(|privacy| Spending {
            epsilon: self.accountant.epsilon(privacy.delta),
            delta: privacy.delta,
            max_epsilon: privacy.max_epsilon,
            clip: privacy::clip(&privacy, self.ledger.log_clip),
            releases: self.ledger.releases.clone(),
        })
    }

    pub fn serial(&self) -> u64 {
        self.serial
    }

    /// Rises whenever someone who waits should look again.
    pub fn epoch(&self) -> u64 {
        self.epoch
    }

    pub fn usage(&self) -> Usage {
        let state = match self.phase {
            Phase::Idle => "idle",
            Phase::Gathering { .. } | Phase::Choosing { .. } => "gathering",
            Phase::Training { .. } if self.evaluates() => "evaluating",
            Phase::Training { .. } => "training",
            Phase::Unmasking { .. } | Phase::Collecting | Phase::Closing => "aggregating",
            Phase::Failed(..) => "failed",
            Phase::Over { .. } => "finished",
        };
        Usage {
            name: self.settings.name.clone(),
            state: state.into(),
            rounds: self.settings.rounds,
            completed: self.completed(),
            enrolled: self.reports.len() as u32,
            training: self.assignments.len() as u32,
            history: self.ledger.history.clone(),
            evaluations: self.ledger.evaluations.clone(),
            spending: self.spending().map(|it| Spending { releases: Vec::new(), ..it }),
            threshold: self.settings.threshold,
        }
    }

    pub fn handle_tick(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Training { .. }) && !self.is_exchanging() {
            self.drop_where(|_, it| now >= it.until, "it missed the deadline", now);
        }
        let were_untold = !self.untold.is_empty();
        let gone = self.disconnected.iter().filter(|(_, until)| now >= **until);
        for name in Vec::from_iter(gone.map(|(name, _)| name.clone())) {
            self.disconnected.remove(&name);
            for set in [&mut self.awaited, &mut self.reported, &mut self.untold] {
                set.remove(&name);
            }
            // A client may train in silence, but all the others are waiting for its keys.
            if self.is_exchanging() {
                self.drop(&name, "it was disconnected", now);
            }
        }
        if matches!(self.phase, Phase::Over { until } if now >= until) {
            self.untold.clear();
        }
        self.epoch += u64::from(were_untold && self.untold.is_empty());
        self.advance(now);
    }

    fn evaluates(&self) -> bool {
        self.drive.terms.as_ref().is_some_and(|terms| terms.evaluates)
    }

    /// The fewest clients of an attempt.
    fn least(&self) -> usize {
        let least = if self.evaluates() { 1 } else { self.settings.min_clients };
        least.max(self.settings.threshold) as usize
    }

    fn enter(&mut self, phase: Phase) {
        if matches!(phase, Phase::Idle | Phase::Failed(..) | Phase::Over { .. }) {
            self.assignments.append(&mut self.paused);
            self.exchange = None;
        }
        self.phase = phase;
        self.epoch += 1;
    }

    fn begin(&mut self, is_patient: bool, now: Duration) {
        // Reporting anew shows that a client which has been waiting is still alive.
        self.awaited.append(&mut self.reported);
        self.revoked.clear();
        self.exchange = None;
        if self.evaluates() {
            self.paused.append(&mut self.assignments);
            self.tally = Tally::default();
        } else {
            self.assignments.append(&mut self.paused);
            self.tally = std::mem::take(&mut self.next_tally);
        }
        self.serial += 1;
        self.enter(Phase::Gathering { until: now + self.settings.round_deadline(), is_patient });
    }

    fn advance(&mut self, now: Duration) {
        let present = self.reported.len() + self.assignments.len();
        let are_all_finished =
            !self.finished.is_empty() && self.finished.len() == self.reports.len();
        let is_complete = self.completed() >= self.settings.rounds;
        match self.phase {
            Phase::Closing | Phase::Over { .. } => {}
            _ if are_all_finished => self.end(now),
            Phase::Idle if is_complete && self.idle_until.is_some_and(|until| now >= until) => {
                self.end(now)
            }
            Phase::Idle | Phase::Failed(..) => {}
            _ if is_complete && !self.evaluates() => self.end(now),
            Phase::Gathering { until, is_patient }
                if now >= until
                    || !is_patient && self.awaited.is_empty() && present >= self.least() =>
            {
                self.awaited.clear();
                if present >= self.least() {
                    return self.enter(Phase::Choosing { since: now });
                }
                let enrolled = self.reports.len();
                self.fail(
                    format!(
                        "{present} of the {enrolled} enrolled clients reported within the deadline"
                    ),
                    false,
                    now,
                );
            }
            Phase::Training { until } if self.is_exchanging() => self.advance_exchange(until, now),
            Phase::Training { until } => self.advance_training(until, now),
            Phase::Unmasking { until } => self.advance_unmasking(until, now),
            _ => {}
        }
    }

    fn advance_training(&mut self, until: Duration, now: Duration) {
        let counted = self.tally.counted.len();
        // Under privacy, one client's update must not take another's place.
        let takes_all = self.evaluates() || self.rules.is_private();
        let has_enough = !takes_all && counted >= self.settings.enough();
        if now < until && !has_enough && !self.assignments.is_empty() {
            return;
        }
        if !self.rules.is_async() {
            let why = if now >= until {
                "it missed the deadline"
            } else {
                "the round had enough updates"
            };
            self.drop_where(|_, _| true, why, now);
        }
        // Drawing again after too few would make each client likelier than is accounted for.
        let was_drawn = self.rules.terms.release.is_some_and(|it| it.sampling_rate < 1.0);
        if counted < self.least().max(self.rules.settings.threshold as usize) && !was_drawn {
            self.fail(format!("{counted} updates came{}", self.tally.describe_drops()), false, now);
        } else if self.exchange.is_some() {
            self.begin_unmasking(now);
        } else if self.settings.is_custom() && !self.evaluates() {
            self.enter(Phase::Collecting);
        } else {
            self.enter(Phase::Closing);
        }
    }

    /// What the attempt is for, in errors.
    fn purpose(&self) -> String {
        if self.evaluates() {
            "the evaluation".into()
        } else {
            format!("round {}", self.completed() + 1)
        }
    }

    fn fail(&mut self, why: String, is_patient: bool, now: Duration) {
        self.assignments.retain(|_, assignment| assignment.rules.is_async());
        self.failed_attempts += 1;
        if self.failed_attempts <= self.settings.retries {
            return self.begin(is_patient, now);
        }
        let (purpose, least) = (self.purpose(), self.least());
        let name =
            if least == self.settings.threshold as usize { "threshold" } else { "min_clients" };
        let attempts = std::mem::take(&mut self.failed_attempts);
        let why = format!(
            "{purpose} fell short of {name}={least} in {attempts} attempts; in the last, {why}"
        );
        self.give_up(Error::unavailable(why));
    }

    fn give_up(&mut self, error: Error) {
        self.tally = Tally::default();
        self.enter(Phase::Failed(error.into(), None));
    }

    fn end(&mut self, now: Duration) {
        self.assignments.append(&mut self.paused);
        self.untold.append(&mut self.awaited);
        self.untold.append(&mut self.reported);
        self.untold.extend(std::mem::take(&mut self.assignments).into_keys());
        self.enter(Phase::Over { until: now + self.settings.round_deadline().min(CLOSE_TIMEOUT) });
    }

    /// Ends a client's tasks, if it has any.
    fn drop(&mut self, name: &str, why: &str, now: Duration) {
        let is_between = matches!(self.phase, Phase::Idle | Phase::Closing | Phase::Failed(..));
        if let Some(assignment) = self.assignments.remove(name) {
            let tally = if is_between { &mut self.next_tally } else { &mut self.tally };
            tally.drop(name, &assignment, why, now);
        }
        if let Some(assignment) = self.paused.remove(name) {
            self.next_tally.drop(name, &assignment, why, now);
        }
    }

    fn drop_where(&mut self, test: impl Fn(&str, &Assignment) -> bool, why: &str, now: Duration) {
        self.assignments.retain(|name, assignment| {
            let goes = test(name, assignment);
            if goes {
                self.tally.drop(name, assignment, why, now);
            }
            !goes
        });
    }

    /// Whether the clients are still exchanging keys or shares.
    fn is_exchanging(&self) -> bool {
        self.exchange.as_ref().is_some_and(|exchange| exchange.stage < Stage::Updates)
    }
}
