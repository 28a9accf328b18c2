//! Gradients that stay here from the backward pass to the step, unless Python asks for them.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use shardwell::internal::{Gradient, Writing};
use shardwell::{Optimizer, SparseTable};
use shardwell_memory::Buffer;

use crate::arrays::{Rows, into_array};
use crate::distinct::Distinct;
use crate::errors::exception;
use crate::table::{Table, optimizer};

/// More backward passes than this are merged, so that long accumulation holds each row about once.
const MOST_PARTS: usize = 32;

/// A plan's gradients, and one of its features.
type Feed = (Py<Pending>, usize);
/// Distinct ids, their gradients, and their tallies unless the ids tell all.
type PyPart<'py> = (Distinct, Rows<'py>, Option<Rows<'py>>);

/// For each feature of a plan, its table and its gradients in their order.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Pending(Vec<(SparseTable, Mutex<Vec<Arc<Gradient>>>)>);

impl Pending {
    /// It is held only together with the GIL, so no fork copies it locked.
    fn parts(&self, feature: usize) -> MutexGuard<'_, Vec<Arc<Gradient>>> {
        self.0[feature].1.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn add(&self, gradients: Vec<Option<Gradient>>) -> PyResult<()> {
        for (feature, gradient) in gradients.into_iter().enumerate() {
            let mut parts = self.parts(feature);
            parts.extend(gradient.map(Arc::new));
            if parts.len() > MOST_PARTS {
                *parts = vec![merge(&self.0[feature].0, &parts)?];
            }
        }
        Ok(())
    }
}

fn merge(table: &SparseTable, parts: &[Arc<Gradient>]) -> PyResult<Arc<Gradient>> {
    if let [only] = parts {
        return Ok(only.clone());
    }
    let parts: Vec<_> = parts.iter().map(|part| &**part).collect();
    Gradient::merge(table, &parts).map(Arc::new).map_err(exception)
}

#[pymethods]
impl Pending {
    #[new]
    fn new(tables: Vec<Bound<'_, Table>>) -> Self {
        Self(tables.iter().map(|table| (table.get().0.clone(), Mutex::default())).collect())
    }

    fn has(&self, feature: usize) -> bool {
        !self.parts(feature).is_empty()
    }

    /// Hands a feature's gradients over.
    fn take<'py>(&self, py: Python<'py>, feature: usize) -> PyResult<Vec<PyPart<'py>>> {
        let parts = std::mem::take(&mut *self.parts(feature));
        let copy = |values: &[f32]| Buffer::concat(&[values]).map_err(exception);
        let part = |part: Arc<Gradient>| {
            let distinct = Distinct(part.distinct.clone());
            // Another thread's step may be sending it.
            let (sums, tallies) = match Arc::try_unwrap(part) {
                Ok(part) => (part.sums, part.tallies),
                Err(part) => (copy(&part.sums)?, part.tallies.as_deref().map(copy).transpose()?),
            };
            Ok((distinct, into_array(py, sums)?, tallies.map(|it| into_array(py, it)).transpose()?))
        };
        parts.into_iter().map(part).collect()
    }
}

#[pyfunction]
pub(crate) fn discard(feeds: Vec<Feed>) {
    feeds.iter().for_each(|(pending, feature)| pending.get().parts(*feature).clear());
}

/// How an optimizer steps some tables, and where their gradients wait.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Rules(Vec<Rule>);

struct Rule {
    table: SparseTable,
    lr: f64,
    optimizer: Option<Optimizer>,
    feeds: Vec<Feed>,
}

/// A table, its rate with its optimizer as JSON, and its feeds.
type PyRule<'py> = (Bound<'py, Table>, (f64, Option<String>), Vec<Feed>);

#[pymethods]
impl Rules {
    #[new]
    fn new(rules: Vec<PyRule<'_>>) -> PyResult<Self> {
        let rule = |(table, (lr, json), feeds): PyRule<'_>| {
            Ok(Rule { table: table.get().0.clone(), lr, optimizer: optimizer(&json)?, feeds })
        };
        rules.into_iter().map(rule).collect::<PyResult<_>>().map(Self)
    }
}

impl Rules {
    /// Each table's gradient, if it has one. They stay pending.
    pub(crate) fn gradients(&self) -> PyResult<Vec<Option<Arc<Gradient>>>> {
        let gradient = |rule: &Rule| {
            let feeds = rule.feeds.iter();
            let parts: Vec<_> =
                feeds.flat_map(|(pending, at)| pending.get().parts(*at).clone()).collect();
            if parts.is_empty() { Ok(None) } else { merge(&rule.table, &parts).map(Some) }
        };
        self.0.iter().map(gradient).collect()
    }

    pub(crate) fn writings<'a>(
        &'a self,
        gradients: &'a [Option<Arc<Gradient>>],
    ) -> impl Iterator<Item = Writing<'a>> {
        self.0.iter().zip(gradients).filter_map(|(rule, gradient)| {
            Some(gradient.as_ref()?.writing(&rule.table, rule.lr).with_optimizer(rule.optimizer))
        })
    }
}
