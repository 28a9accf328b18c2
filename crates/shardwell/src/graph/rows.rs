//! Reads features whose values all have one size, straight into their arrays.

use bytemuck::cast_slice;
use shardwell_memory::Buffer;
use shardwell_model::limits::CACHED_BLOCK_BYTES;
use shardwell_model::slot_of;
use shardwell_wire::graph::gather::Input;
use shardwell_wire::messages::graph_read::Op;
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{GraphRead, request};

use super::Graph;
use crate::routing::{Request, Split, Topology};
use crate::transport::{Call, Purpose, Response};
use crate::{Error, Feature, Result, memory};

/// The most rows in a request. With several servers, each is a buffer of its own to read into.
const MOST_ROWS: usize = 1 << 16;
const MOST_SCATTERED_ROWS: usize = 1 << 12;

/// One feature of some nodes or edges.
#[derive(Debug)]
pub struct FeatureRows {
    /// A row for each id. It is zeros where there is no value.
    pub bytes: Buffer<u8>,
    /// For each id, 1 if it has a value and otherwise 0.
    pub present: Buffer<u8>,
}

impl Graph {
    /// Several features of the same ids, in one exchange. None may be ragged.
    #[doc(hidden)]
    pub fn feature_rows(&self, features: &[Feature], ids: &[i64]) -> Result<Vec<FeatureRows>> {
        let deadline = self.cluster.begin()?;
        let room = |feature: &Feature| {
            let width = feature.item_bytes().map_err(Error::invalid)?;
            let bytes = Buffer::dirty(width.saturating_mul(ids.len()))?;
            Ok(FeatureRows { bytes, present: Buffer::dirty(ids.len())? })
        };
        let rows = features.iter().map(room).collect::<Result<_>>()?;
        let mut read = Read { graph: &self.name, features, ids, inputs: Vec::new(), rows };
        if !ids.is_empty() {
            self.cluster.client().scatter(&mut read, Purpose::Read, &deadline)?;
        }
        Ok(read.rows)
    }
}

/// Each attempt reads everything.
struct Read<'a> {
    graph: &'a str,
    features: &'a [Feature],
    ids: &'a [i64],
    /// By server.
    inputs: Vec<Vec<Input>>,
    rows: Vec<FeatureRows>,
}

impl Split for Read<'_> {
    /// The feature's position.
    type Tag = usize;

    fn split(&mut self, topology: &Topology) -> Result<Vec<Request<'_, usize>>> {
        let ids = self.ids;
        let servers = topology.routes.slots.len();
        let owner = |id: i64| topology.routes.owners[slot_of(id)] as usize;
        let mut counts = vec![0; servers];
        ids.iter().for_each(|&id| counts[owner(id)] += 1);
        self.inputs =
            counts.iter().map(|&count| memory::with_capacity(count)).collect::<Result<_>>()?;
        ids.iter().for_each(|&id| self.inputs[owner(id)].push([id, 0]));

        let mut requests = Vec::new();
        for (tag, (feature, FeatureRows { bytes, present })) in
            self.features.iter().zip(&mut self.rows).enumerate()
        {
            let width = bytes.len() / ids.len();
            let most = if servers == 1 { MOST_ROWS } else { MOST_SCATTERED_ROWS };
            let each = (CACHED_BLOCK_BYTES / (width + 1)).clamp(1, most);
            let header = GraphRead {
                graph: self.graph.into(),
                lists: vec![feature.key()],
                op: Some(Op::RowBytes(width as u32)),
                ..GraphRead::default()
            };
            // By server and request: where the rows go, and where the flags do.
            let mut places = Vec::from_iter(counts.iter().map(|count| {
                Vec::from_iter((0..count.div_ceil(each)).map(|_| [Vec::new(), Vec::new()]))
            }));
            let step = if servers == 1 { each } else { 1 };
            let mut placed = vec![0; servers];
            let outs = bytes.chunks_mut(step * width).zip(present.chunks_mut(step));
            for ((rows, flags), &id) in outs.zip(ids.iter().step_by(step)) {
                let [own_rows, own_flags] = &mut places[owner(id)][placed[owner(id)] / each];
                placed[owner(id)] += flags.len();
                own_rows.push(rows);
                own_flags.push(flags);
            }
            for (server, (places, inputs)) in places.into_iter().zip(&self.inputs).enumerate() {
                for ([mut out, flags], inputs) in places.into_iter().zip(inputs.chunks(each)) {
                    out.extend(flags);
                    let call = Call::new(request::Call::GraphRead(header.clone()));
                    let call = call.with_arrays([cast_slice(inputs)]).reading_into(out);
                    requests.push(Request { server, tag, call });
                }
            }
        }
        Ok(requests)
    }

    fn accept(&mut self, _: &Topology, _: usize, tag: usize, response: Response) -> Result<()> {
        let Answer::Found(found) = response.answer else {
            return Err(Error::unexpected("part of a graph"));
        };
        let expected @ Feature { name, dtype, shape, .. } = &self.features[tag];
        if found.features.first() == Some(expected) {
            Ok(())
        } else {
            Err(Error::invalid(format!(
                "feature {name:?} does not hold {dtype} of shape {shape:?}"
            )))
        }
    }
}
