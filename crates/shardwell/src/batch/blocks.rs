//! Cuts one server's share of a call into requests of bounded size.

use std::ops::Range;

use shardwell_wire::limits::{BLOCK_BYTES, MAX_TABLES};

use super::Distinct;
use crate::about::About;
use crate::{Error, Result};

/// Requests for dense tables are this many times smaller, so that a server works on each in cache.
const DENSE_WEIGHT: usize = 8;

/// For each table of the call, the distinct ids that one request carries. Every request names
/// every table, so that all servers refuse a bad call alike and none applies half of it.
pub(super) type Block = Vec<Range<usize>>;

/// No ids make no blocks.
pub(super) fn blocks(tables: &[(&Distinct, &About)], server: usize) -> Vec<Block> {
    let mut blocks: Vec<Block> = Vec::new();
    let mut room = 0;
    for (table, &(distinct, about)) in tables.iter().enumerate() {
        let weight = if about.dense.is_some() { DENSE_WEIGHT } else { 1 };
        let bytes_per_id = weight * (size_of::<i64>() + about.dim() * size_of::<f32>());
        let mut ids = distinct.of_server(server);
        while !ids.is_empty() {
            if room < bytes_per_id {
                blocks.push(vec![0..0; tables.len()]);
                room = BLOCK_BYTES;
            }
            let count = ids.len().min(room / bytes_per_id);
            blocks.last_mut().expect("pushed above")[table] = ids.start..ids.start + count;
            ids.start += count;
            room -= count * bytes_per_id;
        }
    }
    blocks
}

pub(super) fn check_count(tables: usize) -> Result<()> {
    if tables <= MAX_TABLES {
        return Ok(());
    }
    Err(Error::invalid(format!("a call takes at most {MAX_TABLES} tables, not {tables}")))
}
