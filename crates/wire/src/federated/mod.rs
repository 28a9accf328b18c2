//! The types of `proto/federated.proto`, their checks, and where a model's numbers lie.
#![allow(clippy::large_enum_variant, reason = "headers are short-lived")]

mod layout;
mod settings;

use shardwell_model::Error;
use shardwell_model::limits::MAX_REPORT_BYTES;

pub use self::layout::{Layout, MOST_DOUBLE, Section};
use crate::table::settings::check_name_of;

include!(concat!(env!("OUT_DIR"), "/federated.rs"));

/// The integers that float64 holds exactly.
const EXACT: u64 = 1 << 53;

fn check_metrics<'a>(mut names: impl Iterator<Item = &'a String> + Clone) -> Result<(), String> {
    if names.clone().map(|name| name.len() + size_of::<f64>()).sum::<usize>() > MAX_REPORT_BYTES {
        return Err(format!("its metrics are over {MAX_REPORT_BYTES} bytes"));
    }
    names.try_for_each(|name| check_name_of("metric", name))
}

impl Upload {
    /// A metric may be a NaN or an infinity, which no mean includes.
    pub fn check(&self) -> Result<(), String> {
        let is_huge = |value: &f64| value.is_finite() && value.abs() > f32::MAX.into();
        Err(if !(1..EXACT).contains(&self.examples) {
            format!("examples must be from 1 to {}, not {}", EXACT - 1, self.examples)
        } else if let Some((name, value)) = self.metrics.iter().find(|(_, it)| is_huge(it)) {
            format!("its metric {name:?} is {value:e}")
        } else {
            return check_metrics(self.metrics.keys());
        })
    }
}

impl Terms {
    /// Checks what a driver asks of an evaluation.
    pub fn check(&self, settings: &Settings) -> Result<(), String> {
        let noise = self.release.map(|release| release.noise_multiplier);
        let is_sound =
            |it: &terms::Bounds| it.low < it.high && it.low.abs().max(it.high.abs()) < 1e15;
        Err(if settings.privacy.is_none() && (noise.is_some() || !self.bounds.is_empty()) {
            "bounds and noise_multiplier are for a federation with privacy".into()
        } else if settings.privacy.is_some() && self.bounds.is_empty() {
            "with privacy, an evaluation needs its metrics' bounds, as in bounds={\"accuracy\": (0, 1)}".into()
        } else if let Some((name, _)) = self.bounds.iter().find(|(_, it)| !is_sound(it)) {
            format!("the bounds of {name:?} must be within ±1e15, with the low one first")
        } else if noise.is_some_and(|noise| !settings::NOISE.contains(&noise)) {
            format!("noise_multiplier must be within {:?}", settings::NOISE)
        } else {
            return check_metrics(self.bounds.keys());
        })
    }
}

impl Ledger {
    pub fn completed(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.round)
    }

    /// Of the model.
    pub fn version(&self) -> u64 {
        self.completed().wrapping_add(self.replacements)
    }
}

impl From<Error> for Failure {
    fn from(Error { kind, message, .. }: Error) -> Self {
        Self { kind: kind.into(), message }
    }
}

impl From<Failure> for Error {
    fn from(Failure { kind, message }: Failure) -> Self {
        Self::new(kind.into(), message)
    }
}
