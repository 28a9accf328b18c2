//! Turns nodes, edges and values into each server's edits.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;

use bytemuck::cast_slice_mut;
use shardwell_ingest::Edges;
use shardwell_memory::Buffer;
use shardwell_model::limits::{BLOCK_BYTES, MAX_FEATURE_BYTES};
use shardwell_model::{SLOTS, mix, slot_of};
use shardwell_wire::graph::{Edge, Form};
use shardwell_wire::messages::edit::Action;
use shardwell_wire::messages::{Edit, ListKey};

use crate::routing::Routes;
use crate::{EdgeType, Error, Result, Schema, memory};

/// The nodes or edges in one edit.
pub(super) const MOST_RECORDS: usize = 1 << 19;

/// Edits with their servers and payloads.
pub(super) struct Edits<'a> {
    routes: &'a Routes,
    pub(super) list: Vec<(usize, Edit, Buffer<u8>)>,
}

/// A lossy set of the nodes that a write has added already, so that it sends each about once.
struct SeenNodes(Vec<AtomicI64>);

impl SeenNodes {
    fn new(expected: usize) -> Result<Self> {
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
    action: Action,
    undirected: bool,
    in_edges: bool,
    /// For the sources, and for the targets if they are of another type.
    seen: Vec<SeenNodes>,
}

impl<'a> EdgePlan<'a> {
    /// `nodes` is the most that there may be.
    pub(super) fn new(
        edge_type: &'a EdgeType,
        action: Action,
        undirected: bool,
        schema: &Schema,
        nodes: usize,
    ) -> Result<Self> {
        let types = if action == Action::Add {
            1 + usize::from(edge_type.source != edge_type.target)
        } else {
            0
        };
        let seen = (0..types).map(|_| SeenNodes::new(nodes)).collect::<Result<_>>()?;
        Ok(Self { edge_type, action, undirected, in_edges: schema.in_edges, seen })
    }
}

impl<'a> Edits<'a> {
    pub(super) fn new(routes: &'a Routes) -> Self {
        Self { routes, list: Vec::new() }
    }

    /// Adds ids to a list of nodes, or erases them from any list.
    pub(super) fn ids(&mut self, key: &ListKey, action: Action, ids: &[i64]) -> Result<()> {
        let edit = Edit::new(key, action, Form::default());
        ids.chunks(MOST_RECORDS).try_for_each(|ids| {
            self.route(&edit, ids.len(), |at| ids[at], |at, record| record[0] = ids[at])
        })
    }

    pub(super) fn nodes(&mut self, node_type: &str, ids: &[i64]) -> Result<()> {
        self.ids(&ListKey::nodes(node_type), Action::Add, ids)
    }

    pub(super) fn counter(&mut self, key: &ListKey, action: Action, number: i64) -> Result<()> {
        let edit = Edit::new(key, action, Form::default());
        self.route(&edit, 1, |_| 0, |_, record| record.copy_from_slice(&[0, number]))
    }

    /// Gives the number of edges, those in the other direction included. It leaves out features.
    pub(super) fn edges(&mut self, plan: &EdgePlan<'_>, edges: &Edges) -> Result<u64> {
        let Edges { ends, weights, ids, times, .. } = edges;
        let weighted = weights.iter().any(|&weight| weight != 1.0);
        let form = Form { weighted, has_ids: !ids.is_empty(), has_times: !times.is_empty() };
        let EdgeType { source, target, .. } = plan.edge_type;
        for ((end, node_type), seen) in
            [source, target].into_iter().enumerate().zip(plan.seen.iter().cycle())
        {
            self.nodes(node_type, &seen.unseen(ends.iter().map(|ends| ends[end]))?)?;
        }
        let is_mirrored = |&at: &usize| ends[at][0] != ends[at][1];
        let mirrored =
            memory::collect((0..if plan.undirected { ends.len() } else { 0 }).filter(is_mirrored))?;
        let count = ends.len() + mirrored.len();
        for incoming in [false, true].into_iter().take(1 + usize::from(plan.in_edges)) {
            let edit = Edit::new(&ListKey::edges(plan.edge_type, incoming), plan.action, form);
            // Which of the edges it is, and which of its ends is the near one.
            let place = |number: usize| match number.checked_sub(ends.len()) {
                None => (number, usize::from(incoming)),
                Some(number) => (mirrored[number], usize::from(!incoming)),
            };
            for start in (0..count).step_by(MOST_RECORDS) {
                let near = |number| {
                    let (at, near) = place(start + number);
                    ends[at][near]
                };
                let encode = |number, record: &mut [i64]| {
                    let (at, near) = place(start + number);
                    let edge = Edge {
                        near: ends[at][near],
                        far: ends[at][1 - near],
                        weight: weights.get(at).map_or(1.0, |weight| weight.abs()).to_bits(),
                        id: ids.get(at).copied().unwrap_or(0),
                        time: times.get(at).copied().unwrap_or(0),
                    };
                    form.encode(edge, record);
                };
                self.route(&edit, MOST_RECORDS.min(count - start), near, encode)?;
            }
        }
        Ok(count as u64)
    }

    /// Of a repeated id, the last value counts.
    pub(super) fn values(&mut self, key: &ListKey, mut values: Vec<(i64, &[u8])>) -> Result<()> {
        if let Some((id, value)) = values.iter().find(|(_, value)| value.len() > MAX_FEATURE_BYTES)
        {
            return Err(Error::invalid(format!(
                "feature {:?} of id {id} has {} bytes, over the limit of {MAX_FEATURE_BYTES}",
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
                    ..Edit::default()
                },
                payload,
            ));
        }
        Ok(())
    }

    /// A counting sort of records by server and slot. `first` gives a record's first word.
    #[inline]
    fn route(
        &mut self,
        edit: &Edit,
        count: usize,
        first: impl Fn(usize) -> i64,
        encode: impl Fn(usize, &mut [i64]),
    ) -> Result<()> {
        let owners = &self.routes.owners;
        let stride = edit.stride();
        let mut next = [0; SLOTS];
        (0..count).for_each(|at| next[slot_of(first(at))] += 1);
        let mut sizes = vec![0; self.routes.bounds.len() - 1];
        for (next, &owner) in next.iter_mut().zip(owners) {
            let size = &mut sizes[owner as usize];
            *size += std::mem::replace(next, *size);
        }
        let mut payloads = sizes
            .iter()
            .map(|size| Buffer::dirty(size * stride * 8))
            .collect::<Result<Vec<Buffer<u8>>, _>>()?;
        let mut rooms = Vec::from_iter(payloads.iter_mut().map(|it| cast_slice_mut::<_, i64>(it)));
        for at in 0..count {
            let slot = slot_of(first(at));
            encode(at, &mut rooms[owners[slot] as usize][next[slot] * stride..][..stride]);
            next[slot] += 1;
        }
        let filled = payloads.into_iter().zip(sizes).enumerate().filter(|(_, (_, size))| *size > 0);
        self.list.extend(filled.map(|(server, (payload, size))| {
            (server, Edit { count: size as u32, ..edit.clone() }, payload)
        }));
        Ok(())
    }
}
