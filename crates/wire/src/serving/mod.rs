//! What followers and their clients agree on, beside the messages.

#[cfg(feature = "resp")]
pub mod resp;

use crate::messages::{State, Token};

/// About how many rows one `ListRows` covers, at most.
pub const LISTED_ROWS: usize = 16 << 10;
/// About the size of its reply: an id and a digest for each row.
pub const LISTED_BYTES: usize = LISTED_ROWS * 16;

impl Token {
    pub fn may_read(&self, table: &str) -> bool {
        self.tables.is_empty() || self.tables.iter().any(|name| name == table)
    }

    /// Whether some table is open to both.
    pub fn meets(&self, other: &Self) -> bool {
        other.tables.is_empty() || other.tables.iter().any(|name| self.may_read(name))
    }
}

impl State {
    pub fn is_of_follower(&self) -> bool {
        !self.follows.is_empty()
    }

    /// What orders a table's index. Followers keep it, so that their rows can be compared with the
    /// source's stretch by stretch, and they use it as the table's id.
    pub fn seed_of(&self, table_id: u64) -> u64 {
        if self.is_of_follower() {
            table_id
        } else {
            shardwell_model::mix(self.cluster_id ^ table_id)
        }
    }
}
