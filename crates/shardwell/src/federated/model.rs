//! Models, as a caller gives and gets them.

use std::collections::HashMap;
use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_memory::Buffer;
use shardwell_model::limits::UPLOAD_BLOCK_BYTES;
use shardwell_wire::federated::{self as messages, Fetch, Settings};
use shardwell_wire::messages::request;

use super::channel::Attempt;
use crate::transport::Call;
use crate::{Error, Result};

/// One named array of a model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tensor<'a> {
    /// Its name.
    pub name: &'a str,
    /// The length of each axis.
    pub shape: &'a [u64],
    /// In row-major order.
    pub numbers: Numbers<'a>,
}

/// What a tensor holds.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Numbers<'a> {
    /// These are trained.
    Weights(&'a [f32]),
    /// These are averaged, and bypass the server's optimizer.
    Buffer {
        /// `float32`, `bool`, or an integer type from `uint8` to `int64`.
        dtype: &'a str,
        /// Exactly as they are in that type.
        values: &'a [f64],
    },
}

impl<'a> Tensor<'a> {
    pub(super) fn describe(&self) -> messages::Tensor {
        let (dtype, is_buffer) = match self.numbers {
            Numbers::Weights(_) => ("float32", false),
            Numbers::Buffer { dtype, .. } => (dtype, true),
        };
        messages::Tensor {
            name: self.name.into(),
            shape: self.shape.into(),
            dtype: dtype.into(),
            is_buffer,
        }
    }

    fn bytes(&self) -> (&'a [u8], usize) {
        match self.numbers {
            Numbers::Weights(values) => (cast_slice(values), values.len()),
            Numbers::Buffer { values, .. } => (cast_slice(values), values.len()),
        }
    }
}

/// A federation's model after some round.
pub struct Model {
    pub(super) settings: Settings,
    pub(super) words: Buffer<f32>,
}

impl Model {
    /// In the order in which the first model had them.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        let (buffers, weights) = self.settings.layout().split(&self.words);
        self.settings.places().map(|(it, place)| {
            let numbers = match it.is_buffer {
                true => Numbers::Buffer { dtype: &it.dtype, values: &buffers[place] },
                false => Numbers::Weights(&weights[place]),
            };
            Tensor { name: &it.name, shape: &it.shape, numbers }
        })
    }

    /// All buffers' numbers, and then all weights.
    #[doc(hidden)]
    pub fn into_words(self) -> Buffer<f32> {
        self.words
    }
}

/// A model on its way here, which a broken connection does not start again.
#[derive(Default)]
pub(super) struct Download {
    /// A task's ticket if it is for one, and the rounds that have ended.
    version: [u64; 2],
    words: Buffer<f32>,
    blocks: usize,
}

impl Download {
    pub(super) fn go_on(
        &mut self,
        attempt: &mut Attempt<'_>,
        settings: Settings,
        version: [u64; 2],
        call: impl Fn(Fetch) -> request::Call,
    ) -> Result<Model> {
        settings.check().map_err(|_| Error::unexpected("a federation's settings"))?;
        if (self.version, self.words.len()) != (version, settings.layout().words()) {
            *self = Self { version, words: Buffer::dirty(settings.layout().words())?, blocks: 0 };
        }
        let blocks = cast_slice_mut(&mut self.words)
            .chunks_mut(UPLOAD_BLOCK_BYTES)
            .zip((0..).step_by(UPLOAD_BLOCK_BYTES));
        let calls = blocks.skip(self.blocks).map(|(out, offset): (&mut [u8], u64)| {
            let fetch = Fetch { completed: version[1], offset, bytes: out.len() as u32 };
            Call::new(call(fetch)).reading_into(vec![out])
        });
        let calls: Vec<_> = calls.collect();
        if !calls.is_empty() {
            attempt.send(calls).inspect_err(|_| self.blocks += attempt.answered)?;
        }
        Ok(Model { settings, words: std::mem::take(self).words })
    }
}

/// Each tensor's bytes in the order in which they travel, or what does not match the model.
pub(super) fn arrange<'a>(
    settings: &Settings,
    tensors: &[Tensor<'a>],
) -> Result<Vec<&'a [u8]>, String> {
    let mut given = HashMap::new();
    if let Some(twice) = tensors.iter().find(|it| given.insert(it.name, **it).is_some()) {
        return Err(format!("it has {:?} twice", twice.name));
    }
    let mut parts = [Vec::new(), Vec::new()];
    let mut missing = None;
    for wanted @ messages::Tensor { name, shape, .. } in &settings.tensors {
        let Some(tensor) = given.remove(&name[..]) else {
            missing = missing.or(Some(name));
            continue;
        };
        let (bytes, size) = tensor.bytes();
        if tensor.shape != shape || size != wanted.size() {
            return Err(format!(
                "{name:?} must have shape {shape:?}, not {:?} with {size} numbers",
                tensor.shape
            ));
        } else if matches!(tensor.numbers, Numbers::Buffer { .. }) != wanted.is_buffer {
            return Err(format!(
                "{name:?} must be {}",
                if wanted.is_buffer { "a buffer" } else { "weights" }
            ));
        }
        parts[usize::from(!wanted.is_buffer)].push(bytes);
    }
    let strange = given.into_keys().min().map(|name| format!("the model has no {name:?}"));
    let faults =
        Vec::from_iter(missing.map(|name| format!("it lacks {name:?}")).into_iter().chain(strange));
    if faults.is_empty() { Ok(parts.concat()) } else { Err(faults.join(", and ")) }
}

/// Some bytes of what the parts make together.
pub(super) fn stretch<'a>(parts: &[&'a [u8]], bytes: Range<usize>) -> Vec<&'a [u8]> {
    let placed = parts.iter().scan(0, |end, part| {
        *end += part.len();
        Some((*end - part.len(), part))
    });
    let within = |(start, part): (usize, &&'a [u8])| {
        let [from, to] =
            [bytes.start, bytes.end].map(|it| it.saturating_sub(start).min(part.len()));
        (from < to).then(|| &part[from..to])
    };
    placed.filter_map(within).collect()
}
