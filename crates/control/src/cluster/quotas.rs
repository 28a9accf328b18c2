//! Divides a table's `max_rows` among the servers.
//!
//! Each normally gets a part in proportion to its slots. But rows are not spread exactly so, and
//! after slots have moved, a table that fits its limit may not fit those parts. So a server never
//! evicts down to its part: it reports its count, and the coordinator hands out quotas that fit.

use std::collections::HashSet;

use shardwell_model::SLOTS;
use shardwell_wire::messages::{Member, State, Table};

use super::Coordinator;

/// The most rows that a server keeps of a table, given the `count` that it has just reported.
pub fn quota_of_server(state: &State, table: &Table, node_id: u64, count: u64) -> Option<u64> {
    let max_rows = table.settings?.max_rows?;
    let server = state.position(node_id)?;
    let proportional = || divide(max_rows, &slot_counts(state))[server].max(count);
    Some(table.quotas.get(server).copied().unwrap_or_else(proportional))
}

fn slot_counts(state: &State) -> Vec<u64> {
    state.shares().iter().map(|slots| slots.len() as u64).collect()
}

/// Parts in proportion to `weights`, which add up to `total` exactly.
fn divide(total: u64, weights: &[u64]) -> Vec<u64> {
    let sum = weights.iter().map(|&weight| u128::from(weight)).sum::<u128>().max(1);
    let mut weight_so_far = 0;
    let mut given = 0;
    let part = |&weight: &u64| {
        weight_so_far += u128::from(weight);
        let due = (u128::from(total) * weight_so_far / sum) as u64;
        due - std::mem::replace(&mut given, due)
    };
    weights.iter().map(part).collect()
}

/// Quotas that keep every row if the table fits its limit.
fn fitting(max_rows: u64, counts: &[u64], slots: &[u64]) -> Vec<u64> {
    let total = counts.iter().copied().fold(0, u64::saturating_add);
    match max_rows.checked_sub(total) {
        Some(spare) => divide(spare, slots).iter().zip(counts).map(|(a, b)| a + b).collect(),
        None => divide(max_rows, counts),
    }
}

impl Coordinator {
    /// Acts once every server that is up has counted its rows under the current state.
    pub(super) fn assign_quotas(&mut self) {
        let state = &self.state;
        let is_current =
            |it: &Member| !it.is_up() || self.reports[&it.node_id].version == state.version;
        if self.quotas_version == state.version || !state.servers.iter().all(is_current) {
            return;
        }
        self.quotas_version = state.version;
        // Only a table of which some server has counted rows can be over a part.
        let counted: HashSet<_> =
            self.reports.values().flat_map(|report| report.row_counts.keys()).collect();
        if counted.is_empty() {
            return;
        }
        let slots = slot_counts(state);
        if slots.iter().sum::<u64>() != SLOTS as u64 {
            return;
        }
        let with_quotas = |table: &Table| {
            let max_rows = table.settings?.max_rows?;
            let parts = divide(max_rows, &slots);
            let count = |(server, &part): (&Member, &u64)| {
                let reported = self.reports[&server.node_id].row_counts.get(&table.id);
                if server.is_up() { reported.copied().unwrap_or(0) } else { part }
            };
            let counts: Vec<_> = state.servers.iter().zip(&parts).map(count).collect();
            let fits = counts.iter().zip(&parts).all(|(count, part)| count <= part);
            (!fits).then(|| Table { quotas: fitting(max_rows, &counts, &slots), ..table.clone() })
        };
        let undivided = state
            .tables
            .iter()
            .filter(|table| table.quotas.is_empty() && counted.contains(&table.id));
        let changed: Vec<_> = undivided.filter_map(|table| with_quotas(table)).collect();
        // Without quotas no server grows past its count, so a full catalog loses nothing here.
        if !changed.is_empty() && self.check_room(&changed).is_ok() {
            changed.into_iter().for_each(|table| self.insert(table));
            self.state.version += 1;
            self.quotas_changed_at = self.state.version;
        }
    }

    /// The version that holds the latest quotas, or 0.
    pub fn quotas_changed_at(&self) -> u64 {
        self.quotas_changed_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quotas_add_up_to_the_limit_and_keep_what_fits() {
        assert_eq!(divide(10, &[341, 341, 342]), [3, 3, 4]);
        assert_eq!(fitting(100, &[55, 35], &[512, 512]), [60, 40]);
        assert_eq!(fitting(100, &[55, 45, 0], &[512, 512, 0]), [55, 45, 0]);
        assert_eq!(fitting(100, &[120, 80], &[512, 512]), [60, 40]);
    }
}
