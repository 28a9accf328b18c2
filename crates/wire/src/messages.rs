//! The types of `proto/messages.proto`, and a few shorthands for them.
#![allow(clippy::large_enum_variant, reason = "headers are short-lived")]

use std::fmt;

use self::refusal::Reason;

include!(concat!(env!("OUT_DIR"), "/messages.rs"));

impl Refusal {
    pub fn new(reason: Reason, message: impl Into<String>) -> Self {
        Self { reason: reason.into(), message: message.into(), ranks: Vec::new() }
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(Reason::InvalidInput, message)
    }

    pub fn unavailable(message: impl Into<String>) -> Self {
        Self::new(Reason::Unavailable, message)
    }

    pub fn cancelled() -> Self {
        Self::unavailable("it was called off")
    }

    /// The same refusal, with `context` before its message.
    pub fn within(self, context: impl fmt::Display) -> Self {
        Self { message: format!("{context}: {}", self.message), ..self }
    }

    pub fn no_table(name: &str) -> Self {
        Self::new(Reason::NotFound, format!("there is no table {name:?}"))
    }

    pub fn corrupt(file: impl fmt::Display, why: impl fmt::Display) -> Self {
        Self::new(Reason::Corrupt, format!("{file}: {why}"))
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
}

impl fmt::Display for Refusal {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl JobSettings {
    /// As Python spells it.
    pub fn describe_mode(&self) -> String {
        match self.mode() {
            JobMode::Sync => "sync".into(),
            JobMode::Async => "async".into(),
            JobMode::Bounded => format!("Bounded({})", self.k),
            JobMode::Geo => format!("Geo({})", self.k),
        }
    }
}

impl Verdict {
    pub fn of(kind: verdict::Kind) -> Self {
        Self { kind: kind.into(), ..Self::default() }
    }
}

impl write::Action {
    /// Whether it goes to every row, and names no ids.
    pub fn is_whole_table(self) -> bool {
        matches!(self, Self::Clear | Self::Shrink)
    }

    /// The largest value that it takes for a table of this dtype.
    pub fn largest(self, dtype: crate::settings::Dtype) -> f32 {
        if matches!(self, Self::Assign | Self::Add) {
            crate::settings::largest(dtype)
        } else {
            f32::MAX
        }
    }

    /// The numbers that go with each id of a table of this `dim`.
    pub fn values_per_id(self, dim: usize) -> usize {
        match self {
            Self::Push | Self::Assign | Self::Add => dim,
            Self::Remove | Self::Clear | Self::Shrink => 0,
        }
    }
}
