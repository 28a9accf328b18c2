//! A federation's settings: their checks, and what opening it again may change.

use std::collections::HashSet;
use std::ops::Range;
use std::time::Duration;

use prost::Message;
use shardwell_model::limits::{MAX_AXES, MAX_CLIENTS, MAX_EXTRA_BYTES, MAX_SETTINGS_BYTES};

use super::strategy::Kind;
use super::tensor::Role;
use super::{EXACT, Encoding, Privacy, Settings, Strategy, Tensor};
use crate::table::settings::check_name_of;

const MOST_NUMBERS: usize = 1 << 40;
/// What a checkpoint needs beside the arrays.
const LEDGER_BYTES: usize = 128 << 20;
pub(super) const NOISE: Range<f64> = 0.0..1e6;

fn check_ranges<const N: usize>(all: [(&str, f64, Range<f64>); N]) -> Result<(), String> {
    match all.into_iter().find(|(_, value, range)| !range.contains(value)) {
        Some((name, value, Range { start, end })) => {
            Err(format!("{name} must be from {start:?} to below {end:?}, not {value}"))
        }
        None => Ok(()),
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

    /// Whether a round's updates are kept until it ends.
    pub fn keeps_updates(&self) -> bool {
        matches!(self.kind(), Kind::TrimmedMean | Kind::Median | Kind::Custom)
    }

    pub fn check(&self) -> Result<(), String> {
        let kind = Kind::try_from(self.kind).map_err(|_| "the strategy is of no known kind")?;
        let beta1 = if kind == Kind::FedAvgM { "momentum" } else { "betas" };
        let tau = if self.moments() == 2 { 1e-18 } else { 0.0 };
        check_ranges([
            ("lr", self.lr, 0.0..1e18),
            (beta1, self.beta1, 0.0..1.0),
            ("betas", self.beta2, 0.0..1.0),
            ("tau", self.tau, tau..1e18),
            ("mu", self.mu, 0.0..1e18),
            ("trim", self.trim, 0.0..0.5),
            ("buffer_size", self.buffer_size.into(), f64::from(kind == Kind::FedBuff)..1e18),
        ])
    }
}

impl Privacy {
    pub fn check(&self) -> Result<(), String> {
        check_ranges([
            ("noise_multiplier", self.noise_multiplier, NOISE),
            ("max_norm", self.max_norm, 1e-18..1e18),
            ("delta", self.delta, 1e-100..1.0),
            ("max_epsilon", self.max_epsilon.unwrap_or(1.0), 1e-9..1e18),
            ("clip_quantile", self.clip_quantile.unwrap_or(0.5), 1e-9..1.0),
            ("clip_lr", self.clip_lr, 0.0..10.0),
        ])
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

    pub fn is_custom(&self) -> bool {
        self.rule().kind() == Kind::Custom
    }

    pub fn is_secure(&self) -> bool {
        self.threshold > 0
    }

    /// Whether nothing may be told of a single client's data.
    pub fn is_secret(&self) -> bool {
        self.is_secure() || self.privacy.is_some()
    }

    /// The updates that end a round.
    pub fn enough(&self) -> usize {
        (if self.is_async() { self.rule().buffer_size } else { self.clients_per_round }) as usize
    }

    pub fn round_deadline(&self) -> Duration {
        Duration::from_secs_f64(self.deadline)
    }

    /// Those of a model together with the strategy's moments.
    pub fn state_words(&self) -> usize {
        self.layout().words() + self.rule().moments() * self.layout().weights()
    }

    pub fn check(&self) -> Result<(), String> {
        check_name_of("federation", &self.name).and(self.rule().check())?;
        self.check_tensors()?;
        let least = self.min_clients as usize;
        let each = self.clients_per_round as usize;
        let most = MAX_EXTRA_BYTES - LEDGER_BYTES;
        let saved_bytes = self.fixed_bytes().max(4 * self.state_words());
        Err(if !(1..EXACT).contains(&self.rounds) || self.keep == Some(0) {
            "rounds must be given, and like keep be at least 1".into()
        } else if !(1..=MAX_CLIENTS).contains(&each) {
            format!("clients_per_round must be from 1 to {MAX_CLIENTS}, not {each}")
        } else if !(1..=each.min(self.enough())).contains(&least) {
            let most = each.min(self.enough());
            format!("min_clients must be from 1 to the {most} updates of a round, not {least}")
        } else if !(self.deadline > 0.0 && self.deadline <= 1e9) {
            format!("deadline must be above zero and at most 1e9 seconds, not {}", self.deadline)
        } else if self.max_norm.is_some_and(|it| !(it > 0.0 && it.is_finite())) {
            "max_norm must be finite and above zero".into()
        } else if self.max_examples == Some(0) {
            "max_examples is at least 1".into()
        } else if Encoding::try_from(self.upload).is_err() {
            "upload is of no known kind".into()
        } else if self.checkpoint.is_some() && saved_bytes > most {
            format!("a checkpoint holds {most} bytes of a model and its strategy's state")
        } else {
            return self.check_secrecy();
        })
    }

    fn check_tensors(&self) -> Result<(), String> {
        if self.encoded_len() > MAX_SETTINGS_BYTES {
            return Err(format!(
                "the config and the tensors' names are over {MAX_SETTINGS_BYTES} bytes"
            ));
        }
        let mut names = HashSet::new();
        let mut numbers = 0usize;
        for tensor @ Tensor { name, dtype, .. } in &self.tensors {
            check_name_of("tensor", name)?;
            if !names.insert(name) || tensor.shape.len() > MAX_AXES {
                return Err(format!("{name:?} is there twice, or has over {MAX_AXES} axes"));
            }
            let is_trained = !tensor.is_buffer && tensor.role() == Role::Shared;
            if tensor.bounds().is_none() || tensor.is_whole() && is_trained {
                return Err(format!("{name:?} cannot be of type {dtype:?}"));
            }
            Role::try_from(tensor.role).map_err(|_| format!("{name:?} has no known role"))?;
            numbers = numbers.saturating_add(tensor.size());
        }
        if numbers >= MOST_NUMBERS || self.layout().numbers() == 0 {
            return Err("the model has no numbers to train, or more than any machine holds".into());
        }
        Ok(())
    }

    fn check_secrecy(&self) -> Result<(), String> {
        self.privacy.iter().try_for_each(Privacy::check)?;
        let what = if self.is_secure() { "secure aggregation" } else { "privacy" };
        let (threshold, each) = (self.threshold, self.clients_per_round);
        Err(if self.is_secret() && (self.rule().keeps_updates() || self.is_async()) {
            format!(
                "the strategy {:?} needs single updates, which {what} hides",
                self.rule().kind()
            )
        } else if self.is_secret() && self.selector.contains("Oort") {
            format!("Oort needs each client's loss, which {what} hides")
        } else if self.is_secure() && !(2..=each).contains(&threshold) {
            format!("threshold must be from 2 to the {each} clients of a round, not {threshold}")
        } else if self.is_secure() && self.upload() != Encoding::Float32 {
            "a masked update cannot be made narrow; leave upload out".into()
        } else if self.privacy.is_some() && self.max_norm.is_some() {
            "with privacy, max_norm is that of Privacy; leave the other out".into()
        } else if self.privacy.is_some() && self.max_examples.is_some() {
            "with privacy, all clients count the same; leave max_examples out".into()
        } else {
            return Ok(());
        })
    }

    /// These settings for a federation that has the `old` ones, of which it keeps the `unnamed`.
    /// `completed` is the number of its rounds.
    pub fn merged(
        mut self,
        unnamed: &[String],
        old: &Self,
        completed: u64,
    ) -> Result<Self, String> {
        let is_unnamed = |name: &str| unnamed.iter().any(|it| it == name);
        macro_rules! keep {
            ($($field:ident)*) => {$(
                if is_unnamed(stringify!($field)) {
                    self.$field.clone_from(&old.$field);
                }
            )*};
        }
        keep!(rounds clients_per_round min_clients retries deadline strategy upload max_norm);
        keep!(config keep max_examples threshold privacy selector checkpoint);
        if let Some((new, old)) = self.privacy.as_mut().zip(old.privacy) {
            new.max_epsilon = new.max_epsilon.or(old.max_epsilon);
        }
        for (new, old) in self.tensors.iter_mut().zip(&old.tensors) {
            let is_kept = |name, was: bool, is: bool| was == is || is_unnamed(name);
            let keeps_role = |name, role| is_kept(name, old.role() == role, new.role() == role);
            let is_fixed = old.role() != Role::Shared || new.role() != Role::Shared;
            let keeps_roles = keeps_role("frozen", Role::Frozen)
                && keeps_role("personal", Role::Personal)
                && (is_fixed || is_kept("buffers", old.is_buffer, new.is_buffer));
            // Earlier releases made float32 of float64.
            let keeps_type = new.dtype == old.dtype || !new.is_whole() && old.dtype == "float32";
            if keeps_roles && keeps_type && (&new.name, &new.shape) == (&old.name, &old.shape) {
                new.clone_from(old);
            }
        }
        self.check_change(old, completed).and_then(|()| self.check()).map(|()| self)
    }

    /// Whether a model and a state that were made under `old` will do.
    fn check_change(&self, old: &Self, completed: u64) -> Result<(), String> {
        let describe = |it: Option<&Tensor>| {
            it.map_or("nothing".into(), |it| {
                let role = match it.role() {
                    Role::Frozen => ", frozen",
                    Role::Personal => ", personal",
                    Role::Shared if it.is_buffer => ", a buffer",
                    Role::Shared => "",
                };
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
            None if completed > 0 && old.privacy.is_some() != self.privacy.is_some() => {
                "privacy cannot be turned on or off after the first round, since epsilon would not cover all; begin another federation from its model".into()
            }
            None => return Ok(()),
        })
    }
}
