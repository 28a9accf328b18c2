//! How a job is run.

use std::time::Duration;

use shardwell_wire::messages::{JobMode, JobSettings};

use crate::{Error, Result};

/// What a step does.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Mode {
    /// Waits for every unfinished rank, and applies their mean everywhere or nowhere.
    #[default]
    Sync,
    /// Applies at once.
    Async,
    /// Applies at once, and waits while this rank is more than so many steps ahead of the slowest.
    Bounded(u64),
    /// Applies to a local copy, whose changes go to the servers after so many steps.
    Geo(u64),
}

/// What the others do when a rank is lost.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum OnLost {
    /// They get [`ErrorKind::WorkerLost`](crate::ErrorKind::WorkerLost).
    #[default]
    Raise,
    /// They go on without it.
    Continue,
}

/// How a job is run. Start from the default. All ranks must agree on everything but `rank`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct JobOptions {
    /// This process's number, from 0. By default it is what the launcher set, or else 0.
    pub rank: Option<u32>,
    /// The number of ranks. By default it is what the launcher set, or else 1.
    pub size: Option<u32>,
    /// What a step does.
    pub mode: Mode,
    /// What the others do when a rank is lost.
    pub on_lost: OnLost,
    /// A rank whose process is silent for this long is lost.
    pub heartbeat_timeout: Duration,
    /// So is one that neither joins, makes a step, nor waits for others for this long.
    pub stall_timeout: Duration,
}

impl Default for JobOptions {
    fn default() -> Self {
        let heartbeat_timeout = Duration::from_secs(30);
        let stall_timeout = Duration::from_secs(900);
        Self {
            rank: None,
            size: None,
            mode: Mode::Sync,
            on_lost: OnLost::Raise,
            heartbeat_timeout,
            stall_timeout,
        }
    }
}

/// Where launchers put a rank and the number of ranks. A Slurm batch script has SLURM_NTASKS, but
/// is only one process.
const LAUNCHERS: [[&str; 2]; 5] = [
    ["RANK", "WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
    ["PMI_RANK", "PMI_SIZE"],
    ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
    ["PADDLE_TRAINER_ID", "PADDLE_TRAINERS_NUM"],
];

fn number(name: &str) -> Result<Option<u32>> {
    let text = std::env::var(name).ok().filter(|text| !text.is_empty());
    text.map(|text| {
        text.parse().map_err(|_| Error::invalid(format!("{name} is {text:?}, and no number")))
    })
    .transpose()
}

/// Whether a launcher has started this process in place of one that failed.
pub(super) fn is_restarted() -> bool {
    ["SHARDWELL_RESTART_COUNT", "TORCHELASTIC_RESTART_COUNT"]
        .iter()
        .any(|it| matches!(number(it), Ok(Some(1..))))
}

impl JobOptions {
    /// The settings, and the rank.
    pub(super) fn resolve(&self, name: &str) -> Result<(JobSettings, u32)> {
        let launcher = LAUNCHERS
            .iter()
            .find(|[_, size]| std::env::var_os(size).is_some_and(|it| !it.is_empty()));
        let launched = |at: usize| launcher.map_or(Ok(None), |names| number(names[at]));
        let size = self.size.map_or_else(|| launched(1), |size| Ok(Some(size)))?.unwrap_or(1);
        let rank = match self.rank {
            None if self.size != Some(1) => launched(0)?,
            rank => rank,
        };
        let (mode, k) = match self.mode {
            Mode::Sync => (JobMode::Sync, 0),
            Mode::Async => (JobMode::Async, 0),
            Mode::Bounded(k) => (JobMode::Bounded, k),
            Mode::Geo(k) => (JobMode::Geo, k),
        };
        let micros = |timeout: Duration| timeout.as_micros().min(1 << 60) as u64;
        let settings = JobSettings {
            name: name.into(),
            size,
            mode: mode.into(),
            k,
            go_on: self.on_lost == OnLost::Continue,
            heartbeat_micros: micros(self.heartbeat_timeout),
            stall_micros: micros(self.stall_timeout),
        };
        Ok((settings, rank.unwrap_or(0)))
    }
}
