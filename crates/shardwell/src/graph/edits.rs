//! Turns nodes, edges and values into each server's edits.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast_slice_mut;
use shardwell_memory::Buffer;
use shardwell_model::limits::{BLOCK_BYTES, MAX_FEATURE_BYTES};
use shardwell_model::{SLOTS, mix, slot_of};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{Edit, ListKey};

use crate::routing::Routes;
use crate::{EdgeType, Error, Result, memory};

/// The nodes or edges in one edit.
pub(super) const MOST_RECORDS: usize = 1 << 19;

/// Edits with their servers and payloads.
pub(super) struct Edits<'a> {
    routes: &'a Routes,
    pub(super) list: Vec<(usize, Edit, Buffer<u8>)>,
}

/// A lossy set of the nodes that a write has added already, so that it sends each about once.
pub(super) struct SeenNodes(Vec<AtomicI64>);

impl SeenNodes {
    pub(super) fn new(expected: usize) -> Result<Self> {
        let cells = expected.clamp(2, 4 << 20).next_power_of_two();
        memory::collect((0..cells).map(|_| AtomicI64::new(0))).map(Self)
    }

    /// Notes `ids`, and returns those that may not have been seen before.
    fn unseen(&self, ids: impl ExactSizeIterator<Item = i64> + Clone) -> Result<Vec<i64>> {
        let cell = |id: i64| mix(id as u64) as usize & (self.0.len() - 1);
        let mut ahead = ids.clone().skip(16);
        let mut unseen = memory::with_capacity(ids.len())?;
        // An empty cell holds 0, so that id is handled apart.
        let mut has_zero = false;
        for id in ids {
            if let Some(ahead) = ahead.next() {
                shardwell_memory::prefetch(&self.0, cell(ahead));
            }
            has_zero |= id == 0;
            if self.0[cell(id)].load(Relaxed) != id && id != 0 {
                self.0[cell(id)].store(id, Relaxed);
                unseen.push(id);
            }
        }
        unseen.extend(has_zero.then_some(0));
        Ok(unseen)
    }
}

/// What is done with edges.
pub(super) struct EdgePlan<'a> {
    pub(super) edge_type: &'a EdgeType,
    pub(super) action: Action,
    pub(super) undirected: bool,
    pub(super) in_edges: bool,
}

impl<'a> Edits<'a> {
    pub(super) fn new(routes: &'a Routes) -> Self {
        Self { routes, list: Vec::new() }
    }

    pub(super) fn nodes(&mut self, node_type: &str, ids: &[i64]) -> Result<()> {
        let edit = Edit { list: Some(ListKey::nodes(node_type)), ..Edit::default() };
        ids.chunks(MOST_RECORDS).try_for_each(|ids| self.route(&edit, ids.len(), |at| [ids[at]]))
    }

    /// Gives the number of edges, those in the other direction included. `seen` is for the sources
    /// and then the targets. Missing weights are 1.
    pub(super) fn edges(
        &mut self,
        plan: &EdgePlan<'_>,
        mut ends: Vec<[i64; 2]>,
        mut weights: Vec<f32>,
        seen: [&SeenNodes; 2],
    ) -> Result<u64> {
        let weighted = weights.iter().any(|&weight| weight != 1.0);
        let reversed = if plan.undirected { ends.len() } else { 0 };
        ends.try_reserve_exact(reversed)?;
        if weighted {
            weights.try_reserve_exact(ends.len() + reversed - weights.len())?;
        }
        weights.resize(if weighted { ends.len() } else { 0 }, 1.0);
        if plan.action == Action::Add {
            let EdgeType { source, target, .. } = plan.edge_type;
            for (end, node_type) in [source, target].into_iter().enumerate() {
                self.nodes(node_type, &seen[end].unseen(ends.iter().map(|ends| ends[end]))?)?;
            }
        }
        for at in 0..reversed {
            let [source, target] = ends[at];
            if source != target {
                ends.push([target, source]);
                weights.extend(weights.get(at).copied());
            }
        }
        for incoming in [false, true].into_iter().take(1 + usize::from(plan.in_edges)) {
            let edit = Edit {
                list: Some(ListKey::edges(plan.edge_type, incoming)),
                action: plan.action.into(),
                count: 0,
                weighted,
            };
            let near = usize::from(incoming);
            let far = 1 - near;
            for (start, ends) in (0..).step_by(MOST_RECORDS).zip(ends.chunks(MOST_RECORDS)) {
                match weighted {
                    true => self.route(&edit, ends.len(), |at| {
                        [ends[at][near], ends[at][far], weights[start + at].abs().to_bits().into()]
                    }),
                    false => self.route(&edit, ends.len(), |at| [ends[at][near], ends[at][far]]),
                }?;
            }
        }
        Ok(ends.len() as u64)
    }

    /// Of a repeated id, the last value counts.
    pub(super) fn values(&mut self, key: &ListKey, mut values: Vec<(i64, &[u8])>) -> Result<()> {
        if let Some((id, value)) = values.iter().find(|(_, value)| value.len() > MAX_FEATURE_BYTES)
        {
            return Err(Error::invalid(format!(
                "feature {:?} of node {id} has {} bytes, over the limit of {MAX_FEATURE_BYTES}",
                key.name,
                value.len()
            )));
        }
        let server = |id: i64| self.routes.owners[slot_of(id)] as usize;
        // A stable sort takes scratch memory, and aborts if there is none.
        memory::check(size_of_val(&*values) as u64)?;
        values.sort_by_key(|&(id, _)| self.routes.places[slot_of(id)]);
        for mut rest in values.chunk_by(|left, right| server(left.0) == server(right.0)) {
            while !rest.is_empty() {
                let mut bytes = 0;
                let mut count = 0;
                while count < rest.len() && bytes < BLOCK_BYTES {
                    bytes += 16 + rest[count].1.len();
                    count += 1;
                }
                let run = rest.split_off(..count).expect("counted in it");
                let mut payload = Buffer::dirty(bytes)?;
                let (records, mut room) = payload.split_at_mut(16 * run.len());
                for (record, &(id, value)) in
                    cast_slice_mut::<_, [i64; 2]>(records).iter_mut().zip(run)
                {
                    *record = [id, value.len() as i64];
                    room.split_off_mut(..value.len()).expect("sized above").copy_from_slice(value);
                }
                self.list.push((
                    server(run[0].0),
                    Edit { list: Some(key.clone()), count: run.len() as u32, ..Edit::default() },
                    payload,
                ));
            }
        }
        Ok(())
    }

    pub(super) fn broadcast(
        &mut self,
        list: Option<ListKey>,
        action: Action,
        ids: &[i64],
    ) -> Result<()> {
        for server in 0..self.routes.bounds.len() - 1 {
            let mut payload = Buffer::dirty(size_of_val(ids))?;
            payload.copy_from_slice(bytemuck::cast_slice(ids));
            self.list.push((
                server,
                Edit {
                    list: list.clone(),
                    action: action.into(),
                    count: ids.len() as u32,
                    weighted: false,
                },
                payload,
            ));
        }
        Ok(())
    }

    /// A counting sort of records by server and slot.
    fn route<const N: usize>(
        &mut self,
        edit: &Edit,
        count: usize,
        record: impl Fn(usize) -> [i64; N],
    ) -> Result<()> {
        let owners = &self.routes.owners;
        let mut next = [0; SLOTS];
        (0..count).for_each(|at| next[slot_of(record(at)[0])] += 1);
        let mut sizes = vec![0; self.routes.bounds.len() - 1];
        for (next, &owner) in next.iter_mut().zip(owners) {
            let size = &mut sizes[owner as usize];
            *size += std::mem::replace(next, *size);
        }
        let mut payloads = sizes
            .iter()
            .map(|size| Buffer::dirty(size * N * 8))
            .collect::<Result<Vec<Buffer<u8>>, _>>()?;
        let mut rooms: Vec<_> = payloads
            .iter_mut()
            .map(|payload| cast_slice_mut::<_, i64>(payload).as_chunks_mut::<N>().0)
            .collect();
        for record in (0..count).map(record) {
            let slot = slot_of(record[0]);
            rooms[owners[slot] as usize][next[slot]] = record;
            next[slot] += 1;
        }
        let filled = payloads.into_iter().zip(sizes).enumerate().filter(|(_, (_, size))| *size > 0);
        self.list.extend(filled.map(|(server, (payload, size))| {
            (server, Edit { count: size as u32, ..edit.clone() }, payload)
        }));
        Ok(())
    }
}
