//! The calls that concern one dense table.

use pyo3::prelude::*;
use shardwell::DenseTable;
use shardwell::internal::{Internal, xxh3_64};

use crate::arrays::Values;
use crate::errors::{detached, exception};
use crate::table::Table;

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Dense(pub(crate) DenseTable);

#[pymethods]
impl Dense {
    fn shape(&self) -> Vec<u64> {
        self.0.shape().into()
    }

    fn optimizer_state(&self) -> PyResult<Table> {
        self.0.0.optimizer_state().map(Table).map_err(exception)
    }

    fn describe(&self) -> Vec<u8> {
        shardwell::Cluster::describe_table(&self.0.0)
    }

    fn push(
        &self,
        py: Python<'_>,
        gradient: Values<'_>,
        lr: Option<f64>,
        wait: bool,
    ) -> PyResult<()> {
        let gradient = gradient.as_slice()?;
        detached(py, || {
            if wait { self.0.push(gradient, lr) } else { self.0.push_without_waiting(gradient, lr) }
        })
    }

    fn assign(&self, py: Python<'_>, values: Values<'_>) -> PyResult<()> {
        let values = values.as_slice()?;
        detached(py, || self.0.assign(values))
    }

    fn add(&self, py: Python<'_>, deltas: Values<'_>) -> PyResult<()> {
        let deltas = deltas.as_slice()?;
        detached(py, || self.0.add(deltas))
    }
}

/// A hash of each array's bits, by which a change to it can be told without keeping a copy.
#[pyfunction]
pub(crate) fn checksums(arrays: Vec<Values<'_>>) -> PyResult<Vec<u64>> {
    arrays.iter().map(|array| Ok(xxh3_64(bytemuck::cast_slice(array.as_slice()?)))).collect()
}
