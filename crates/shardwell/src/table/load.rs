//! Sets a table's rows from files or a frame.

use std::io::{self, BufReader, BufWriter, Read, Seek, Write};

use bytemuck::{cast_slice, cast_slice_mut, pod_collect_to_vec};
use shardwell_ingest::{NodeFormat, Nodes};

use super::SparseTable;
use crate::{Column, Error, Feature, Loaded, Result, Source, memory};

/// How to read vectors. Start from the default.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct VectorFiles<'a> {
    /// The id's column. By default the header says.
    pub id: Option<Column>,
    /// The column of lists that are the vectors. By default they are all other columns, in order.
    pub vector: Option<Column>,
    /// Read names, through [`hash_id`](crate::hash_id).
    pub hash_ids: bool,
    /// Is told the bytes read and the bytes in all.
    pub progress: Option<&'a dyn Fn(u64, u64)>,
}

fn no_scratch(error: io::Error) -> Error {
    Error::unavailable(format!("cannot keep the vectors in a temporary file: {error}"))
}

impl SparseTable {
    /// Sets rows as [`assign`](Self::assign) does. All are read and checked before any is set, and
    /// wait in a temporary file meanwhile.
    pub fn load(&self, source: Source<'_>, options: VectorFiles<'_>) -> Result<Loaded> {
        let VectorFiles { id, vector, hash_ids, progress } = options;
        let shape = vec![self.dim() as u64];
        let feature =
            Feature { name: "vector".into(), dtype: "float32".into(), shape, ..Feature::default() };
        let format =
            NodeFormat { node_type: None, id, features: vec![(feature, vector)], names: hash_ids };
        let deadline = self.cluster.begin()?;
        let mut scratch = BufWriter::new(tempfile::tempfile().map_err(no_scratch)?);
        let mut batches = Vec::new();
        let prepare = |Nodes { ids, values }| {
            let values = values.into_iter().next().unwrap_or_default();
            let rows: Vec<f32> = pod_collect_to_vec(&values.bytes);
            let unsound = || rows.iter().position(|it| !it.is_finite()).map(|at| at / self.dim());
            match values.lengths.iter().position(Option::is_none).or_else(unsound) {
                Some(at) => Err(Error::invalid(format!(
                    "the vector of id {} is missing, or not finite",
                    ids[at]
                ))),
                None => Ok((ids, rows)),
            }
        };
        let columns = shardwell_ingest::read(source, &format, prepare, |prepared, done, total| {
            progress.inspect(|report| report(done, total));
            if let Some((ids, rows)) = prepared.transpose()? {
                batches.push(ids.len());
                [cast_slice(&ids), cast_slice(&rows)]
                    .iter()
                    .try_for_each(|it| scratch.write_all(it))
                    .map_err(no_scratch)?;
            }
            deadline.check_interrupt()
        })?;
        scratch.rewind().map_err(no_scratch)?;
        let mut scratch = BufReader::new(scratch.get_ref());
        for &count in &batches {
            let mut ids = memory::zeroed::<i64>(count)?;
            let mut rows = memory::zeroed::<f32>(count * self.dim())?;
            [cast_slice_mut(&mut ids), cast_slice_mut(&mut rows)]
                .into_iter()
                .try_for_each(|it| scratch.read_exact(it))
                .map_err(no_scratch)?;
            self.assign(&ids, &rows)?;
        }
        Ok(Loaded { count: batches.iter().sum::<usize>() as u64, columns })
    }
}
