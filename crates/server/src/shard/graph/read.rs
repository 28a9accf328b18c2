//! Answers what is asked of a graph.

use bytemuck::{Pod, cast_slice};
use shardwell_memory::Buffer;
use shardwell_model::limits::{MAX_DRAWS, MAX_GRAPH_TYPES};
use shardwell_model::{Error, SLOTS};
use shardwell_store::Page;
use shardwell_wire::graph::gather::{Input, REPLY_BYTES, Ragged};
use shardwell_wire::messages::graph_read::{Op, Plain, Sample};
use shardwell_wire::messages::reply::Answer;
use shardwell_wire::messages::{Found, GraphRead};

use super::Graphs;
use crate::memory::no_buffer;
use crate::shard::cold::Owner;
use crate::shard::stripes::{Stripes, moved};
use crate::shard::view::{View, overtaken};
use crate::shard::workers::spread;
use crate::transport::reply::Outcome;

/// The inputs that one thread samples for at a time.
const SHARE_INPUTS: usize = 256;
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
    let weight_bytes = if header.weighted { item_count * size_of::<f32>() } else { 0 };
    let mut payload = Buffer::dirty(count_bytes + item_bytes + weight_bytes).map_err(no_buffer)?;
    let (mut counts, rest) = payload.split_at_mut(count_bytes);
    let (mut items, mut weights) = rest.split_at_mut(item_bytes);
    let mut places = Vec::new();
    for part in &mut parts {
        if header.weighted {
            part.weights.resize(part.items.len(), 1.0);
        }
        let arrays = [cast_slice(&part.counts), cast_slice(&part.items), cast_slice(&part.weights)];
        for (array, rest) in arrays.into_iter().zip([&mut counts, &mut items, &mut weights]) {
            places.push((array, rest.split_off_mut(..array.len()).expect("it was counted")));
        }
    }
    // What is left of the counts is padding.
    counts.fill(0);
    spread(places.chunks_mut(3 * JOINED_PARTS).collect(), |places| {
        places.iter_mut().for_each(|(array, place)| place.copy_from_slice(array));
    });
    Ok((Answer::Found(header), payload))
}

impl Graphs {
    pub(crate) fn read(
        &self,
        stripes: &Stripes,
        view: &View,
        read: &GraphRead,
        payload: &[u8],
    ) -> Outcome {
        let (id, schema) = view.graph(&read.graph)?;
        let keys =
            read.lists.iter().take(MAX_GRAPH_TYPES).map(|key| schema.resolve(&read.graph, key));
        let keys = keys.collect::<Result<Vec<_>, _>>()?;
        let graph = self.get(id).ok_or_else(overtaken)?;
        let inputs = bytemuck::try_cast_slice::<_, Input>(payload)
            .ok()
            .filter(|it| it.len() <= read.most_inputs());
        let (Some(inputs), Some(key), Some(op)) = (inputs, keys.first(), read.op) else {
            return Err(Error::invalid("the read is malformed"));
        };
        let check_slots = |inputs: &[Input]| {
            let mut slots = inputs.iter().map(|&input| read.slot_of(input));
            let is_led = slots.all(|slot| slot < SLOTS && view.roles.led.contains(slot));
            if is_led { Ok(()) } else { Err(moved()) }
        };
        if let Op::Sample(sample @ Sample { k: Some(k), .. }) = op {
            if sample.replace && k > MAX_DRAWS {
                return Err(Error::invalid(format!("k is at most {MAX_DRAWS} with replacement")));
            }
            if inputs.len() > SHARE_INPUTS && read.skip == 0 {
                let shares = spread(inputs.chunks(SHARE_INPUTS).collect(), |inputs| {
                    check_slots(inputs)?;
                    // `most_inputs` has seen to it that all fits.
                    let mut page = Page { skip: 0, most: usize::MAX, unfinished: false };
                    let mut out = Ragged::default();
                    graph.read().sample(key, sample, inputs, &mut page, &mut out);
                    Ok(out)
                });
                return found(Found::default(), shares.into_iter().collect::<Result<_, Error>>()?);
            }
        }
        check_slots(inputs)?;
        let mut page = Page { skip: read.skip as usize, most: REPLY_BYTES / 8, unfinished: false };
        let mut out = Ragged::default();
        match op {
            Op::Sample(sample) => graph.read().sample(key, sample, inputs, &mut page, &mut out),
            Op::Between(between) => graph.read().between(key, between, inputs, &mut page, &mut out),
            Op::Plain(plain) => {
                let graph = graph.read();
                let neighbours = graph.neighbours(key);
                let one = |item: Option<i64>| {
                    out.items.extend(item);
                    u32::from(item.is_some())
                };
                out.counts = match Plain::try_from(plain)
                    .map_err(|_| Error::invalid("the read is of no known kind"))?
                {
                    Plain::Degree => {
                        inputs.iter().map(|&[id, _]| neighbours(id).len() as u32).collect()
                    }
                    Plain::Linked => inputs
                        .iter()
                        .map(|&[id, far]| neighbours(id).binary_search(&far).is_ok().into())
                        .collect(),
                    Plain::Nth => inputs
                        .iter()
                        .map(|&[at, slot]| {
                            graph.nodes_in_slot(key, slot as usize).get(at as usize).copied()
                        })
                        .map(one)
                        .collect(),
                    Plain::Edges => inputs
                        .iter()
                        .map(|&[_, slot]| Some(graph.edges_in_slot(key, slot as usize) as i64))
                        .map(one)
                        .collect(),
                    Plain::Value => {
                        let mut values =
                            graph.values(&keys, inputs, &Page { most: REPLY_BYTES, ..page });
                        drop(neighbours);
                        drop(graph);
                        for (class, misses) in &mut values.missed {
                            stripes.read_cold(Owner::feature(id, *class), misses)?;
                        }
                        let features =
                            keys.iter().filter_map(|key| schema.feature(key)).cloned().collect();
                        return found(
                            Found { features, ..Found::default() },
                            vec![values.finish()],
                        );
                    }
                };
            }
        }
        found(Found { unfinished: page.unfinished, ..Found::default() }, vec![out])
    }
}
