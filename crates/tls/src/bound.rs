//! TLS that needs no authority, because the token vouches for the connection.
//!
//! A node makes a certificate when it starts, and the other side accepts any. Both then mix a secret
//! of the TLS session into their proofs of the token: the channel binding of RFC 9266. Whoever sits
//! between them has two sessions with two secrets, and so cannot pass a proof on.

use std::sync::Arc;

use rustls::client::Resumption;
use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::crypto::{WebPkiSupportedAlgorithms, verify_tls12_signature, verify_tls13_signature};
use rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use rustls::version::TLS13;
use rustls::{
    ClientConfig, ConnectionCommon, DigitallySignedStruct, Error, ServerConfig, SignatureScheme,
};

use crate::provider;

/// Settings with a new certificate, whose key never leaves this process.
pub fn listener() -> Arc<ServerConfig> {
    let made = rcgen::generate_simple_self_signed(["shardwell".into()]);
    let made = made.expect("the system gives random numbers");
    let key = PrivatePkcs8KeyDer::from(made.signing_key.serialize_der());
    let builder = ServerConfig::builder_with_provider(provider().into());
    let builder = builder.with_protocol_versions(&[&TLS13]).expect("ring has it");
    let config = builder.with_no_client_auth().with_single_cert(vec![made.cert.into()], key.into());
    let mut config = config.expect("the key is the certificate's");
    config.send_tls13_tickets = 0;
    config.into()
}

/// Settings that accept any certificate. Nothing may be trusted on such a connection until the
/// token has been proven with its [`binding`].
pub fn dialler() -> Arc<ClientConfig> {
    let provider = provider();
    let verifier = Arc::new(AnyCertificate(provider.signature_verification_algorithms));
    let builder = ClientConfig::builder_with_provider(provider.into());
    let builder = builder.with_protocol_versions(&[&TLS13]).expect("ring has it");
    let mut config =
        builder.dangerous().with_custom_certificate_verifier(verifier).with_no_client_auth();
    // Its cache has a lock, which a fork could copy while it is held.
    config.resumption = Resumption::disabled();
    config.into()
}

/// What only the two ends of this session know. Its handshake must be over.
pub fn binding<Side>(session: &ConnectionCommon<Side>) -> std::io::Result<[u8; 32]> {
    let exported = session.export_keying_material([0; 32], b"EXPORTER-Channel-Binding", None);
    exported.map_err(std::io::Error::other)
}

/// Checks only that the node has the key of the certificate that it shows.
#[derive(Debug)]
struct AnyCertificate(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyCertificate {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls12_signature(message, shown, signed, &self.0)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        shown: &CertificateDer<'_>,
        signed: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        verify_tls13_signature(message, shown, signed, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}
