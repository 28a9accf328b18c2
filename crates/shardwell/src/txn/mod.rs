//! Commits or aborts a transaction, whose writes are staged on the servers.

use std::collections::HashMap;

use shardwell_model::SlotSet;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Decision, TxnId, request};

use crate::Result;
use crate::routing::Client;
use crate::transport::{Deadline, Purpose};

/// Applies what is staged in `slots`. Returns the number of a graph's nodes that were new.
pub(crate) fn commit(
    client: &Client,
    txn: TxnId,
    slots: SlotSet,
    deadline: &Deadline,
) -> Result<u64> {
    let answers = client.ask_slots(slots, decision(txn, 1), Purpose::Write, deadline)?;
    // A server's last answer counts all that it has added.
    let added = |answer| if let Answer::Written(written) = answer { written.added } else { 0 };
    Ok(HashMap::<_, _>::from_iter(answers).into_values().map(added).sum())
}

/// Frees what is staged in `slots`, on the servers that answer at once.
pub(crate) fn abort(client: &Client, txn: TxnId, slots: SlotSet) {
    if !slots.is_empty() {
        let deadline = Deadline::brief(&client.options);
        let _ = client.ask_slots(slots, decision(txn, 0), Purpose::BestEffort, &deadline);
    }
}

/// The request for some slots. With no ranks it aborts.
fn decision(txn: TxnId, ranks: u32) -> impl Fn(Vec<u8>) -> request::Call {
    move |slots| {
        request::Call::Decision(Decision { txns: vec![txn], ranks, slots, ..Decision::default() })
    }
}
