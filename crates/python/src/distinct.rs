//! A batch's distinct ids, and the kernels that `shardwell.torch` runs on the CPU.

use numpy::PyArray1;
use pyo3::prelude::*;
use shardwell::internal::Bags;
use shardwell_memory::Buffer;

use crate::arrays::{Ids, Rows, Values, collect_array, into_array};
use crate::errors::exception;

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Distinct(pub(crate) shardwell::internal::Distinct);

/// Offsets, weights, and whether to take the mean.
type PyBags<'py> = (Ids<'py>, Option<Values<'py>>, bool);

/// Distinct ids, the dim, the kernel's input, and the bags if there are any.
type PyWork<'py> = (Bound<'py, Distinct>, usize, Values<'py>, Option<PyBags<'py>>);

/// One lookup's part in a kernel's call.
struct Work<'a> {
    distinct: &'a shardwell::internal::Distinct,
    dim: usize,
    input: &'a [f32],
    bags: Option<Bags<'a>>,
    /// Ids, or bags.
    outputs: usize,
}

impl<'a> Work<'a> {
    fn new((distinct, dim, input, bags): &'a PyWork<'_>) -> PyResult<Self> {
        let distinct = &distinct.get().0;
        let input = input.as_slice()?;
        let mut work =
            Self { distinct, dim: *dim, input, bags: None, outputs: distinct.positions().len() };
        if let Some((offsets, weights, mean)) = bags {
            let weights = weights.as_ref().map(|weights| weights.as_slice()).transpose()?;
            let bags = Bags { offsets: offsets.as_slice()?, weights, mean: *mean };
            work.outputs = bags.check(work.outputs).map_err(exception)?;
            work.bags = Some(bags);
        }
        Ok(work)
    }
}

/// All lookups go in one call, since each release of the GIL can cost a switch of threads.
fn compute<'py>(
    py: Python<'py>,
    works: &[PyWork<'py>],
    rows: fn(&Work<'_>) -> usize,
    kernel: fn(&Work<'_>, &mut [f32], usize),
) -> PyResult<Vec<Rows<'py>>> {
    let works = works.iter().map(Work::new).collect::<PyResult<Vec<_>>>()?;
    let outs = works.iter().map(|work| Buffer::dirty(rows(work) * work.dim));
    let mut outs = outs.collect::<Result<Vec<_>, _>>().map_err(exception)?;
    let total = outs.iter().map(|out| out.len()).sum();
    py.detach(|| works.iter().zip(&mut outs).for_each(|(work, out)| kernel(work, out, total)));
    outs.into_iter().map(|out| into_array(py, out)).collect()
}

/// From a row for each distinct id to one for each id, or for each bag.
#[pyfunction]
pub(crate) fn spread<'py>(py: Python<'py>, works: Vec<PyWork<'py>>) -> PyResult<Vec<Rows<'py>>> {
    let kernel = |work: &Work<'_>, out: &mut [f32], total| match work.bags {
        Some(bags) => work.distinct.pool(work.dim, bags, work.input, out),
        None => work.distinct.expand(work.dim, work.input, out, total),
    };
    compute(py, &works, |work| work.outputs, kernel)
}

/// The gradient of `spread`.
#[pyfunction]
pub(crate) fn collect<'py>(py: Python<'py>, works: Vec<PyWork<'py>>) -> PyResult<Vec<Rows<'py>>> {
    let kernel = |work: &Work<'_>, sums: &mut [f32], _| match work.bags {
        Some(bags) => work.distinct.unpool(work.dim, bags, work.input, sums),
        None => work.distinct.reduce(work.dim, work.input, sums),
    };
    compute(py, &works, |work| work.distinct.ids().len(), kernel)
}

#[pymethods]
impl Distinct {
    fn __len__(&self) -> usize {
        self.0.ids().len()
    }

    fn ids<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        collect_array(py, self.0.ids().iter().copied())
    }

    /// For each id of the batch, its position in `ids`. Padding is one past the last.
    fn positions<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyArray1<i64>>> {
        let past = self.__len__() as i64;
        collect_array(py, self.0.positions().iter().map(|&position| past.min(position.into())))
    }

    /// For each distinct id, its occurrences and then the sum of its clicks.
    fn tallies<'py>(&self, py: Python<'py>, clicks: Option<Values<'py>>) -> PyResult<Rows<'py>> {
        let clicks = clicks.as_ref().map(|clicks| clicks.as_slice()).transpose()?;
        into_array(py, self.0.tallies(clicks).map_err(exception)?)
    }
}

/// NumPy's comparison makes an array of the answers first.
#[pyfunction]
pub(crate) fn are_equal(left: Ids<'_>, right: Ids<'_>) -> PyResult<bool> {
    Ok(left.as_slice()? == right.as_slice()?)
}
