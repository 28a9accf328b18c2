//! The requests of those who serve a model.

mod search;
