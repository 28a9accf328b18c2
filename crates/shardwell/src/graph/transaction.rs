//! One write to a graph, whose edits are staged on the servers until it commits.

use std::time::{Duration, Instant};

use shardwell_model::SlotSet;
use shardwell_model::limits::TASK_LIFETIME;
use shardwell_wire::messages::commit::Scope;
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Commit, GraphWrite, ListKey, Terms, TxnId, request};

use super::edits::Edits;
use crate::routing::{Client, Request, Routes, Scatter, Split, Topology};
use crate::transport::{Call, Deadline, Purpose, Response, Session};
use crate::{Error, Result, Schema, txn};

/// A server says nothing until it has sorted every edit, at some millions of edges a second.
const COMMIT_TIME_PER_EDIT: Duration = Duration::from_millis(200);

/// Dropping it aborts it.
pub(super) struct Transaction<'a> {
    client: &'a Client,
    session: &'a mut Session,
    /// What all its edits are cut by, even when slots have moved since.
    routes: &'a Routes,
    deadline: Deadline,
    pub(super) schema: &'a Schema,
    /// What it means for the schema.
    pub(super) terms: Terms,
    graph_id: u64,
    id: TxnId,
    edits: u32,
    /// The slots in which some of it may be staged.
    slots: SlotSet,
    /// When all of those last heard from it. Servers abort a transaction that has fallen silent.
    renewed: Instant,
}

impl<'a> Transaction<'a> {
    pub(super) fn new(
        client: &'a Client,
        session: &'a mut Session,
        routes: &'a Routes,
        graph_id: u64,
        schema: &'a Schema,
    ) -> Self {
        let id = TxnId { caller: session.id(), number: session.reserve(1) };
        Self {
            client,
            session,
            routes,
            deadline: client.deadline(),
            schema,
            terms: Terms::default(),
            graph_id,
            id,
            edits: 0,
            slots: SlotSet::default(),
            renewed: Instant::now(),
        }
    }

    pub(super) fn routes(&self) -> &'a Routes {
        self.routes
    }

    /// Stages the edits that `work` makes.
    pub(super) fn build(&mut self, work: impl FnOnce(&mut Edits<'_>) -> Result<()>) -> Result<()> {
        let mut edits = Edits::new(self.routes);
        work(&mut edits)?;
        self.stage(edits)
    }

    /// Takes `count` numbers from a counter, and returns the first.
    pub(super) fn claim(&mut self, counter: &ListKey, count: usize) -> Result<i64> {
        let mut edits = Edits::new(self.routes);
        edits.counter(counter, Action::Claim, count as i64)?;
        Ok(self.send(edits)? as i64 - count as i64)
    }

    pub(super) fn stage(&mut self, edits: Edits<'_>) -> Result<()> {
        self.send(edits).map(drop)
    }

    /// Returns the end of the numbers that a claim among the edits has got.
    fn send(&mut self, edits: Edits<'_>) -> Result<u64> {
        let mut template =
            GraphWrite { graph_id: self.graph_id, txn: Some(self.id), ..GraphWrite::default() };
        if self.renewed.elapsed() > TASK_LIFETIME / 4 {
            self.renewed = Instant::now();
            let renewal = |_| request::Call::GraphWrite(template.clone());
            self.client.ask_slots(self.slots, renewal, Purpose::Read, &self.deadline)?;
        }
        template.sequence = self.session.reserve(edits.list.len());
        let routes = self.routes;
        let left: Vec<_> = edits.list.iter().map(|(server, ..)| routes.slots[*server]).collect();
        self.slots = left.iter().fold(self.slots, |all, slots| all.union(slots));
        self.edits += left.len() as u32;
        let mut outgoing = Outgoing { edits, routes, template, left, claimed: 0 };
        Scatter::new(self.client, self.session, Purpose::Read)
            .run(&mut outgoing, &self.deadline)?;
        self.deadline.check_interrupt().map(|()| outgoing.claimed)
    }

    /// Returns the number of nodes that were new.
    pub(super) fn commit(mut self) -> Result<u64> {
        let slots = std::mem::take(&mut self.slots);
        let terms = Some(std::mem::take(&mut self.terms));
        let work = COMMIT_TIME_PER_EDIT * self.edits;
        let scope = Some(Scope::GraphId(self.graph_id));
        txn::commit(self.client, self.id, slots, Commit { scope, terms, ..Commit::default() }, work)
    }
}

impl Drop for Transaction<'_> {
    fn drop(&mut self) {
        txn::abort(self.client, self.id, self.slots);
    }
}

/// Edits on their way to being staged.
struct Outgoing<'a> {
    edits: Edits<'a>,
    /// What the edits were cut by.
    routes: &'a Routes,
    /// With the first edit's sequence.
    template: GraphWrite,
    /// For each edit, the slots that have yet to stage it.
    left: Vec<SlotSet>,
    claimed: u64,
}

impl Split for Outgoing<'_> {
    /// The edit's position.
    type Tag = usize;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, usize>>> {
        let mut requests = Vec::new();
        for (number, (cut_for, edit, payload)) in self.edits.list.iter().enumerate() {
            for (server, slots) in topology.split(self.left[number]) {
                let (edit, arrays) = if slots == self.routes.slots[*cut_for] {
                    (edit.clone(), vec![&payload[..]])
                } else {
                    edit.select(payload, &edit.bounds(payload).map_err(Error::invalid)?, &slots)
                };
                let write = GraphWrite {
                    slots: slots.to_bytes(),
                    sequence: self.template.sequence + number as u64,
                    edit: Some(edit),
                    ..self.template.clone()
                };
                let call = Call::new(request::Call::GraphWrite(write)).with_arrays(arrays);
                requests.push(Request { server, tag: number, call });
            }
        }
        Ok(requests)
    }

    fn accept(
        &mut self,
        topology: &Topology,
        server: usize,
        number: usize,
        response: Response,
    ) -> Result<()> {
        let Answer::Written(written) = response.answer else {
            return Err(Error::unexpected("a receipt"));
        };
        self.claimed = written.added;
        self.left[number] = self.left[number].difference(&topology.routes.slots[server]);
        Ok(())
    }
}
