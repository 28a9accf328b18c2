//! Searches and exports.

mod export;
mod search;

pub(crate) use self::export::{Export, write_export};
pub(crate) use self::search::nearest;
