//! One rank of a job, and its steps.

use std::sync::{Mutex, PoisonError};
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::{JobOptions, Mode, OnLost};

use crate::arrays::{Values, to_bytes};
use crate::cluster::Cluster;
use crate::dense::Dense;
use crate::errors::{detached, exception, invalid};
use crate::pushes::{PyPush, PyUpdate, push, with_writings};

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Job(pub(crate) shardwell::Job);

#[pymethods]
impl Job {
    #[new]
    fn new(
        cluster: &Bound<'_, Cluster>,
        name: &str,
        place: (Option<u32>, Option<u32>),
        mode: (String, u64),
        go_on: bool,
        timeouts: [f64; 2],
    ) -> PyResult<Self> {
        let mut options = JobOptions::default();
        (options.rank, options.size) = place;
        options.mode = match (&*mode.0, mode.1) {
            ("sync", _) => Mode::Sync,
            ("async", _) => Mode::Async,
            ("Bounded", k) => Mode::Bounded(k),
            ("Geo", k) => Mode::Geo(k),
            (other, _) => return Err(invalid(format!("there is no mode {other:?}"))),
        };
        options.on_lost = if go_on { OnLost::Continue } else { OnLost::Raise };
        [options.heartbeat_timeout, options.stall_timeout] =
            timeouts.map(|it| Duration::try_from_secs_f64(it).unwrap_or(Duration::MAX));
        let py = cluster.py();
        let cluster = &cluster.get().0;
        detached(py, || cluster.job(name, options)).map(Self)
    }

    #[staticmethod]
    fn resume(cluster: &Bound<'_, Cluster>, description: &[u8], steps: u64) -> PyResult<Self> {
        shardwell::Job::resume(&cluster.get().0, description, steps).map(Self).map_err(exception)
    }

    fn describe(&self) -> Vec<u8> {
        self.0.describe()
    }

    /// The name, the rank and the size.
    fn place(&self) -> (&str, u32, u32) {
        (self.0.name(), self.0.rank(), self.0.size())
    }

    fn steps(&self) -> u64 {
        self.0.steps()
    }

    fn step(&self) -> Step {
        Step(Mutex::new(Some(self.0.step())))
    }

    /// A whole step at once, without a copy. Says whether it was applied.
    fn update(&self, py: Python<'_>, update: PyUpdate<'_>, skip: bool) -> PyResult<bool> {
        with_writings(&update, |writings| {
            detached(py, || self.0.step().commit_with(writings, skip))
        })
    }

    fn barrier(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.barrier())
    }

    fn largest(&self, py: Python<'_>, number: f64) -> PyResult<f64> {
        detached(py, || self.0.largest(number))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.finish())
    }

    /// Finishes the rank if the process then exits with 0, and gives it up if not.
    fn end_at_exit(&self) {
        self.0.end_at_exit();
    }

    fn fail_at_exit(&self, why: &str) {
        self.0.fail_at_exit(why);
    }

    fn abandon(&self, py: Python<'_>, why: &str) {
        py.detach(|| self.0.abandon(why));
    }

    fn workers(&self, py: Python<'_>) -> PyResult<String> {
        serde_json::to_string(&detached(py, || self.0.workers())?).map_err(invalid)
    }

    fn publish(&self, py: Python<'_>, name: &str, value: &[u8], wait: bool) -> PyResult<()> {
        detached(py, || self.0.publish(name, value, wait))
    }

    fn fetch<'py>(&self, py: Python<'py>, rank: u32, name: &str) -> PyResult<Bound<'py, PyBytes>> {
        to_bytes(py, &detached(py, || self.0.fetch(rank, name))?)
    }

    fn gather<'py>(
        &self,
        py: Python<'py>,
        name: &str,
        value: &[u8],
    ) -> PyResult<Vec<(u32, Bound<'py, PyBytes>)>> {
        let values = detached(py, || self.0.gather(name, value))?;
        values.into_iter().map(|(rank, value)| Ok((rank, to_bytes(py, &value)?))).collect()
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Step(Mutex<Option<shardwell::Step>>);

impl Step {
    /// `None` if the step is over.
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut Option<shardwell::Step>) -> Option<shardwell::Result<T>> + Send,
    ) -> PyResult<T> {
        let done = detached(py, || {
            work(&mut self.0.lock().unwrap_or_else(PoisonError::into_inner)).transpose()
        })?;
        done.ok_or_else(|| invalid("the step is over; begin another with job.step()"))
    }
}

#[pymethods]
impl Step {
    fn push(&self, py: Python<'_>, gradients: PyPush<'_>, lr: Option<f64>) -> PyResult<()> {
        let push = push(&gradients, lr)?;
        self.with(py, |step| step.as_mut().map(|step| step.push(push)))
    }

    fn push_dense(
        &self,
        table: &Bound<'_, Dense>,
        gradient: Values<'_>,
        lr: Option<f64>,
    ) -> PyResult<()> {
        let py = table.py();
        let table = &table.get().0;
        let gradient = gradient.as_slice()?;
        self.with(py, |step| step.as_mut().map(|step| step.push_dense(table, gradient, lr)))
    }

    fn commit(&self, py: Python<'_>) -> PyResult<()> {
        self.with(py, |step| step.take().map(shardwell::Step::commit))
    }

    fn discard(&self, py: Python<'_>) {
        let _ = self.with(py, |step| step.take().map(|_| Ok(())));
    }
}
