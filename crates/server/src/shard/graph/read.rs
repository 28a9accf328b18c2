//! Answers what is asked of a graph.

use bytemuck::{Pod, cast_slice};
use shardwell_memory::Buffer;
use shardwell_model::limits::MAX_GRAPH_TYPES;
use shardwell_model::{Error, SLOTS};
use shardwell_store::{Doomed, Page};
use shardwell_wire::graph::gather::{COLUMNS, IDS, Input, REPLY_BYTES, Ragged, TIMES};
use shardwell_wire::messages::graph_read::{ListEdges, Op, Plain, Sample};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{EdgeSet, Found, GraphRead, ListKey, Schema};

use super::{Graphs, SharedGraph};
use crate::memory::no_buffer;
use crate::shard::cold::Owner;
use crate::shard::stripes::{Stripes, moved};
use crate::shard::view::{View, overtaken};
use crate::shard::workers::spread;
use crate::transport::reply::Outcome;

/// The answers of so many shares are copied into the reply by one thread.
const JOINED_PARTS: usize = 8;
/// A weighted sample of a node takes as long as moving this many bytes of rows, and again for each
/// 16 draws.
const WEIGHTED_BYTES: usize = 96;
/// A uniform one takes as long as this many, and one more for each draw.
const UNIFORM_BYTES: usize = 64;

/// A read's size, for choosing whether another thread is worth waking.
pub(crate) fn work(read: &GraphRead, payload_bytes: usize) -> usize {
    match read.op {
        Some(Op::Sample(Sample { k: Some(k), weighted, .. })) => {
            let k = k as usize;
            let each = if weighted { WEIGHTED_BYTES * (k / 16 + 1) } else { UNIFORM_BYTES + k };
            each.saturating_mul(payload_bytes / size_of::<Input>())
        }
        Some(Op::RowBytes(bytes)) => bytes as usize * (payload_bytes / size_of::<Input>()),
        Some(Op::Plain(plain)) if plain != Plain::Value as i32 => payload_bytes,
        _ => usize::MAX,
    }
}

/// The reply that carries these answers, one after another.
pub(crate) fn found<T: Pod>(mut header: Found, mut parts: Vec<Ragged<T>>) -> Outcome {
    header.weighted = parts.iter().any(|part| !part.weights.is_empty());
    header.done = parts.iter().map(|part| part.counts.len() as u32).sum();
    let item_count: usize = parts.iter().map(|part| part.items.len()).sum();
    let count_bytes = (header.done as usize * size_of::<u32>()).next_multiple_of(8);
    let item_bytes = item_count * size_of::<T>();
    let has_column = |at: &usize| parts.iter().any(|part| !part.columns[*at].is_empty());
    let present = Vec::from_iter((0..COLUMNS).filter(has_column));
    header.columns = present.iter().map(|at| 1 << at).sum();
    let column_bytes = item_count * size_of::<i64>();
    let weight_bytes = if header.weighted { item_count * size_of::<f32>() } else { 0 };
    let bytes = count_bytes + item_bytes + present.len() * column_bytes + weight_bytes;
    let mut payload = Buffer::dirty(bytes).map_err(no_buffer)?;
    let mut rest = &mut payload[..];
    let sizes = [count_bytes, item_bytes].into_iter().chain(present.iter().map(|_| column_bytes));
    let room = |bytes| rest.split_off_mut(..bytes).expect("it was counted");
    let mut rooms = Vec::from_iter(sizes.chain([weight_bytes]).map(room));
    let mut places = Vec::new();
    for part in &mut parts {
        if header.weighted {
            part.weights.resize(part.items.len(), 1.0);
        }
        present.iter().for_each(|&at| part.columns[at].resize(part.items.len(), 0));
        let part = &*part;
        let columns = present.iter().map(|&at| cast_slice(&part.columns[at]));
        let arrays = [cast_slice(&part.counts), cast_slice(&part.items)].into_iter().chain(columns);
        for (array, room) in arrays.chain([cast_slice(&part.weights)]).zip(&mut rooms) {
            places.push((array, room.split_off_mut(..array.len()).expect("it was counted")));
        }
    }
    // What is left of the counts is padding.
    rooms[0].fill(0);
    spread(places.chunks_mut(rooms.len() * JOINED_PARTS).collect(), |places| {
        places.iter_mut().for_each(|(array, place)| place.copy_from_slice(array));
    });
    Ok((Answer::Found(header), payload))
}

/// One read, whose lists exist.
pub(super) struct Reader<'a> {
    pub(super) stripes: &'a Stripes,
    view: &'a View,
    pub(super) read: &'a GraphRead,
    pub(super) id: u64,
    pub(super) schema: &'a Schema,
    pub(super) graph: &'a SharedGraph,
    /// Not empty.
    pub(super) keys: &'a [ListKey],
}

fn malformed() -> Error {
    Error::invalid("the read is malformed")
}

impl Graphs {
    /// Rows are made in `room`, if there is any.
    pub(crate) fn read(
        &self,
        stripes: &Stripes,
        view: &View,
        read: &GraphRead,
        payload: &[u8],
        room: Option<Buffer<u8>>,
    ) -> Outcome {
        let (id, schema) = view.graph(&read.graph)?;
        let keys =
            read.lists.iter().take(MAX_GRAPH_TYPES).map(|key| schema.resolve(&read.graph, key));
        let keys = &keys.collect::<Result<Vec<_>, _>>()?;
        let graph = &*self.get(id).ok_or_else(overtaken)?;
        let reader = Reader { stripes, view, read, id, schema, graph, keys };
        let op = read.op.filter(|_| !keys.is_empty()).ok_or_else(malformed)?;
        let inputs = || reader.inputs(payload).and_then(|inputs| reader.led(inputs));
        match op {
            Op::Sample(sample) => reader.sample(sample, payload),
            Op::RowBytes(bytes) => reader.rows(bytes as usize, inputs()?, room),
            Op::ListEdges(which) => reader.list_edges(which, inputs()?),
            Op::Plain(plain) => reader.plain(plain.try_into().map_err(|_| malformed())?, inputs()?),
            Op::Between(between) => {
                let mut page = reader.page();
                let mut out = Ragged::default();
                graph.read().between(&keys[0], between, inputs()?, &mut page, &mut out);
                found(Found { unfinished: page.unfinished, ..Found::default() }, vec![out])
            }
        }
    }
}

impl Reader<'_> {
    pub(super) fn inputs<'p, const N: usize>(
        &self,
        payload: &'p [u8],
    ) -> Result<&'p [[i64; N]], Error> {
        let words = bytemuck::try_cast_slice::<_, i64>(payload).map_err(|_| malformed())?;
        match words.as_chunks() {
            (inputs, []) if inputs.len() <= self.read.most_inputs() => Ok(inputs),
            _ => Err(malformed()),
        }
    }

    /// The inputs, if this server leads their slots.
    pub(super) fn led<'p, const N: usize>(
        &self,
        inputs: &'p [[i64; N]],
    ) -> Result<&'p [[i64; N]], Error> {
        let mut slots = inputs.iter().map(|&input| self.read.slot_of(input));
        let is_led = slots.all(|slot| slot < SLOTS && self.view.roles.led.contains(slot));
        if is_led { Ok(inputs) } else { Err(moved()) }
    }

    pub(super) fn page(&self) -> Page {
        Page { skip: self.read.skip as usize, most: self.read.most_items(), unfinished: false }
    }

    /// What is known of the edges that are read.
    pub(super) fn edge_set(&self) -> Option<&EdgeSet> {
        self.schema.edge_set(&self.keys[0].edge_type()?)
    }

    fn list_edges(&self, which: ListEdges, inputs: &[Input]) -> Outcome {
        let set = Doomed::new(self.read.set.iter().copied());
        let mut page = self.page();
        let mut out = Ragged::default();
        for &[_, slot] in inputs {
            let graph = self.graph.read();
            if !graph.list_edges(&self.keys[0], slot as usize, (which, &set), &mut page, &mut out) {
                break;
            }
        }
        let labels = self.edge_set().map_or([false; 2], |edges| [edges.has_ids, edges.has_times]);
        for (column, _) in [IDS, TIMES].into_iter().zip(labels).filter(|(_, exists)| !exists) {
            out.columns[column].clear();
        }
        found(Found { unfinished: page.unfinished, ..Found::default() }, vec![out])
    }

    /// The inputs' values, as far as `most` bytes hold them. It may wait for the disk.
    pub(super) fn values(&self, inputs: &[Input], most: usize) -> Result<Ragged<u8>, Error> {
        let mut values = self.graph.read().values(self.keys, inputs, &Page { most, ..self.page() });
        for (class, misses) in &mut values.missed {
            self.stripes.read_cold(Owner::feature(self.id, *class), misses)?;
        }
        Ok(values.finish())
    }

    fn plain(&self, plain: Plain, inputs: &[Input]) -> Outcome {
        let key = &self.keys[0];
        let mut out = Ragged::default();
        let one = |item: Option<i64>| {
            out.items.extend(item);
            u32::from(item.is_some())
        };
        let graph = self.graph.read();
        out.counts = match plain {
            Plain::Degree => graph.degrees(key, inputs),
            Plain::Linked => graph.linked(key, inputs),
            Plain::Present => graph.present(key, inputs),
            Plain::Nth => {
                let nth =
                    |&[at, slot]: &Input| graph.nodes_in_slot(key, slot as usize).get(at as usize);
                inputs.iter().map(|input| nth(input).copied()).map(one).collect()
            }
            Plain::Edges => {
                let count = |&[_, slot]: &Input| graph.edges_in_slot(key, slot as usize) as i64;
                inputs.iter().map(count).map(Some).map(one).collect()
            }
            Plain::Value => {
                drop(graph);
                let features = self.keys.iter().filter_map(|key| self.schema.feature(key));
                let header = Found { features: features.cloned().collect(), ..Found::default() };
                return found(header, vec![self.values(inputs, REPLY_BYTES)?]);
            }
        };
        drop(graph);
        found(Found::default(), vec![out])
    }
}
