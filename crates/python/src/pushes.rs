//! Gradients as Python hands them over.

use pyo3::prelude::*;
use shardwell::Push;
use shardwell::internal::Writing;

use crate::arrays::{Ids, Values};
use crate::dense::Dense;
use crate::distinct::Distinct;
use crate::errors::exception;
use crate::lookup::Rules;
use crate::table::{Table, optimizer};

/// A table, ids, gradients and clicks.
pub(crate) type PyPush<'py> = (Bound<'py, Table>, Ids<'py>, Values<'py>, Option<Values<'py>>);
/// The rate, and the optimizer's settings as JSON unless they are the table's own.
type PyRule = (f64, Option<String>);
/// A table, distinct ids, their gradients, the rule, and tallies with whether they hold clicks.
type PyRows<'py> =
    (Bound<'py, Table>, Bound<'py, Distinct>, Values<'py>, PyRule, Option<(Values<'py>, bool)>);
/// All that an optimizer sends: gradients that are pending, those of other sparse tables, and those
/// of dense ones with their rules.
pub(crate) type PyUpdate<'py> =
    (Option<Bound<'py, Rules>>, Vec<PyRows<'py>>, Vec<(Bound<'py, Dense>, Values<'py>, PyRule)>);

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
    (rules, sparse, dense): &PyUpdate<'_>,
    work: impl FnOnce(&[Writing<'_>]) -> PyResult<T>,
) -> PyResult<T> {
    let blocks = dense.iter().map(|(table, ..)| table.get().0.distinct());
    let blocks = blocks.collect::<Result<Vec<_>, _>>().map_err(exception)?;
    let rules = rules.as_ref().map(Bound::get);
    let pending = rules.map(Rules::gradients).transpose()?.unwrap_or_default();
    let mut writings: Vec<_> = rules.iter().flat_map(|rules| rules.writings(&pending)).collect();
    for (table, distinct, gradients, (lr, json), tallies) in sparse {
        let writing =
            Writing::new(&table.get().0, &distinct.get().0, gradients.as_slice()?, Some(*lr))
                .with_optimizer(optimizer(json)?);
        writings.push(match tallies {
            Some((tallies, has_clicks)) => writing.with_tallies(tallies.as_slice()?, *has_clicks),
            None => writing,
        });
    }
    for ((table, gradient, (lr, json)), blocks) in dense.iter().zip(&blocks) {
        let writing = Writing::new(&table.get().0.0, blocks, gradient.as_slice()?, Some(*lr));
        writings.push(writing.with_optimizer(optimizer(json)?));
    }
    work(&writings)
}
