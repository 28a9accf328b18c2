//! Writes and reads exports.

use std::path::PathBuf;

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell_memory::Buffer;
use shardwell_model::Error;

use crate::arrays::{Ids, Rows, into_array};
use crate::errors::{detached, exception, interrupted, interruption, invalid};
use crate::table::{Table, missing};

#[pyfunction]
pub(crate) fn write_export(table: Bound<'_, Table>, path: PathBuf, dtype: &str) -> PyResult<u64> {
    let format = dtype.parse().map_err(invalid)?;
    let sparse = &table.get().0;
    detached(table.py(), || sparse.export(path, format))
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Export(shardwell::Export);

#[pymethods]
impl Export {
    #[new]
    fn new(py: Python<'_>, path: PathBuf, table: Option<&str>) -> PyResult<Self> {
        let open = || match table {
            Some(table) => shardwell::Export::open_in(path, table),
            None => shardwell::Export::open(path),
        };
        detached(py, open).map(Self)
    }

    /// The table's name, the dim, the dtype, the number of rows, and the settings.
    fn describe(&self) -> PyResult<(&str, usize, &str, u64, String)> {
        let export = &self.0;
        let settings = serde_json::to_string(&export.settings()).map_err(invalid)?;
        Ok((export.name(), export.dim(), export.format().name(), export.len(), settings))
    }

    fn pull<'py>(&self, py: Python<'py>, ids: Ids<'py>, rule: &str) -> PyResult<Rows<'py>> {
        let ids = ids.as_slice()?;
        let missing = missing(rule)?;
        let mut rows = Buffer::dirty(ids.len() * self.0.dim()).map_err(exception)?;
        detached(py, || self.0.pull_into(ids, missing, &mut rows))?;
        into_array(py, rows)
    }

    fn contains<'py>(
        &self,
        py: Python<'py>,
        ids: Ids<'py>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = ids.as_slice()?;
        Ok(PyArray1::from_vec(py, detached(py, || self.0.contains(ids))?))
    }

    fn rows<'py>(
        &self,
        py: Python<'py>,
        skipped: usize,
        most: usize,
    ) -> PyResult<(Bound<'py, PyArray1<i64>>, Rows<'py>)> {
        let (ids, rows) = detached(py, || self.0.rows(skipped, most))?;
        Ok((PyArray1::from_vec(py, ids), PyArray1::from_vec(py, rows)))
    }

    fn verify(&self, py: Python<'_>) -> PyResult<()> {
        let mut is_interrupted = false;
        let go_on = || {
            is_interrupted = interrupted();
            if is_interrupted { Err(Error::cancelled().into()) } else { Ok(()) }
        };
        let verified = detached(py, || self.0.verify_while(go_on));
        if is_interrupted { Err(interruption()) } else { verified }
    }
}
