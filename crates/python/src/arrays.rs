//! Results as NumPy arrays and bytes. Those over pooled buffers cost a step no page faults.
#![allow(unsafe_code)]

use numpy::ndarray::ArrayView1;
use numpy::{Element, PyArray1, PyReadonlyArray1};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell_memory::Buffer;

use crate::errors::exception;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, i64>;
pub(crate) type Values<'py> = PyReadonlyArray1<'py, f32>;
pub(crate) type Rows<'py> = Bound<'py, PyArray1<f32>>;

/// The `base` of an array, which returns its memory to the pool when the last view goes.
#[pyclass(frozen, module = "shardwell._native")]
struct Owner {
    _buffer: Buffer<f32>,
}

pub(crate) fn into_array(py: Python<'_>, mut buffer: Buffer<f32>) -> PyResult<Rows<'_>> {
    let len = buffer.len();
    let start = buffer.as_mut_ptr();
    let owner = Bound::new(py, Owner { _buffer: buffer })?.into_any();
    // SAFETY: moving a buffer does not move its items. The array keeps the owner alive, and the
    // owner never touches them.
    Ok(unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, start), owner) })
}

/// Raises `MemoryError` where `PyArray1::from_iter` would abort.
pub(crate) fn collect_array<T: Element>(
    py: Python<'_>,
    items: impl Iterator<Item = T>,
) -> PyResult<Bound<'_, PyArray1<T>>> {
    Ok(PyArray1::from_vec(py, shardwell::internal::collect(items).map_err(exception)?))
}

/// Raises `MemoryError` where `PyBytes::new` would panic.
pub(crate) fn to_bytes<'py>(py: Python<'py>, bytes: &[u8]) -> PyResult<Bound<'py, PyBytes>> {
    PyBytes::new_with(py, bytes.len(), |room| {
        room.copy_from_slice(bytes);
        Ok(())
    })
}
