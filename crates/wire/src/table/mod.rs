//! Sparse and dense tables: their settings, and how a dense one is cut into rows.

pub mod dense;
pub mod settings;
