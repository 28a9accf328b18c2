//! Commits or aborts a transaction, whose writes are prepared on the servers.

use std::time::{Duration, Instant};

use shardwell_model::SlotSet;
use shardwell_model::limits::HEARTBEAT;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::verdict::Kind;
use shardwell_wire::messages::{Commit, Decision, TxnId, request};

use crate::routing::Client;
use crate::transport::{Deadline, Purpose};
use crate::{Error, ErrorKind, Result};

/// Has the coordinator apply what is prepared in `slots`, which it then does even if this process
/// dies. The timeout begins to run once the servers have had `work` for it. Returns the number of
/// a graph's nodes that were new. `particulars` has the scope, and what goes with that.
pub(crate) fn commit(
    client: &Client,
    txn: TxnId,
    slots: SlotSet,
    particulars: Commit,
    work: Duration,
) -> Result<u64> {
    if slots.is_empty() {
        return Ok(0);
    }
    let mut deadline = client.deadline();
    let wait = (deadline.timeout / 2).min(HEARTBEAT);
    deadline.suspect_after += wait;
    let call = request::Call::Commit(Commit {
        txn: Some(txn),
        slots: slots.to_bytes(),
        wait_millis: wait.as_millis() as u32,
        work_millis: work.as_millis() as u64,
        ..particulars
    });
    let mut answer = client.ask_coordinator(call.clone(), Purpose::Write, &deadline)?;
    let mut overdue_since = None;
    loop {
        match answer {
            Answer::Written(written) => return Ok(written.added),
            // It waits behind another write or a save, which is getting on.
            Answer::Verdict(verdict) if verdict.kind() == Kind::Pending => overdue_since = None,
            Answer::Verdict(_) => {
                let timeout = deadline.timeout;
                if overdue_since.get_or_insert_with(Instant::now).elapsed() + wait >= timeout {
                    let why = format!(
                        "the write is committed, but a server has not applied it in {timeout:?}"
                    );
                    return Err(Error::new(ErrorKind::OutcomeUnknown, why));
                }
            }
            _ => return Err(Error::unexpected("a receipt")),
        }
        deadline.check_interrupt()?;
        answer = client
            .ask_coordinator(call.clone(), Purpose::Read, &deadline)
            .map_err(Error::in_doubt)?;
    }
}

/// Frees what is prepared in `slots`, on the servers that answer at once. It must never follow a
/// commit, which only the coordinator can tell from one that did not arrive.
pub(crate) fn abort(client: &Client, txn: TxnId, slots: SlotSet) {
    if !slots.is_empty() {
        let abort = |slots| {
            request::Call::Decision(Decision { txns: vec![txn], slots, ..Decision::default() })
        };
        let _ =
            client.ask_slots(slots, abort, Purpose::BestEffort, &Deadline::brief(&client.options));
    }
}
