//! The handle that runs a federation.

use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::federated::{
    self, Briefing, Instruction, Offer, Privacy, Round, Selector, Step, Strategy,
};

use super::model::{PyModel, PyTensor, borrow, hand_over};
use crate::arrays::to_bytes;
use crate::cluster::Cluster;
use crate::errors::{detached, exception, interrupt, invalid};

#[pyfunction]
pub(crate) fn check_strategy(strategy: &str) -> PyResult<()> {
    serde_json::from_str::<Strategy>(strategy).map_err(invalid)?.check().map_err(exception)
}

#[pyfunction]
pub(crate) fn check_privacy(privacy: &str) -> PyResult<()> {
    serde_json::from_str::<Privacy>(privacy).map_err(invalid)?.check().map_err(exception)
}

/// Goes from an offer to the instructions and the new state.
struct Callable(Py<PyAny>);

impl Selector for Callable {
    fn select(&mut self, offer: &mut Offer) -> Option<BTreeMap<String, Instruction>> {
        let call = |py: Python<'_>| {
            let offered = serde_json::to_string(&offer).map_err(invalid)?;
            let instructions: String;
            (instructions, offer.state) = self.0.call1(py, (offered,))?.extract(py)?;
            serde_json::from_str(&instructions).map_err(invalid)
        };
        Python::attach(call).map_err(interrupt).ok()
    }
}

/// From a built-in one as JSON, or from a function.
fn selector_of(py: Python<'_>, given: Py<PyAny>) -> PyResult<Box<dyn Selector + Send>> {
    Ok(match given.extract::<String>(py) {
        Ok(text) => Box::new(serde_json::from_str::<federated::BuiltIn>(&text).map_err(invalid)?),
        Err(_) => Box::new(Callable(given)),
    })
}

/// From a config as JSON, and the extra arrays' bytes.
fn briefing(given: &Bound<'_, PyAny>) -> PyResult<Briefing> {
    let (config, extra): (String, Bound<'_, PyBytes>) = given.extract()?;
    Ok(Briefing {
        config: serde_json::from_str(&config).map_err(invalid)?,
        extra: extra.as_bytes().into(),
    })
}

type Metrics = BTreeMap<String, f64>;

/// As JSON, and then what may not be finite: its epsilon, and each client's metrics.
type PyRound = (String, Option<f64>, BTreeMap<String, (u64, Metrics)>);

fn spell(mut round: Round) -> PyResult<PyRound> {
    let results = std::mem::take(&mut round.results).into_iter();
    let results = results.map(|(name, it)| (name, (it.examples, it.metrics))).collect();
    Ok((serde_json::to_string(&round).map_err(invalid)?, round.epsilon, results))
}

#[derive(IntoPyObject)]
enum PyStep {
    Ended(PyRound),
    Updates(Updates),
}

/// Epsilon, the norm, and each kind of release as its rate, its multiplier and its count.
type PySpending = (f64, f64, Vec<(f64, f64, u64)>);

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Federation(federated::Federation);

#[pymethods]
impl Federation {
    #[new]
    fn new(
        py: Python<'_>,
        cluster: &Cluster,
        name: &str,
        given: Option<(Vec<PyTensor<'_>>, String)>,
    ) -> PyResult<Self> {
        let Some((initial, options)) = given else {
            return detached(py, || cluster.0.open_federation(name)).map(Self);
        };
        let initial = borrow(&initial)?;
        let options = serde_json::from_str(&options).map_err(invalid)?;
        detached(py, || cluster.0.federation(name, &initial, &options)).map(Self)
    }

    fn enroll(&self, py: Python<'_>, client: &str) -> PyResult<String> {
        detached(py, || self.0.enroll(client))
    }

    fn revoke(&self, py: Python<'_>, client: &str) -> PyResult<()> {
        detached(py, || self.0.revoke(client))
    }

    fn step(
        &self,
        py: Python<'_>,
        selector: Option<Py<PyAny>>,
        brief: Py<PyAny>,
        lingers: bool,
    ) -> PyResult<Option<PyStep>> {
        let mut selector = selector.map(|it| selector_of(py, it)).transpose()?;
        let mut brief = |round: u64| {
            Python::attach(|py| briefing(&brief.bind(py).call1((round,))?)).map_err(interrupt).ok()
        };
        Ok(
            match detached(py, || {
                self.0.step(selector.as_mut().map(|it| &mut **it as _), &mut brief, lingers)
            })? {
                Step::Ended(round) => Some(PyStep::Ended(spell(round)?)),
                Step::Updates(updates) => Some(PyStep::Updates(Updates(updates))),
                _ => None,
            },
        )
    }

    fn is_complete(&self) -> bool {
        self.0.is_complete()
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.finish())
    }

    fn is_secret(&self) -> bool {
        self.0.is_secret()
    }

    fn is_custom(&self) -> bool {
        self.0.is_custom()
    }

    fn evaluate(
        &self,
        py: Python<'_>,
        options: &str,
        given: &Bound<'_, PyAny>,
    ) -> PyResult<PyRound> {
        let (options, briefing) =
            (serde_json::from_str(options).map_err(invalid)?, briefing(given)?);
        spell(detached(py, || self.0.evaluate(&options, &briefing))?)
    }

    fn model<'py>(&self, py: Python<'py>, with_fixed: bool) -> PyResult<PyModel<'py>> {
        hand_over(
            py,
            detached(py, || if with_fixed { self.0.model() } else { self.0.shared_model() })?,
        )
    }

    fn set_model(&self, py: Python<'_>, model: Vec<PyTensor<'_>>) -> PyResult<()> {
        let model = borrow(&model)?;
        detached(py, || self.0.set_model(&model))
    }

    fn strategy_state<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyBytes>> {
        to_bytes(py, &detached(py, || self.0.strategy_state())?)
    }

    fn spending(&self, py: Python<'_>) -> PyResult<Option<PySpending>> {
        let release = |it: &federated::Release| (it.sampling_rate, it.noise_multiplier, it.count);
        let spending = detached(py, || self.0.spending())?;
        Ok(spending.map(|it| (it.epsilon, it.max_norm, it.releases.iter().map(release).collect())))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}

/// A client, its model, its examples, its metrics, and its extra arrays' bytes.
type PyUpdate<'py> = (String, PyModel<'py>, u64, Metrics, Bound<'py, PyBytes>);

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Updates(federated::Updates);

#[pymethods]
impl Updates {
    /// The round, the number of updates, and the model that they began from.
    fn describe<'py>(&self, py: Python<'py>) -> PyResult<(u64, usize, PyModel<'py>)> {
        Ok((self.0.round, self.0.count(), hand_over(py, self.0.model().map_err(exception)?)?))
    }

    fn get<'py>(&self, py: Python<'py>, position: usize) -> PyResult<Option<PyUpdate<'py>>> {
        let Some(it) = detached(py, || self.0.get(position))? else { return Ok(None) };
        let extra = to_bytes(py, &it.extra)?;
        Ok(Some((it.client, hand_over(py, it.model)?, it.score.examples, it.score.metrics, extra)))
    }

    fn conclude(&self, py: Python<'_>, model: Vec<PyTensor<'_>>, state: &[u8]) -> PyResult<()> {
        let model = borrow(&model)?;
        detached(py, || self.0.conclude(&model, state))
    }
}
