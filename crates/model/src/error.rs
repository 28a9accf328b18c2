//! Why a server, or code that it shares with the client, could not do something.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

use crate::slot::SLOTS;

/// A failure, with a message for the user.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    pub kind: ErrorKind,
    pub message: String,
    /// With [`ErrorKind::WorkerLost`], the ranks that were lost.
    pub ranks: Vec<u32>,
}

/// What a failure means for the caller. Replies and job snapshots hold these numbers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "i32", into = "i32")]
pub enum ErrorKind {
    /// A bug.
    Internal = 0,
    InvalidInput = 1,
    NotFound = 2,
    Unavailable = 3,
    Unauthorized = 4,
    MemoryFull = 5,
    /// The request is for another node now, or soon will be. A write may have been applied in part.
    Moved = 6,
    /// A table was replaced, or has come to need tallies, since the client last looked at it.
    Stale = 7,
    Corrupt = 8,
    OutcomeUnknown = 9,
    /// What was being read has been replaced: a table, a model, or an incremental save's changes.
    Overtaken = 10,
    WorkerLost = 11,
}

impl ErrorKind {
    /// Every kind, with its name in the metrics.
    pub const ALL: [(Self, &str); 12] = [
        (Self::Internal, "internal"),
        (Self::InvalidInput, "invalid_input"),
        (Self::NotFound, "not_found"),
        (Self::Unavailable, "unavailable"),
        (Self::Unauthorized, "unauthorized"),
        (Self::MemoryFull, "memory_full"),
        (Self::Moved, "moved"),
        (Self::Stale, "stale"),
        (Self::Corrupt, "corrupt"),
        (Self::OutcomeUnknown, "outcome_unknown"),
        (Self::Overtaken, "overtaken"),
        (Self::WorkerLost, "worker_lost"),
    ];
}

/// A number that only a newer release knows reads as [`ErrorKind::Internal`].
impl From<i32> for ErrorKind {
    fn from(number: i32) -> Self {
        let mut kinds = Self::ALL.into_iter().map(|(kind, _)| kind);
        kinds.find(|&kind| kind as i32 == number).unwrap_or(Self::Internal)
    }
}

impl From<ErrorKind> for i32 {
    fn from(kind: ErrorKind) -> Self {
        kind as Self
    }
}

impl Error {
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), ranks: Vec::new() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    pub fn moved(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Moved, message)
    }

    pub fn lost(table: &str, slots: u32) -> Self {
        Self::unavailable(format!(
            "table {table:?} lost {slots} of its {SLOTS} slots with their last copy; restore it \
             from a checkpoint with cluster.restore(url), or drop it"
        ))
    }

    pub fn cancelled() -> Self {
        Self::unavailable("it was called off")
    }

    pub fn no_table(name: &str) -> Self {
        Self::new(ErrorKind::NotFound, format!("there is no table {name:?}"))
    }

    pub fn corrupt(file: impl Display, why: impl Display) -> Self {
        Self::new(ErrorKind::Corrupt, format!("{file}: {why}"))
    }

    /// For a value that is not finite, or too large for the table's dtype.
    pub fn bad_value(table: &str, id: Option<i64>, value: f32) -> Self {
        let what = match value {
            _ if value.is_nan() => "a NaN".into(),
            _ if value.is_infinite() => "an infinity".into(),
            _ => format!("{value}, which is too large for its dtype"),
        };
        let whose = id.map_or(String::new(), |id| format!(" for id {id}"));
        Self::invalid(format!(
            "table {table:?}: the values{whose} hold {what}; nothing was written"
        ))
    }

    /// The same error, with `context` before its message.
    pub fn within(self, context: impl Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}
