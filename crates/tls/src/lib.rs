//! From PEM files to rustls's settings, for both ends of a connection.

pub mod bound;
mod verifier;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::Resumption;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, RootCertStore, ServerConfig};

use self::verifier::Verifier;

/// What a record's first byte is when a connection begins.
pub const FIRST_BYTE: u8 = 0x16;
/// Room between a socket and rustls, which by itself reads 4 KiB at a time.
pub const READ_BYTES: usize = 64 << 10;

/// A certificate, with any that lead to its authority, and its key.
#[derive(Clone, Debug)]
pub struct Identity {
    pub certificate: PathBuf,
    pub key: PathBuf,
}

pub fn provider() -> CryptoProvider {
    #[allow(deprecated, reason = "ring builds in a fraction of the time of aws-lc")]
    let mut provider = rustls::crypto::ring::default_provider();
    // It is the fastest.
    provider
        .cipher_suites
        .sort_by_key(|it| it.suite() != rustls::CipherSuite::TLS13_AES_128_GCM_SHA256);
    provider
}

fn certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, String> {
    let found =
        CertificateDer::pem_file_iter(path).and_then(Iterator::collect::<Result<Vec<_>, _>>);
    let found =
        found.map_err(|error| format!("cannot read certificates from {path:?}: {error}"))?;
    if found.is_empty() { Err(format!("{path:?} holds no PEM certificate")) } else { Ok(found) }
}

fn roots(path: &Path) -> Result<RootCertStore, String> {
    let mut roots = RootCertStore::empty();
    let added = certificates(path)?.into_iter().try_for_each(|it| roots.add(it));
    added.map(|()| roots).map_err(|error| format!("{path:?}: {error}"))
}

impl Identity {
    fn load<T>(
        &self,
        take: impl FnOnce(
            Vec<CertificateDer<'static>>,
            PrivateKeyDer<'static>,
        ) -> Result<T, rustls::Error>,
    ) -> Result<T, String> {
        let Self { certificate, key: path } = self;
        let chain = certificates(&self.certificate)?;
        let key = PrivateKeyDer::from_pem_file(path).map_err(|error| match error {
            rustls::pki_types::pem::Error::Io(error) => format!("cannot read {path:?}: {error}"),
            // The parser's message could quote the key.
            _ => format!("{path:?} holds no PEM key, or one that is encrypted"),
        })?;
        take(chain, key)
            .map_err(|error| format!("{path:?} is not the key of {certificate:?}: {error}"))
    }

    /// With `client_ca`, every peer must show a certificate of that authority.
    pub fn listener(&self, client_ca: Option<&Path>) -> Result<Arc<ServerConfig>, String> {
        let provider = Arc::new(provider());
        let builder = ServerConfig::builder_with_provider(provider.clone());
        let builder =
            builder.with_protocol_versions(&[&rustls::version::TLS13]).expect("ring has it");
        let builder = match client_ca {
            None => builder.with_no_client_auth(),
            Some(path) => {
                let verifier =
                    WebPkiClientVerifier::builder_with_provider(roots(path)?.into(), provider)
                        .build();
                builder.with_client_cert_verifier(
                    verifier.map_err(|error| format!("{path:?}: {error}"))?,
                )
            }
        };
        let mut config = self.load(|chain, key| builder.with_single_cert(chain, key))?;
        config.send_tls13_tickets = 0;
        Ok(config.into())
    }
}

/// The host of `HOST:PORT`.
pub fn name_of(address: &str) -> Result<ServerName<'static>, String> {
    let host = address.rsplit_once(':').map_or(address, |it| it.0).trim_matches(['[', ']']);
    host.to_owned().try_into().map_err(|_| format!("no certificate can be for {host:?}"))
}

/// Settings for connecting to a cluster's nodes.
///
/// A node's certificate may be for one of `entrances` in place of the node's own address. If
/// this side `is_node` too, it may also be for a name in this side's, or be the very same.
pub fn dialler(
    ca: &Path,
    identity: Option<&Identity>,
    entrances: &[String],
    is_node: bool,
) -> Result<Arc<ClientConfig>, String> {
    let provider = Arc::new(provider());
    let own = identity.filter(|_| is_node).map(|it| certificates(&it.certificate)).transpose()?;
    let own = own.and_then(|chain| chain.into_iter().next());
    let mut names: Vec<_> = entrances.iter().filter_map(|it| name_of(it).ok()).collect();
    if let Some(Ok(parsed)) = own.as_ref().map(webpki::EndEntityCert::try_from) {
        names.extend(
            parsed.valid_dns_names().filter_map(|it| it.replace('*', "any").try_into().ok()),
        );
    }
    let verifier = Verifier {
        roots: roots(ca)?,
        pinned: certificates(ca)?,
        own,
        names,
        algorithms: provider.signature_verification_algorithms,
    };
    let builder = ClientConfig::builder_with_provider(provider);
    let builder = builder.with_protocol_versions(&[&rustls::version::TLS13]).expect("ring has it");
    let builder = builder.dangerous().with_custom_certificate_verifier(Arc::new(verifier));
    let mut config = match identity {
        Some(identity) => identity.load(|chain, key| builder.with_client_auth_cert(chain, key))?,
        None => builder.with_no_client_auth(),
    };
    // Its cache has a lock, which a fork could copy while it is held.
    config.resumption = Resumption::disabled();
    Ok(config.into())
}

/// What to tell a user of an error on a connection, if TLS is at fault.
pub fn explain(error: &std::io::Error) -> Option<String> {
    use rustls::{AlertDescription, Error};
    Some(match error.get_ref()?.downcast_ref::<Error>()? {
        Error::InvalidMessage(_) => "it does not use TLS, though this side was told to".into(),
        Error::AlertReceived(AlertDescription::CertificateRequired) => {
            "it needs a client certificate; set SHARDWELL_TLS_CERT and SHARDWELL_TLS_KEY".into()
        }
        error => format!("TLS failed: {error}"),
    })
}
