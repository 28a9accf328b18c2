//! Transactions on a server: writes are prepared, with their memory reserved, and then applied or
//! dropped as the coordinator decides. Applying cannot fail.

mod claims;
pub(crate) mod edits;
pub(crate) mod prepared;
mod pushes;

use std::time::Instant;

use shardwell_control::txn::Prepared;
use shardwell_model::{Error, ErrorKind, SlotSet};
use shardwell_wire::messages::change::Mark;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Change, Decision, Written};

use self::prepared::{Checked, Header, SharedPrepared};
use super::graph::Graphs;
use super::replication::Replication;
use super::stripes::Stripes;
use super::table::Tables;
use super::view::View;
use super::workers::Effort;
use crate::memory::Budgets;
use crate::transport::reply::{Outcome, bare};

pub(crate) struct Txns<'a> {
    pub(crate) stripes: &'a Stripes,
    pub(crate) graphs: &'a Graphs,
    pub(crate) prepared: &'a SharedPrepared,
    pub(crate) replication: &'a Replication,
    pub(crate) budgets: &'a Budgets,
    pub(crate) tables: Tables<'a>,
}

impl Txns<'_> {
    /// Keeps a write in those of its slots that have not seen it. `growth` is the memory that
    /// applying it will take, and `what` is its name in an error.
    fn prepare(&self, write: Checked, slots: &SlotSet, growth: usize, what: &str) -> Outcome {
        let full = |_| {
            let mut why = format!("there is no memory for the {what}, so all of it was discarded");
            if let Some(cold) = &self.stripes.cold {
                why += &format!(". On one server, {}", cold.why_full(self.stripes));
            }
            Error::new(ErrorKind::MemoryFull, why)
        };
        let mut for_growth = self.budgets.tables.charge();
        for_growth.set(growth).map_err(full)?;
        let mut for_payload = self.budgets.tables.charge();
        if for_payload.set(write.payload.len()).is_err() {
            for_payload = self.budgets.spare.charge();
            for_payload.set(write.payload.len()).map_err(full)?;
        }
        let prepared = write.charged(vec![for_growth, for_payload]);
        let (session, sequence) = prepared.id;
        let now = Instant::now();
        for (index, slots) in self.stripes.split(slots) {
            let mut stripe = self.stripes.write(index);
            stripe.check_leads(&slots)?;
            let mut waiting = self.prepared.lock();
            waiting.check(prepared.member, prepared.txn)?;
            let fresh = stripe.sessions.handle_write(session, sequence, &slots, now);
            if !fresh.is_empty() {
                waiting.handle_prepare(Prepared { slots: fresh, ..prepared.clone() }, now);
            }
            drop(waiting);
            self.replication.emit(&stripe, &fresh, 0, |slots| {
                let mark = Some(Mark { session, sequence, ..Mark::default() });
                prepared.write.record(Change { mark, ..Change::default() }, slots)
            });
        }
        bare(Answer::Written(Written::default()))
    }

    /// Whether a decision applies a graph's edits, and the bytes of all that it applies.
    fn weigh(&self, decision: &Decision) -> (bool, usize) {
        if decision.ranks == 0 {
            return (false, 0);
        }
        let slots = SlotSet::from_bytes(&decision.slots);
        let waiting = self.prepared.lock().waiting_in(Some(&decision.txns), &slots);
        let has_edits = waiting.iter().any(|it| matches!(it.write.0.header, Header::Edit(..)));
        (has_edits, waiting.iter().map(|it| it.write.payload().len()).sum())
    }

    pub(crate) fn effort_of(&self, decision: &Decision) -> Effort {
        match self.weigh(decision) {
            (true, _) => Effort::Long,
            (false, bytes) => Effort::of(bytes),
        }
    }

    /// Applies transactions or drops them. A repeat changes nothing, and gets the same answer.
    pub(crate) fn decide(&self, view: &View, decision: &Decision) -> Outcome {
        let slots = SlotSet::from_bytes(&decision.slots);
        match self.weigh(decision) {
            (true, bytes) => self.commit_edits(decision, &slots, bytes)?,
            (false, _) => self.decide_pushes(view, decision, &slots)?,
        }
        let txn = decision.txns.first().copied().unwrap_or_default();
        let prepared = self.prepared.lock();
        let added = prepared.added(txn, &slots);
        bare(Answer::Written(Written {
            added,
            expired: prepared.has_expired(txn),
            ..Written::default()
        }))
    }
}
