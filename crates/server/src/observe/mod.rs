//! Counts and times the requests that a node answers.

pub(crate) mod counters;
pub(crate) mod profile;
