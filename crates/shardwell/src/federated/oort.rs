//! Oort (Lai et al., 2021): prefers clients from whom there is much to learn, and who are quick.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use super::Values;
use super::selector::{Instruction, Offer, Selector, joining};

/// Clients are drawn from those within this share of the utility that would just make the round.
const CUTOFF: f64 = 0.95;
/// Utilities are capped at this quantile, so that no client can buy its place with a huge loss.
const CLIP: f64 = 0.95;
const PACER_ROUNDS: usize = 20;
const PACER_START: f64 = 0.3;
const PACER_STEP: f64 = 0.05;

/// Chooses by `examples` times the metric `loss`, with a bonus for having waited and a penalty for
/// being slow. Clients that have never trained are tried in proportion to their `compute_capacity`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Oort {
    /// Any number.
    pub seed: u64,
    /// The share of the first round that goes to new clients.
    pub exploration: f64,
    /// What that is multiplied by in each round.
    pub decay: f64,
    /// How low it goes.
    pub min_exploration: f64,
    /// The exponent of the penalty for being slow.
    pub alpha: f64,
}

impl Default for Oort {
    fn default() -> Self {
        Self { seed: 0, exploration: 0.9, decay: 0.98, min_exploration: 0.2, alpha: 2.0 }
    }
}

/// Allows slower clients whenever the quick ones have less to teach than before.
#[derive(Default, Serialize, Deserialize)]
struct Pacer {
    steps: u32,
    utilities: Vec<f64>,
}

impl Pacer {
    fn note(&mut self, utility: f64) {
        self.utilities.push(utility);
        if self.utilities.len() >= 2 * PACER_ROUNDS {
            let earlier: f64 = self.utilities.drain(..PACER_ROUNDS).sum();
            self.steps += u32::from(earlier > self.utilities.iter().sum());
        }
    }
}

fn number(report: &Values, name: &str) -> Option<f64> {
    report.get(name)?.as_f64().filter(|it| (0.0..=1e30).contains(it))
}

fn quantile(values: impl Iterator<Item = f64>, share: f64) -> f64 {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let at = ((values.len() as f64 * share).ceil() as usize).saturating_sub(1);
    values.get(at).or(values.last()).copied().unwrap_or(0.0)
}

impl Selector for Oort {
    fn select(&mut self, offer: &mut Offer) -> Option<BTreeMap<String, Instruction>> {
        let mut pacer: Pacer = serde_json::from_str(&offer.state).unwrap_or_default();
        let of = |report, name| number(report, name).unwrap_or(0.0);
        let taught = |report| of(report, "examples") * number(report, "loss").unwrap_or(1.0);
        let (known, new): (Vec<_>, Vec<_>) =
            offer.reports.iter().partition(|it| of(it.1, "last_round") >= 1.0);
        let round = offer.round as f64;
        let reports = || known.iter().map(|it| it.1);
        pacer.note(reports().filter(|it| of(it, "last_round") == round - 1.0).map(taught).sum());
        let preferred = quantile(
            reports().map(|it| of(it, "seconds")),
            PACER_START + PACER_STEP * f64::from(pacer.steps),
        );
        let most = quantile(reports().map(taught), CLIP).max(f64::MIN_POSITIVE);
        let utility = |report| {
            let bonus = (0.1 * round.ln() / of(report, "last_round")).sqrt();
            let penalty = (preferred / of(report, "seconds")).min(1.0).powf(self.alpha);
            ((taught(report) / most).min(1.0) + bonus) * penalty
        };

        let share = (self.exploration * self.decay.powf(round - 1.0)).max(self.min_exploration);
        let exploring = ((share * offer.wanted as f64).round() as usize).min(new.len());
        let exploiting = offer.wanted.saturating_sub(exploring).min(known.len());
        let mut ranked: Vec<_> =
            known.iter().map(|&(name, report)| (name, utility(report))).collect();
        ranked.sort_by(|left, right| right.1.total_cmp(&left.1));
        let least = ranked[..exploiting].last().map_or(0.0, |it| CUTOFF * it.1);
        let best = offer.draw(self.seed, ranked.into_iter().filter(|it| it.1 >= least), exploiting);
        let speeds = new
            .iter()
            .map(|&(name, report)| (name, number(report, "compute_capacity").unwrap_or(1.0)));
        let chosen = joining(best.into_iter().chain(offer.draw(
            self.seed,
            speeds,
            offer.wanted - exploiting,
        )));
        offer.state = serde_json::to_string(&pacer).expect("plain data");
        Some(chosen)
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_slow_get_their_turn_once_the_quick_have_less_to_teach() {
        let mut state = String::new();
        let mut chosen = Vec::new();
        for round in 2..200 {
            let report = |loss: f64, seconds, last_round: u64| {
                let report = json!({"examples": 1, "loss": loss, "seconds": seconds, "last_round": last_round});
                report.as_object().unwrap().clone()
            };
            let reports = [
                ("quick".into(), report(1.0 / round as f64, 1, round - 1)),
                ("slow".into(), report(1.0, 100, 1)),
            ];
            let mut offer = Offer { round, attempt: 1, wanted: 1, reports: reports.into(), state };
            chosen.extend(Oort::default().select(&mut offer).unwrap().into_keys());
            state = offer.state;
        }
        assert!(
            chosen[..100].iter().all(|it| it == "quick")
                && chosen[150..].iter().all(|it| it == "slow")
        );
    }
}
