//! What has come of one attempt at a round.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use shardwell_model::limits::MAX_MARKS;
use shardwell_wire::federated::{Contribution, Ledger, Mark, Outcome};

use super::Assignment;

#[derive(Default)]
pub(super) struct Tally {
    pub(super) joined: BTreeSet<String>,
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

    pub(super) fn add_to(&self, mut ledger: Ledger) -> Ledger {
        let round = ledger.completed() + 1;
        let mut sums = BTreeMap::<_, [f64; 2]>::new();
        for (name, (_, time)) in &self.dropped {
            let last = ledger.contributions.entry(name.clone()).or_default();
            last.round = round;
            last.seconds = time.as_secs_f64();
        }
        for (name, contribution) in &self.counted {
            for (metric, value) in &contribution.metrics {
                let examples = contribution.examples as f64;
                let [sum, total] = sums.entry(metric).or_default();
                *sum += examples * value;
                *total += examples;
            }
            ledger.contributions.insert(name.clone(), contribution.clone());
        }
        let outcome = Outcome {
            round,
            joined: self.joined.iter().cloned().collect(),
            counted: self.counted.keys().cloned().collect(),
            dropped: self
                .dropped
                .iter()
                .map(|(name, (why, _))| (name.clone(), why.clone()))
                .collect(),
            metrics: sums
                .into_iter()
                .map(|(name, [sum, total])| (name.clone(), sum / total))
                .collect(),
        };
        let counted = self.counted.len() as u32;
        let dropped = self.dropped.len() as u32;
        ledger.history.push(Mark {
            round,
            counted,
            dropped,
            loss: outcome.metrics.get("loss").copied(),
        });
        ledger.history.drain(..ledger.history.len().saturating_sub(MAX_MARKS));
        Ledger { last: Some(outcome), selector_state: self.selector_state.clone(), ..ledger }
    }
}
