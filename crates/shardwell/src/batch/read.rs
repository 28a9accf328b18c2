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
    /// Room for each distinct id's result, or for a dense table's numbers.
    pub out: &'a mut [T],
}

/// Reads the local copies of a geo job where there are any.
pub(crate) fn pull(client: &Client, mut readings: Vec<Reading<'_, f32>>) -> Result<()> {
    let Some(geo) = client.geo() else { return pull_remote(client, readings) };
    let remote = readings.iter_mut().filter(|it| !geo.holds_all(it));
    pull_remote(client, remote.map(|it| Reading { out: &mut *it.out, ..*it }).collect())?;
    readings.iter_mut().for_each(|reading| geo.overlay(reading));
    Ok(())
}

pub(crate) fn pull_remote(client: &Client, readings: Vec<Reading<'_, f32>>) -> Result<()> {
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
    let tables: Vec<_> = readings.iter().map(|it| (it.distinct, &**it.table.about())).collect();
    // A dense table's blocks go straight to their places, and its padding nowhere.
    let padding = |it: &Reading<'_, T>| {
        it.table.about().blocks().map_or(0, |it| it.count() * it.dim - it.size)
    };
    let mut paddings: Vec<_> = readings.iter().map(|it| vec![T::zeroed(); padding(it)]).collect();
    let mut paddings: Vec<_> = paddings.iter_mut().map(|it| &mut it[..]).collect();
    let mut places = Vec::new();
    for reading in &mut readings {
        let blocks = reading.table.about().blocks();
        places.push(blocks.map_or(Vec::new(), |it| {
            std::mem::take(&mut reading.out).chunks_mut(it.dim).collect()
        }));
    }
    let mut conversations = Vec::new();
    // Blocks come in the order of the distinct ids, so each takes the next stretch of `out`.
    for (index, server) in topology.servers.iter().enumerate() {
        let mut calls = Vec::new();
        for block in blocks(&tables, index) {
            let (mut parts, mut ids, mut out) = (Vec::new(), Vec::new(), Vec::new());
            for (at, (reading, range)) in readings.iter_mut().zip(block).enumerate() {
                let missing = reading.missing.on_wire().into();
                parts.push(Part { missing, ..reading.table.about().part(range.len()) });
                let wanted = &reading.distinct.ids()[range];
                ids.push(bytemuck::cast_slice(wanted));
                let Some(blocks) = reading.table.about().blocks() else {
                    let stretch = reading.out.split_off_mut(..wanted.len() * width(reading.table));
                    out.push(bytemuck::cast_slice_mut(
                        stretch.expect("room for every distinct id"),
                    ));
                    continue;
                };
                for block in wanted.iter().map(|&id| blocks.block(id)) {
                    out.push(bytemuck::cast_slice_mut(std::mem::take(&mut places[at][block])));
                    if block + 1 == blocks.count() {
                        out.push(bytemuck::cast_slice_mut(std::mem::take(&mut paddings[at])));
                    }
                }
            }
            let call = call(topology.routes.map_version, parts);
            calls.push(Call::with_arrays(call, client.state_version(), ids, Vec::new(), out));
        }
        conversations.extend((!calls.is_empty()).then(|| Conversation::new(server, calls)));
    }
    client.exchange(Purpose::Read, &patience, conversations).map(drop)
}
