//! Federations, their clients and their tasks. Settings and reports cross as JSON.

use std::collections::BTreeMap;
use std::path::PathBuf;

use numpy::PyReadonlyArray1;
use pyo3::prelude::*;
use shardwell::federated::{
    self, Instruction, Model, Numbers, Offer, Oort, Random, Selector, Strategy, Tensor,
};

use crate::arrays::{Rows, Values, into_array};
use crate::cluster::{Cluster, options};
use crate::errors::{detached, exception, interrupt, invalid};

/// A name, a shape, and weights or else a buffer's dtype and values.
#[derive(FromPyObject)]
pub(crate) enum PyTensor<'py> {
    Weights(String, Vec<u64>, Values<'py>),
    Buffer(String, Vec<u64>, String, PyReadonlyArray1<'py, f64>),
}

/// Each tensor's name, shape, and dtype if it is a buffer; and all their numbers.
type PyModel<'py> = (Vec<(String, Vec<u64>, Option<String>)>, Rows<'py>);

fn borrow<'a>(tensors: &'a [PyTensor<'_>]) -> PyResult<Vec<Tensor<'a>>> {
    let borrow = |tensor: &'a PyTensor<'_>| {
        Ok(match tensor {
            PyTensor::Weights(name, shape, values) => {
                Tensor { name, shape, numbers: Numbers::Weights(values.as_slice()?) }
            }
            PyTensor::Buffer(name, shape, dtype, values) => Tensor {
                name,
                shape,
                numbers: Numbers::Buffer { dtype, values: values.as_slice()? },
            },
        })
    };
    tensors.iter().map(borrow).collect()
}

fn hand_over(py: Python<'_>, model: Model) -> PyResult<PyModel<'_>> {
    let describe = |it: Tensor<'_>| {
        let dtype =
            if let Numbers::Buffer { dtype, .. } = it.numbers { Some(dtype.into()) } else { None };
        (it.name.into(), it.shape.into(), dtype)
    };
    Ok((model.tensors().map(describe).collect(), into_array(py, model.into_words())?))
}

#[pyfunction]
pub(crate) fn check_strategy(strategy: &str) -> PyResult<()> {
    serde_json::from_str::<Strategy>(strategy).map_err(invalid)?.check().map_err(exception)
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

    fn next_round(
        &self,
        py: Python<'_>,
        kind: &str,
        selector: Py<PyAny>,
    ) -> PyResult<Option<String>> {
        let mut selector: Box<dyn Selector + Send> = match kind {
            "Random" => {
                Box::new(serde_json::from_str::<Random>(selector.extract(py)?).map_err(invalid)?)
            }
            "Oort" => {
                Box::new(serde_json::from_str::<Oort>(selector.extract(py)?).map_err(invalid)?)
            }
            _ => Box::new(Callable(selector)),
        };
        let round = detached(py, || self.0.next_round(&mut *selector))?;
        round.map(|round| serde_json::to_string(&round).map_err(invalid)).transpose()
    }

    fn model<'py>(&self, py: Python<'py>) -> PyResult<PyModel<'py>> {
        hand_over(py, detached(py, || self.0.model())?)
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct FederatedClient(federated::Client);

#[pymethods]
impl FederatedClient {
    #[new]
    fn new(
        py: Python<'_>,
        address: &str,
        name: &str,
        token: &str,
        timeout: f64,
        tls: [Option<PathBuf>; 3],
        report: &str,
    ) -> PyResult<Self> {
        let options = options(token, timeout, tls)?;
        let report = serde_json::from_str(report).map_err(invalid)?;
        detached(py, || federated::Client::connect(address, name, options, report)).map(Self)
    }

    fn report(&self, py: Python<'_>, values: &str) -> PyResult<()> {
        let values = serde_json::from_str(values).map_err(invalid)?;
        detached(py, || self.0.report(values))
    }

    fn next_task<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Option<(Task, u64, String, PyModel<'py>)>> {
        let Some((task, model)) = detached(py, || self.0.next_task())? else { return Ok(None) };
        let round = task.round;
        let config = serde_json::to_string(&task.config).map_err(invalid)?;
        Ok(Some((Task(task), round, config, hand_over(py, model)?)))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Task(federated::Task);

#[pymethods]
impl Task {
    fn submit(
        &self,
        py: Python<'_>,
        model: Vec<PyTensor<'_>>,
        examples: u64,
        metrics: BTreeMap<String, f64>,
    ) -> PyResult<bool> {
        let model = borrow(&model)?;
        detached(py, || self.0.submit(&model, examples, metrics))
    }
}
