//! How a federation is to run.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{self as messages, Encoding, Settings};

use super::{Instruction, Offer, Oort, Random, Selector, Tensor, Values, to_text};
use crate::{Error, Result};

/// What is made of a round's updates. The fields have the names of the papers or of PyTorch.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[serde(tag = "kind")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Strategy {
    /// Their mean, weighted by examples (McMahan et al., 2017).
    FedAvg,
    /// The same, with momentum on the server (Hsu et al., 2019).
    FedAvgM { lr: f64, momentum: f64 },
    /// `FedAvg`, with `mu` in each task's config as `proximal_mu` (Li et al., 2020).
    FedProx { mu: f64 },
    /// Adam on the mean change (Reddi et al., 2021).
    FedAdam { lr: f64, betas: [f64; 2], tau: f64 },
    /// Yogi on the mean change (Reddi et al., 2021).
    FedYogi { lr: f64, betas: [f64; 2], tau: f64 },
    /// Each number's mean without that share of its values at either end (Yin et al., 2018).
    TrimmedMean { trim: f64 },
    /// Each number's median (Yin et al., 2018).
    Median,
    /// A round ends at `buffer_size` updates, and later ones count in later rounds (Nguyen et al., 2022).
    FedBuff { buffer_size: u32, lr: f64 },
    /// The driver makes the next model from the [`Updates`](super::Updates).
    Custom,
}

impl Strategy {
    fn to_wire(self) -> messages::Strategy {
        let of = |kind: Kind| messages::Strategy { kind: kind.into(), ..Default::default() };
        let adaptive = |kind, lr, [beta1, beta2]: [f64; 2], tau| messages::Strategy {
            lr,
            beta1,
            beta2,
            tau,
            ..of(kind)
        };
        match self {
            Self::FedAvg => of(Kind::FedAvg),
            Self::FedAvgM { lr, momentum } => {
                messages::Strategy { lr, beta1: momentum, ..of(Kind::FedAvgM) }
            }
            Self::FedProx { mu } => messages::Strategy { mu, ..of(Kind::FedProx) },
            Self::FedAdam { lr, betas, tau } => adaptive(Kind::FedAdam, lr, betas, tau),
            Self::FedYogi { lr, betas, tau } => adaptive(Kind::FedYogi, lr, betas, tau),
            Self::TrimmedMean { trim } => messages::Strategy { trim, ..of(Kind::TrimmedMean) },
            Self::Median => of(Kind::Median),
            Self::Custom => of(Kind::Custom),
            Self::FedBuff { buffer_size, lr } => {
                messages::Strategy { buffer_size, lr, ..of(Kind::FedBuff) }
            }
        }
    }

    /// Whether its numbers are in range.
    pub fn check(self) -> Result<()> {
        self.to_wire().check().map_err(Error::invalid)
    }
}

/// How an update's weights travel. The narrow forms carry their changes, scaled in blocks of 256.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Upload {
    Float32,
    Float16,
    Int8,
}

/// Differential privacy for each client's whole data. Start from [`new`](Self::new).
#[derive(Clone, Copy, Debug, PartialEq, Deserialize)]
#[non_exhaustive]
pub struct Privacy {
    /// The deviation of the noise on a round's sum, over the norm.
    pub noise_multiplier: f64,
    /// A longer change is scaled down to this norm.
    pub max_norm: f64,
    /// The one that epsilon is given for.
    pub delta: f64,
    /// No round or evaluation takes epsilon past this.
    pub max_epsilon: Option<f64>,
    /// The norm adapts, so as to leave this share of the updates as they are.
    pub clip_quantile: Option<f64>,
    /// How fast it does.
    pub clip_lr: f64,
}

impl Privacy {
    /// With a fixed norm, and no limit.
    pub fn new(noise_multiplier: f64, max_norm: f64, delta: f64) -> Self {
        Self {
            noise_multiplier,
            max_norm,
            delta,
            max_epsilon: None,
            clip_quantile: None,
            clip_lr: 0.2,
        }
    }

    fn to_wire(self) -> messages::Privacy {
        let Self { noise_multiplier, max_norm, delta, max_epsilon, clip_quantile, clip_lr } = self;
        messages::Privacy { noise_multiplier, max_norm, delta, max_epsilon, clip_quantile, clip_lr }
    }

    /// Whether its numbers are in range.
    pub fn check(self) -> Result<()> {
        self.to_wire().check().map_err(Error::invalid)
    }
}

/// What the settings have for a selector that only its driver knows.
pub(super) const OWN_SELECTOR: &str = "own";

/// A selector that a federation can keep among its settings.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum BuiltIn {
    Random(Random),
    Oort(Oort),
}

impl Selector for BuiltIn {
    fn select(&mut self, offer: &mut Offer) -> Option<BTreeMap<String, Instruction>> {
        match self {
            Self::Random(random) => random.select(offer),
            Self::Oort(oort) => oort.select(offer),
        }
    }
}

/// How a federation is to run. Start from [`new`](Self::new).
#[derive(Clone, Debug, Deserialize)]
#[serde(default = "FederationOptions::unset")]
#[non_exhaustive]
pub struct FederationOptions {
    /// How many there are to be.
    pub rounds: u64,
    /// How many train at once. Their updates end a round.
    pub clients_per_round: u32,
    /// With fewer updates, a round is tried again.
    pub min_clients: u32,
    /// How often it is.
    pub retries: u32,
    /// The longest wait for reports, and again for updates.
    pub deadline: Duration,
    /// What is made of the updates.
    pub strategy: Strategy,
    /// How they travel.
    pub upload: Upload,
    /// A longer change to the weights is scaled down to this norm.
    pub max_norm: Option<f64>,
    /// Goes to every task.
    pub config: Values,
    /// Where each round is saved, and resumed from.
    pub checkpoint: Option<String>,
    /// How many rounds stay there, if not all.
    pub keep: Option<u64>,
    /// No client counts for more examples.
    pub max_examples: Option<u64>,
    /// Turns on secure aggregation, in which a sum has at least so many updates.
    pub threshold: Option<u32>,
    /// Turns on differential privacy.
    pub privacy: Option<Privacy>,
    /// For a [`step`](super::Federation::step) that is given none.
    pub selector: Option<BuiltIn>,
    /// In place of that, a step that is given no selector is refused.
    pub needs_selector: bool,
    /// The fields that change a federation which exists, even where they have their defaults. It
    /// keeps its own for the other fields that have. `buffers`, `frozen` and `personal` stand for
    /// those kinds of tensors.
    pub named: Vec<String>,
}

impl FederationOptions {
    /// `FedAvg`, with a deadline of a minute.
    pub fn new(rounds: u64, clients_per_round: u32) -> Self {
        Self {
            rounds,
            clients_per_round,
            min_clients: 1,
            retries: 2,
            deadline: Duration::from_secs(60),
            strategy: Strategy::FedAvg,
            upload: Upload::Float32,
            max_norm: None,
            config: Values::new(),
            checkpoint: None,
            keep: Some(2),
            max_examples: None,
            threshold: None,
            privacy: None,
            selector: None,
            needs_selector: false,
            named: Vec::new(),
        }
    }

    fn unset() -> Self {
        Self::new(0, 0)
    }

    /// The settings that a federation which exists is to keep.
    pub(super) fn unnamed(&self, settings: &Settings) -> Result<Vec<String>> {
        let unset = Self::unset().to_wire("", &[])?;
        macro_rules! at_default {
            ($($field:ident)*) => { [$((stringify!($field), settings.$field == unset.$field)),*] };
        }
        let fields = at_default!(
            rounds clients_per_round min_clients retries deadline strategy upload max_norm config
            checkpoint keep max_examples threshold privacy selector
        );
        let names = fields
            .into_iter()
            .filter(|it| it.1)
            .map(|it| it.0)
            .chain(["buffers", "frozen", "personal"]);
        Ok(names.map(String::from).filter(|name| !self.named.contains(name)).collect())
    }

    pub(super) fn to_wire(&self, name: &str, initial: &[Tensor<'_>]) -> Result<Settings> {
        let &Self {
            rounds,
            clients_per_round,
            min_clients,
            retries,
            max_norm,
            keep,
            max_examples,
            ..
        } = self;
        let selector = self.selector.map(|it| serde_json::to_string(&it).expect("plain data"));
        if self.threshold == Some(0) {
            return Err(Error::invalid("threshold must be at least 2"));
        }
        let upload = match self.upload {
            Upload::Float32 => Encoding::Float32,
            Upload::Float16 => Encoding::Float16,
            Upload::Int8 => Encoding::Int8,
        };
        Ok(Settings {
            name: name.into(),
            tensors: initial.iter().map(Tensor::describe).collect(),
            deadline: self.deadline.as_secs_f64(),
            strategy: Some(self.strategy.to_wire()),
            upload: upload.into(),
            config: to_text(&self.config),
            checkpoint: self
                .checkpoint
                .as_deref()
                .map(crate::checkpoint::absolute)
                .transpose()?
                .map(|it| it.0),
            rounds,
            clients_per_round,
            min_clients,
            retries,
            max_norm,
            keep,
            max_examples,
            threshold: self.threshold.unwrap_or(0),
            privacy: self.privacy.map(Privacy::to_wire),
            selector: self
                .needs_selector
                .then(|| OWN_SELECTOR.into())
                .or(selector)
                .unwrap_or_default(),
        })
    }
}
