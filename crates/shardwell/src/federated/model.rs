//! Models, as a caller gives and gets them.

use std::collections::HashMap;
use std::sync::Arc;

use bytemuck::{cast_slice, cast_slice_mut};
use shardwell_federated::{Parts, saved};
use shardwell_memory::Buffer;
use shardwell_wire::federated::tensor::Role;
use shardwell_wire::federated::{self as messages, Fixed, Saved, Section, Settings};

use crate::{Error, ErrorKind, Result};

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
    /// So are these.
    Doubles(&'a [f64]),
    /// These are averaged, and bypass the server's optimizer.
    Buffer {
        /// `float32`, `float64`, `bool`, or an integer type from `uint8` to `int64`.
        dtype: &'a str,
        /// Exactly as they are in that type.
        values: &'a [f64],
    },
    /// These are fetched once, and left out of updates.
    Fixed {
        /// As for a buffer.
        dtype: &'a str,
        /// In that type.
        bytes: &'a [u8],
        /// Each client may change its own copy. Otherwise they are frozen.
        is_personal: bool,
    },
}

impl<'a> Tensor<'a> {
    pub(super) fn describe(&self) -> messages::Tensor {
        let (dtype, role) = match self.numbers {
            Numbers::Weights(_) => ("float32", Role::Shared),
            Numbers::Doubles(_) => ("float64", Role::Shared),
            Numbers::Buffer { dtype, .. } => (dtype, Role::Shared),
            Numbers::Fixed { dtype, is_personal: true, .. } => (dtype, Role::Personal),
            Numbers::Fixed { dtype, .. } => (dtype, Role::Frozen),
        };
        messages::Tensor {
            name: self.name.into(),
            shape: self.shape.into(),
            dtype: dtype.into(),
            is_buffer: matches!(self.numbers, Numbers::Buffer { .. }),
            role: role.into(),
        }
    }

    /// With the number of numbers.
    fn bytes(&self) -> (&'a [u8], usize) {
        match self.numbers {
            Numbers::Weights(values) => (cast_slice(values), values.len()),
            Numbers::Doubles(values) | Numbers::Buffer { values, .. } => {
                (cast_slice(values), values.len())
            }
            Numbers::Fixed { bytes, .. } => {
                let one = messages::Tensor { shape: Vec::new(), ..self.describe() }.bytes();
                (
                    bytes,
                    Some(bytes.len())
                        .filter(|it| it.is_multiple_of(one))
                        .map_or(usize::MAX, |it| it / one.max(1)),
                )
            }
        }
    }
}

/// A federation's model after some round.
pub struct Model {
    pub(super) settings: Arc<Settings>,
    pub(super) words: Buffer<f32>,
    /// Absent from a client's update, and from the model that a custom strategy is given.
    pub(super) fixed: Option<Arc<Buffer<u8>>>,
}

impl Model {
    /// In the order in which the first model had them.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        let (wide, singles) = self.settings.layout().split(&self.words);
        self.settings.places().filter_map(move |(it, place)| {
            let dtype = &*it.dtype;
            let numbers = match it.section() {
                Some(Section::Buffers) => Numbers::Buffer { dtype, values: &wide[place] },
                Some(Section::Doubles) => Numbers::Doubles(&wide[place]),
                Some(Section::Singles) => {
                    Numbers::Weights(&singles[place.start - wide.len()..][..place.len()])
                }
                None => Numbers::Fixed {
                    dtype,
                    bytes: &self.fixed.as_ref()?[place],
                    is_personal: it.role() == Role::Personal,
                },
            };
            Some(Tensor { name: &it.name, shape: &it.shape, numbers })
        })
    }

    /// All buffers, then all weights of float64, and then the other weights; and the fixed tensors.
    #[doc(hidden)]
    pub fn into_arrays(self) -> (Buffer<f32>, Option<Arc<Buffer<u8>>>) {
        (self.words, self.fixed)
    }

    /// From the `extra` of a saved round, with that round's number.
    #[doc(hidden)]
    pub fn from_saved(extra: &[u8]) -> Result<(SavedModel, u64)> {
        let (Saved { settings, ledger }, arrays) = saved::decode(extra).map_err(corrupt)?;
        let (settings, ledger) = (settings.unwrap_or_default(), ledger.unwrap_or_default());
        let bytes =
            settings.check().ok().and_then(|()| arrays.get(..4 * settings.layout().words()));
        let bytes = bytes.ok_or_else(|| corrupt("is damaged"))?;
        let mut words = Buffer::dirty(bytes.len() / 4)?;
        cast_slice_mut(&mut words).copy_from_slice(bytes);
        let model = Self { settings: settings.into(), words, fixed: None };
        Ok((SavedModel { model, fixed: ledger.fixed }, ledger.completed()))
    }
}

fn corrupt(why: &str) -> Error {
    Error::new(ErrorKind::CorruptCheckpoint, format!("the federation's checkpoint {why}"))
}

/// A saved model, whose fixed tensors are saved apart.
#[doc(hidden)]
pub struct SavedModel {
    model: Model,
    fixed: u64,
}

impl SavedModel {
    pub fn lacks_fixed(&self) -> bool {
        self.fixed != 0
    }

    /// From their `extra`, if it lacks them.
    pub fn with_saved_fixed(self, extra: Option<&[u8]>) -> Result<Model> {
        let (Fixed { id }, bytes) =
            extra.map_or(Ok(Default::default()), saved::decode).map_err(corrupt)?;
        if (id, bytes.len()) != (self.fixed, self.model.settings.fixed_bytes()) {
            return Err(corrupt("has another model's frozen tensors"));
        }
        Ok(Model { fixed: Some(Buffer::concat(&[bytes])?.into()), ..self.model })
    }
}

/// The tensors' bytes in the order in which they travel, or what does not match the model. Only a
/// first model comes `with_fixed` tensors.
pub(super) fn arrange<'a>(
    settings: &Settings,
    tensors: &[Tensor<'a>],
    with_fixed: bool,
) -> Result<Parts<'a>, String> {
    let mut given = HashMap::new();
    if let Some(twice) = tensors.iter().find(|it| given.insert(it.name, **it).is_some()) {
        return Err(format!("it has {:?} twice", twice.name));
    }
    let mut parts: [Vec<&[u8]>; 4] = Default::default();
    let mut missing = None;
    for wanted @ messages::Tensor { name, shape, .. } in &settings.tensors {
        let is_sent = with_fixed || wanted.section().is_some();
        let Some(tensor) = given.remove(&name[..]) else {
            missing = missing.or(is_sent.then_some(name));
            continue;
        };
        let (bytes, size) = tensor.bytes();
        if !is_sent {
            return Err(format!("{name:?} is frozen or personal, and must be left out"));
        } else if tensor.shape != shape || size != wanted.size() {
            return Err(format!(
                "{name:?} must have shape {shape:?}, not {:?} with {size} numbers",
                tensor.shape
            ));
        } else if tensor.describe().section() != wanted.section() {
            let kind = if wanted.is_buffer { "a buffer" } else { "weights" };
            return Err(format!("{name:?} must be {kind} of {}", wanted.dtype));
        }
        match wanted.section() {
            Some(section) => parts[section as usize].push(bytes),
            None => parts[3].extend([bytes, &[0; 8][..bytes.len().wrapping_neg() % 8]]),
        }
    }
    let strange = given.into_keys().min().map(|name| format!("the model has no {name:?}"));
    let faults =
        Vec::from_iter(missing.map(|name| format!("it lacks {name:?}")).into_iter().chain(strange));
    if faults.is_empty() { Ok(Parts::new(parts.concat())) } else { Err(faults.join(", and ")) }
}
