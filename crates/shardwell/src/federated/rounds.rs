//! Runs a federation's rounds and evaluations.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering::Relaxed;

use prost::Message;
use serde::{Deserialize, Serialize};
use shardwell_federated::Parts;
use shardwell_model::limits::MAX_PAYLOAD_BYTES;
use shardwell_model::{Error as Refusal, random_u64};
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::round_event::Event;
use shardwell_wire::federated::terms::Bounds;
use shardwell_wire::federated::{Drive, Offer, Outcome, Plan, Release, RoundEvent, Terms, put};

use super::channel::Attempt;
use super::driver::call;
use super::options::OWN_SELECTOR;
use super::{BuiltIn, Federation, Random, Selector, Updates, Values, selector, to_text};
use crate::{Error, ErrorKind, Result};

/// What one client has said of a round or of an evaluation.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Score {
    /// As it gave them, whatever `max_examples` is.
    pub examples: u64,
    /// Some may be NaN.
    pub metrics: BTreeMap<String, f64>,
}

/// A round or an evaluation that has ended. Names are in ascending order.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Round {
    /// From 1. For an evaluation, the rounds that had ended.
    pub number: u64,
    /// The clients that were told to join.
    pub joined: Vec<String>,
    /// Those whose updates went into the model.
    pub counted: Vec<String>,
    /// Those that were given up.
    pub dropped: Vec<String>,
    /// Why each of those was.
    pub reasons: BTreeMap<String, String>,
    /// Each one's mean over the updates that have a finite value of it, weighted by examples.
    pub metrics: BTreeMap<String, f64>,
    /// The enrolled clients that had not reported.
    pub absent: Vec<String>,
    /// By counted client, unless there is secure aggregation or privacy.
    pub results: BTreeMap<String, Score>,
    /// Those of all counted clients, unless there is privacy.
    pub examples: Option<u64>,
    /// With privacy, what has been spent so far.
    pub epsilon: Option<f64>,
}

impl Round {
    fn new(outcome: Outcome) -> Self {
        let Outcome {
            round: number,
            joined,
            counted,
            dropped: reasons,
            metrics,
            absent,
            results,
            examples,
            epsilon,
        } = outcome;
        let results = results
            .into_iter()
            .map(|(name, it)| (name, Score { examples: it.examples, metrics: it.metrics }));
        let dropped = reasons.keys().cloned().collect();
        Self {
            number,
            joined,
            counted,
            dropped,
            reasons,
            metrics,
            absent,
            results: results.collect(),
            examples,
            epsilon,
        }
    }
}

/// What a round's clients get beside the model.
#[derive(Clone, Debug, Default)]
pub struct Briefing {
    /// On top of the federation's.
    pub config: Values,
    /// Any bytes.
    pub extra: Vec<u8>,
}

/// What has come of driving a federation.
#[non_exhaustive]
pub enum Step {
    /// A round has ended.
    Ended(Round),
    /// A custom strategy is to conclude these, and the next step then ends their round.
    Updates(Updates),
    /// There are no more rounds, or the next would pass `max_epsilon`.
    Finished,
}

/// How to evaluate. Start from the default.
#[derive(Clone, Debug, Default, Deserialize)]
#[non_exhaustive]
pub struct EvaluationOptions {
    /// By default, all that report.
    pub clients: Option<Vec<String>>,
    /// With privacy, the metrics to release, each with its least and greatest value.
    pub bounds: BTreeMap<String, [f64; 2]>,
    /// With privacy, another than that of the rounds.
    pub noise_multiplier: Option<f64>,
}

impl Federation {
    /// Runs a round, or gives `None` after the last. After an error it can be called again.
    pub fn next_round(&self, selector: &mut dyn Selector) -> Result<Option<Round>> {
        match self.step(Some(selector), &mut |_| Some(Briefing::default()), false)? {
            Step::Ended(round) => Ok(Some(round)),
            Step::Updates(_) => Err(Error::invalid("a custom strategy needs step, not next_round")),
            Step::Finished => Ok(None),
        }
    }

    /// Drives a round until it ends or needs a custom strategy. Without a `selector`, it uses the
    /// federation's. `brief` is given the round's number, and may give up with `None`. If it
    /// `lingers`, the clients stay after the last round.
    pub fn step(
        &self,
        selector: Option<&mut dyn Selector>,
        brief: &mut dyn FnMut(u64) -> Option<Briefing>,
        lingers: bool,
    ) -> Result<Step> {
        if selector.is_none() && self.settings.selector == OWN_SELECTOR {
            let name = self.name();
            return Err(Error::invalid(format!(
                "federation {name:?} has a selector of your own; give it again, or another"
            )));
        }
        let named = serde_json::from_str::<BuiltIn>(&self.settings.selector).ok();
        let lets_draw = selector.is_none() && named.is_none();
        let mut built_in = named.unwrap_or(BuiltIn::Random(Random { seed: 0 }));
        let selector = match selector {
            Some(selector) => selector,
            None => &mut built_in,
        };
        let drive =
            Drive { round: self.seen.load(Relaxed) + 1, lets_draw, lingers, ..Drive::default() };
        let given_up = || Error::new(ErrorKind::Interrupted, "the selector gave up");
        let step = self.drive(drive, |offer| {
            let round = offer.round;
            let plan = selector::plan(offer, selector)?.ok_or_else(given_up)?;
            self.briefed(plan, &brief(round).ok_or_else(given_up)?)
        })?;
        if let Step::Ended(round) = &step {
            self.seen.fetch_max(round.number, Relaxed);
        }
        Ok(step)
    }

    /// Whether this handle has given the last round.
    pub fn is_complete(&self) -> bool {
        self.seen.load(Relaxed) >= self.settings.rounds
    }

    /// Whether secure aggregation or privacy hides each client's results.
    pub fn is_secret(&self) -> bool {
        self.settings.is_secret()
    }

    /// Whether its strategy runs on the driver.
    pub fn is_custom(&self) -> bool {
        self.settings.is_custom()
    }

    /// After the last round, tells the clients to finish, as the next step would. It waits for nothing.
    pub fn finish(&self) -> Result<()> {
        let drive =
            Drive { round: self.seen.load(Relaxed) + 1, only_ends: true, ..Drive::default() };
        let send = |attempt: &mut Attempt<'_>| {
            attempt.send(vec![call(self.name(), Action::Drive(drive.clone()), Vec::new())])
        };
        self.channel.retry(false, send).map(drop)
    }

    /// Has clients score the model, which stays as it is.
    pub fn evaluate(&self, options: &EvaluationOptions, briefing: &Briefing) -> Result<Round> {
        let least = self.settings.threshold.max(1) as usize;
        if let Some(count) = options.clients.as_ref().map(Vec::len).filter(|&it| it < least) {
            let why = format!("an evaluation needs at least {least} clients, not {count}");
            return Err(Error::invalid(why));
        }
        let bounds =
            options.bounds.iter().map(|(name, &[low, high])| (name.clone(), Bounds { low, high }));
        let release = options
            .noise_multiplier
            .map(|noise_multiplier| Release { noise_multiplier, ..Release::default() });
        let terms =
            Terms { evaluates: true, bounds: bounds.collect(), release, ..Terms::default() };
        let step = self.drive(Drive { terms: Some(terms), ..Drive::default() }, |offer| {
            let all = || offer.candidates.iter().map(|it| it.name.clone()).collect();
            let names = options.clients.clone().unwrap_or_else(all);
            let join = names.into_iter().map(|name| (name, String::new())).collect();
            self.briefed(Plan { serial: offer.serial, join, ..Plan::default() }, briefing)
        });
        match step? {
            Step::Ended(evaluation) => Ok(evaluation),
            _ => Err(Error::unexpected("an evaluation")),
        }
    }

    fn briefed(&self, mut plan: Plan, briefing: &Briefing) -> Result<Plan> {
        plan.config = to_text(&briefing.config);
        if !briefing.extra.is_empty() {
            plan.extra =
                self.put(put::Kind::Extra, plan.serial, &Parts::new(vec![&briefing.extra]))?;
        }
        Ok(plan)
    }

    fn drive(&self, drive: Drive, mut choose: impl FnMut(Offer) -> Result<Plan>) -> Result<Step> {
        let id = random_u64();
        let mut plan = Vec::new();
        loop {
            let (_, event) = self.retry(|attempt| {
                let drive = Drive { id, wait_millis: attempt.wait_millis(), ..drive.clone() };
                attempt.send(vec![call(self.name(), Action::Drive(drive), vec![&plan])])
            })?;
            let event =
                RoundEvent::decode(&event[..]).map_err(|_| Error::unexpected("a round's event"))?;
            plan = match event.event {
                None => Vec::new(),
                Some(Event::Offer(offer)) => choose(offer)?.encode_to_vec(),
                Some(Event::Outcome(outcome)) => return Ok(Step::Ended(Round::new(outcome))),
                Some(Event::Updates(updates)) => {
                    return Updates::new(self, updates).map(Step::Updates);
                }
                Some(Event::Failure(failure)) => {
                    return Err(Refusal::from(failure)
                        .within(format_args!("federation {:?}", self.name()))
                        .into());
                }
                Some(Event::Finished(_)) => return Ok(Step::Finished),
            };
            if plan.len() > MAX_PAYLOAD_BYTES {
                return Err(Error::invalid(format!(
                    "the clients' configs are over {MAX_PAYLOAD_BYTES} bytes"
                )));
            }
        }
    }
}
