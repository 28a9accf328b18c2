//! Differential privacy for each client's whole data (McMahan et al., 2018), with adaptive clipping
//! (Andrew et al., 2021). Two federations are neighbours if, in one of them, one client's updates
//! are zero and its scores are the middle of their bounds.

mod accountant;

use chacha20::ChaCha20Rng;
use rand::RngExt;
use rand_distr::StandardNormal;
use shardwell_wire::federated::Privacy;

pub(crate) use self::accountant::{Accountant, record};
use crate::Rules;
use crate::metrics::{Metrics, Sums};

/// The count of unclipped updates takes at most this share of a round's 1 / multiplier².
const COUNT_SHARE: f64 = 0.1;
/// A noisy value is a multiple of its deviation over this. Its last bits would otherwise tell which
/// sums it can have come from (Mironov, 2012).
const STEPS: f64 = 65536.0;
/// An adaptive norm stays within this logarithm of its start.
const MOST_LOG_CLIP: f64 = 30.0;

/// Gaussian, with this deviation.
pub(crate) struct Noise(f64);

fn multiplier(rules: &Rules) -> f64 {
    rules.terms.release.map_or(0.0, |release| release.noise_multiplier)
}

/// The multiplier for the count of unclipped updates, if the norm adapts.
fn count_multiplier(rules: &Rules) -> Option<f64> {
    rules.settings.privacy?.clip_quantile?;
    Some((rules.terms.expected / 10.0).max(multiplier(rules) / COUNT_SHARE.sqrt()))
}

impl Noise {
    /// Together with the count's noise, it costs as much as one sum with the round's multiplier.
    pub(crate) fn of_changes(rules: &Rules) -> Self {
        let whole = multiplier(rules);
        let taken = count_multiplier(rules).map_or(0.0, |own| (whole / own).powi(2));
        Self(rules.terms.clip * whole / (1.0 - taken).sqrt())
    }

    fn added_to(&self, sum: f64, random: &mut ChaCha20Rng) -> f64 {
        let noisy = sum / self.0 + random.sample::<f64, _>(StandardNormal);
        let rounded = (noisy * STEPS).round_ties_even() / STEPS * self.0;
        // The deviation may be zero.
        if rounded.is_finite() { rounded } else { sum }
    }

    pub(crate) fn add(&self, sums: &mut [f64], random: &mut ChaCha20Rng) {
        sums.iter_mut().for_each(|sum| *sum = self.added_to(*sum, random));
    }
}

pub(crate) fn clip(privacy: &Privacy, log_clip: f64) -> f64 {
    privacy.max_norm * privacy.clip_quantile.map_or(1.0, |_| log_clip.exp())
}

/// `unclipped` counts the updates within the norm, less the others.
pub(crate) fn adapt(rules: &Rules, log_clip: f64, unclipped: f64, random: &mut ChaCha20Rng) -> f64 {
    let (Some(Privacy { clip_quantile: Some(quantile), clip_lr, .. }), Some(multiplier)) =
        (rules.settings.privacy, count_multiplier(rules))
    else {
        return log_clip;
    };
    let share = 0.5 + Noise(multiplier).added_to(unclipped, random) / (2.0 * rules.terms.expected);
    (log_clip - clip_lr * (share.clamp(0.0, 1.0) - quantile)).clamp(-MOST_LOG_CLIP, MOST_LOG_CLIP)
}

/// The means of an evaluation of so many clients, each of which is within the bounds.
pub(crate) fn means(
    rules: &Rules,
    sums: &Sums,
    clients: usize,
    random: &mut ChaCha20Rng,
) -> Metrics {
    let bounds = &rules.terms.bounds;
    // A client moves each sum by at most half its range from the middle.
    let deviation = multiplier(rules) * (bounds.len() as f64).sqrt() / 2.0;
    let mean = |(name, bounds): (&String, &shardwell_wire::federated::terms::Bounds)| {
        let sum = sums.get(name).map_or(0.0, |sum| sum.values);
        let noisy = Noise(deviation * (bounds.high - bounds.low)).added_to(sum, random);
        (name.clone(), (noisy / clients as f64).clamp(bounds.low, bounds.high))
    };
    bounds.iter().map(mean).collect()
}
