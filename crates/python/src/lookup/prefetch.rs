//! Batches whose rows are pulled before their lookups.

use std::sync::Arc;

use numpy::{PyArrayDyn, PyArrayMethods};
use pyo3::prelude::*;
use shardwell::internal::{self, Internal};

use super::Batch;
use crate::errors::{detached, exception, invalid};
use crate::table::{PyWanted, wanted};

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Prefetcher(internal::Prefetcher);

#[pymethods]
impl Prefetcher {
    #[new]
    fn new() -> PyResult<Self> {
        internal::Prefetcher::new().map(Self).map_err(exception)
    }

    fn start(&self, ahead: &Ahead) {
        self.0.start(&ahead.ahead);
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Ahead {
    ahead: Arc<internal::Ahead>,
    /// The caller's own array of the first lookup's ids, and where they begin in it.
    source: (Py<PyArrayDyn<i64>>, usize),
}

#[pymethods]
impl Ahead {
    /// The lookups of plans' batches, and then single ones. All are of one connection.
    #[new]
    fn new(
        py: Python<'_>,
        batches: Vec<Bound<'_, Batch>>,
        singles: Vec<PyWanted<'_>>,
        has_unseen_peers: bool,
    ) -> PyResult<Self> {
        let arrays =
            batches.iter().map(|batch| batch.get().borrow(py)).collect::<PyResult<Vec<_>>>()?;
        let of_batches =
            batches.iter().zip(&arrays).flat_map(|(batch, arrays)| batch.get().wanted(arrays));
        let all: Vec<_> = of_batches.chain(wanted(&singles)?).collect();
        let first = all.first().ok_or_else(|| invalid("there is nothing to pull"))?;
        let cluster = shardwell::Cluster::of_table(first.table);
        let ahead = internal::Ahead::new(cluster, &all, has_unseen_peers).map_err(exception)?;
        let source = match batches.first() {
            Some(batch) => batch.get().first_source(py),
            None => (singles[0].1.to_dyn().clone().unbind(), 0),
        };
        Ok(Self { ahead: ahead.into(), source })
    }

    /// Whether the caller's first ids are still those that were given.
    fn is_intact(&self, py: Python<'_>) -> PyResult<bool> {
        let (array, start) = &self.source;
        let array = array.bind(py).try_readonly()?;
        Ok(array
            .as_slice()?
            .get(*start..)
            .is_some_and(|ids| ids.starts_with(self.ahead.first_ids())))
    }

    fn expect(&self) {
        self.ahead.expect();
    }

    fn offer(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.ahead.offer())
    }
}
