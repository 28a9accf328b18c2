//! A stored state is a list of records. The first holds a whole state, and each later one a change.

use prost::Message;
use shardwell_wire::messages::{State, StateChange};

/// Changes may take this much room, however small the first record is.
const LEAST_ROOM: usize = 64 << 10;
/// It bounds the time that reading the state takes.
const MOST_RECORDS: usize = 1024;

/// What the records so far add up to. It begins with none, and with the empty state.
#[derive(Default)]
pub(crate) struct Journal {
    state: State,
    records: usize,
    first_bytes: usize,
    later_bytes: usize,
}

impl Journal {
    pub(crate) fn state(&self) -> Option<&State> {
        (self.records > 0).then_some(&self.state)
    }

    /// Takes in the next record that is stored, or says what is wrong with it.
    pub(crate) fn replay(&mut self, record: &[u8]) -> Result<(), String> {
        let change = StateChange::decode(record).map_err(|error| error.to_string())?;
        if change.since != self.state.version {
            return Err(format!("the change after version {} is missing", self.state.version));
        }
        self.state.apply(change);
        self.count(record.len());
        Ok(())
    }

    /// The record that leads to `state`.
    pub(crate) fn record(&self, state: &State) -> Vec<u8> {
        state.changes_since(&self.state).encode_to_vec()
    }

    /// Notes that the record of `state` has been stored.
    pub(crate) fn advance(&mut self, state: State, record_bytes: usize) {
        self.state = state;
        self.count(record_bytes);
    }

    /// Whether a new journal should replace this one. By then, many changes share its cost.
    pub(crate) fn is_long(&self) -> bool {
        self.records >= MOST_RECORDS || self.later_bytes > self.first_bytes.max(LEAST_ROOM)
    }

    fn count(&mut self, record_bytes: usize) {
        if self.records == 0 {
            self.first_bytes = record_bytes;
        } else {
            self.later_bytes += record_bytes;
        }
        self.records += 1;
    }
}
