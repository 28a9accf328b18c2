//! Servers that Python starts, and the command line.

use std::ffi::OsString;
use std::sync::Mutex;

use pyo3::prelude::*;
use shardwell_launch::{LaunchError, LocalOptions, Program, Reach};
use shardwell_server::{Config, Role, Server, parse_max_memory};

use crate::errors::{interrupted, interruption, invalid, unavailable};

/// Drops what `held` holds, without the GIL. If it is locked, another thread is already at it.
fn release<T: Send>(py: Python<'_>, held: &Mutex<Option<T>>) {
    py.detach(|| drop(held.try_lock().ok().and_then(|mut held| held.take())));
}

/// A server on threads of this process.
#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct PrivateServer {
    server: Mutex<Option<Server>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    token: String,
}

#[pymethods]
impl PrivateServer {
    #[new]
    fn new(token: Option<String>) -> PyResult<Self> {
        let token = token.unwrap_or_else(shardwell_wire::random_token);
        let server = Server::start(Config::local(Role::First { servers: 1 }, &token))
            .map_err(unavailable)?;
        Ok(Self { address: server.address().to_string(), token, server: Mutex::new(Some(server)) })
    }

    fn stop(&self, py: Python<'_>) {
        release(py, &self.server);
    }
}

#[pyclass(frozen, module = "shardwell._native")]
pub(crate) struct LocalCluster {
    cluster: Mutex<Option<shardwell_launch::LocalCluster>>,
    #[pyo3(get)]
    address: String,
    #[pyo3(get)]
    token: String,
    #[pyo3(get)]
    pids: Vec<u32>,
}

#[pymethods]
impl LocalCluster {
    #[new]
    fn new(
        py: Python<'_>,
        shardwell: Vec<OsString>,
        servers: usize,
        max_memory: Option<&str>,
    ) -> PyResult<Self> {
        let max_memory = max_memory.map(parse_max_memory).transpose().map_err(invalid)?;
        let program = program(shardwell);
        let started = py.detach(|| {
            let options = LocalOptions { servers, max_memory, reach: Reach::Automatic };
            shardwell_launch::LocalCluster::start(&program, &options, interrupted)
        });
        let cluster = started.map_err(|error| match error {
            LaunchError::Invalid(why) => invalid(why),
            LaunchError::Failed(why) => unavailable(why),
            LaunchError::Interrupted => interruption(),
        })?;
        let (address, token, pids) = (cluster.address(), cluster.token().into(), cluster.pids());
        Ok(Self { cluster: Mutex::new(Some(cluster)), address, token, pids })
    }

    fn stop(&self, py: Python<'_>) {
        release(py, &self.cluster);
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
