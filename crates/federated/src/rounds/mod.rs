//! A federation's rounds. An attempt at one gathers reports, has the driver choose, takes updates,
//! and is closed by whoever holds the model. Every message may be lost, late or repeated.

mod clients;
mod driver;
mod tally;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use shardwell_model::Error;
use shardwell_model::limits::CLOSE_TIMEOUT;
use shardwell_wire::federated::{Failure, Ledger, Settings, Usage};

pub use self::clients::{Admission, Instruction};
use self::tally::Tally;

#[derive(Debug)]
enum Phase {
    Idle,
    /// It is patient if the selector found too few, who may yet come or change.
    Gathering {
        until: Duration,
        is_patient: bool,
    },
    Choosing {
        until: Duration,
    },
    Training {
        until: Duration,
    },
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
    config: String,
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
    finished: BTreeSet<String>,
    /// Those who have yet to hear that they are finished.
    untold: BTreeSet<String>,
    tally: Tally,
    /// For those who are dropped between attempts.
    next_tally: Tally,
    phase: Phase,
    /// Of the attempt, and the ticket of its tasks. Its upper half tells this life from others.
    serial: u64,
    failed_attempts: u32,
    epoch: u64,
}

impl Rounds {
    /// `life` is random.
    pub fn new(
        settings: Arc<Settings>,
        ledger: Ledger,
        clients: impl IntoIterator<Item = String>,
        life: u32,
        now: Duration,
    ) -> Self {
        let reports: BTreeMap<_, _> = clients.into_iter().map(|name| (name, "{}".into())).collect();
        let finished: BTreeSet<_> =
            ledger.finished.iter().filter(|it| reports.contains_key(*it)).cloned().collect();
        let mut rounds = Self {
            awaited: reports.keys().filter(|it| !finished.contains(*it)).cloned().collect(),
            reported: BTreeSet::new(),
            disconnected: BTreeMap::new(),
            revoked: BTreeSet::new(),
            assignments: BTreeMap::new(),
            untold: BTreeSet::new(),
            tally: Tally::default(),
            next_tally: Tally::default(),
            phase: Phase::Idle,
            serial: u64::from(life) << 32,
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
            Phase::Training { .. } => "training",
            Phase::Closing => "aggregating",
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
        }
    }

    /// Once the attempt has its updates: what to save with the new model, before `handle_closed`.
    pub fn poll_closing(&self) -> Option<Ledger> {
        matches!(self.phase, Phase::Closing).then(|| {
            let mut ledger = self.tally.add_to(self.ledger.clone());
            ledger.contributions.retain(|name, _| self.reports.contains_key(name));
            Ledger { finished: self.finished.iter().cloned().collect(), ..ledger }
        })
    }

    pub fn handle_closed(&mut self, saved: Result<Ledger, Error>, now: Duration) {
        self.tally = Tally::default();
        self.failed_attempts = 0;
        let phase = match saved {
            Ok(ledger) => {
                self.ledger = ledger;
                Phase::Idle
            }
            Err(error) => {
                let round = self.completed() + 1;
                Phase::Failed(error.within(format_args!("round {round} was undone")).into(), None)
            }
        };
        if matches!(self.phase, Phase::Closing) {
            self.enter(phase);
        }
        self.handle_tick(now);
    }

    pub fn handle_tick(&mut self, now: Duration) {
        if matches!(self.phase, Phase::Training { .. }) {
            self.drop_where(|it| now >= it.until, "it missed the deadline", now);
        }
        let were_untold = !self.untold.is_empty();
        self.disconnected.retain(|name, until| {
            let sets = [&mut self.awaited, &mut self.reported, &mut self.untold];
            if now >= *until {
                for set in sets {
                    set.remove(name);
                }
            }
            now < *until
        });
        if matches!(self.phase, Phase::Over { until } if now >= until) {
            self.untold.clear();
        }
        self.epoch += u64::from(were_untold && self.untold.is_empty());
        self.advance(now);
    }

    fn enter(&mut self, phase: Phase) {
        self.phase = phase;
        self.epoch += 1;
    }

    fn begin(&mut self, is_patient: bool, now: Duration) {
        // Reporting anew shows that a client which has been waiting is still alive.
        self.awaited.append(&mut self.reported);
        self.revoked.clear();
        self.tally = std::mem::take(&mut self.next_tally);
        self.serial += 1;
        self.enter(Phase::Gathering { until: now + self.settings.round_deadline(), is_patient });
    }

    fn advance(&mut self, now: Duration) {
        let least = self.settings.min_clients as usize;
        let deadline = self.settings.round_deadline();
        let present = self.reported.len() + self.assignments.len();
        let counted = self.tally.counted.len();
        let are_all_finished =
            !self.finished.is_empty() && self.finished.len() == self.reports.len();
        match self.phase {
            Phase::Closing | Phase::Over { .. } => {}
            _ if self.completed() >= self.settings.rounds || are_all_finished => self.end(now),
            Phase::Gathering { until, is_patient }
                if now >= until || !is_patient && self.awaited.is_empty() && present >= least =>
            {
                self.awaited.clear();
                if present >= least {
                    return self.enter(Phase::Choosing { until: now + deadline });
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
            Phase::Training { until }
                if now >= until
                    || counted >= self.settings.enough()
                    || self.assignments.is_empty() =>
            {
                if !self.settings.is_async() {
                    let why = if now >= until {
                        "it missed the deadline"
                    } else {
                        "the round had enough updates"
                    };
                    self.drop_where(|_| true, why, now);
                }
                if counted >= least {
                    return self.enter(Phase::Closing);
                }
                self.fail(
                    format!("{counted} updates came{}", self.tally.describe_drops()),
                    false,
                    now,
                );
            }
            _ => {}
        }
    }

    fn fail(&mut self, why: String, is_patient: bool, now: Duration) {
        self.failed_attempts += 1;
        if self.failed_attempts <= self.settings.retries {
            return self.begin(is_patient, now);
        }
        let round = self.completed() + 1;
        let least = self.settings.min_clients;
        let attempts = std::mem::take(&mut self.failed_attempts);
        let why = format!(
            "round {round} fell short of min_clients={least} in {attempts} attempts; in the last, {why}"
        );
        self.tally = Tally::default();
        self.enter(Phase::Failed(Error::unavailable(why).into(), None));
    }

    fn end(&mut self, now: Duration) {
        self.untold.append(&mut self.awaited);
        self.untold.append(&mut self.reported);
        self.untold.extend(std::mem::take(&mut self.assignments).into_keys());
        self.enter(Phase::Over { until: now + self.settings.round_deadline().min(CLOSE_TIMEOUT) });
    }

    fn drop(&mut self, name: &str, assignment: &Assignment, why: &str, now: Duration) {
        let is_between = matches!(self.phase, Phase::Idle | Phase::Closing | Phase::Failed(..));
        let tally = if is_between { &mut self.next_tally } else { &mut self.tally };
        tally.drop(name, assignment, why, now);
    }

    fn drop_where(&mut self, test: impl Fn(&Assignment) -> bool, why: &str, now: Duration) {
        self.assignments.retain(|name, assignment| {
            let goes = test(assignment);
            if goes {
                self.tally.drop(name, assignment, why, now);
            }
            !goes
        });
    }
}
