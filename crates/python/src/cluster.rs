//! The calls that concern a whole cluster, or several of its tables.

use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Duration;

use numpy::PyReadwriteArray1;
use pyo3::prelude::*;
use shardwell::internal::{Copy, Internal, Opening};
use shardwell::{Dtype, Options, Pull, SparseSettings};
use shardwell_memory::Buffer;
use shardwell_wire::table::settings::KEEPABLE;

use crate::arrays::{Ids, Rows, Values, into_array};
use crate::dense::Dense;
use crate::distinct::Distinct;
use crate::errors::{detached, exception, interrupted, invalid, log};
use crate::processes::PrivateServer;
use crate::pushes::{PyPush, PyUpdate, push, with_writings};
use crate::table::{PyWanted, Table, optimizer, wanted};

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Cluster(pub(crate) shardwell::Cluster);

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct Profile(Mutex<Option<shardwell::Profile>>);

#[pymethods]
impl Profile {
    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        let profile = self.0.lock().ok().and_then(|mut it| it.take());
        detached(py, || profile.map(shardwell::Profile::finish).transpose()).map(drop)
    }
}

#[pyfunction]
pub(crate) fn find_token() -> PyResult<Option<String>> {
    shardwell_wire::transport::find_token(None).map_err(invalid)
}

pub(crate) fn options(
    token: &str,
    timeout: f64,
    [ca, certificate, key]: [Option<PathBuf>; 3],
) -> PyResult<Options> {
    let timeout = Duration::try_from_secs_f64(timeout).map_err(invalid)?;
    let options =
        Options::default().with_token(token).with_timeout(timeout).with_interrupt(interrupted);
    let options = options.with_notices(log);
    let options = ca.into_iter().fold(options, Options::with_tls_ca);
    Ok(certificate
        .zip(key)
        .into_iter()
        .fold(options, |options, it| options.with_tls_identity(it.0, it.1)))
}

#[pymethods]
impl Cluster {
    /// With an `id`, the cluster is one that another process reached, and is not dialled yet.
    #[new]
    #[allow(clippy::too_many_arguments, reason = "they are the arguments of `connect`")]
    fn new(
        py: Python<'_>,
        address: &str,
        token: &str,
        timeout: f64,
        tls: [Option<PathBuf>; 3],
        id: Option<u64>,
        wire_dtype: &str,
        server: Option<Bound<'_, PrivateServer>>,
    ) -> PyResult<Self> {
        let options = options(token, timeout, tls)?.with_wire_dtype(match wire_dtype {
            "float16" => Dtype::Float16,
            "bfloat16" => Dtype::Bfloat16,
            _ => Dtype::Float32,
        });
        let in_process = server.map(|server| server.get().in_process.clone());
        let options = in_process.into_iter().fold(options, Options::with_in_process);
        let connect = || match id {
            Some(id) => shardwell::Cluster::resume(address, options, id),
            None => shardwell::Cluster::connect(address, options),
        };
        detached(py, connect).map(Self)
    }

    #[getter]
    fn id(&self) -> u64 {
        self.0.id()
    }

    fn open_sparse_table(&self, py: Python<'_>, name: &str) -> PyResult<Table> {
        detached(py, || self.0.open_sparse_table(name)).map(Table)
    }

    /// A setting that the JSON leaves out has its default in a new table, and stays in an old one.
    fn sparse_table(
        &self,
        py: Python<'_>,
        name: &str,
        json: &str,
        replace: bool,
        temporary: bool,
    ) -> PyResult<Table> {
        let named: serde_json::Value = serde_json::from_str(json).map_err(invalid)?;
        let kept = KEEPABLE.into_iter().filter(|&name| named.get(name).is_none());
        let how = Opening { kept: kept.map(String::from).collect(), replace, temporary };
        let mut settings: SparseSettings = serde_json::from_str(json).map_err(invalid)?;
        settings.init = settings.init.or(SparseSettings::new(1).init);
        detached(py, || self.0.sparse_table_with(name, settings, how)).map(Table)
    }

    fn create_token(
        &self,
        py: Python<'_>,
        name: &str,
        tables: Option<Vec<String>>,
        follower: bool,
    ) -> PyResult<String> {
        let mut options = shardwell::TokenOptions::default();
        options.tables = tables;
        options.follower = follower;
        detached(py, || self.0.create_token(name, options))
    }

    fn revoke_token(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        detached(py, || self.0.revoke_token(name))
    }

    fn tokens(&self, py: Python<'_>) -> PyResult<Vec<(String, Option<Vec<String>>)>> {
        let tokens = detached(py, || self.0.tokens())?;
        Ok(tokens.into_iter().map(|(name, options)| (name, options.tables)).collect())
    }

    fn hold(&self, name: &str) -> PyResult<()> {
        self.0.hold(name).map_err(exception)
    }

    fn release(&self, name: &str) {
        self.0.release(name);
    }

    /// Each has a source, a name, perhaps a new optimizer, and whether to leave a source that fits.
    fn copy_tables(
        &self,
        py: Python<'_>,
        copies: Vec<(String, String, Option<String>, bool)>,
    ) -> PyResult<()> {
        let copy = |(source, name, json, unless_fit): (_, _, Option<String>, _)| {
            let tuned = optimizer(&json)?.map(|it| SparseSettings::default().with_optimizer(it));
            Ok(Copy { source, name, tuned, unless_fit })
        };
        let copies = copies.into_iter().map(copy).collect::<PyResult<_>>()?;
        detached(py, || self.0.copy_tables(copies))
    }

    fn profile(&self, py: Python<'_>, path: PathBuf) -> PyResult<Profile> {
        detached(py, || self.0.profile(path)).map(|profile| Profile(Some(profile).into()))
    }

    fn drain(&self, py: Python<'_>, server: &str, force: bool) -> PyResult<()> {
        detached(py, || self.0.drain(server, force))
    }

    fn resume_table(&self, description: &[u8]) -> PyResult<Table> {
        self.0.resume_table(description).map(Table).map_err(exception)
    }

    fn dense_table(
        &self,
        py: Python<'_>,
        name: &str,
        initial: Option<(Vec<u64>, Values<'_>)>,
        optimizer: &str,
    ) -> PyResult<Dense> {
        let optimizer = serde_json::from_str(optimizer).map_err(invalid)?;
        let initial = initial
            .as_ref()
            .map(|(shape, values)| values.as_slice().map(|it| (shape, it)))
            .transpose()?;
        let open = || match initial {
            Some((shape, values)) => self.0.dense_table(name, shape, values, optimizer),
            None => self.0.open_dense_table(name, optimizer),
        };
        detached(py, open).map(Dense)
    }

    fn resume_dense(&self, description: &[u8]) -> PyResult<Dense> {
        self.resume_table(description).map(|table| Dense(shardwell::DenseTable(table.0)))
    }

    fn pull_dense(
        &self,
        py: Python<'_>,
        mut pulls: Vec<(Bound<'_, Dense>, PyReadwriteArray1<'_, f32>)>,
    ) -> PyResult<()> {
        let borrowed =
            pulls.iter_mut().map(|(table, out)| Ok((&table.get().0, out.as_slice_mut()?)));
        let mut borrowed = borrowed.collect::<PyResult<Vec<_>>>()?;
        detached(py, || self.0.pull_dense(&mut borrowed))
    }

    fn tables(&self, py: Python<'_>) -> PyResult<Vec<String>> {
        detached(py, || self.0.tables())
    }

    fn drop_table(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        detached(py, || self.0.drop_table(name))
    }

    fn flush(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.flush())
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        detached(py, || self.0.close())
    }

    fn close_unattended(&self, py: Python<'_>) {
        py.detach(|| self.0.close_unattended());
    }

    fn status(&self, py: Python<'_>) -> PyResult<String> {
        serde_json::to_string(&detached(py, || self.0.status())?).map_err(invalid)
    }

    fn pull<'py>(
        &self,
        py: Python<'py>,
        pulls: Vec<(Bound<'py, Table>, Ids<'py>)>,
        missing: &str,
    ) -> PyResult<Vec<Rows<'py>>> {
        let missing = crate::table::missing(missing)?;
        let room = |(table, ids): &(Bound<'py, Table>, Ids<'py>)| {
            Buffer::dirty(ids.as_slice()?.len() * table.get().0.dim()).map_err(exception)
        };
        let mut outs = pulls.iter().map(room).collect::<PyResult<Vec<_>>>()?;
        let mut borrowed = Vec::new();
        for ((table, ids), out) in pulls.iter().zip(&mut outs) {
            borrowed.push(Pull::new(&table.get().0, ids.as_slice()?, missing, out));
        }
        detached(py, || self.0.pull(&mut borrowed))?;
        outs.into_iter().map(|out| into_array(py, out)).collect()
    }

    fn push(
        &self,
        py: Python<'_>,
        pushes: Vec<PyPush<'_>>,
        lr: Option<f64>,
        wait: bool,
    ) -> PyResult<()> {
        let borrowed = pushes.iter().map(|it| push(it, lr)).collect::<PyResult<Vec<_>>>()?;
        detached(py, || {
            if wait { self.0.push(&borrowed) } else { self.0.push_without_waiting(&borrowed) }
        })
    }

    fn distinct(&self, py: Python<'_>, ids: Ids<'_>, padding: Option<i64>) -> PyResult<Distinct> {
        let ids = ids.as_slice()?;
        detached(py, || self.0.distinct(ids, padding)).map(|distinct| Distinct(distinct.into()))
    }

    /// For each lookup, its distinct ids and a row for each.
    fn pull_distinct<'py>(
        &self,
        py: Python<'py>,
        lookups: Vec<PyWanted<'py>>,
    ) -> PyResult<Vec<(Distinct, Rows<'py>)>> {
        let wanted = wanted(&lookups)?;
        let fetched = detached(py, || self.0.fetch(&wanted))?.into_iter();
        fetched.map(|it| Ok((Distinct(it.distinct), into_array(py, it.rows)?))).collect()
    }

    fn push_distinct(&self, py: Python<'_>, update: PyUpdate<'_>) -> PyResult<()> {
        with_writings(&update, |writings| detached(py, || self.0.push_distinct(writings)))
    }
}
