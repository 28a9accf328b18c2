//! The server's step, from the mean change.

use multiversion::multiversion;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{MOST_DOUBLE, Settings, Strategy};

/// Sets the moments that follow a first model.
pub fn begin_state(settings: &Settings, state: &mut [f32]) {
    let layout = settings.layout();
    let tau = settings.rule().tau;
    let moments = &mut state[layout.words()..];
    let (first, second) = moments.split_at_mut(layout.weights().min(moments.len()));
    first.fill(0.0);
    second.fill((tau * tau) as f32);
}

pub(crate) trait Weight: Copy + Into<f64> {
    /// Finite updates must never make an infinite model.
    fn store(value: f64) -> Self;
}

impl Weight for f32 {
    #[inline(always)]
    fn store(value: f64) -> Self {
        (value as f32).clamp(f32::MIN, f32::MAX)
    }
}

impl Weight for f64 {
    #[inline(always)]
    fn store(value: f64) -> Self {
        value.clamp(-MOST_DOUBLE, MOST_DOUBLE)
    }
}

#[multiversion(targets = "simd")]
pub(crate) fn step<W: Weight>(
    strategy: Strategy,
    changes: &[f64],
    weights: &mut [W],
    moments: [&mut [f32]; 2],
) {
    let Strategy { lr, beta1, beta2, tau, .. } = strategy;
    let [first, second] = moments;
    let pairs = weights.iter_mut().zip(changes);
    let advance = |weight: &mut W, by: f64| *weight = W::store((*weight).into() + by);
    match strategy.kind() {
        Kind::FedAvgM => {
            for ((weight, change), momentum) in pairs.zip(first) {
                let velocity = beta1 * f64::from(*momentum) + change;
                advance(weight, lr * velocity);
                *momentum = f32::store(velocity);
            }
        }
        kind @ (Kind::FedAdam | Kind::FedYogi) => {
            for (((weight, change), first), second) in pairs.zip(first).zip(second) {
                let square = change * change;
                let old = f64::from(*second);
                let mean = beta1 * f64::from(*first) + (1.0 - beta1) * change;
                let sign = f64::from(square > old) - f64::from(square < old);
                let gain = if kind == Kind::FedYogi { square * sign } else { square - old };
                let variance = old + (1.0 - beta2) * gain;
                advance(weight, lr * mean / (variance.sqrt() + tau));
                *first = f32::store(mean);
                *second = f32::store(variance);
            }
        }
        kind => {
            let lr = if kind == Kind::FedBuff { lr } else { 1.0 };
            pairs.for_each(|(weight, change)| advance(weight, lr * change));
        }
    }
}
