//! Ends an txn whose writes wait on the servers.

use std::collections::HashMap;

use shardwell_model::SlotSet;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Decision, TxnId, request};

use crate::Result;
use crate::client::Client;
use crate::net::{Patience, Purpose};

fn call(txn: TxnId, ranks: u32) -> impl Fn(Vec<u8>) -> request::Call {
    move |slots| {
        request::Call::Decision(Decision { txns: vec![txn], ranks, slots, ..Decision::default() })
    }
}

impl Client {
    /// Gives the number of a graph's nodes that were new.
    pub(crate) fn apply(&self, txn: TxnId, slots: SlotSet, patience: &Patience) -> Result<u64> {
        let answers = self.ask_slots(slots, call(txn, 1), Purpose::Write, patience)?;
        // A server's last answer counts all that it has added.
        let added = |answer| if let Answer::Written(written) = answer { written.added } else { 0 };
        Ok(HashMap::<_, _>::from_iter(answers).into_values().map(added).sum())
    }

    pub(crate) fn discard(&self, txn: TxnId, slots: SlotSet) {
        if !slots.is_empty() {
            let _ = self.ask_slots(
                slots,
                call(txn, 0),
                Purpose::Survey,
                &Patience::brief(&self.options),
            );
        }
    }
}
