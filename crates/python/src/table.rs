//! The calls that concern one table. Settings cross as JSON.

use std::sync::{Mutex, PoisonError};

use numpy::PyArray1;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyString};
use shardwell::internal::{Internal, Wanted};
use shardwell::{Missing, Optimizer, SparseTable};
use shardwell_wire::table::settings;

use crate::arrays::{Ids, Rows, Values};
use crate::errors::{detached, exception, invalid};
use crate::sources::{PyColumn, PySource};

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Table(pub(crate) SparseTable);

#[pymethods]
impl Table {
    fn settings(&self) -> PyResult<String> {
        serde_json::to_string(self.0.settings()).map_err(invalid)
    }

    fn describe(&self) -> Vec<u8> {
        shardwell::Cluster::describe_table(&self.0)
    }

    fn dim(&self) -> usize {
        self.0.dim()
    }

    fn init_key(&self) -> PyResult<Option<u64>> {
        self.0.init_key().map_err(exception)
    }

    fn optimizer_state(&self) -> PyResult<Self> {
        self.0.optimizer_state().map(Self).map_err(exception)
    }

    fn exact(&self) -> Self {
        Self(self.0.exact())
    }

    fn shrink(&self, py: Python<'_>, decay: f32, min_score: f32) -> PyResult<u64> {
        detached(py, || self.0.shrink(decay, min_score))
    }

    fn assign(&self, py: Python<'_>, ids: Ids<'_>, rows: Values<'_>) -> PyResult<()> {
        let ids = ids.as_slice()?;
        let rows = rows.as_slice()?;
        detached(py, || self.0.assign(ids, rows))
    }

    /// The columns are those of the id and of the vector.
    fn load(
        &self,
        py: Python<'_>,
        source: PySource,
        columns: [Option<PyColumn>; 2],
        hash_ids: bool,
    ) -> PyResult<(u64, String)> {
        source.load(py, |source, progress| {
            let mut options = shardwell::VectorFiles::default();
            [options.id, options.vector] = columns.map(|column| column.map(Into::into));
            options.hash_ids = hash_ids;
            options.progress = progress;
            self.0.load(source, options)
        })
    }

    fn add(&self, py: Python<'_>, ids: Ids<'_>, deltas: Values<'_>) -> PyResult<()> {
        let ids = ids.as_slice()?;
        let deltas = deltas.as_slice()?;
        detached(py, || self.0.add(ids, deltas))
    }

    fn remove(&self, py: Python<'_>, ids: Ids<'_>) -> PyResult<()> {
        let ids = ids.as_slice()?;
        detached(py, || self.0.remove(ids))
    }

    fn clear(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.clear())
    }

    fn contains<'py>(
        &self,
        py: Python<'py>,
        ids: Ids<'py>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = ids.as_slice()?;
        Ok(PyArray1::from_vec(py, detached(py, || self.0.contains(ids))?))
    }

    fn count(&self, py: Python<'_>) -> PyResult<u64> {
        detached(py, || self.0.len())
    }

    fn items(&self, batch: usize) -> PyResult<Items> {
        Ok(Items(Mutex::new(self.0.items(batch).map_err(exception)?)))
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Items(Mutex<shardwell::Items>);

#[pymethods]
impl Items {
    fn __iter__(this: PyRef<'_, Self>) -> PyRef<'_, Self> {
        this
    }

    fn __next__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Option<(Bound<'py, PyArray1<i64>>, Rows<'py>)>> {
        let next = || self.0.lock().unwrap_or_else(PoisonError::into_inner).next().transpose();
        let batch = detached(py, next)?;
        Ok(batch.map(|(ids, rows)| (PyArray1::from_vec(py, ids), PyArray1::from_vec(py, rows))))
    }
}

/// A table, ids, the padding among them, and `missing`.
pub(crate) type PyWanted<'py> = (Bound<'py, Table>, Ids<'py>, Option<i64>, String);

pub(crate) fn wanted<'a>(lookups: &'a [PyWanted<'_>]) -> PyResult<Vec<Wanted<'a>>> {
    let wanted = |(table, ids, padding, name): &'a PyWanted<'_>| {
        Ok(Wanted {
            table: &table.get().0,
            ids: ids.as_slice()?,
            padding: *padding,
            missing: missing(name)?,
        })
    };
    lookups.iter().map(wanted).collect()
}

pub(crate) fn missing(name: &str) -> PyResult<Missing> {
    match name {
        "init" => Ok(Missing::Init),
        "zeros" => Ok(Missing::Zeros),
        "error" => Ok(Missing::Error),
        _ => Err(invalid(format!("missing is \"init\", \"zeros\" or \"error\", not {name:?}"))),
    }
}

pub(crate) fn optimizer(json: &Option<String>) -> PyResult<Option<Optimizer>> {
    json.as_deref().map(serde_json::from_str).transpose().map_err(invalid)
}

#[pyfunction]
pub(crate) fn check_optimizer(json: &str) -> PyResult<()> {
    settings::check_optimizer(&serde_json::from_str(json).map_err(invalid)?).map_err(invalid)
}

#[pyfunction]
pub(crate) fn check_init(json: &str) -> PyResult<()> {
    settings::check_init(&serde_json::from_str(json).map_err(invalid)?).map_err(invalid)
}

#[pyfunction]
pub(crate) fn hash_ids<'py>(
    py: Python<'py>,
    names: Bound<'py, PyList>,
) -> PyResult<Bound<'py, PyArray1<i64>>> {
    let mut ids = Vec::new();
    ids.try_reserve_exact(names.len()).map_err(exception)?;
    for (position, name) in names.iter().enumerate() {
        let Some(text) = name.cast::<PyString>().ok().and_then(|text| text.to_str().ok()) else {
            let name = name.repr()?;
            return Err(invalid(format!("hash_ids takes text, but item {position} is {name}")));
        };
        ids.push(shardwell::hash_id(text));
    }
    Ok(PyArray1::from_vec(py, ids))
}
