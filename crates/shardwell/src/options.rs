//! How to connect.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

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
    pub(crate) interrupted: fn() -> bool,
}

impl Default for Options {
    /// No token, no TLS, and a timeout of a minute.
    fn default() -> Self {
        Self {
            token: None,
            is_participant: false,
            tls_ca: None,
            tls_cert: None,
            tls_key: None,
            mistake: None,
            timeout: Duration::from_secs(60),
            interrupted: || false,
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

    /// Sets the cluster's token. An empty one is none.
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

    /// Sets how long to wait for a server that makes no progress.
    pub fn with_timeout(self, timeout: Duration) -> Self {
        Self { timeout, ..self }
    }

    /// Sets a function that a waiting call asks, several times a second and on the caller's
    /// thread, whether to give up with [`ErrorKind::Interrupted`](crate::ErrorKind::Interrupted).
    pub fn with_interrupt(self, interrupted: fn() -> bool) -> Self {
        Self { interrupted, ..self }
    }
}

impl fmt::Debug for Options {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Options").field("timeout", &self.timeout).finish_non_exhaustive()
    }
}
