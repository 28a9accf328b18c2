//! What a forward pass leaves for its backward pass.

use numpy::{PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::types::IntoPyDict;
use shardwell::internal::{Bags, Gradient, Internal, Lookup, Strided};

use super::Pending;
use super::inputs::contiguous;
use crate::arrays::{Ids, Rows, Values, as_strided, into_array};
use crate::distinct::Distinct;
use crate::errors::{detached, exception, invalid};
use crate::table::Table;

/// Each bag's start and then the last one's end, weights, and whether to take the mean.
type PyBags<'py> = (Ids<'py>, Option<Values<'py>>, bool);
/// Distinct ids, the dim, their rows, and the bags if there are any.
type PyLookup<'py> = (Bound<'py, Distinct>, usize, Values<'py>, Option<PyBags<'py>>);
/// A tensor for each output, or `None` for one that the loss does not use.
type Gradients<'py> = Vec<Option<Bound<'py, PyAny>>>;

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Trace {
    cluster: shardwell::Cluster,
    /// Each with whether it needs its gradient.
    lookups: Vec<(Lookup, bool)>,
    /// The outputs are the columns of one.
    is_packed: bool,
}

/// From a row for each distinct id to one for each id, or for each bag, on the threads of the
/// connection of `table`.
#[pyfunction]
pub(crate) fn pool<'py>(
    py: Python<'py>,
    table: &Table,
    given: Vec<PyLookup<'py>>,
) -> PyResult<(Trace, Vec<Rows<'py>>)> {
    let cluster = shardwell::Cluster::of_table(&table.0);
    let mut lookups = Vec::new();
    let mut rows = Vec::new();
    for (distinct, dim, its_rows, bags) in &given {
        let bags = bags.as_ref().map(|(offsets, weights, is_mean)| {
            let (&end, starts) =
                offsets.as_slice()?.split_last().ok_or_else(|| invalid("no offsets"))?;
            let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
            let bags = Bags::ragged(starts, 0, end).and_then(|bags| bags.with_weights(weights));
            bags.map(|bags| bags.with_mean(*is_mean)).map_err(exception)
        });
        lookups.push(
            Lookup::new(distinct.get().0.clone(), *dim, bags.transpose()?).map_err(exception)?,
        );
        rows.push(its_rows.as_slice()?);
    }
    let outs = detached(py, || cluster.pool(&Vec::from_iter(lookups.iter().zip(rows))))?;
    let outputs = outs.into_iter().map(|out| into_array(py, out)).collect::<PyResult<_>>()?;
    let learners = lookups.into_iter().map(|lookup| (lookup, true));
    Ok((Trace::new(cluster, learners.collect(), false), outputs))
}

impl Trace {
    pub(super) fn new(
        cluster: &shardwell::Cluster,
        lookups: Vec<(Lookup, bool)>,
        is_packed: bool,
    ) -> Self {
        Self { cluster: cluster.clone(), lookups, is_packed }
    }

    /// The rows and the width of one output.
    fn size(&self, output: usize) -> (usize, usize) {
        let lookup = &self.lookups[output].0;
        let all_dims = || self.lookups.iter().map(|(lookup, _)| lookup.dim()).sum();
        (lookup.outputs(), if self.is_packed { all_dims() } else { lookup.dim() })
    }

    /// The gradient of each lookup's distinct rows, if it has one.
    fn backward(&self, py: Python<'_>, tensors: Gradients<'_>) -> PyResult<Vec<Option<Gradient>>> {
        let mut arrays = Vec::new();
        for (output, tensor) in tensors.iter().enumerate() {
            arrays.push(
                tensor.as_ref().map(|tensor| as_array(tensor, self.size(output))).transpose()?,
            );
        }
        let mut outputs = Vec::new();
        for (output, array) in arrays.iter().enumerate() {
            let (count, width) = self.size(output);
            let strided = array.as_ref().map(|array| as_strided(array, count, width));
            outputs.push(
                strided
                    .map(|it| it.ok_or_else(|| invalid("a gradient has the wrong size")))
                    .transpose()?,
            );
        }
        let mut column = 0;
        let mut positions = Vec::new();
        let mut work = Vec::new();
        for (at, (lookup, learns)) in self.lookups.iter().enumerate() {
            let (output, skipped) = if self.is_packed { (0, column) } else { (at, 0) };
            column += lookup.dim();
            if let (Some(Strided { numbers, stride }), true) = (outputs[output], learns) {
                positions.push(at);
                work.push((
                    lookup,
                    Strided { numbers: numbers.get(skipped..).unwrap_or_default(), stride },
                ));
            }
        }
        let mut gradients: Vec<_> = self.lookups.iter().map(|_| None).collect();
        for (at, gradient) in positions.into_iter().zip(detached(py, || self.cluster.unpool(work))?)
        {
            gradients[at] = Some(gradient);
        }
        Ok(gradients)
    }
}

/// Columns of a wider tensor, which the gradient of a concatenation gives, are not copied.
fn as_array<'py>(
    tensor: &Bound<'py, PyAny>,
    (count, width): (usize, usize),
) -> PyResult<PyReadonlyArrayDyn<'py, f32>> {
    let py = tensor.py();
    let numpy = intern!(py, "numpy");
    let forced = || tensor.call_method(numpy, (), Some(&[("force", true)].into_py_dict(py)?));
    let array = tensor.call_method0(numpy).or_else(|_| forced())?;
    if let Ok(array) = array.cast::<PyArrayDyn<f32>>() {
        let array = array.try_readonly()?;
        if as_strided(&array, count, width).is_some() {
            return Ok(array);
        }
    }
    contiguous(&array)
}

#[pymethods]
impl Trace {
    /// For each lookup that has a gradient, its distinct ids and the sum for each.
    fn sums<'py>(
        &self,
        py: Python<'py>,
        gradients: Gradients<'py>,
    ) -> PyResult<Vec<Option<(Distinct, Rows<'py>)>>> {
        let part = |it: Gradient| Ok((Distinct(it.distinct), into_array(py, it.sums)?));
        self.backward(py, gradients)?.into_iter().map(|it| it.map(part).transpose()).collect()
    }

    /// Leaves the same in `pending`.
    fn defer(&self, py: Python<'_>, gradients: Gradients<'_>, pending: &Pending) -> PyResult<()> {
        pending.add(self.backward(py, gradients)?)
    }
}
