//! Searches and exports.

mod search;

pub(crate) use self::search::nearest;
