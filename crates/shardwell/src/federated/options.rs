//! How a federation is to run.

use std::time::Duration;

use serde::Deserialize;
use shardwell_wire::federated::strategy::Kind;
use shardwell_wire::federated::{self as messages, Encoding, Settings};

use super::{Tensor, Values, to_text};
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

/// How a federation is to run. Start from [`new`](Self::new).
#[derive(Clone, Debug, Deserialize)]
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
        }
    }

    pub(super) fn to_wire(&self, name: &str, initial: &[Tensor<'_>]) -> Result<Settings> {
        let &Self { rounds, clients_per_round, min_clients, retries, max_norm, keep, .. } = self;
        let mut config = self.config.clone();
        if let Strategy::FedProx { mu } = self.strategy {
            config.entry("proximal_mu").or_insert(mu.into());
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
            config: to_text(&config),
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
        })
    }
}
