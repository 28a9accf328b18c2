//! The nearest rows, as two rectangular arrays.

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell::{Exclude, Metric};

use crate::arrays::{Ids, Rows, Values, collect_array};
use crate::errors::{detached, invalid};
use crate::table::Table;

/// Returns the ids, the scores, and how many of each a query has. `excluded` is for all queries,
/// unless `lengths` cuts it into a list for each.
#[pyfunction]
pub(crate) fn nearest<'py>(
    table: Bound<'py, Table>,
    queries: Values<'py>,
    k: usize,
    metric: &str,
    excluded: Ids<'py>,
    lengths: Option<Vec<usize>>,
) -> PyResult<(Bound<'py, PyArray1<i64>>, Rows<'py>, usize)> {
    let py = table.py();
    let table = &table.get().0;
    let queries = queries.as_slice()?;
    let (metric, worst) = match metric {
        "dot" => (Metric::Dot, f32::NEG_INFINITY),
        "cosine" => (Metric::Cosine, f32::NEG_INFINITY),
        "l2" => (Metric::L2, f32::INFINITY),
        _ => return Err(invalid(format!("there is no metric {metric:?}"))),
    };
    let mut excluded = excluded.as_slice()?;
    let lists = lengths.iter().flatten().map(|&length| excluded.split_off(..length));
    let lists: Vec<_> = lists.collect::<Option<_>>().ok_or_else(|| invalid("too few ids"))?;
    let exclude =
        if lengths.is_some() { Exclude::ForEach(&lists) } else { Exclude::ForAll(excluded) };
    let found = detached(py, || table.search(queries, k, metric, exclude))?;

    let width = found.iter().map(|nearest| nearest.ids.len()).max().unwrap_or(0);
    let places = || (0..found.len() * width).map(|at| (&found[at / width], at % width));
    let ids = places().map(|(nearest, at)| nearest.ids.get(at).copied().unwrap_or(-1));
    let scores = places().map(|(nearest, at)| nearest.scores.get(at).copied().unwrap_or(worst));
    Ok((collect_array(py, ids)?, collect_array(py, scores)?, width))
}
