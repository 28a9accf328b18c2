//! What each kind of request needs in memory before it runs.

use std::sync::Arc;

use shardwell_model::limits::MAX_GRAPH_TYPES;
use shardwell_model::{Error, SlotSet};
use shardwell_wire::graph::gather::{Input, REPLY_BYTES};
use shardwell_wire::messages::graph_read::{Op, Plain};
use shardwell_wire::messages::write::Action;
use shardwell_wire::messages::{Decision, GraphRead, GraphWrite, Part, Write, edit};

use super::{Need, Owner, Pin, Wanted};
use crate::shard::Shard;
use crate::shard::stripes::moved;
use crate::shard::table::batch::{batches, pick};
use crate::shard::txn::prepared::Header;
use crate::shard::view::View;
use crate::shard::workers::Effort;
use crate::sync::blocking;

/// A new row takes at most this much for each byte of its write.
pub(crate) const GROWTH_A_BYTE: usize = 8;
/// What a graph reserves for a record, beside its own bytes.
const GRAPH_RECORD_BYTES: usize = 72;

impl Shard {
    /// Gives the effort that the pull then takes, too.
    pub(crate) async fn warm_pull(
        self: &Arc<Self>,
        view: &View,
        parts: &[Part],
        payload: &[u8],
        effort: Effort,
    ) -> Result<(Option<Pin>, Effort), Error> {
        // A pull can read cold rows by itself, so it needs no pin to be right.
        if !self.stripes.has_cold_rows() {
            return Ok((None, effort));
        }
        self.warm_read(self.wanted(view, parts, payload), effort).await
    }

    /// The same for a read of a graph, if it is of features.
    pub(crate) async fn warm_values(
        self: &Arc<Self>,
        view: &Arc<View>,
        read: &GraphRead,
        payload: &[u8],
        effort: Effort,
    ) -> Result<(Option<Pin>, Effort), Error> {
        let is_of_values = read.op == Some(Op::Plain(Plain::Value.into()))
            || matches!(read.op, Some(Op::RowBytes(_)));
        if !is_of_values || !self.stripes.has_cold_rows() {
            return Ok((None, effort));
        }
        let (id, schema) = view.graph(&read.graph)?;
        let keys =
            read.lists.iter().take(MAX_GRAPH_TYPES).map(|key| schema.resolve(&read.graph, key));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let inputs = bytemuck::try_cast_slice::<_, Input>(payload).unwrap_or_default().to_vec();
        let find = move |shard: &Self| {
            let mut wanted = Wanted::default();
            let graph = shard.graphs.get(id).ok_or_else(moved)?;
            for (class, ids) in
                graph.read().classes_of(&keys, &inputs, REPLY_BYTES).into_iter().enumerate()
            {
                wanted.push(Owner::feature(id, class), ids);
            }
            Ok(wanted)
        };
        self.warm_read(self.run(effort, find).await?, effort).await
    }

    async fn warm_read(
        self: &Arc<Self>,
        wanted: Wanted,
        effort: Effort,
    ) -> Result<(Option<Pin>, Effort), Error> {
        let (pin, are_hot) = self.warm(Need::Read, wanted, effort).await?;
        Ok((Some(pin), if are_hot { effort } else { Effort::Long }))
    }

    pub(crate) async fn warm_write(
        self: &Arc<Self>,
        view: &View,
        write: &Write,
        payload: &[u8],
        effort: Effort,
    ) -> Result<Option<Pin>, Error> {
        if !matches!(write.action(), Action::Push | Action::Assign | Action::Add) {
            return Ok(None);
        }
        let kept = if write.txn.is_some() { payload.len() } else { 0 };
        let wanted = || self.wanted(view, &write.parts, payload).with_bytes(kept);
        self.warm_unless_easy(Need::Write, GROWTH_A_BYTE * payload.len(), wanted, effort).await
    }

    /// Makes room for a graph's write, which the budget then accepts or refuses.
    pub(crate) async fn warm_edit(
        self: &Arc<Self>,
        write: &GraphWrite,
        payload_bytes: usize,
    ) -> Option<Pin> {
        let edit = write.edit.as_ref().filter(|edit| edit.action() == edit::Action::Add)?;
        let bytes =
            2 * payload_bytes + (edit.count as usize).min(payload_bytes) * GRAPH_RECORD_BYTES;
        self.make_room(bytes).await
    }

    /// Makes as much room as it can for work that needs no row's words.
    pub(crate) async fn make_room(self: &Arc<Self>, bytes: usize) -> Option<Pin> {
        let wanted = || Wanted::default().with_bytes(bytes);
        self.warm_unless_easy(Need::Apply, bytes, wanted, Effort::Tiny).await.ok().flatten()
    }

    /// A step's rows may have left memory since its writes were prepared.
    pub(crate) async fn warm_decision(
        self: &Arc<Self>,
        view: &View,
        decision: &Decision,
        effort: Effort,
    ) -> Result<Option<Pin>, Error> {
        if self.stripes.cold.is_none() || decision.ranks == 0 {
            return Ok(None);
        }
        let slots = SlotSet::from_bytes(&decision.slots);
        let mut waiting = self.prepared.lock().waiting_in(Some(&decision.txns), &slots);
        waiting.retain(|it| matches!(it.write.0.header, Header::Push(_)));
        let bytes: usize = waiting.iter().map(|it| it.write.payload().len()).sum();
        if let Ok(pin) = self.stripes.pin_at_once(GROWTH_A_BYTE * bytes) {
            return Ok(pin);
        }
        // Until it leads the slots, it may still be sent more of the step.
        if !slots.is_subset(&view.roles.led) {
            return Err(moved());
        }
        let mut wanted = Wanted::default();
        for prepared in &waiting {
            let Header::Push(write) = &prepared.write.0.header else { continue };
            let payload = prepared.write.payload();
            for (part, batch) in write.parts.iter().zip(batches(&write.parts, &payload)?) {
                for run in pick(batch, &prepared.slots) {
                    wanted.add(&self.stripes, part.table_id, run.ids);
                }
            }
        }
        // What has been decided cannot be refused, so the coordinator is to ask again.
        let warmed = self.warm(Need::Apply, wanted, effort).await;
        warmed.map(|(pin, _)| Some(pin)).map_err(|error| Error::moved(error.message))
    }

    /// What is wrong with a request is left for its own checks to find.
    fn wanted(&self, view: &View, parts: &[Part], payload: &[u8]) -> Wanted {
        let mut wanted = Wanted::default();
        let mut all: &[i64] = bytemuck::cast_slice(&payload[..payload.len() / 8 * 8]);
        for part in parts {
            let Some((ids, held)) = all.split_off(..part.count as usize).zip(view.table(part).ok())
            else {
                return Wanted::default();
            };
            wanted.add(&self.stripes, held.id, ids);
        }
        wanted
    }

    async fn warm_unless_easy(
        self: &Arc<Self>,
        need: Need,
        bytes: usize,
        wanted: impl FnOnce() -> Wanted,
        effort: Effort,
    ) -> Result<Option<Pin>, Error> {
        match self.stripes.pin_at_once(bytes).ok() {
            Some(pin) => Ok(pin),
            None => Ok(Some(self.warm(need, wanted(), effort).await?.0)),
        }
    }

    /// Waits for the disk on a thread of its own, so that requests for hot rows pass it.
    async fn warm(
        self: &Arc<Self>,
        need: Need,
        wanted: Wanted,
        effort: Effort,
    ) -> Result<(Pin, bool), Error> {
        let shard = self.clone();
        if self.cold().spills_all {
            let shard = self.clone();
            let _ = tokio::task::spawn_blocking(move || {
                shard.cold().spill_all_if_asked(&shard.stripes)
            })
            .await;
        }
        let pin =
            move |shard: &Self| Ok((shard.cold().pin(&shard.stripes, &wanted, need)?, wanted));
        let (warming, wanted) = self.run(effort, pin).await?;
        if self.cold().is_ready(&warming) {
            return Ok((warming.pin, true));
        }
        blocking(move || shard.cold().finish(&shard.stripes, &wanted, warming)).await
    }

    pub(super) fn cold(&self) -> &super::Cold {
        self.stripes.cold.as_ref().expect("the server has a data folder")
    }
}
