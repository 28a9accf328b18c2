//! A node's certificates, for the connections that it takes and those that it makes.

use std::path::PathBuf;

use shardwell_tls::Identity;
use tokio_rustls::{TlsAcceptor, TlsConnector};

#[derive(Clone)]
pub struct TlsConfig {
    pub certificate: PathBuf,
    pub key: PathBuf,
    /// What it trusts in other nodes. By default, what is in its own certificate's file.
    pub ca: Option<PathBuf>,
    /// With one, every peer must show a certificate.
    pub client_ca: Option<PathBuf>,
}

pub(crate) struct Tls {
    pub(crate) acceptor: TlsAcceptor,
    /// Asks for no client certificate, which probes and browsers lack.
    pub(crate) http: TlsAcceptor,
    pub(crate) connector: TlsConnector,
}

impl Tls {
    pub(crate) fn new(config: &TlsConfig, entrances: &[String]) -> Result<Self, String> {
        let identity =
            Identity { certificate: config.certificate.clone(), key: config.key.clone() };
        let ca = config.ca.as_ref().unwrap_or(&config.certificate);
        Ok(Self {
            acceptor: identity.listener(config.client_ca.as_deref())?.into(),
            http: identity.listener(None)?.into(),
            connector: shardwell_tls::dialler(ca, Some(&identity), entrances, true)?.into(),
        })
    }
}
