//! What a connection proves, what it trusts, and which short cuts it may take.

use std::sync::Arc;

use rustls::ClientConfig;
use shardwell_wire::messages::request::Call;
use shardwell_wire::transport::DefaultToken;
use shardwell_wire::transport::handshake::Dialler;
use shardwell_wire::transport::local::InProcess;

use crate::{Error, ErrorKind, Options, Result};

pub(crate) struct Credentials {
    token: Option<String>,
    /// Where to look if no token was given.
    default_token: Option<DefaultToken>,
    is_participant: bool,
    pub(super) tls: Option<Arc<ClientConfig>>,
    pub(super) may_share_memory: bool,
    pub(super) in_process: Option<Arc<dyn InProcess>>,
}

impl Credentials {
    /// Reads the files. `bootstrap` has the addresses that the user gave.
    pub(crate) fn new(options: &Options, bootstrap: &[String]) -> Result<Self> {
        let identity = match (options.tls_cert.clone(), options.tls_key.clone()) {
            (Some(certificate), Some(key)) => Some(shardwell_tls::Identity { certificate, key }),
            (None, None) => None,
            _ => {
                return Err(Error::invalid(
                    "set both SHARDWELL_TLS_CERT and SHARDWELL_TLS_KEY, or neither",
                ));
            }
        };
        let tls = match (&options.mistake, &options.tls_ca, identity) {
            (Some(why), ..) => Err(why.clone()),
            (_, Some(ca), identity) => {
                shardwell_tls::dialler(ca, identity.as_ref(), bootstrap, false).map(Some)
            }
            (_, None, Some(_)) => {
                Err("a client certificate is for TLS; set SHARDWELL_TLS_CA too".into())
            }
            (_, None, None) => Ok(None),
        };
        let is_tcp_only = match std::env::var_os("SHARDWELL_TRANSPORT").unwrap_or_default() {
            name if name == "tcp" => true,
            name if name == "auto" || name.is_empty() => options.is_tcp_only,
            name => {
                let why = format!("SHARDWELL_TRANSPORT is \"auto\" or \"tcp\", not {name:?}");
                return Err(Error::invalid(why));
            }
        };
        Ok(Self {
            may_share_memory: !is_tcp_only,
            in_process: if is_tcp_only { None } else { options.in_process.clone() },
            token: options.token.clone(),
            default_token: if options.token.is_none() { DefaultToken::locate().ok() } else { None },
            is_participant: options.is_participant,
            tls: tls.map_err(Error::invalid)?,
        })
    }

    /// Starts a handshake with a node that is listening. Only then is the default token sure to
    /// exist, since a client may start before the server that makes it.
    pub(super) fn start_handshake(&self) -> Result<(Dialler, Call)> {
        Ok(match (self.token.as_deref(), &self.default_token) {
            (Some(token), _) if self.is_participant => Dialler::start_as_participant(token),
            (None, Some(default)) => {
                let token =
                    default.read().map_err(|why| Error::new(ErrorKind::Unauthorized, why))?;
                Dialler::start(token.as_deref())
            }
            (token, _) => Dialler::start(token),
        })
    }

    /// Adds where the token came from to a failed handshake's error, if the caller gave none.
    pub(super) fn explain(&self, error: Error) -> Error {
        match &self.default_token {
            Some(default) if error.kind() == ErrorKind::Unauthorized => error.and(format_args!(
                "without SHARDWELL_TOKEN, this user's token is read from {:?}",
                default.path()
            )),
            _ => error,
        }
    }
}
