//! Tells whether Python's containers have changed, without running any Python.

use pyo3::prelude::*;
use pyo3::types::{PyDict, PyList};

/// Dicts and lists, and the values that each had. It compares them by identity, since `==` on a
/// tensor runs code.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Snapshot {
    /// Each with its length.
    dicts: Vec<(Py<PyDict>, usize)>,
    lists: Vec<(Py<PyList>, usize)>,
    values: Vec<Py<PyAny>>,
}

#[pymethods]
impl Snapshot {
    #[new]
    fn new(dicts: Vec<Bound<'_, PyDict>>, lists: Vec<Bound<'_, PyList>>) -> Self {
        let of_dicts = dicts.iter().flat_map(|dict| dict.iter().map(|(_, value)| value));
        Self {
            values: of_dicts.chain(lists.iter().flatten()).map(Bound::unbind).collect(),
            dicts: dicts.iter().map(|dict| (dict.clone().unbind(), dict.len())).collect(),
            lists: lists.iter().map(|list| (list.clone().unbind(), list.len())).collect(),
        }
    }

    fn is_current(&self, py: Python<'_>) -> bool {
        let mut values = self.values.iter();
        let mut is_next = |value: Bound<'_, PyAny>| values.next().is_some_and(|old| value.is(old));
        self.dicts.iter().all(|(dict, len)| {
            let dict = dict.bind(py);
            dict.len() == *len && (*len == 0 || dict.iter().all(|(_, value)| is_next(value)))
        }) && self.lists.iter().all(|(list, len)| {
            let list = list.bind(py);
            list.len() == *len && list.iter().all(&mut is_next)
        })
    }

    fn __traverse__(&self, visit: pyo3::PyVisit<'_>) -> Result<(), pyo3::PyTraverseError> {
        self.dicts.iter().try_for_each(|(dict, _)| visit.call(dict))?;
        self.lists.iter().try_for_each(|(list, _)| visit.call(list))?;
        self.values.iter().try_for_each(|value| visit.call(value))
    }
}

/// Whether two lists hold the very same objects.
#[pyfunction]
pub(crate) fn are_same(left: &Bound<'_, PyList>, right: &Bound<'_, PyList>) -> bool {
    left.len() == right.len() && left.iter().zip(right).all(|(left, right)| left.is(&right))
}
