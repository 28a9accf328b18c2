//! One write to a graph, whose edits wait on the servers. Dropping it discards them.

use std::time::{Duration, Instant};

use shardwell_model::SlotSet;
use shardwell_model::limits::TASK_LIFETIME;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{GraphWrite, TxnId, request};

use super::edits::Edits;
use crate::client::Client;
use crate::net::{Call, Lane, Patience, Purpose};
use crate::topology::Routes;
use crate::{Error, Result, Schema};

/// A server says nothing until it has sorted every edit, at some millions of edges a second.
const PATIENCE_PER_EDIT: Duration = Duration::from_millis(200);

pub(super) struct Staging<'a> {
    client: &'a Client,
    lane: &'a mut Lane,
    /// What all its edits are cut by, even when slots have moved since.
    routes: &'a Routes,
    patience: Patience,
    pub(super) schema: &'a Schema,
    graph_id: u64,
    txn: TxnId,
    edits: u32,
    /// Those that may hold some of it, and when all of them last heard from it.
    slots: SlotSet,
    heard: Instant,
}

impl<'a> Staging<'a> {
    pub(super) fn new(
        client: &'a Client,
        lane: &'a mut Lane,
        routes: &'a Routes,
        graph_id: u64,
        schema: &'a Schema,
    ) -> Self {
        let ((caller, number), patience) = (lane.reserve(1), client.patience());
        let (txn, slots) = (TxnId { caller, number }, SlotSet::default());
        Self {
            client,
            lane,
            routes,
            patience,
            schema,
            graph_id,
            txn,
            edits: 0,
            slots,
            heard: Instant::now(),
        }
    }

    pub(super) fn routes(&self) -> &'a Routes {
        self.routes
    }

    pub(super) fn build(&mut self, work: impl FnOnce(&mut Edits<'_>) -> Result<()>) -> Result<()> {
        let mut edits = Edits::new(self.routes);
        work(&mut edits).and_then(|()| self.send(edits))
    }

    pub(super) fn send(&mut self, edits: Edits<'_>) -> Result<()> {
        let (client, shares) = (self.client, &self.routes.shares);
        let template =
            GraphWrite { graph_id: self.graph_id, txn: Some(self.txn), ..GraphWrite::default() };
        if self.heard.elapsed() > TASK_LIFETIME / 4 {
            self.heard = Instant::now();
            client.ask_slots(
                self.slots,
                |_| request::Call::GraphWrite(template.clone()),
                Purpose::Read,
                &self.patience,
            )?;
        }
        let (_, first) = self.lane.reserve(edits.list.len());
        let mut left: Vec<_> = edits.list.iter().map(|(server, ..)| shares[*server]).collect();
        self.slots = left.iter().fold(self.slots, |all, slots| all.union(slots));
        self.edits += left.len() as u32;
        client.routed(&self.patience, |topology, patience| {
            let (mut calls, mut origins) = (Vec::new(), Vec::new());
            for (number, (maker, edit, payload)) in edits.list.iter().enumerate() {
                for (server, slots) in topology.split(left[number]) {
                    let (edit, arrays) = match slots == shares[*maker] {
                        true => (edit.clone(), vec![&payload[..]]),
                        false => edit.select(
                            payload,
                            &edit.bounds(payload).map_err(Error::invalid)?,
                            &slots,
                        ),
                    };
                    let (sequence, edit) = (first + number as u64, Some(edit));
                    let write = request::Call::GraphWrite(GraphWrite {
                        slots: slots.to_bytes(),
                        sequence,
                        edit,
                        ..template.clone()
                    });
                    calls.push((
                        server,
                        Call::with_arrays(
                            write,
                            client.state_version(),
                            Vec::new(),
                            arrays,
                            Vec::new(),
                        ),
                    ));
                    origins.push((server, number));
                }
            }
            origins.sort_unstable();
            let mut asked = topology.conversations(calls);
            let result =
                self.lane.exchange(&mut asked, Purpose::Read, &client.atlas.credentials, patience);
            for (call, (server, number)) in asked.iter().flat_map(|it| &it.calls).zip(origins) {
                if let Some(Answer::Written(_)) = call.answer {
                    left[number] = left[number].difference(&topology.routes.shares[server]);
                }
            }
            result
        })?;
        self.patience.check_interrupt()
    }

    /// Gives the number of nodes that were new.
    pub(super) fn apply(mut self) -> Result<u64> {
        self.patience.timeout =
            self.patience.timeout.saturating_add(PATIENCE_PER_EDIT * self.edits);
        self.client.apply(self.txn, std::mem::take(&mut self.slots), &self.patience)
    }
}

impl Drop for Staging<'_> {
    fn drop(&mut self) {
        self.client.discard(self.txn, self.slots);
    }
}
