//! What can go wrong.

use std::collections::TryReserveError;

use shardwell_memory::OutOfMemory;
use shardwell_model::{Error as Refusal, ErrorKind as Reason};
use shardwell_wire::graph::gather::GatherError;

/// The result of a call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why a call failed. The message names the table, value or server concerned.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
    refused: Vec<(String, Vec<i64>)>,
    ranks: Vec<u32>,
    pub(crate) reroute: Option<Reroute>,
    is_of_earlier_write: bool,
}

/// Why the same call might do better under a newer map.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reroute {
    /// The node no longer has the slots or the role that the call needs.
    Moved(Option<Role>),
    /// Nothing, or another process, is at the node's address.
    Absent(Role),
    /// The node has not answered for the whole timeout.
    Silent(Role),
}

impl Reroute {
    /// That of the node which failed the call.
    pub(crate) fn role(self) -> Option<Role> {
        match self {
            Self::Moved(role) => role,
            Self::Absent(role) | Self::Silent(role) => Some(role),
        }
    }
}

/// What a call needs a node as. Another node may take a role over.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Coordinator,
    Server { node_id: u64 },
}

/// What a failure means for the caller.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ErrorKind {
    /// Refused; nothing changed.
    InvalidInput,
    /// No such table, row or checkpoint.
    NotFound,
    /// No answer in time; nothing changed.
    Unavailable,
    /// A write may have been applied, in whole or on some servers.
    OutcomeUnknown,
    /// Some of a job's [`ranks`](Error::ranks) died or stalled.
    WorkerLost,
    /// A server had no memory for new rows. A step is discarded whole, and any other write has
    /// updated every row but the [`refused`](Error::refused).
    MemoryFull,
    /// The token is wrong or missing, or a server may not use that storage.
    Unauthorized,
    /// A checkpoint's file is damaged, missing or too new; nothing was replaced.
    CorruptCheckpoint,
    /// This process has no memory for the call's arrays; nothing changed.
    OutOfMemory,
    /// The caller gave up waiting. A write may have been applied.
    Interrupted,
}

impl Error {
    /// What the failure means.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// After [`ErrorKind::MemoryFull`] from a write: tables, and their ids that got no row.
    pub fn refused(&self) -> &[(String, Vec<i64>)] {
        &self.refused
    }

    /// After [`ErrorKind::WorkerLost`]: those that were lost.
    pub fn ranks(&self) -> &[u32] {
        &self.ranks
    }

    /// Whether it is about a write whose own call has already returned.
    #[doc(hidden)]
    pub fn is_of_earlier_write(&self) -> bool {
        self.is_of_earlier_write
    }

    /// The error in the form that another process can be sent.
    pub(crate) fn to_refusal(&self) -> Refusal {
        let reason = match self.kind {
            ErrorKind::InvalidInput => Reason::InvalidInput,
            ErrorKind::NotFound => Reason::NotFound,
            ErrorKind::Unauthorized => Reason::Unauthorized,
            ErrorKind::MemoryFull => Reason::MemoryFull,
            ErrorKind::CorruptCheckpoint => Reason::Corrupt,
            ErrorKind::WorkerLost => Reason::WorkerLost,
            ErrorKind::OutcomeUnknown | ErrorKind::Interrupted => Reason::OutcomeUnknown,
            ErrorKind::Unavailable | ErrorKind::OutOfMemory => Reason::Unavailable,
        };
        Refusal { ranks: self.ranks.clone(), ..Refusal::new(reason, &self.message) }
    }

    pub(crate) fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            refused: Vec::new(),
            ranks: Vec::new(),
            reroute: None,
            is_of_earlier_write: false,
        }
    }

    /// The same error, about a write whose own call has already returned.
    pub(crate) fn of_earlier_write(self) -> Self {
        Self { is_of_earlier_write: true, ..self }
    }

    pub(crate) fn add_refused(&mut self, table: &str, ids: &[i64]) {
        match self.refused.iter_mut().find(|(name, _)| name == table) {
            Some((_, known)) => known.extend(ids),
            None => self.refused.push((table.into(), ids.into())),
        }
    }

    pub(crate) fn invalid(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Unavailable, message)
    }

    /// For an answer that the protocol does not allow.
    pub(crate) fn unexpected(what: &str) -> Self {
        Self::unavailable(format!("a server's answer was not {what}"))
    }

    /// The same error, about a write that some server may have applied.
    pub(crate) fn in_doubt(self) -> Self {
        match self.kind {
            ErrorKind::OutcomeUnknown | ErrorKind::Interrupted => self,
            _ => self.and("the write may have been applied").of_kind(ErrorKind::OutcomeUnknown),
        }
    }

    /// The same error, from the node that was asked in this role.
    pub(crate) fn blaming(mut self, role: Option<Role>) -> Self {
        if let Some(Reroute::Moved(blamed)) = &mut self.reroute {
            *blamed = role;
        }
        self
    }

    pub(crate) fn of_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }

    /// The same error, with `more` after its message.
    pub(crate) fn and(self, more: impl std::fmt::Display) -> Self {
        Self { message: format!("{}; {more}", self.message), ..self }
    }

    /// The same error, with `context` before its message.
    pub(crate) fn within(self, context: impl std::fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }
}

#[doc(hidden)]
impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        let kind = match refusal.kind {
            Reason::InvalidInput => ErrorKind::InvalidInput,
            Reason::NotFound => ErrorKind::NotFound,
            Reason::Unauthorized => ErrorKind::Unauthorized,
            Reason::MemoryFull => ErrorKind::MemoryFull,
            Reason::WorkerLost => ErrorKind::WorkerLost,
            Reason::Corrupt => ErrorKind::CorruptCheckpoint,
            Reason::OutcomeUnknown => ErrorKind::OutcomeUnknown,
            Reason::Unavailable
            | Reason::Moved
            | Reason::Internal
            | Reason::Stale
            | Reason::Overtaken => ErrorKind::Unavailable,
        };
        let reroute = (refusal.kind == Reason::Moved).then_some(Reroute::Moved(None));
        Self { ranks: refusal.ranks, reroute, ..Self::new(kind, refusal.message) }
    }
}

#[doc(hidden)]
impl From<shardwell_wire::messages::Refusal> for Error {
    fn from(refusal: shardwell_wire::messages::Refusal) -> Self {
        Refusal::from(refusal).into()
    }
}

#[doc(hidden)]
impl From<GatherError> for Error {
    fn from(error: GatherError) -> Self {
        match error {
            GatherError::OutOfMemory(_) => OutOfMemory.into(),
            GatherError::Malformed => Refusal::from(error).into(),
        }
    }
}

#[doc(hidden)]
impl From<TryReserveError> for Error {
    fn from(_: TryReserveError) -> Self {
        OutOfMemory.into()
    }
}

#[doc(hidden)]
impl From<OutOfMemory> for Error {
    fn from(_: OutOfMemory) -> Self {
        Self::new(ErrorKind::OutOfMemory, "this process has no memory for the call's arrays")
    }
}
