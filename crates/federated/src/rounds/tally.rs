//! What has come of one attempt at a round.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shardwell_wire::federated::{Contribution, Ledger, Outcome, Score};

use super::Assignment;
use crate::Rules;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) joined: BTreeSet<String>,
    pub(super) absent: Vec<String>,
    pub(super) counted: BTreeMap<String, Contribution>,
    /// Why, and after how long.
    dropped: BTreeMap<String, (String, Duration)>,
    pub(super) selector_state: String,
}

impl Tally {
    pub(super) fn drop(&mut self, name: &str, assignment: &Assignment, why: &str, now: Duration) {
        let why = assignment.error.as_deref().unwrap_or(why);
        self.dropped.insert(name.into(), (why.into(), now - assignment.since));
    }

    pub(super) fn describe_drops(&self) -> String {
        let some = self.dropped.iter().take(3);
        some.map(|(name, (why, _))| format!("; {name:?} was dropped: {why}")).collect()
    }

    /// Notes what each client did in a round. If that is secret, only that it took part.
    pub(super) fn add_to(&self, ledger: &mut Ledger, rules: &Rules) {
        let round = ledger.completed() + 1;
        for (name, (_, time)) in &self.dropped {
            let last = ledger.contributions.entry(name.clone()).or_default();
            last.round = round;
            last.seconds = time.as_secs_f64();
        }
        for (name, contribution) in &self.counted {
            let mut contribution = contribution.clone();
            if rules.settings.is_secret() {
                contribution.examples = 0;
                contribution.metrics.clear();
            }
            ledger.contributions.insert(name.clone(), contribution);
        }
        ledger.selector_state.clone_from(&self.selector_state);
    }

    /// Without what has to be added up.
    pub(super) fn outcome(&self, round: u64, rules: &Rules) -> Outcome {
        let score = |(name, it): (&String, &Contribution)| {
            (name.clone(), Score { examples: it.examples, metrics: it.metrics.clone() })
        };
        let shown = (!rules.settings.is_secret()).then_some(&self.counted);
        Outcome {
            round,
            joined: self.joined.iter().cloned().collect(),
            counted: self.counted.keys().cloned().collect(),
            dropped: self.dropped.iter().map(|(name, it)| (name.clone(), it.0.clone())).collect(),
            absent: self.absent.clone(),
            results: shown.into_iter().flatten().map(score).collect(),
            ..Outcome::default()
        }
    }
}
