//! A federation's client, and its tasks.

use std::collections::BTreeMap;
use std::path::PathBuf;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::federated::{self, Model};

use super::model::{PyModel, PyTensor, borrow, hand_over};
use crate::arrays::to_bytes;
use crate::cluster::options;
use crate::errors::{detached, exception, invalid};

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct FederatedClient(federated::Client);

#[pymethods]
impl FederatedClient {
    #[new]
    fn new(
        py: Python<'_>,
        address: &str,
        name: &str,
        access: (String, f64, [Option<PathBuf>; 3]),
        report: &str,
        threshold: u32,
    ) -> PyResult<Self> {
        let options = options(&access.0, access.1, access.2)?;
        let report = serde_json::from_str(report).map_err(invalid)?;
        let client = detached(py, || federated::Client::connect(address, name, options, report))?;
        Ok(Self(client.insisting_on(threshold)))
    }

    fn beside(&self, other: &Self) -> Self {
        Self(self.0.clone().beside(&other.0))
    }

    fn report(&self, py: Python<'_>, values: &str) -> PyResult<()> {
        let values = serde_json::from_str(values).map_err(invalid)?;
        detached(py, || self.0.report(values))
    }

    fn await_task(&self, py: Python<'_>) -> PyResult<bool> {
        detached(py, || self.0.await_task())
    }

    fn next_task<'py>(
        &self,
        py: Python<'py>,
        waits: bool,
    ) -> PyResult<Option<(Task, PyModel<'py>)>> {
        let found = detached(py, || if waits { self.0.next_task() } else { self.0.poll_task() })?;
        found.map(|(task, model): (_, Model)| Ok((Task(task), hand_over(py, model)?))).transpose()
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Task(federated::Task);

#[pymethods]
impl Task {
    /// Its round, its client, whether it is an evaluation, its config, and its extra arrays.
    fn describe<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<(u64, &str, bool, String, Bound<'py, PyBytes>)> {
        let task = &self.0;
        let config = serde_json::to_string(&task.config).map_err(invalid)?;
        Ok((task.round, &task.client, task.is_evaluation(), config, to_bytes(py, task.extra())?))
    }

    /// Its own, and that of the client's last update that is part of the model.
    fn tickets(&self) -> (u64, u64) {
        (self.0.ticket, self.0.last_counted)
    }

    fn submit(
        &self,
        py: Python<'_>,
        model: Vec<PyTensor<'_>>,
        examples: u64,
        metrics: BTreeMap<String, f64>,
        extra: &[u8],
    ) -> PyResult<bool> {
        let model = borrow(&model)?;
        detached(py, || self.0.submit_with(&model, examples, metrics, extra))
    }

    fn score(
        &self,
        py: Python<'_>,
        examples: u64,
        metrics: BTreeMap<String, f64>,
    ) -> PyResult<bool> {
        detached(py, || self.0.score(examples, metrics))
    }

    fn refuse(&self, why: &str) -> PyResult<bool> {
        Err(exception(self.0.refuse(why)))
    }
}
