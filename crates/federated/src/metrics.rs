//! What is added up beside the changes: the clients' weights, and their metrics.

use std::collections::BTreeMap;

use crate::Rules;

pub(crate) type Metrics = BTreeMap<String, f64>;

/// One metric of the clients that have a finite value of it.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct Sum {
    /// Of each value times its client's weight.
    pub(crate) values: f64,
    pub(crate) weights: f64,
    pub(crate) clients: u64,
}

pub(crate) type Sums = BTreeMap<String, Sum>;

/// What an attempt's updates add up to, beside their changes.
#[derive(Clone, Copy, Default)]
pub(crate) struct Totals {
    /// What the buffers' sums and the weights' are to be divided by.
    pub(crate) weights: [f64; 2],
    /// The updates that were within the norm, less those that were not.
    pub(crate) unclipped: f64,
}

pub(crate) fn add(sums: &mut Sums, metrics: &Metrics, weight: u64) {
    for (name, value) in metrics.iter().filter(|(_, value)| value.is_finite()) {
        let sum = sums.entry(name.clone()).or_default();
        sum.values += weight as f64 * value;
        sum.weights += weight as f64;
        sum.clients += 1;
    }
}

/// Leaves out a metric that fewer than `least` clients have.
pub(crate) fn means(sums: Sums, least: u64) -> Metrics {
    let common = sums.into_iter().filter(|(_, sum)| sum.clients >= least);
    common.map(|(name, sum)| (name, sum.values / sum.weights)).collect()
}

impl Rules {
    /// What may leave a client. Under privacy, that is a value within the bounds of each metric
    /// that has any, which is their middle if the client has none.
    pub(crate) fn disclosed(&self, metrics: &Metrics) -> Metrics {
        if !self.is_private() {
            return metrics.clone();
        }
        let bounded = self.terms.bounds.iter().map(|(name, bounds)| {
            let value = metrics.get(name).copied().filter(|value| !value.is_nan());
            let value = value.unwrap_or(bounds.low.midpoint(bounds.high));
            (name.clone(), value.max(bounds.low).min(bounds.high))
        });
        bounded.collect()
    }
}
