//! Who takes part in a round.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use shardwell_wire::federated::{self as messages, Plan};

use super::{Values, from_text, to_text};
use crate::Result;

/// What a client is told.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[non_exhaustive]
pub enum Instruction {
    /// To train, with these settings on top of the federation's config.
    Join(Values),
    /// To sit this round out.
    Wait,
    /// That it is not needed again.
    Finish,
}

/// What a selector chooses from.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Offer {
    /// From 1.
    pub round: u64,
    /// At this round, from 1.
    pub attempt: u32,
    /// How many should join.
    pub wanted: usize,
    /// By client: what it reports, and once it has taken part its last metrics, `examples`,
    /// `seconds` and `last_round`.
    pub reports: BTreeMap<String, Values>,
    /// What the selector left here in the last round. It is saved with each.
    pub state: String,
}

/// Chooses a round's clients.
pub trait Selector {
    /// Whoever is left out waits. `None` gives up, with [`Interrupted`](crate::ErrorKind::Interrupted).
    fn select(&mut self, offer: &mut Offer) -> Option<BTreeMap<String, Instruction>>;
}

/// Chooses uniformly. The same seed, round and clients give the same choice.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Random {
    /// Any number.
    pub seed: u64,
}

impl Selector for Random {
    fn select(&mut self, offer: &mut Offer) -> Option<BTreeMap<String, Instruction>> {
        Some(joining(offer.draw(
            self.seed,
            offer.reports.keys().map(|name| (name, 1.0)),
            offer.wanted,
        )))
    }
}

pub(super) fn joining<'a>(
    names: impl IntoIterator<Item = &'a String>,
) -> BTreeMap<String, Instruction> {
    names.into_iter().map(|name| (name.clone(), Instruction::Join(Values::new()))).collect()
}

impl Offer {
    /// One after another, each in proportion to its weight.
    pub(super) fn draw<'a>(
        &self,
        seed: u64,
        weights: impl Iterator<Item = (&'a String, f64)>,
        count: usize,
    ) -> Vec<&'a String> {
        let seed = shardwell_model::Random::new(seed, self.round).bits() ^ u64::from(self.attempt);
        let time = |name: &str| {
            -(-shardwell_model::Random::new(seed, crate::hash_id(name) as u64).unit()).ln_1p()
        };
        let mut arrivals: Vec<_> =
            weights.map(|(name, weight)| (time(name) / weight.max(1e-300), name)).collect();
        arrivals.sort_by(|left, right| left.0.total_cmp(&right.0));
        arrivals.into_iter().take(count).map(|it| it.1).collect()
    }
}

pub(super) fn plan(offer: messages::Offer, selector: &mut dyn Selector) -> Result<Option<Plan>> {
    let mut reports = BTreeMap::new();
    for candidate in offer.candidates {
        let mut report = from_text(&candidate.report)?;
        if let Some(last) = candidate.last {
            let finite = last.metrics.into_iter().filter(|(_, value)| value.is_finite());
            report.extend(finite.map(|(name, value)| (name, value.into())));
            report.extend((last.examples > 0).then(|| ("examples".into(), last.examples.into())));
            report.extend([
                ("seconds".into(), last.seconds.into()),
                ("last_round".into(), last.round.into()),
            ]);
        }
        reports.insert(candidate.name, report);
    }
    let mut plan = Plan { serial: offer.serial, ..Plan::default() };
    let wanted = offer.wanted as usize;
    let mut offer = Offer {
        round: offer.round,
        attempt: offer.attempt,
        wanted,
        reports,
        state: offer.selector_state,
    };
    let Some(instructions) = selector.select(&mut offer) else { return Ok(None) };
    for (name, instruction) in instructions {
        match instruction {
            Instruction::Join(config) => _ = plan.join.insert(name, to_text(&config)),
            Instruction::Wait => {}
            Instruction::Finish => plan.finish.push(name),
        }
    }
    Ok(Some(Plan { selector_state: offer.state, ..plan }))
}
