//! Results as NumPy arrays and bytes. Those over pooled buffers cost a step no page faults.
#![allow(unsafe_code)]

use std::sync::Arc;

use bytemuck::Pod;
use numpy::ndarray::{ArrayView1, ArrayViewD};
use numpy::{
    Element, PyArray1, PyArrayDyn, PyArrayMethods, PyReadonlyArray1, PyReadonlyArrayDyn,
    PyUntypedArrayMethods,
};
use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::internal::Strided;
use shardwell_memory::Buffer;

use crate::errors::exception;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, i64>;
pub(crate) type Values<'py> = PyReadonlyArray1<'py, f32>;
pub(crate) type Rows<'py> = Bound<'py, PyArray1<f32>>;

/// The `base` of an array, which returns its memory to the pool when the last view goes.
#[pyclass(frozen, module = "shardwell._native")]
struct Owner {
    _buffer: Box<dyn Send + Sync>,
}

pub(crate) fn into_array<T: Element + Pod>(
    py: Python<'_>,
    mut buffer: Buffer<T>,
) -> PyResult<Bound<'_, PyArray1<T>>> {
    let len = buffer.len();
    let start = buffer.as_mut_ptr();
    let owner = Bound::new(py, Owner { _buffer: Box::new(buffer) })?.into_any();
    // SAFETY: moving a buffer does not move its items. The array keeps the owner alive, and the
    // owner never touches them.
    Ok(unsafe { PyArray1::borrow_from_array(&ArrayView1::from_shape_ptr(len, start), owner) })
}

/// An array that cannot be written, over bytes that others read too.
pub(crate) fn shared_array(
    py: Python<'_>,
    bytes: Arc<Buffer<u8>>,
) -> PyResult<Bound<'_, PyArray1<u8>>> {
    let owner = Bound::new(py, Owner { _buffer: Box::new(bytes.clone()) })?.into_any();
    // SAFETY: the array keeps the owner alive, and the owner the bytes, which nobody changes.
    let array = unsafe { PyArray1::borrow_from_array(&ArrayView1::from(&bytes[..]), owner) };
    array.readwrite().make_nonwriteable();
    Ok(array)
}

/// As `into_array`, with a shape that must fit the buffer.
pub(crate) fn into_shaped<'py>(
    py: Python<'py>,
    mut buffer: Buffer<f32>,
    shape: &[usize],
) -> PyResult<Bound<'py, PyArrayDyn<f32>>> {
    assert_eq!(shape.iter().product::<usize>(), buffer.len(), "the shape fits the buffer");
    let start = buffer.as_mut_ptr();
    let owner = Bound::new(py, Owner { _buffer: Box::new(buffer) })?.into_any();
    // SAFETY: as in `into_array`, and the shape covers exactly the buffer's items.
    Ok(unsafe { PyArrayDyn::borrow_from_array(&ArrayViewD::from_shape_ptr(shape, start), owner) })
}

/// The array as `count` rows of `dim` numbers, if those are contiguous and evenly far apart.
pub(crate) fn as_strided<'a>(
    array: &'a PyReadonlyArrayDyn<'_, f32>,
    count: usize,
    dim: usize,
) -> Option<Strided<&'a [f32]>> {
    let size = size_of::<f32>() as isize;
    let stride = match (array.shape(), array.strides()) {
        _ if array.len() != count * dim || !array.data().is_aligned() => return None,
        _ if count == 0 => return Some(Strided { numbers: &[], stride: dim }),
        _ if array.is_c_contiguous() => dim,
        (&[rows, .., _], &[step, .., last])
            if rows == count
                && array.shape().last() == Some(&dim)
                && last == size
                && step % size == 0 =>
        {
            (step / size).try_into().ok()?
        }
        _ => return None,
    };
    // SAFETY: this reaches from the array's first number to its last, all in its base's memory. The
    // gaps hold the base's other columns, which nothing changes during a backward pass.
    let numbers = unsafe { std::slice::from_raw_parts(array.data(), (count - 1) * stride + dim) };
    Some(Strided { numbers, stride })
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
