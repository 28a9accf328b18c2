//! Carries one read of a graph to the servers, page by page.

use std::sync::Arc;

use bytemuck::Pod;
use shardwell_wire::graph::gather::{Gather, Input, Ragged};
use shardwell_wire::messages::graph_read::{Op, Plain};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{GraphRead, ListKey, request};

use super::Graph;
use crate::memory::{self, LARGE_BYTES};
use crate::routing::{Request, Routes, Split, Topology};
use crate::transport::{Call, Purpose, Response};
use crate::{Error, Feature, Result};

impl Graph {
    /// Applies `op`, whose answers are small, to each input in one list.
    pub(super) fn ask(
        &self,
        list: ListKey,
        op: Op,
        inputs: impl Iterator<Item = Input>,
    ) -> Result<Ragged<i64>> {
        self.gather(Query::new(list, op), memory::collect(inputs)?).map(|(found, _)| found)
    }

    /// Whether each id is in a list of nodes, or has a value of a feature.
    pub(super) fn present(&self, list: ListKey, ids: &[i64]) -> Result<Vec<bool>> {
        let found =
            self.ask(list, Op::Plain(Plain::Present.into()), ids.iter().map(|&id| [id, 0]))?;
        memory::collect(found.counts.into_iter().map(|count| count == 1))
    }

    /// Answers a query for each input. Also returns the types of the lists that are features.
    pub(super) fn gather<T: Pod + Default, const N: usize>(
        &self,
        query: Query<'_>,
        inputs: Vec<[i64; N]>,
    ) -> Result<(Ragged<T>, Vec<Feature>)> {
        let Query { lists, op, set, via, count_items } = query;
        let deadline = self.cluster.begin()?;
        let client = self.cluster.client();
        let graph = self.name.clone();
        let header = GraphRead { graph, lists, op: Some(op), set, skip: 0, relay: via.is_some() };
        let routes = client.topology()?.routes.clone();
        let is_empty = inputs.is_empty();
        let gather = divide(&header, inputs, &routes)?;
        let mut read = Read { header, via, count_items, is_empty, routes, gather };
        client.scatter(&mut read, Purpose::Read, &deadline)?;
        let features = std::mem::take(&mut read.gather.features);
        Ok((read.gather.finish()?, features))
    }
}

/// What is asked about each input.
pub(super) struct Query<'a> {
    pub(super) lists: Vec<ListKey>,
    pub(super) op: Op,
    pub(super) set: Vec<i64>,
    /// The server that is to relay.
    pub(super) via: Option<usize>,
    pub(super) count_items: Option<CountItems<'a>>,
}

impl Query<'_> {
    pub(super) fn new(list: ListKey, op: Op) -> Self {
        Self { lists: vec![list], op, set: Vec::new(), via: None, count_items: None }
    }
}

/// Finds out how many items a result will have, given the types of its features. It is called once
/// a result has turned out to be large, so that one which is too large fails early.
pub(super) type CountItems<'a> = &'a dyn Fn(&[Feature]) -> Result<u64>;

/// A server that relays gets all the inputs, and otherwise each gets those of its slots.
fn divide<T: Pod + Default, const N: usize>(
    header: &GraphRead,
    inputs: Vec<[i64; N]>,
    routes: &Routes,
) -> Result<Gather<T, N>> {
    let servers = if header.relay { 1 } else { routes.slots.len() };
    Ok(Gather::new(header.clone(), inputs, |slot| routes.owners[slot] as usize, servers)?)
}

struct Read<'a, T, const N: usize> {
    header: GraphRead,
    via: Option<usize>,
    count_items: Option<CountItems<'a>>,
    is_empty: bool,
    /// What `gather` was divided by.
    routes: Arc<Routes>,
    gather: Gather<T, N>,
}

impl<T: Pod + Default, const N: usize> Split for Read<'_, T, N> {
    /// The server's position in `gather`.
    type Tag = usize;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, usize>>> {
        let servers = topology.servers.len();
        if self.via.is_some_and(|via| via >= servers) {
            let why = format!("via must be below the number of servers, {servers}");
            return Err(Error::invalid(why));
        }
        if !Arc::ptr_eq(&self.routes, &topology.routes) {
            self.routes = topology.routes.clone();
            let none = divide(&self.header, Vec::new(), &self.routes)?;
            let inputs = std::mem::replace(&mut self.gather, none).into_inputs()?;
            self.gather = divide(&self.header, inputs, &self.routes)?;
        }
        if self.gather.items() * size_of::<T>() >= LARGE_BYTES
            && let Some(count) = self.count_items.take()
        {
            memory::check(self.gather.bytes_to_come(count(&self.gather.features)?))?;
        }
        let request = |tag, (header, inputs)| Request {
            server: self.via.unwrap_or(tag),
            tag,
            call: Call::new(request::Call::GraphRead(header)).with_arrays([inputs]),
        };
        if self.is_empty {
            // Even without inputs, a type that does not exist is an error.
            return Ok(vec![request(0, (self.header.clone(), &[][..]))]);
        }
        let servers = if self.via.is_some() { 1 } else { servers };
        Ok((0..servers).filter_map(|tag| Some(request(tag, self.gather.request(tag)?))).collect())
    }

    fn accept(&mut self, _: &Topology, _: usize, tag: usize, response: Response) -> Result<()> {
        let Answer::Found(found) = response.answer else {
            return Err(Error::unexpected("part of a graph"));
        };
        Ok(self.gather.accept(tag, found, &response.arrays)?)
    }

    fn has_more(&self) -> bool {
        !self.gather.is_complete()
    }
}
