//! A batch's distinct ids, and the kernels that `shardwell.torch` runs on the CPU.

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell::internal::Bags;
use shardwell_memory::Buffer;

use crate::arrays::{Ids, Rows, Values, into_array};
use crate::errors::exception;

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Distinct(pub(crate) shardwell::internal::Distinct);

/// Offsets, weights, and whether to take the mean.
type PyBags<'py> = (Ids<'py>, Option<Values<'py>>, bool);

impl Distinct {
    /// The bags, and how many there are.
    fn bags<'a>(&self, (offsets, weights, mean): &'a PyBags<'_>) -> PyResult<(Bags<'a>, usize)> {
        let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
        let bags = Bags { offsets: offsets.as_slice()?, weights, mean: *mean };
        Ok((bags, bags.check(self.0.positions().len()).map_err(exception)?))
    }
}

fn computed(
    py: Python<'_>,
    len: usize,
    kernel: impl FnOnce(&mut [f32]) + Send,
) -> PyResult<Rows<'_>> {
    let mut out = Buffer::dirty(len).map_err(exception)?;
    py.detach(|| kernel(&mut out));
    into_array(py, out)
}

#[pymethods]
impl Distinct {
    fn __len__(&self) -> usize {
        self.0.ids().len()
    }

    fn ids<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        PyArray1::from_slice(py, self.0.ids())
    }

    /// For each id of the batch, its position in `ids`. Padding is one past the last.
    fn positions<'py>(&self, py: Python<'py>) -> Bound<'py, PyArray1<i64>> {
        let past = self.__len__() as i64;
        PyArray1::from_iter(
            py,
            self.0.positions().iter().map(|&position| past.min(position.into())),
        )
    }

    /// For each distinct id, its occurrences and then the sum of its clicks.
    fn tallies<'py>(&self, py: Python<'py>, clicks: Option<Values<'py>>) -> PyResult<Rows<'py>> {
        let clicks = clicks.as_ref().map(|clicks| clicks.as_slice()).transpose()?;
        into_array(py, self.0.tallies(clicks).map_err(exception)?)
    }

    /// From a row for each distinct id to one for each id, or for each bag.
    fn spread<'py>(
        &self,
        dim: usize,
        rows: Values<'py>,
        bags: Option<PyBags<'py>>,
    ) -> PyResult<Rows<'py>> {
        let (py, rows) = (rows.py(), rows.as_slice()?);
        match bags.as_ref().map(|bags| self.bags(bags)).transpose()? {
            Some((bags, count)) => {
                computed(py, count * dim, |out| self.0.pool(dim, bags, rows, out))
            }
            None => {
                computed(py, self.0.positions().len() * dim, |out| self.0.expand(dim, rows, out))
            }
        }
    }

    /// The gradient of `spread`.
    fn collect<'py>(
        &self,
        dim: usize,
        values: Values<'py>,
        bags: Option<PyBags<'py>>,
    ) -> PyResult<Rows<'py>> {
        let (py, values, len) = (values.py(), values.as_slice()?, self.__len__() * dim);
        match bags.as_ref().map(|bags| self.bags(bags)).transpose()? {
            Some((bags, _)) => computed(py, len, |sums| self.0.unpool(dim, bags, values, sums)),
            None => computed(py, len, |sums| self.0.reduce(dim, values, sums)),
        }
    }
}
