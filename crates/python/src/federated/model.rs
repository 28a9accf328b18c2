//! Models, as arrays in both directions.

use bytemuck::try_cast_slice;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use shardwell::federated::{Model, Numbers, Tensor};
use shardwell_checkpoint::{Manifest, Storage};

use crate::arrays::{Rows, into_array, shared_array};
use crate::checkpoints::with_storage;
use crate::errors::{NotFoundError, exception, invalid};

/// A name, a shape, a kind, a dtype, and the bytes. Those of a buffer are float64.
pub(super) type PyTensor<'py> = (String, Vec<u64>, String, String, PyReadonlyArray1<'py, u8>);

/// The first four of that for each tensor, the model's words, and the fixed tensors' bytes.
pub(super) type PyModel<'py> =
    (Vec<(String, Vec<u64>, &'static str, String)>, Rows<'py>, Bound<'py, PyArray1<u8>>);

pub(super) fn borrow<'a>(tensors: &'a [PyTensor<'_>]) -> PyResult<Vec<Tensor<'a>>> {
    let borrow = |(name, shape, kind, dtype, bytes): &'a PyTensor<'_>| {
        let bytes = bytes.as_slice()?;
        let doubles =
            || if bytes.is_empty() { Ok(&[][..]) } else { try_cast_slice(bytes).map_err(invalid) };
        let numbers = match (&**kind, &**dtype) {
            ("buffer", _) => Numbers::Buffer { dtype, values: doubles()? },
            ("weights", "float64") => Numbers::Doubles(doubles()?),
            ("weights", _) if bytes.is_empty() => Numbers::Weights(&[]),
            ("weights", _) => Numbers::Weights(try_cast_slice(bytes).map_err(invalid)?),
            _ => Numbers::Fixed { dtype, bytes, is_personal: kind == "personal" },
        };
        Ok(Tensor { name, shape, numbers })
    };
    tensors.iter().map(borrow).collect()
}

pub(super) fn hand_over(py: Python<'_>, model: Model) -> PyResult<PyModel<'_>> {
    let describe = |it: Tensor<'_>| {
        let (kind, dtype) = match it.numbers {
            Numbers::Buffer { dtype, .. } => ("buffer", dtype),
            Numbers::Fixed { dtype, is_personal: true, .. } => ("personal", dtype),
            Numbers::Fixed { dtype, .. } => ("frozen", dtype),
            Numbers::Doubles(_) => ("weights", "float64"),
            _ => ("weights", "float32"),
        };
        (it.name.into(), it.shape.into(), kind, dtype.into())
    };
    let tensors = model.tensors().map(describe).collect();
    let (words, fixed) = model.into_arrays();
    Ok((tensors, into_array(py, words)?, shared_array(py, fixed.unwrap_or_default())?))
}

/// The model after a round, or by default the latest.
#[pyfunction]
pub(crate) fn load_federated_model(
    py: Python<'_>,
    url: String,
    round: Option<u64>,
) -> PyResult<PyModel<'_>> {
    let series = |name: &str| format!("{}/{name}", url.trim_end_matches('/'));
    let read = |name, number: Option<u64>| {
        with_storage(py, series(name), move |storage| {
            shardwell_checkpoint::find(storage, number)
                .and_then(|it: Manifest| it.read_extra(storage))
        })
    };
    let numbers =
        with_storage(py, series("rounds"), |it: &Storage| shardwell_checkpoint::numbers(it))?;
    let (mut kept, mut failure) = (Vec::new(), None);
    for number in numbers.into_iter().rev() {
        let saved = read("rounds", Some(number));
        let (model, completed) =
            match saved.and_then(|it| Model::from_saved(&it).map_err(exception)) {
                Ok(found) => found,
                // It may be of another round than the one that is asked for.
                Err(error) if round.is_some() => {
                    failure.get_or_insert(error);
                    continue;
                }
                Err(error) => return Err(error),
            };
        if round.is_none_or(|round| round == completed) {
            let fixed = model.lacks_fixed().then(|| read("fixed", None)).transpose()?;
            return hand_over(py, model.with_saved_fixed(fixed.as_deref()).map_err(exception)?);
        }
        kept.push(completed);
    }
    failure.map_or(Ok(()), Err)?;
    Err(NotFoundError::new_err(match (round, &kept[..]) {
        (Some(round), [.., earliest]) => {
            format!("{url:?} has the rounds from {earliest} to {}, and not {round}", kept[0])
        }
        _ => format!("{url:?} has no saved federation"),
    }))
}
