//! Reads for distinct ids, straight into the caller's arrays.

use shardwell_wire::messages::{self, Part, request};

use super::Distinct;
use super::blocks::{blocks, check_count};
use crate::client::Client;
use crate::net::{Call, Conversation, Purpose};
use crate::{Missing, Result, SparseTable};

/// One table's share of a read.
pub struct Reading<'a, T> {
    /// The table to read.
    pub table: &'a SparseTable,
    /// The ids to read.
    pub distinct: &'a Distinct,
    /// What an id without a row reads as.
    pub missing: Missing,
    /// Room for each distinct id's result.
    pub out: &'a mut [T],
}

pub(crate) fn pull(client: &Client, readings: Vec<Reading<'_, f32>>) -> Result<()> {
    read(client, readings, SparseTable::dim, |map_version, parts| {
        request::Call::Pull(messages::Pull { map_version, parts })
    })
}

pub(crate) fn contains(client: &Client, reading: Reading<'_, u8>) -> Result<()> {
    read(
        client,
        vec![reading],
        |_| 1,
        |map_version, parts| request::Call::Contains(messages::Contains { map_version, parts }),
    )
}

fn read<T: bytemuck::Pod>(
    client: &Client,
    mut readings: Vec<Reading<'_, T>>,
    width: fn(&SparseTable) -> usize,
    call: fn(u64, Vec<Part>) -> request::Call,
) -> Result<()> {
    check_count(readings.len())?;
    let (patience, topology) = (client.begin()?, client.topology()?);
    let tables: Vec<_> = readings.iter().map(|it| (it.distinct, it.table.dim())).collect();
    let mut conversations = Vec::new();
    // Blocks come in the order of the distinct ids, so each takes the next stretch of `out`.
    for (index, server) in topology.servers.iter().enumerate() {
        let mut calls = Vec::new();
        for block in blocks(&tables, index) {
            let (mut parts, mut ids, mut out) = (Vec::new(), Vec::new(), Vec::new());
            for (reading, range) in readings.iter_mut().zip(block) {
                let missing = reading.missing.on_wire().into();
                parts.push(Part { missing, ..reading.table.about().part(range.len()) });
                let stretch = reading.out.split_off_mut(..range.len() * width(reading.table));
                out.push(bytemuck::cast_slice_mut(stretch.expect("room for every distinct id")));
                ids.push(bytemuck::cast_slice(&reading.distinct.ids()[range]));
            }
            let call = call(topology.routes.map_version, parts);
            calls.push(Call::with_arrays(call, client.state_version(), ids, Vec::new(), out));
        }
        conversations.extend((!calls.is_empty()).then(|| Conversation::new(server, calls)));
    }
    client.exchange(Purpose::Read, &patience, conversations).map(drop)
}
