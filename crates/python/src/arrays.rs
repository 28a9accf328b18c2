//! NumPy arrays over pooled buffers, so that a step's output costs no page faults.
#![allow(unsafe_code)]

use numpy::ndarray::ArrayView1;
use numpy::{PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use shardwell_memory::Buffer;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, i64>;
pub(crate) type Values<'py> = PyReadonlyArray1<'py, f32>;
pub(crate) type Rows<'py> = Bound<'py, PyArray1<f32>>;

/// The `base` of an array, which returns its memory to the pool when the last view goes.
#[pyclass(frozen, module = "shardwell._native")]
struct Owner {
    _buffer: Buffer<f32>,
}

pub(crate) fn into_array(py: Python<'_>, mut buffer: Buffer<f32>) -> PyResult<Rows<'_>> {
    let (len, start) = (buffer.len(), buffer.as_mut_ptr());
    let owner = Bound::new(py, Owner { _buffer: buffer })?.into_any();
    // SAFETY: moving a buffer does not move its items. The array keeps the owner alive, and the
    // owner never touches them.
    Ok(unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, start), owner) })
}
