//! What graphs and tables are loaded from: files, or a frame that Python gives batch by batch.

use std::path::PathBuf;

use numpy::{Element, PyReadonlyArray1};
use pyo3::prelude::*;
use shardwell::{Column, Feature, Loaded, Source};
use shardwell_ingest::{Array, Frame, Items};

use crate::errors::{exception, invalid};
use crate::progress::bar;

#[derive(FromPyObject)]
pub(crate) enum PyColumn {
    Position(usize),
    Name(String),
}

impl From<PyColumn> for Column {
    fn from(column: PyColumn) -> Self {
        match column {
            PyColumn::Position(at) => Self::Position(at),
            PyColumn::Name(name) => Self::Name(name),
        }
    }
}

pub(crate) fn features_of(given: Vec<(String, PyColumn)>) -> PyResult<Vec<(Feature, Column)>> {
    let parse = |(feature, column): (String, PyColumn)| {
        Ok((serde_json::from_str(&feature).map_err(invalid)?, column.into()))
    };
    given.into_iter().map(parse).collect()
}

#[derive(FromPyObject)]
pub(crate) enum PySource {
    Files(Vec<PathBuf>),
    /// The columns, and a function from the positions of some to their next rows.
    Frame(Vec<(String, bool)>, Py<PyAny>),
}

impl PySource {
    /// Gives `load` the source and a progress bar, without the interpreter's lock.
    pub(crate) fn load(
        self,
        py: Python<'_>,
        load: impl FnOnce(Source<'_>, Option<&dyn Fn(u64, u64)>) -> shardwell::Result<Loaded> + Send,
    ) -> PyResult<(u64, String)> {
        let loaded = match self {
            Self::Files(paths) => py.detach(|| load(Source::Files(&paths), Some(&bar("loading")))),
            Self::Frame(columns, next) => {
                let mut frame = PyFrame { columns, next, raised: None };
                let loaded = py.detach(|| load(Source::Frame(&mut frame), None));
                frame.raised.map_or(Ok(loaded), Err)?
            }
        };
        loaded.map(|loaded| (loaded.count, loaded.columns)).map_err(exception)
    }
}

struct PyFrame {
    columns: Vec<(String, bool)>,
    next: Py<PyAny>,
    raised: Option<PyErr>,
}

/// The kind of its items, the items, where texts start, which items are null, and each list's start
/// and end. The list of a null row ends before it starts.
type PyArray<'py> = (
    String,
    Bound<'py, PyAny>,
    Option<PyReadonlyArray1<'py, i64>>,
    PyReadonlyArray1<'py, bool>,
    Option<PyReadonlyArray1<'py, i64>>,
);

fn numbers<T: Element + Copy>(array: &Bound<'_, PyAny>) -> PyResult<Vec<T>> {
    let array = array.extract::<PyReadonlyArray1<'_, T>>()?;
    shardwell::internal::copied(array.as_slice()?).map_err(exception)
}

fn convert((kind, items, starts, nulls, lists): PyArray<'_>) -> PyResult<Array> {
    let items = match (&*kind, starts) {
        (_, Some(starts)) => Items::Texts(
            starts.as_slice()?.iter().map(|&it| it as usize).collect(),
            numbers(&items)?,
        ),
        ("time", _) => Items::Times(numbers(&items)?),
        ("uint64", _) => Items::Unsigned(numbers(&items)?),
        ("float32", _) => Items::Single(numbers(&items)?),
        ("float64", _) => Items::Double(numbers(&items)?),
        _ => Items::Signed(numbers(&items)?),
    };
    let range = |&[start, end]: &[i64; 2]| (start <= end).then_some(start as usize..end as usize);
    let lists =
        lists.map(|it| it.as_slice().map(|it| it.as_chunks().0.iter().map(range).collect()));
    Ok(Array { items, nulls: nulls.as_slice()?.into(), lists: lists.transpose()? })
}

impl Frame for PyFrame {
    fn columns(&self) -> Vec<(String, bool)> {
        self.columns.clone()
    }

    fn next(&mut self, wanted: &[usize]) -> Result<Option<Vec<Array>>, String> {
        let read = Python::attach(|py| {
            let arrays: Option<Vec<PyArray<'_>>> =
                self.next.bind(py).call1((wanted.to_vec(),))?.extract()?;
            arrays.map(|arrays| arrays.into_iter().map(convert).collect()).transpose()
        });
        read.map_err(|error| {
            self.raised = Some(error);
            "it raised an exception".into()
        })
    }
}
