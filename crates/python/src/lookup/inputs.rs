//! Takes the usual tensors and arrays as they are. Anything else is left to Python, which says
//! what is wrong with it.

use numpy::{
    Element, PyArrayDescrMethods, PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArray,
    PyUntypedArrayMethods, dtype,
};
use pyo3::exceptions::PyException;
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::PyType;

/// Why an input is not taken.
pub(super) enum Declined {
    Unusual,
    Raised(PyErr),
}

impl From<PyErr> for Declined {
    /// An interrupt must get through.
    fn from(error: PyErr) -> Self {
        let is_ordinary = Python::attach(|py| error.is_instance_of::<PyException>(py));
        if is_ordinary { Self::Unusual } else { Self::Raised(error) }
    }
}

impl From<shardwell::Error> for Declined {
    fn from(_: shardwell::Error) -> Self {
        Self::Unusual
    }
}

/// `None` for what is unusual.
pub(super) fn unless_unusual<T>(taken: Result<T, Declined>) -> PyResult<Option<T>> {
    match taken {
        Ok(taken) => Ok(Some(taken)),
        Err(Declined::Unusual) => Ok(None),
        Err(Declined::Raised(error)) => Err(error),
    }
}

pub(super) fn require(holds: bool) -> Result<(), Declined> {
    if holds { Ok(()) } else { Err(Declined::Unusual) }
}

pub(super) fn is_tensor(value: &Bound<'_, PyAny>) -> PyResult<bool> {
    static TENSOR: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    Ok(value.get_type().is(TENSOR.import(value.py(), "torch", "Tensor")?))
}

/// Whole numbers, in one piece.
pub(super) fn integers<'py>(
    value: &Bound<'py, PyAny>,
) -> Result<PyReadonlyArrayDyn<'py, i64>, Declined> {
    let array = array(value)?;
    let dtype = array.dtype();
    require(dtype.kind() == b'i' || dtype.kind() == b'u' && dtype.itemsize() < 8)?;
    Ok(contiguous(&array)?)
}

/// Floats that need no gradient, in one piece.
pub(super) fn floats<'py>(
    value: &Bound<'py, PyAny>,
) -> Result<PyReadonlyArrayDyn<'py, f32>, Declined> {
    let array = array(value)?;
    require(array.dtype().kind() == b'f')?;
    Ok(contiguous(&array)?)
}

fn array<'py>(value: &Bound<'py, PyAny>) -> Result<Bound<'py, PyUntypedArray>, Declined> {
    let value = if is_tensor(value)? {
        value.call_method0(intern!(value.py(), "numpy"))?
    } else {
        value.clone()
    };
    let array = value.cast_into_exact::<PyUntypedArray>().map_err(|_| Declined::Unusual)?;
    require(array.ndim() > 0)?;
    Ok(array)
}

/// The array itself if it has this type and C's order, and otherwise a copy that has.
pub(super) fn contiguous<'py, T: Element>(
    array: &Bound<'py, PyAny>,
) -> PyResult<PyReadonlyArrayDyn<'py, T>> {
    let py = array.py();
    let array = match array.cast::<PyArrayDyn<T>>() {
        Ok(array) if array.is_c_contiguous() && array.data().is_aligned() => array.clone(),
        _ => array
            .call_method1(intern!(py, "astype"), (dtype::<T>(py), intern!(py, "C")))?
            .cast_into()?,
    };
    Ok(array.try_readonly()?)
}
