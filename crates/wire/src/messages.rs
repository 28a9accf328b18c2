//! The types of `proto/messages.proto`, and a few shorthands for them.
#![allow(clippy::large_enum_variant, reason = "headers are short-lived")]

use std::fmt;

use self::refusal::Reason;

include!(concat!(env!("OUT_DIR"), "/messages.rs"));

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidInput, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Reason::Unavailable, message)
    }

    pub fn no_table(name: &str) -> Self {
        Self::new(Reason::NotFound, format!("there is no table {name:?}"))
    }

    pub fn non_finite(table: &str, id: i64, value: f32) -> Self {
        let what = if value.is_nan() { "a NaN" } else { "an infinity" };
        Self::invalid(format!(
            "table {table:?}: the values for id {id} hold {what}; nothing was written"
        ))
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl write::Action {
    /// The numbers that go with each id of a table of this `dim`.
    pub fn values_per_id(self, dim: usize) -> usize {
        match self {
            Self::Push | Self::Assign | Self::Add => dim,
            Self::Remove | Self::Clear => 0,
        }
    }
}
