//! How to connect.

use std::fmt;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use shardwell_wire::messages::Precision;
use shardwell_wire::transport::local::InProcess;

use crate::Dtype;

/// How to connect to a cluster.
#[derive(Clone)]
pub struct Options {
    pub(crate) token: Option<String>,
    /// The token is that of a federation's client.
    pub(crate) is_participant: bool,
    pub(crate) tls_ca: Option<PathBuf>,
    pub(crate) tls_cert: Option<PathBuf>,
    pub(crate) tls_key: Option<PathBuf>,
    /// What was wrong with the environment, which connecting reports.
    pub(crate) mistake: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) precision: Precision,
    /// It uses neither shared memory nor direct calls.
    pub(crate) is_tcp_only: bool,
    pub(crate) in_process: Option<Arc<dyn InProcess>>,
    pub(crate) interrupted: fn() -> bool,
    pub(crate) notify: fn(&str),
}

impl Default for Options {
    /// The token that this user's `shardwell serve` has made, if any, no TLS, and a timeout of a minute.
    fn default() -> Self {
        Self {
            token: None,
            is_participant: false,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            mistake: None,
            timeout: Duration::from_secs(60),
            precision: Precision::Float32,
            is_tcp_only: false,
            in_process: None,
            interrupted: || false,
            notify: |notice| _ = writeln!(std::io::stderr(), "shardwell: {notice}"),
        }
    }
}

impl Options {
    /// The defaults, with what is in `SHARDWELL_TOKEN` or `SHARDWELL_TOKEN_FILE`, and in
    /// `SHARDWELL_TLS_CA`, `SHARDWELL_TLS_CERT` and `SHARDWELL_TLS_KEY`.
    pub fn from_env() -> Self {
        let path = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
        let [tls_ca, tls_cert, tls_key] =
            ["SHARDWELL_TLS_CA", "SHARDWELL_TLS_CERT", "SHARDWELL_TLS_KEY"].map(path);
        let (token, mistake) = shardwell_wire::transport::find_token(None)
            .map_or_else(|why| (None, Some(why)), |token| (token, None));
        Self { token, tls_ca, tls_cert, tls_key, mistake, ..Self::default() }
    }

    /// Sets the cluster's token. An empty one stands for the default.
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()).filter(|token| !token.is_empty()), mistake: None, ..self }
    }

    /// Uses TLS, and trusts the certificates in this PEM file and those that they have signed.
    pub fn with_tls_ca(self, path: impl Into<PathBuf>) -> Self {
        Self { tls_ca: Some(path.into()), ..self }
    }

    /// Sets the PEM files of a certificate to show to the servers, and of its key.
    pub fn with_tls_identity(
        self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        Self { tls_cert: Some(certificate.into()), tls_key: Some(key.into()), ..self }
    }

    /// Sets how long to wait for a cluster to start, and for a server that makes no progress.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sends gradients, and reads the rows of sparse tables, in this type. Nothing else is rounded.
    pub fn with_wire_dtype(self, dtype: Dtype) -> Self {
        let precision = match dtype {
            Dtype::Float16 => Precision::Float16,
            Dtype::Bfloat16 => Precision::Bfloat16,
            _ => Precision::Float32,
        };
        Self { precision, ..self }
    }

    /// Keeps to TCP even with a server on this machine, as `SHARDWELL_TRANSPORT=tcp` does.
    pub fn with_tcp_only(self) -> Self {
        Self { is_tcp_only: true, ..self }
    }

    #[doc(hidden)]
    pub fn with_in_process(self, server: Arc<dyn InProcess>) -> Self {
        Self { in_process: Some(server), ..self }
    }

    /// Sets a function that a waiting call asks, several times a second and on the caller's
    /// thread, whether to give up with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn with_interrupt(self, interrupted: fn() -> bool) -> Self {
        Self { interrupted, ..self }
    }

    /// Sets the function that is told what a slow [`connect`](crate::Cluster::connect) is waiting
    /// for. By default that goes to standard error.
    pub fn with_notices(self, notify: fn(&str)) -> Self {
        Self { notify, ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Options").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
