//! Bytes about a graph as a whole, which are saved, replicated and cleared with it.

use shardwell_model::limits::MAX_FEATURE_BYTES;
use shardwell_wire::graph::gather::ABSENT;
use shardwell_wire::messages::ListKey;
use shardwell_wire::messages::graph_read::{Op, Plain};
use shardwell_wire::messages::list_key::Kind;

use super::Graph;
use super::read::Query;
use crate::{Result, memory};

impl Graph {
    /// Replaces the note of this name.
    #[doc(hidden)]
    pub fn set_note(&self, name: &str, bytes: &[u8]) -> Result<()> {
        // The last piece is shorter than the others, if need be empty.
        let end = bytes.len().is_multiple_of(MAX_FEATURE_BYTES).then_some(&[][..]);
        let pieces = (0..).zip(bytes.chunks(MAX_FEATURE_BYTES).chain(end)).collect();
        self.write(|txn| txn.build(|edits| edits.values(&ListKey::note(name), pieces))).map(drop)
    }

    /// Empty if there is none.
    #[doc(hidden)]
    pub fn note(&self, name: &str) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        for piece in 0.. {
            let query = Query::new(ListKey::note(name), Op::Plain(Plain::Value.into()));
            let (found, _) = self.gather::<u8, 2>(query, vec![[piece, 0]])?;
            memory::append(&mut bytes, &found.items)?;
            if found.counts[0] == ABSENT || found.items.len() < MAX_FEATURE_BYTES {
                break;
            }
        }
        Ok(bytes)
    }

    /// How many times it has been called with this name before, since the graph was last cleared.
    #[doc(hidden)]
    pub fn take_ticket(&self, name: &str) -> Result<i64> {
        let counter = ListKey { kind: Kind::Counter.into(), ..ListKey::note(name) };
        let mut ticket = 0;
        self.write(|txn| txn.claim(&counter, 1).map(|first| ticket = first))?;
        Ok(ticket)
    }
}
