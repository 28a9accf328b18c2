//! Rényi accounting of the sampled Gaussian mechanism (Mironov, Talwar and Zhang, 2019), which
//! becomes an epsilon as in Canonne, Kamath and Steinke (2020).

use std::f64::consts::TAU;

use shardwell_wire::federated::Release;

/// Below this multiplier no use is made of sampling, whose integral would need too fine a grid.
const LEAST_SAMPLED_NOISE: f64 = 0.05;
/// The integral covers so many deviations on each side.
const DEVIATIONS: f64 = 12.0;

/// They are those of Google's `dp-accounting`, so that users can check the result with it.
fn orders() -> impl Iterator<Item = f64> {
    let low = (11..110).map(|tenths| f64::from(tenths) / 10.0);
    low.chain((11..64).chain([128, 256, 512, 1024]).map(f64::from))
}

fn log_sum(logs: impl Iterator<Item = f64>) -> f64 {
    let logs = Vec::from_iter(logs);
    let most = logs.iter().copied().fold(f64::NEG_INFINITY, f64::max);
    most + logs.iter().map(|log| (log - most).exp()).sum::<f64>().ln()
}

/// The divergence of one release.
fn divergence(release: Release, order: f64) -> f64 {
    let Release { sampling_rate: rate, noise_multiplier: noise, .. } = release;
    let spread = 2.0 * noise * noise;
    if rate >= 1.0 || noise < LEAST_SAMPLED_NOISE {
        return order / spread;
    }
    let (log_in, log_out) = (rate.ln(), (-rate).ln_1p());
    let log_moment = if order.fract() == 0.0 {
        let terms = (0..=order as u32).map(f64::from).scan(0.0, |log_choices, drawn| {
            let term = *log_choices + drawn * log_in + (order - drawn) * log_out;
            *log_choices += ((order - drawn) / (drawn + 1.0)).ln();
            Some(term + drawn * (drawn - 1.0) / spread)
        });
        log_sum(terms)
    } else {
        // The integrand is smooth, so the error of an even grid falls exponentially.
        let step = noise.min(noise * noise) / 2.0;
        let points = ((order + 2.0 * DEVIATIONS * noise) / step) as u32;
        let terms = (0..=points).map(|at| f64::from(at) * step - DEVIATIONS * noise).map(|x| {
            let drawn = log_in + (2.0 * x - 1.0) / spread;
            let mixed = drawn.max(log_out) + (-(drawn - log_out).abs()).exp().ln_1p();
            order * mixed - x * x / spread
        });
        log_sum(terms) + (step / (noise * TAU.sqrt())).ln()
    };
    log_moment.max(f64::EPSILON) / (order - 1.0)
}

/// Adds a release to a list, in which equal ones share an entry.
pub(crate) fn record(releases: &mut Vec<Release>, release: Release) {
    match releases.iter_mut().find(|it| Release { count: release.count, ..**it } == release) {
        Some(same) => same.count += release.count,
        None => releases.push(release),
    }
}

/// The divergences of all releases so far, by order.
#[derive(Clone)]
pub(crate) struct Accountant {
    spent: Vec<f64>,
    /// Those of the last kind of release, which mostly comes again.
    last: (Release, Vec<f64>),
}

impl Accountant {
    pub(crate) fn new(releases: &[Release]) -> Self {
        let spent = orders().map(|_| 0.0).collect();
        let mut accountant = Self { spent, last: Default::default() };
        releases.iter().for_each(|&release| accountant.add(release));
        accountant
    }

    fn with(&mut self, release: Release) -> Vec<f64> {
        let one = Release { count: 1, ..release };
        if self.last.0 != one {
            self.last = (one, orders().map(|order| divergence(one, order)).collect());
        }
        self.spent
            .iter()
            .zip(&self.last.1)
            .map(|(spent, each)| spent + release.count as f64 * each)
            .collect()
    }

    pub(crate) fn add(&mut self, release: Release) {
        self.spent = self.with(release);
    }

    pub(crate) fn epsilon(&self, delta: f64) -> f64 {
        epsilon(&self.spent, delta)
    }

    pub(crate) fn epsilon_after(&mut self, release: Release, delta: f64) -> f64 {
        epsilon(&self.with(release), delta)
    }
}

fn epsilon(divergences: &[f64], delta: f64) -> f64 {
    let bound = |(order, &divergence): (f64, &f64)| {
        // A divergence bounds the total variation, and delta covers that much.
        if -(-divergence).exp_m1() <= delta * delta {
            return 0.0;
        }
        divergence + (-order.recip()).ln_1p() - (delta * order).ln() / (order - 1.0)
    };
    orders().zip(divergences).map(bound).fold(f64::INFINITY, f64::min).max(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_integral_agrees_with_the_sum_beside_it() {
        for (rate, noise) in [(0.3, 0.2), (0.01, 1.0), (0.9, 5.0), (0.002, 0.7), (0.5, 300.0)] {
            let release = Release { sampling_rate: rate, noise_multiplier: noise, count: 1 };
            for order in [2.0, 7.0] {
                let ratio = divergence(release, order + 1e-9) / divergence(release, order);
                assert!((ratio - 1.0).abs() < 1e-6, "{release:?} at {order}: {ratio}");
            }
        }
    }
}
