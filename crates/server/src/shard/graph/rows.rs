//! Answers a read of a feature whose values all have one size.

use shardwell_memory::Buffer;
use shardwell_model::Error;
use shardwell_wire::graph::gather::{ABSENT, Input};
use shardwell_wire::messages::Found;
use shardwell_wire::messages::reply::Answer;

use super::read::Reader;
use crate::memory::no_buffer;
use crate::shard::workers::spread;
use crate::transport::reply::Outcome;

/// The inputs that one thread copies at a time.
const SHARE_INPUTS: usize = 1024;

impl Reader<'_> {
    pub(super) fn rows(&self, width: usize, inputs: &[Input], room: Option<Buffer<u8>>) -> Outcome {
        let key = &self.keys[0];
        let feature = self.schema.feature(key).filter(|feature| !feature.ragged);
        let Some(feature) = feature.filter(|it| it.item_bytes() == Ok(width)) else {
            let why = format!("feature {:?} does not hold values of {width} bytes", key.name);
            return Err(Error::invalid(why));
        };
        let bytes = inputs.len() * (width + 1);
        let room = room.filter(|room| room.len() == bytes);
        let mut payload = room.map_or_else(|| Buffer::dirty(bytes), Ok).map_err(no_buffer)?;
        let (rows, present) = payload.split_at_mut(inputs.len() * width);
        let outs = rows.chunks_mut(SHARE_INPUTS * width).zip(present.chunks_mut(SHARE_INPUTS));
        let shares = spread(inputs.chunks(SHARE_INPUTS).zip(outs).collect(), |(inputs, out)| {
            self.graph.read().hot_rows(key, inputs, out.0, out.1)
        });
        if shares.contains(&false) {
            let values = self.values(inputs, usize::MAX)?;
            let mut rest = &values.items[..];
            for ((&count, row), present) in
                values.counts.iter().zip(rows.chunks_mut(width)).zip(present)
            {
                let value = rest.split_off(..count as usize).filter(|_| count != ABSENT);
                let value = value.filter(|value| value.len() == width);
                *present = value.is_some().into();
                match value {
                    Some(value) => row.copy_from_slice(value),
                    None => row.fill(0),
                }
            }
        }
        let features = vec![feature.clone()];
        let header = Found { done: inputs.len() as u32, features, ..Found::default() };
        Ok((Answer::Found(header), payload))
    }
}
