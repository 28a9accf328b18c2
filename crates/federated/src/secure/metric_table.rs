//! Metrics in a masked update. Clients may have different ones, so no place is agreed for any.
//! Each goes to one cell in every row of a table, and the coordinator, which is told the names,
//! peels their sums off one by one, as in an invertible Bloom filter (Goodrich and Mitzenmacher, 2011).

use std::collections::BTreeSet;

use shardwell_model::mix;

use super::masks::add;
use crate::metrics::{Metrics, Sum, Sums};

const ROWS: usize = 4;
const COLUMNS: usize = 128;
/// The high and the low part of the value times the weight, the weight, and 1.
const CELL_WORDS: usize = 4;
pub(super) const TABLE_WORDS: usize = ROWS * COLUMNS * CELL_WORDS;
/// What 1 stands for in the two parts.
const HIGH: f64 = 65536.0;
const LOW: f64 = 1.0 / (1u64 << 32) as f64;

fn cells(name: &str, ticket: u64) -> [usize; ROWS] {
    let hash = name.bytes().fold(mix(ticket), |hash, byte| mix(hash ^ u64::from(byte)));
    std::array::from_fn(|row| row * COLUMNS + (hash >> (8 * row)) as usize % COLUMNS)
}

/// `table` starts as zeros. `limit` is that of a word.
pub(super) fn write(
    metrics: &Metrics,
    weight: u64,
    ticket: u64,
    limit: f64,
    table: &mut [u64],
) -> Result<(), String> {
    for (name, value) in metrics.iter().filter(|(_, value)| value.is_finite()) {
        let weighted = value * weight as f64;
        let high = (weighted / HIGH).trunc();
        if high.abs() >= limit {
            return Err(format!(
                "its metric {name:?} times its examples would overflow the secure sum"
            ));
        }
        let low = ((weighted - high * HIGH) / LOW).round();
        for cell in cells(name, ticket) {
            add(
                &mut table[cell * CELL_WORDS..],
                &[high as i64 as u64, low as i64 as u64, weight, 1],
            );
        }
    }
    Ok(())
}

/// Metrics that share all their cells are left out. That is rare below some hundred names.
pub(super) fn read(names: BTreeSet<String>, ticket: u64, table: &mut [u64]) -> Sums {
    let mut left = Vec::from_iter(names.into_iter().map(|name| (cells(&name, ticket), name)));
    let mut sharing = [0; ROWS * COLUMNS];
    left.iter().flat_map(|(cells, _)| cells).for_each(|&cell| sharing[cell] += 1);
    let table = table.as_chunks_mut::<CELL_WORDS>().0;
    let mut sums = Sums::new();
    while let Some((at, alone)) = left
        .iter()
        .enumerate()
        .find_map(|(at, (cells, _))| Some((at, *cells.iter().find(|&&cell| sharing[cell] == 1)?)))
    {
        let (cells, name) = left.swap_remove(at);
        let words @ [high, low, weights, clients] = table[alone];
        for cell in cells {
            add(&mut table[cell], &words.map(u64::wrapping_neg));
            sharing[cell] -= 1;
        }
        let values = high as i64 as f64 * HIGH + low as i64 as f64 * LOW;
        sums.insert(name, Sum { values, weights: weights as f64, clients });
    }
    sums
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn too_many_names_give_no_wrong_sum() {
        for ticket in 0..20 {
            let mut table = vec![0; TABLE_WORDS];
            let metrics = Metrics::from_iter((0..600).map(|at| (at.to_string(), at.into())));
            write(&metrics, 1, ticket, 1e15, &mut table).unwrap();
            let sums = read(metrics.keys().cloned().collect(), ticket, &mut table);
            assert!(sums.iter().all(|(name, sum)| sum.values == metrics[name]));
        }
    }

    #[test]
    fn it_sums_metrics_that_differ_from_client_to_client() {
        for ticket in 0..50 {
            let mut table = vec![0; TABLE_WORDS];
            let mut expected = Sums::new();
            for client in 1..6 {
                let metric = |at: u64| ((at * client).to_string(), (at as f64 - 9.25) * 1e6);
                let metrics = (0..60).map(metric).collect();
                write(&metrics, client, ticket, 1e15, &mut table).unwrap();
                crate::metrics::add(&mut expected, &metrics, client);
            }
            assert_eq!(read(expected.keys().cloned().collect(), ticket, &mut table), expected);
        }
    }
}
