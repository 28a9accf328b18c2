//! Gradients as Python hands them over.

use pyo3::prelude::*;
use shardwell::Push;
use shardwell::internal::Writing;

use crate::arrays::{Ids, Values};
use crate::dense::Dense;
use crate::distinct::Distinct;
use crate::errors::exception;
use crate::table::Table;

/// A table, ids, gradients and clicks.
pub(crate) type PyPush<'py> = (Bound<'py, Table>, Ids<'py>, Values<'py>, Option<Values<'py>>);
/// A table, distinct ids, their gradients, the rate, and tallies with whether they hold clicks.
type PyRows<'py> =
    (Bound<'py, Table>, Bound<'py, Distinct>, Values<'py>, f64, Option<(Values<'py>, bool)>);
/// All that an optimizer sends: for sparse tables, and for dense ones with their rates.
pub(crate) type PyUpdate<'py> = (Vec<PyRows<'py>>, Vec<(Bound<'py, Dense>, Values<'py>, f64)>);

pub(crate) fn push<'a>(
    (table, ids, gradients, clicks): &'a PyPush<'_>,
    lr: Option<f64>,
) -> PyResult<Push<'a>> {
    let mut push = Push::new(&table.get().0, ids.as_slice()?, gradients.as_slice()?);
    if let Some(clicks) = clicks {
        push = push.with_clicks(clicks.as_slice()?);
    }
    Ok(lr.map_or(push, |lr| push.with_lr(lr)))
}

pub(crate) fn with_writings<T>(
    (sparse, dense): &PyUpdate<'_>,
    work: impl FnOnce(&[Writing<'_>]) -> PyResult<T>,
) -> PyResult<T> {
    let blocks = dense.iter().map(|(table, ..)| table.get().0.distinct());
    let (blocks, mut writings) =
        (blocks.collect::<Result<Vec<_>, _>>().map_err(exception)?, Vec::new());
    for (table, distinct, gradients, lr, tallies) in sparse {
        let writing =
            Writing::new(&table.get().0, &distinct.get().0, gradients.as_slice()?, Some(*lr));
        writings.push(match tallies {
            Some((tallies, has_clicks)) => writing.with_tallies(tallies.as_slice()?, *has_clicks),
            None => writing,
        });
    }
    for ((table, gradient, lr), blocks) in dense.iter().zip(&blocks) {
        writings.push(Writing::new(&table.get().0.0, blocks, gradient.as_slice()?, Some(*lr)));
    }
    work(&writings)
}
