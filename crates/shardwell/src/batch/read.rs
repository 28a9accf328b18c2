//! Reads for distinct ids, straight into the caller's arrays.

use std::collections::BTreeMap;
use std::ops::Range;

use bytemuck::cast_slice_mut;
use shardwell_wire::messages::{self, Part, request};
use shardwell_wire::table::dense::Blocks;

use super::Distinct;
use super::blocks::{blocks, check_count, count};
use crate::about::About;
use crate::client::Client;
use crate::net::{Call, Purpose};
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
    read(client, readings, SparseTable::dim, |parts| request::Call::Pull(messages::Pull { parts }))
}

pub(crate) fn contains(client: &Client, reading: Reading<'_, u8>) -> Result<()> {
    read(
        client,
        vec![reading],
        |_| 1,
        |parts| request::Call::Contains(messages::Contains { parts }),
    )
}

/// Where one reading's results go.
enum Places<'a, T> {
    /// By the position of each run's first id.
    Runs(BTreeMap<usize, &'a mut [T]>),
    /// A dense table's blocks go straight to their places, and its padding nowhere.
    Blocks(&'a Blocks, Vec<&'a mut [T]>, &'a mut [T]),
}

impl<'a, T: bytemuck::Pod> Places<'a, T> {
    fn take(&mut self, run: &Range<usize>, ids: &[i64], out: &mut Vec<&'a mut [u8]>) {
        match self {
            Self::Runs(runs) => out.extend(runs.remove(&run.start).map(cast_slice_mut)),
            Self::Blocks(blocks, places, padding) => {
                for block in ids.iter().map(|&id| blocks.block(id)) {
                    out.push(cast_slice_mut(std::mem::take(&mut places[block])));
                    out.extend(
                        (block + 1 == blocks.count())
                            .then(|| cast_slice_mut(std::mem::take(padding))),
                    );
                }
            }
        }
    }
}

fn read<T: bytemuck::Pod>(
    client: &Client,
    mut readings: Vec<Reading<'_, T>>,
    width: fn(&SparseTable) -> usize,
    call: fn(Vec<Part>) -> request::Call,
) -> Result<()> {
    check_count(readings.len())?;
    let tables: Vec<_> = readings.iter().map(|it| (it.distinct, &**it.table.about())).collect();
    let missing: Vec<i32> = readings.iter().map(|it| it.missing.on_wire().into()).collect();
    let padding =
        |it: &About| vec![T::zeroed(); it.blocks().map_or(0, |it| it.count() * it.dim - it.size)];
    let (blocks, mut paddings) =
        (blocks(&tables), Vec::from_iter(tables.iter().map(|it| padding(it.1))));
    client.routed(&client.begin()?, |topology, patience| {
        let requests: Vec<_> =
            blocks.iter().flat_map(|it| it.route(&tables, &topology.routes)).collect();
        let mut places = Vec::new();
        for (at, (reading, padding)) in readings.iter_mut().zip(&mut paddings).enumerate() {
            let (mut rest, width) = (&mut *reading.out, width(reading.table));
            let runs =
                requests.iter().flat_map(|(_, runs)| &runs[at]).filter(|run| !run.is_empty());
            let lengths: BTreeMap<_, _> = runs.map(|run| (run.start, run.len() * width)).collect();
            places.push(match tables[at].1.blocks() {
                Some(blocks) => {
                    Places::Blocks(blocks, rest.chunks_mut(blocks.dim).collect(), padding)
                }
                None => {
                    let stretch = |(start, length)| {
                        (start, rest.split_off_mut(..length).expect("room for every distinct id"))
                    };
                    Places::Runs(lengths.into_iter().map(stretch).collect())
                }
            });
        }
        let calls = requests.iter().map(|(server, runs)| {
            let (mut parts, mut ids, mut out) = (Vec::new(), Vec::new(), Vec::new());
            for (at, (runs, (distinct, about))) in runs.iter().zip(&tables).enumerate() {
                parts.push(Part { missing: missing[at], ..about.part(count(runs)) });
                for run in runs.iter().filter(|run| !run.is_empty()) {
                    let wanted = &distinct.ids()[run.clone()];
                    ids.push(bytemuck::cast_slice(wanted));
                    places[at].take(run, wanted, &mut out);
                }
            }
            (*server, Call::with_arrays(call(parts), client.state_version(), ids, Vec::new(), out))
        });
        client.exchange(Purpose::Read, patience, &mut topology.conversations(calls))
    })
}
