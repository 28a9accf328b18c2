//! What a module's lookups have in common from call to call, and one call's inputs.

use std::ops::Range;
use std::sync::Mutex;

use numpy::{PyArrayDyn, PyArrayMethods, PyReadonlyArrayDyn, PyUntypedArrayMethods};
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};
use shardwell::internal::{Bags, Internal, Lookup, Wanted};
use shardwell::{Missing, SparseTable};

use super::Trace;
use super::inputs::{Declined, floats, integers, is_tensor, require, unless_unusual};
use crate::arrays::into_shaped;
use crate::errors::{detached, invalid};
use crate::table::{Table, missing};

/// A table, its padding, its `missing`, whether it learns, and for a bag whether it takes the mean
/// and whether its offsets include the last.
type PyFeature<'py> = (Bound<'py, Table>, Option<i64>, String, bool, Option<(bool, bool)>);

struct Feature {
    table: SparseTable,
    padding: Option<i64>,
    missing: Missing,
    learns: bool,
    pooling: Option<Pooling>,
}

#[derive(Clone, Copy)]
struct Pooling {
    is_mean: bool,
    includes_last_offset: bool,
}

impl Pooling {
    fn of(self, bags: Bags, weights: Option<&[f32]>) -> Result<Bags, Declined> {
        require(!self.is_mean || weights.is_none())?;
        Ok(bags.with_mean(self.is_mean).with_weights(weights)?)
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Plan {
    cluster: shardwell::Cluster,
    features: Vec<Feature>,
}

/// One call's checked inputs.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Batch {
    plan: Py<Plan>,
    /// Of ids: one for each feature, or one for all of them.
    arrays: Vec<Py<PyArrayDyn<i64>>>,
    /// Each feature's part of its array.
    ranges: Vec<Range<usize>>,
    /// Each feature's. The forward pass takes them.
    bags: Mutex<Vec<Option<Bags>>>,
    /// The outputs are the columns of one.
    is_packed: bool,
}

fn slice<'a, T: numpy::Element>(array: &'a PyReadonlyArrayDyn<'_, T>) -> &'a [T] {
    array.as_slice().expect("it was made contiguous")
}

#[pymethods]
impl Plan {
    /// The tables are those of one connection.
    #[new]
    fn new(features: Vec<PyFeature<'_>>) -> PyResult<Self> {
        let feature = |(table, padding, name, learns, pooling): PyFeature<'_>| {
            let pooling = pooling
                .map(|(is_mean, includes_last_offset)| Pooling { is_mean, includes_last_offset });
            Ok(Feature {
                table: table.get().0.clone(),
                padding,
                missing: missing(&name)?,
                learns,
                pooling,
            })
        };
        let features = features.into_iter().map(feature).collect::<PyResult<Vec<_>>>()?;
        let first = features.first().ok_or_else(|| invalid("a plan needs a table"))?;
        Ok(Self { cluster: shardwell::Cluster::of_table(&first.table).clone(), features })
    }

    /// From each feature's own arguments. It gives `None` if any is unusual or wrong.
    fn each(this: &Bound<'_, Self>, inputs: Vec<Bound<'_, PyAny>>) -> PyResult<Option<Batch>> {
        let features = this.get().features.iter().zip(&inputs);
        let taken = features.map(|(feature, input)| feature.take(input));
        let Some((arrays, bags)) = unless_unusual(taken.collect::<Result<(Vec<_>, Vec<_>), _>>())?
        else {
            return Ok(None);
        };
        Ok(Some(Batch {
            plan: this.clone().unbind(),
            ranges: arrays.iter().map(|ids| 0..ids.len()).collect(),
            arrays: arrays.iter().map(|ids| (**ids).clone().unbind()).collect(),
            bags: bags.into(),
            is_packed: false,
        }))
    }

    /// From the bags of `keys` keys, one key after another. `order` has each feature's key.
    fn packed(
        this: &Bound<'_, Self>,
        inputs: (Bound<'_, PyAny>, Bound<'_, PyAny>, Option<Bound<'_, PyAny>>),
        keys: usize,
        order: Vec<usize>,
    ) -> PyResult<Option<Batch>> {
        let take = || {
            let values = integers(&inputs.0)?;
            let offsets = integers(&inputs.1)?;
            let weights = inputs.2.as_ref().map(floats).transpose()?;
            require(values.ndim() == 1 && offsets.ndim() == 1)?;
            require(weights.as_ref().is_none_or(|weights| weights.shape() == values.shape()))?;
            let offsets = slice(&offsets);
            require(offsets.first() == Some(&0) && offsets.last() == Some(&(values.len() as i64)))?;
            require(keys > 0 && (offsets.len() - 1) % keys == 0)?;
            let examples = (offsets.len() - 1) / keys;
            require((0..=keys).map(|key| offsets[key * examples]).is_sorted())?;
            let mut ranges = Vec::new();
            let mut all_bags = Vec::new();
            for (feature, &key) in this.get().features.iter().zip(&order) {
                let (&end, starts) =
                    offsets[key * examples..][..=examples].split_last().expect("not empty");
                let first = offsets[key * examples];
                let range = first as usize..end as usize;
                let weights = weights.as_ref().map(|weights| &slice(weights)[range.clone()]);
                let pooling = feature.pooling.ok_or(Declined::Unusual)?;
                all_bags.push(Some(pooling.of(Bags::ragged(starts, first, end)?, weights)?));
                ranges.push(range);
            }
            let arrays = vec![(*values).clone().unbind()];
            Ok(Batch {
                plan: this.clone().unbind(),
                arrays,
                ranges,
                bags: all_bags.into(),
                is_packed: true,
            })
        };
        unless_unusual(take())
    }
}

impl Feature {
    /// Its ids and its bags, from the ids alone or from a sequence of a bag's arguments.
    fn take<'py>(
        &self,
        input: &Bound<'py, PyAny>,
    ) -> Result<(PyReadonlyArrayDyn<'py, i64>, Option<Bags>), Declined> {
        let Some(pooling) = self.pooling else { return Ok((integers(input)?, None)) };
        let mut arguments = vec![input.clone()];
        if input.is_exact_instance_of::<PyTuple>() || input.is_exact_instance_of::<PyList>() {
            arguments = input.extract()?;
            // A list of arrays is the rows of 2-D ids.
            let first = arguments.first().ok_or(Declined::Unusual)?;
            require(
                arguments.len() <= 3
                    && (input.is_exact_instance_of::<PyTuple>() || is_tensor(first)?),
            )?;
        }
        let given = |at: usize| arguments.get(at).filter(|argument| !argument.is_none());
        let ids = integers(&arguments[0])?;
        let offsets = given(1).map(integers).transpose()?;
        let weights = given(2).map(floats).transpose()?;
        require(weights.as_ref().is_none_or(|weights| weights.shape() == ids.shape()))?;
        let bags = match (ids.shape(), &offsets) {
            (&[count, size], None) => Bags::even(count, size),
            (&[end], Some(offsets)) if offsets.ndim() == 1 => {
                let mut starts = slice(offsets);
                if pooling.includes_last_offset {
                    require(starts.split_off_last() == Some(&(end as i64)))?;
                }
                Bags::ragged(starts, 0, end as i64)?
            }
            _ => return Err(Declined::Unusual),
        };
        let bags = pooling.of(bags, weights.as_ref().map(slice))?;
        Ok((ids, Some(bags)))
    }
}

impl Batch {
    pub(super) fn borrow<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<Vec<PyReadonlyArrayDyn<'py, i64>>> {
        self.arrays.iter().map(|ids| Ok(ids.bind(py).try_readonly()?)).collect()
    }

    /// The array of the first feature's ids, and where they begin in it.
    pub(super) fn first_source(&self, py: Python<'_>) -> (Py<PyArrayDyn<i64>>, usize) {
        (self.arrays[0].clone_ref(py), self.ranges[0].start)
    }

    /// Each feature's lookup, and then one for each padding id that reads as its own row.
    pub(super) fn wanted<'a>(
        &'a self,
        arrays: &'a [PyReadonlyArrayDyn<'_, i64>],
    ) -> Vec<Wanted<'a>> {
        let features = &self.plan.get().features;
        let of_ids = |((feature, range), ids): ((&'a Feature, &Range<usize>), _)| {
            let Feature { table, padding, missing, .. } = feature;
            Wanted { table, ids: &slice(ids)[range.clone()], padding: *padding, missing: *missing }
        };
        let of_padding = |feature: &'a Feature| Wanted {
            table: &feature.table,
            ids: feature.padding.as_slice(),
            padding: None,
            missing: Missing::Zeros,
        };
        let lookups = features.iter().zip(&self.ranges).zip(arrays.iter().cycle()).map(of_ids);
        lookups.chain(self.padded().map(|at| of_padding(&features[at]))).collect()
    }

    fn padded(&self) -> impl Iterator<Item = usize> {
        let features = self.plan.get().features.iter().enumerate();
        features.filter(|(_, it)| it.padding.is_some() && it.pooling.is_none()).map(|(at, _)| at)
    }
}

#[pymethods]
impl Batch {
    /// The outputs, and what their gradients need. It can be called once.
    fn forward<'py>(&self, py: Python<'py>) -> PyResult<(Trace, Vec<Bound<'py, PyArrayDyn<f32>>>)> {
        let Plan { cluster, features } = self.plan.get();
        let bags = self.bags.lock().map(|mut bags| std::mem::take(&mut *bags)).unwrap_or_default();
        if bags.len() != features.len() {
            return Err(invalid("the batch has been looked up already"));
        }
        let arrays = self.borrow(py)?;
        let wanted = self.wanted(&arrays);
        let (lookups, outs) = detached(py, || {
            let fetched = cluster.fetch(&wanted)?;
            let lookups =
                features.iter().zip(&fetched).zip(bags).map(|((feature, fetched), bags)| {
                    Lookup::new(fetched.distinct.clone(), feature.table.dim(), bags)
                });
            let lookups = lookups.collect::<Result<Vec<_>, _>>()?;
            let pairs: Vec<_> = lookups.iter().zip(fetched.iter().map(|it| &*it.rows)).collect();
            let mut outs = if self.is_packed {
                vec![cluster.pool_together(&pairs)?]
            } else {
                cluster.pool(&pairs)?
            };
            for (at, padding) in self.padded().zip(&fetched[features.len()..]) {
                lookups[at].fill_padding(&padding.rows, &mut outs[at]);
            }
            Ok((lookups, outs))
        })?;
        let shape = |at: usize| match features[at].pooling {
            _ if self.is_packed => {
                vec![lookups[0].outputs(), lookups.iter().map(Lookup::dim).sum()]
            }
            Some(_) => vec![lookups[at].outputs(), lookups[at].dim()],
            None => [arrays[at].shape(), &[lookups[at].dim()]].concat(),
        };
        let outputs =
            outs.into_iter().enumerate().map(|(at, out)| into_shaped(py, out, &shape(at)));
        let outputs = outputs.collect::<PyResult<_>>()?;
        let learners = lookups.into_iter().zip(features.iter().map(|feature| feature.learns));
        Ok((Trace::new(cluster, learners.collect(), self.is_packed), outputs))
    }
}
