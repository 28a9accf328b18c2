//! Saves, restores, and looks at checkpoints without a cluster.

use std::sync::Arc;
use std::time::Duration;

use pyo3::prelude::*;
use pyo3::types::PyBytes;
use shardwell::internal::Target;
use shardwell::{Checkpoint, RestoreOptions, SaveOptions};
use shardwell_checkpoint::{Access, Manifest, Meter, Storage};

use crate::arrays::to_bytes;
use crate::cluster::Cluster;
use crate::errors::{detached, exception, interrupted, interruption};
use crate::job::Job;
use crate::progress::bar;

/// The arguments of Python's `Checkpoint`, less its extra.
type Fields = (u64, bool, u64, u64, Vec<String>, Option<u64>);

/// A connection, and the job that is to stand still meanwhile.
type Owner<'py> = (Bound<'py, Cluster>, Option<Bound<'py, Job>>);

fn fields(it: Checkpoint) -> Fields {
    (it.number, it.exact, it.rows, it.bytes, it.tables, it.parent)
}

fn borrowed(tables: &Option<Vec<String>>) -> Option<Vec<&str>> {
    tables.as_ref().map(|names| names.iter().map(String::as_str).collect())
}

#[pyfunction]
pub(crate) fn save(
    py: Python<'_>,
    owner: Owner<'_>,
    url: &str,
    tables: Option<Vec<String>>,
    incremental: bool,
    keep: Option<u64>,
    extra: &[u8],
) -> PyResult<Fields> {
    let cluster = &owner.0.get().0;
    let job = owner.1.as_ref().map(|job| &job.get().0);
    detached(py, || {
        let tables = borrowed(&tables);
        let bar = bar("saving");
        let mut options = SaveOptions::default();
        options.tables = tables.as_deref();
        options.progress = Some(&bar);
        options.incremental = incremental;
        options.keep = keep;
        options.extra = extra;
        job.map_or_else(|| cluster.save(url, options), |job| job.save(url, options)).map(fields)
    })
}

#[pyfunction]
pub(crate) fn restore<'py>(
    py: Python<'py>,
    owner: Owner<'py>,
    url: &str,
    tables: Option<Vec<String>>,
    number: Option<u64>,
    missing_ok: bool,
    targets: Vec<(String, String, bool, bool)>,
) -> PyResult<Option<(Bound<'py, PyBytes>, Fields)>> {
    let cluster = &owner.0.get().0;
    let job = owner.1.as_ref().map(|job| &job.get().0);
    let target =
        |(source, name, warm, same_optimizer)| Target { source, name, warm, same_optimizer };
    let targets: Vec<_> = targets.into_iter().map(target).collect();
    let restored = detached(py, || {
        let tables = borrowed(&tables);
        let bar = bar("restoring");
        let mut options = RestoreOptions::default();
        options.tables = tables.as_deref();
        options.progress = Some(&bar);
        options.targets = &targets;
        options.number = number;
        options.missing_ok = missing_ok;
        job.map_or_else(|| cluster.restore(url, options), |job| job.restore(url, options))
    })?;
    restored.map(|restored| Ok((to_bytes(py, &restored.extra)?, fields(restored)))).transpose()
}

/// Works on another thread, since storage can take long to fail and Ctrl-C should not.
pub(crate) fn with_storage<T: Send + 'static>(
    py: Python<'_>,
    url: String,
    work: impl FnOnce(&Storage) -> shardwell_checkpoint::Result<T> + Send + 'static,
) -> PyResult<T> {
    let meter = Arc::<Meter>::default();
    let (sender, receiver) = std::sync::mpsc::channel();
    let theirs = meter.clone();
    let run = move || {
        sender.send(Storage::open(&url, &Access::Anywhere, theirs).and_then(|it| work(&it)))
    };
    std::thread::Builder::new().spawn(run)?;
    py.detach(move || {
        loop {
            match receiver.recv_timeout(Duration::from_millis(50)) {
                Ok(result) => return result.map_err(exception),
                Err(std::sync::mpsc::RecvTimeoutError::Timeout) if !interrupted() => {}
                Err(_) => {
                    meter.cancel();
                    return Err(interruption());
                }
            }
        }
    })
}

/// Each checkpoint's id and fields.
#[pyfunction]
pub(crate) fn checkpoints(py: Python<'_>, url: String) -> PyResult<Vec<(u64, Fields)>> {
    with_storage(py, url, |storage| {
        let described =
            |it: Manifest| (it.stamp.id, fields(Checkpoint::new(it.summary(), Vec::new())));
        Ok(shardwell_checkpoint::list(storage)?.into_iter().map(described).collect())
    })
}

/// `None` if another checkpoint has taken the number.
#[pyfunction]
pub(crate) fn read_extra(
    py: Python<'_>,
    url: String,
    number: u64,
    id: u64,
) -> PyResult<Option<Bound<'_, PyBytes>>> {
    let extra = with_storage(py, url, move |storage| {
        let manifest = shardwell_checkpoint::find(storage, Some(number))?;
        (manifest.stamp.id == id).then(|| manifest.read_extra(storage)).transpose()
    })?;
    extra.map(|extra| to_bytes(py, &extra)).transpose()
}
