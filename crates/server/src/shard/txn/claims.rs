//! Gives writes the ids of their edges, in the order of adding.
//!
//! A claim is prepared as an edit that moves the counter to its end. So it lasts and is replicated
//! as the write's other edits are, and a write that is dropped leaves its ids to the next.

use bytemuck::cast_slice;
use shardwell_control::txn::Prepared;
use shardwell_model::{Error, SlotSet};
use shardwell_wire::graph::{COUNTER_SLOT, Form};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Edit, GraphWrite, Written};

use super::Txns;
use super::prepared::{Checked, Header, PreparedWrite};
use crate::shard::view::overtaken;
use crate::transport::reply::{Outcome, bare, copy};

impl Txns<'_> {
    /// `write` is a claim that has been checked.
    pub(super) fn prepare_claim(&self, write: &GraphWrite, payload: &[u8]) -> Outcome {
        let key = write.edit.as_ref().and_then(|edit| edit.list.as_ref()).expect("it was checked");
        let count = cast_slice::<_, i64>(payload)[1];
        let graph = self.graphs.get(write.graph_id).ok_or_else(overtaken)?;
        let slots = SlotSet::from_iter([*COUNTER_SLOT]);
        let end_of = |prepared: &Prepared<PreparedWrite>| {
            let Header::Edit(other, _) = &prepared.write.0.header else { return None };
            let list = other.edit.as_ref().filter(|it| it.action() == Action::Add)?.list.as_ref();
            let is_same = other.graph_id == write.graph_id && list == Some(key);
            is_same.then(|| cast_slice::<_, i64>(&prepared.write.payload()).last().copied())?
        };
        let _one_at_a_time = graph.lock_claims();
        // Under this lock, each earlier claim is either still prepared or in the counter.
        let stripe = self.stripes.read(self.stripes.split(&slots)[0].0);
        let waiting = self.prepared.lock().waiting_in(None, &slots);
        let next = waiting.iter().filter_map(end_of).fold(graph.read().counter(key), i64::max);
        drop(stripe);

        let id = (write.txn.unwrap_or_default().caller, write.sequence);
        let repeated = waiting.iter().find(|prepared| prepared.id == id).and_then(end_of);
        let end = repeated.or(next.checked_add(count).filter(|_| count >= 0)).ok_or_else(|| {
            Error::invalid("the edges' ids have reached the greatest int64; give edge_ids")
        })?;
        let edit = Some(Edit { count: 1, ..Edit::new(key, Action::Add, Form::default()) });
        let claim =
            Checked::edit(&GraphWrite { edit, ..write.clone() }, copy(cast_slice(&[0, end]))?)?;
        self.prepare(claim, &slots, 0, "graph's write")?;
        bare(Answer::Written(Written { added: end as u64, ..Written::default() }))
    }
}
