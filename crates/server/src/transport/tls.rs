//! A node's certificates, for the connections that it takes and those that it makes.

use shardwell_tls::Identity;
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::config::TlsConfig;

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
