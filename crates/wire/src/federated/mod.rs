//! The types of `proto/federation.proto`, their checks, and where a model's numbers lie.
#![allow(clippy::large_enum_variant, reason = "headers are short-lived")]

use std::collections::HashSet;
use std::ops::{Range, RangeInclusive};
use std::time::Duration;

use prost::Message;
use shardwell_model::Error;
use shardwell_model::limits::{
    MAX_AXES, MAX_CLIENTS, MAX_EXTRA_BYTES, MAX_REPORT_BYTES, MAX_SETTINGS_BYTES,
};

use self::strategy::Kind;
use crate::table::settings::check_name_of;

include!(concat!(env!("OUT_DIR"), "/federated.rs"));

/// The integers that float64 holds exactly.
const EXACT: u64 = 1 << 53;
const MOST_NUMBERS: u64 = 1 << 40;
/// What a checkpoint needs beside the arrays.
const LEDGER_BYTES: usize = 128 << 20;

/// How many numbers of each kind a model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub buffers: usize,
    pub weights: usize,
}

impl Layout {
    /// In float32's size.
    pub fn words(self) -> usize {
        2 * self.buffers + self.weights
    }

    pub fn split(self, words: &[f32]) -> (&[f64], &[f32]) {
        let (buffers, rest) = words.split_at(2 * self.buffers);
        (bytemuck::cast_slice(buffers), &rest[..self.weights])
    }
}

impl Tensor {
    pub fn size(&self) -> usize {
        self.shape.iter().fold(1, |size: usize, &axis| size.saturating_mul(axis as usize))
    }

    pub fn is_whole(&self) -> bool {
        self.dtype != "float32"
    }

    /// What its dtype holds, if that is one.
    fn bounds(&self) -> Option<RangeInclusive<f64>> {
        let (kind, bits) = match &self.dtype[..] {
            "float32" => return Some(f32::MIN.into()..=f32::MAX.into()),
            "bool" => return Some(0.0..=1.0),
            name => name.split_once("int")?,
        };
        let bits = [8, 16, 32, 64].into_iter().find(|it| it.to_string() == bits)?;
        let span = 2f64.powi(bits);
        let exact = EXACT as f64 - 1.0;
        match kind {
            "" => Some((-span / 2.0).max(-exact)..=(span / 2.0 - 1.0).min(exact)),
            "u" => Some(0.0..=(span - 1.0).min(exact)),
            _ => None,
        }
    }

    /// Names the first value that it cannot hold.
    pub fn check_values(&self, values: impl IntoIterator<Item = f64>) -> Result<(), String> {
        let bounds = self.bounds().expect("the settings were checked");
        let what = match values.into_iter().find(|value| !bounds.contains(value)) {
            None => return Ok(()),
            Some(value) if value.is_nan() => "a NaN".into(),
            Some(value) if value.is_infinite() => "an infinity".into(),
            Some(value) => format!("{value:e}, outside {:e} to {:e}", bounds.start(), bounds.end()),
        };
        Err(format!("{:?} holds {what}", self.name))
    }
}

impl Strategy {
    /// The numbers of state for each weight.
    pub fn moments(&self) -> usize {
        match self.kind() {
            Kind::FedAvgM => 1,
            Kind::FedAdam | Kind::FedYogi => 2,
            _ => 0,
        }
    }

    /// Whether it needs all of a round's updates at once.
    pub fn is_robust(&self) -> bool {
        matches!(self.kind(), Kind::TrimmedMean | Kind::Median)
    }

    pub fn check(&self) -> Result<(), String> {
        let kind = Kind::try_from(self.kind).map_err(|_| "the strategy is of no known kind")?;
        let beta1 = if kind == Kind::FedAvgM { "momentum" } else { "betas" };
        let tau = if self.moments() == 2 { 1e-18 } else { 0.0 };
        for (name, value, range) in [
            ("lr", self.lr, 0.0..1e18),
            (beta1, self.beta1, 0.0..1.0),
            ("betas", self.beta2, 0.0..1.0),
            ("tau", self.tau, tau..1e18),
            ("mu", self.mu, 0.0..1e18),
            ("trim", self.trim, 0.0..0.5),
            ("buffer_size", self.buffer_size.into(), f64::from(kind == Kind::FedBuff)..1e18),
        ] {
            if !range.contains(&value) {
                let Range { start, end } = range;
                return Err(format!("{name} must be from {start:?} to below {end:?}, not {value}"));
            }
        }
        Ok(())
    }
}

impl Settings {
    pub fn rule(&self) -> Strategy {
        self.strategy.unwrap_or_default()
    }

    /// Whether clients go on training from one round into the next.
    pub fn is_async(&self) -> bool {
        self.rule().kind() == Kind::FedBuff
    }

    /// The updates that end a round.
    pub fn enough(&self) -> usize {
        (if self.is_async() { self.rule().buffer_size } else { self.clients_per_round }) as usize
    }

    pub fn round_deadline(&self) -> Duration {
        Duration::from_secs_f64(self.deadline)
    }

    pub fn layout(&self) -> Layout {
        let of =
            |kind| self.tensors.iter().filter(move |it| it.is_buffer == kind).map(Tensor::size);
        let [buffers, weights] = [true, false].map(|kind| of(kind).fold(0, usize::saturating_add));
        Layout { buffers, weights }
    }

    /// Those of a model together with the strategy's state.
    pub fn state_words(&self) -> usize {
        self.layout().words() + self.rule().moments() * self.layout().weights
    }

    /// Each tensor, with its place among the buffers' numbers or among the weights.
    pub fn places(&self) -> impl Iterator<Item = (&Tensor, Range<usize>)> {
        self.tensors.iter().scan([0, 0], |ends, tensor| {
            let end = &mut ends[usize::from(tensor.is_buffer)];
            *end += tensor.size();
            Some((tensor, *end - tensor.size()..*end))
        })
    }

    pub fn check(&self) -> Result<(), String> {
        check_name_of("federation", &self.name).and(self.rule().check())?;
        if self.encoded_len() > MAX_SETTINGS_BYTES {
            return Err(format!(
                "the config and the tensors' names are over {MAX_SETTINGS_BYTES} bytes"
            ));
        }
        let mut names = HashSet::new();
        for tensor @ Tensor { name, dtype, .. } in &self.tensors {
            check_name_of("tensor", name)?;
            if !names.insert(name) || tensor.shape.len() > MAX_AXES {
                return Err(format!("{name:?} is there twice, or has over {MAX_AXES} axes"));
            }
            if tensor.bounds().is_none() || tensor.is_whole() && !tensor.is_buffer {
                return Err(format!("{name:?} cannot be of type {dtype:?}"));
            }
        }
        let Layout { buffers, weights } = self.layout();
        let least = self.min_clients as usize;
        let each = self.clients_per_round as usize;
        let most = MAX_EXTRA_BYTES - LEDGER_BYTES;
        Err(if !(1..MOST_NUMBERS).contains(&(buffers.saturating_add(weights) as u64)) {
            "the model has no numbers, or more than any machine holds".into()
        } else if !(1..EXACT).contains(&self.rounds) || self.keep == Some(0) {
            "rounds and keep are at least 1".into()
        } else if !(1..=MAX_CLIENTS).contains(&each) {
            format!("clients_per_round must be from 1 to {MAX_CLIENTS}, not {each}")
        } else if !(1..=each.min(self.enough())).contains(&least) {
            let most = each.min(self.enough());
            format!("min_clients must be from 1 to the {most} updates of a round, not {least}")
        } else if !(self.deadline > 0.0 && self.deadline <= 1e9) {
            format!("deadline must be above zero and at most 1e9 seconds, not {}", self.deadline)
        } else if self.max_norm.is_some_and(|it| !(it > 0.0 && it.is_finite())) {
            "max_norm must be finite and above zero".into()
        } else if Encoding::try_from(self.upload).is_err() {
            "upload is of no known kind".into()
        } else if self.checkpoint.is_some() && 4 * self.state_words() > most {
            format!("a checkpoint holds {most} bytes of a model and its strategy's state")
        } else {
            return Ok(());
        })
    }

    /// Whether a model and a state that were made under `old` will do.
    pub fn check_change(&self, old: &Self) -> Result<(), String> {
        let describe = |it: Option<&Tensor>| {
            it.map_or("nothing".into(), |it| {
                let role = if it.is_buffer { ", a buffer" } else { "" };
                format!("{:?} ({} of shape {:?}{role})", it.name, it.dtype, it.shape)
            })
        };
        let pairs = (0..old.tensors.len().max(self.tensors.len()))
            .map(|at| (old.tensors.get(at), self.tensors.get(at)));
        let was = old.rule().kind();
        let is = self.rule().kind();
        Err(match pairs.into_iter().find(|(old, new)| old != new) {
            _ if old.name != self.name => format!("its checkpoint is of federation {:?}", old.name),
            Some((old, new)) => format!("its model has {}, not {}", describe(old), describe(new)),
            None if was != is => format!("its strategy is {was:?}, not {is:?}"),
            None => return Ok(()),
        })
    }
}

impl Upload {
    pub fn check(&self) -> Result<(), String> {
        let fits = |value: &f64| value.abs() <= f32::MAX.into();
        let bytes: usize = self.metrics.keys().map(|name| name.len() + size_of::<f64>()).sum();
        Err(if !(1..EXACT).contains(&self.examples) {
            format!("examples must be from 1 to {}, not {}", EXACT - 1, self.examples)
        } else if bytes > MAX_REPORT_BYTES {
            format!("its metrics are over {MAX_REPORT_BYTES} bytes")
        } else if let Some((name, value)) = self.metrics.iter().find(|(_, it)| !fits(it)) {
            format!("its metric {name:?} is {value:e}")
        } else {
            return self.metrics.keys().try_for_each(|name| check_name_of("metric", name));
        })
    }
}

impl Ledger {
    pub fn completed(&self) -> u64 {
        self.last.as_ref().map_or(0, |last| last.round)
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
