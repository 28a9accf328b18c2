//! The end of an attempt that has its updates. Nothing of it is released before it has been saved.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use chacha20::ChaCha20Rng;
use rand::SeedableRng;
use shardwell_model::limits::MAX_MARKS;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::{EvaluationMark, Ledger, Mark, Outcome};

use super::{Phase, Rounds};
use crate::metrics::{self, Sums};
use crate::secure::Secrets;
use crate::{Rules, privacy};

/// The metrics of an evaluation that the status keeps.
const MARKED_METRICS: usize = 8;

/// What the aggregator needs to conclude an attempt.
pub struct Closing {
    pub rules: Arc<Rules>,
    pub(crate) secrets: Option<Secrets>,
    /// For the noise.
    pub(crate) random: ChaCha20Rng,
    /// In secure aggregation, the next two come with the unmasking of these.
    pub(crate) metric_names: BTreeSet<String>,
    pub(crate) sums: Sums,
    pub(crate) examples: u64,
    ledger: Ledger,
    outcome: Outcome,
}

/// A concluded attempt, whose ledger is to be saved with the new state.
pub struct Closed {
    pub ledger: Ledger,
    pub outcome: Outcome,
}

fn push_mark<T>(marks: &mut Vec<T>, mark: T) {
    marks.push(mark);
    marks.drain(..marks.len().saturating_sub(MAX_MARKS));
}

impl Closing {
    /// `unclipped` counts the updates within the norm, less the others.
    pub(crate) fn finish(self, unclipped: f64) -> Closed {
        let Self { rules, mut random, sums, examples, mut ledger, mut outcome, .. } = self;
        if rules.is_private() {
            outcome.metrics = privacy::means(&rules, &sums, outcome.counted.len(), &mut random);
        } else {
            outcome.metrics = metrics::means(sums, rules.settings.threshold.max(1).into());
            outcome.examples = Some(examples);
        }
        let (round, counted) = (outcome.round, outcome.counted.len() as u32);
        if rules.terms.evaluates {
            let metrics = outcome.metrics.clone().into_iter().take(MARKED_METRICS).collect();
            push_mark(&mut ledger.evaluations, EvaluationMark { round, counted, metrics });
        } else {
            let (dropped, loss) =
                (outcome.dropped.len() as u32, outcome.metrics.get("loss").copied());
            push_mark(&mut ledger.history, Mark { round, counted, dropped, loss });
            ledger.log_clip = privacy::adapt(&rules, ledger.log_clip, unclipped, &mut random);
            ledger.last = Some(outcome.clone());
        }
        Closed { ledger, outcome }
    }
}

impl Rounds {
    /// Once the attempt has its updates, and until `handle_closed`.
    pub fn poll_closing(&mut self) -> Option<Closing> {
        let Phase::Closing = self.phase else { return None };
        let rules = self.rules.clone();
        let mut ledger = self.ledger.clone();
        let round = self.completed() + u64::from(!rules.terms.evaluates);
        let mut outcome = self.tally.outcome(round, &rules);
        if !rules.terms.evaluates {
            self.tally.add_to(&mut ledger, &rules);
        }
        ledger.contributions.retain(|name, _| self.reports.contains_key(name));
        ledger.finished = self.finished.iter().cloned().collect();
        if let Some((privacy, release)) = rules.settings.privacy.zip(rules.terms.release) {
            privacy::record(&mut ledger.releases, release);
            outcome.epsilon = Some(self.accountant.epsilon_after(release, privacy.delta));
        }
        let mut sums = Sums::new();
        let mut examples = 0u64;
        for contribution in self.tally.counted.values() {
            metrics::add(&mut sums, &contribution.metrics, rules.weight(contribution.examples));
            examples = examples.saturating_add(contribution.examples);
        }
        Some(Closing {
            secrets: self.exchange.as_ref().map(|exchange| exchange.secrets(self.serial)),
            random: ChaCha20Rng::from_rng(&mut self.random),
            metric_names: sums.keys().cloned().collect(),
            rules,
            sums,
            examples,
            ledger,
            outcome,
        })
    }

    pub fn handle_closed(&mut self, saved: Result<Closed, Error>, now: Duration) {
        let tally = std::mem::take(&mut self.tally);
        self.failed_attempts = 0;
        // A save that may have succeeded may have released the sum.
        let is_released =
            saved.as_ref().map_or_else(|it| it.kind == ErrorKind::OutcomeUnknown, |_| true);
        if let Some(release) = self.rules.terms.release.filter(|_| is_released) {
            self.accountant.add(release);
            privacy::record(&mut self.ledger.releases, release);
        }
        let phase = match saved {
            Ok(Closed { ledger, outcome }) => {
                self.ledger = ledger;
                if self.evaluates() {
                    self.evaluated = Some((self.drive.id, outcome, tally));
                }
                Phase::Idle
            }
            Err(error) => Phase::Failed(
                error.within(format_args!("{} was undone", self.purpose())).into(),
                None,
            ),
        };
        if matches!(self.phase, Phase::Closing) {
            self.enter(phase);
        }
        self.handle_tick(now);
    }
}
