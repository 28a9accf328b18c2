//! A batch's distinct ids.

use std::sync::Arc;

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell_memory::Buffer;

use crate::arrays::{Rows, Values, collect_array, into_array};
use crate::errors::exception;

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Distinct(pub(crate) Arc<shardwell::internal::Distinct>);

#[pymethods]
impl Distinct {
    fn __len__(&self) -> usize {
        self.0.ids().len()
    }

    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        collect_array(py, self.0.ids().iter().copied())
    }

    /// For each id of the batch, its position in `ids`. Padding is one past the last.
    fn positions<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let past = self.__len__() as i64;
        collect_array(py, self.0.positions().iter().map(|&position| past.min(position.into())))
    }

    /// For each distinct id, its occurrences and then the sum of its clicks.
    fn tallies<'py>(&self, py: Python<'py>, clicks: Option<Values<'py>>) -> PyResult<Rows<'py>> {
        let clicks = clicks.as_ref().map(|clicks| clicks.as_slice()).transpose()?;
        into_array(py, self.0.tallies(clicks).map_err(exception)?)
    }

    /// From `dim` values for each id of the batch to their sum for each distinct id.
    fn reduce<'py>(&self, py: Python<'py>, dim: usize, values: Values<'py>) -> PyResult<Rows<'py>> {
        let values = values.as_slice()?;
        let mut sums = Buffer::dirty(self.__len__() * dim).map_err(exception)?;
        py.detach(|| self.0.reduce(dim, values, &mut sums));
        into_array(py, sums)
    }
}
