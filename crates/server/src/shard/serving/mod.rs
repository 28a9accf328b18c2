//! The requests of those who serve a model.

pub(crate) mod feed;
pub(crate) mod search;
