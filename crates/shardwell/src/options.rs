//! How to connect.

use std::fmt;
use std::time::Duration;

/// How to connect to a cluster.
#[derive(Clone)]
pub struct Options {
    pub(crate) token: Option<String>,
    pub(crate) timeout: Duration,
    pub(crate) interrupted: fn() -> bool,
}

impl Default for Options {
    /// No token, and a timeout of a minute.
    fn default() -> Self {
        Self { token: None, timeout: Duration::from_secs(60), interrupted: || false }
    }
}

impl Options {
    /// The defaults, with the token in `SHARDWELL_TOKEN` if there is one.
    pub fn from_env() -> Self {
        Self::default().with_token(std::env::var("SHARDWELL_TOKEN").unwrap_or_default())
    }

    /// Sets the cluster's token. An empty one is none.
    pub fn with_token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()).filter(|token| !token.is_empty()), ..self }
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
