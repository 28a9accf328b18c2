//! Servers that Python starts, and the command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use pyo3::prelude::*;
use shardwell::internal::exit::hand_over;
use shardwell_launch::{LaunchError, LocalOptions, Program, Reach};
use shardwell_server::{Config, DataConfig, Phase, Role, Server, parse_max_disk, parse_max_memory};
use shardwell_wire::transport::local::InProcess;

use crate::errors::{interrupted, interruption, invalid, unavailable};

/// Stops the servers with this token, once they have what this process has queued for them. If
/// they are locked, another thread is already at it.
fn release<T>(servers: &Mutex<Option<T>>, token: &str) {
    if let Some(servers) = servers.try_lock().ok().and_then(|mut held| held.take()) {
        hand_over(token);
        drop(servers);
    }
}

/// With a data folder, it returns once that has been read, however long that takes.
fn start(config: Config) -> PyResult<Server> {
    let server = Server::start(config).map_err(unavailable)?;
    while server.data_folder().is_some() {
        match server.wait(&Phase::Joining, Duration::from_millis(50)) {
            Phase::Failed(why) => return Err(unavailable(why)),
            Phase::Joining if interrupted() => return Err(interruption()),
            Phase::Joining => {}
            Phase::Serving | Phase::Stopped => break,
        }
    }
    Ok(server)
}

/// A server on threads of this process.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct PrivateServer {
    server: Mutex<Option<Server>>,
    pub(crate) in_process: Arc<dyn InProcess>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    token: String,
}

#[pymethods]
impl PrivateServer {
    #[new]
    fn new(py: Python<'_>, token: Option<String>, data: Option<PathBuf>) -> PyResult<Self> {
        let token = token.unwrap_or_else(shardwell_model::random_token);
        let config = Config::local(Role::First { servers: 1 }, &token);
        let config = Config { data: data.map(DataConfig::launched), ..config };
        let config = config.with_budgets_of_environment().map_err(invalid)?;
        let server = py.detach(|| start(config))?;
        Ok(Self {
            address: server.address().to_string(),
            token,
            in_process: server.in_process(),
            server: Mutex::new(Some(server)),
        })
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| release(&self.server, &self.token));
    }
}

impl Drop for PrivateServer {
    fn drop(&mut self) {
        release(&self.server, &self.token);
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct LocalCluster {
    cluster: Mutex<Option<shardwell_launch::LocalCluster>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    token: String,
    maker: u32,
}

#[pymethods]
impl LocalCluster {
    #[new]
    fn new(
        py: Python<'_>,
        shardwell: Vec<OsString>,
        servers: usize,
        replicas: u32,
        max_memory: Option<&str>,
        max_disk: Option<&str>,
        data: Option<PathBuf>,
    ) -> PyResult<Self> {
        let max_memory = max_memory.map(parse_max_memory).transpose().map_err(invalid)?;
        let max_disk = max_disk.map(parse_max_disk).transpose().map_err(invalid)?;
        let program = program(shardwell);
        let started = py.detach(|| {
            let options = LocalOptions {
                servers,
                replicas,
                stay: false,
                http: None,
                max_memory,
                max_disk,
                data,
                reach: Reach::Automatic,
                encrypts: false,
            };
            shardwell_launch::LocalCluster::start(&program, &options, interrupted)
        });
        let cluster = started.map_err(exception)?;
        let address = cluster.address();
        let token = cluster.token().into();
        Ok(Self { cluster: Mutex::new(Some(cluster)), address, token, maker: std::process::id() })
    }

    /// `None` unless it runs, and this process made it.
    fn pids(&self, py: Python<'_>) -> Option<Vec<u32>> {
        self.with(py, |cluster| {
            cluster.reap();
            cluster.pids()
        })
    }

    fn add_server(&self, py: Python<'_>) -> PyResult<Option<usize>> {
        self.with(py, |cluster| cluster.add_server(interrupted)).transpose().map_err(exception)
    }

    fn stop(&self, py: Python<'_>) {
        py.detach(|| release(&self.cluster, &self.token));
    }
}

impl Drop for LocalCluster {
    fn drop(&mut self) {
        release(&self.cluster, &self.token);
    }
}

impl LocalCluster {
    fn with<T: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut shardwell_launch::LocalCluster) -> T + Send,
    ) -> Option<T> {
        // A fork may have copied the lock while it was held.
        (self.maker == std::process::id())
            .then(|| py.detach(|| self.cluster.lock().ok()?.as_mut().map(work)))?
    }
}

fn exception(error: LaunchError) -> PyErr {
    match error {
        LaunchError::Invalid(why) => invalid(why),
        LaunchError::Failed(why) => unavailable(why),
        LaunchError::Interrupted => interruption(),
    }
}

/// `shardwell` starts with the interpreter, which also runs the workers' scripts.
fn program(shardwell: Vec<OsString>) -> Program {
    Program { python: shardwell[0].clone(), shardwell }
}

#[pyfunction]
pub(crate) fn main(py: Python<'_>, shardwell: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| shardwell_cli::main(&program(shardwell), arguments))
}
