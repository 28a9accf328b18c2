//! Calls to etcd, through its JSON gateway, which takes no gRPC stack and no `protoc` to build.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::StatusCode;
use serde_json::{Value, json};
use tokio_rustls::rustls;

use crate::config::EtcdConfig;
use crate::coordinator::meta_store::StoreError;
use crate::sync::lock;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

/// The status codes of gRPC, which the gateway passes on.
const INVALID_ARGUMENT: u64 = 3;
const PERMISSION_DENIED: u64 = 7;
const RESOURCE_EXHAUSTED: u64 = 8;
const FAILED_PRECONDITION: u64 = 9;
const UNAUTHENTICATED: u64 = 16;

pub(super) struct Gateway {
    client: reqwest::Client,
    endpoints: Vec<String>,
    /// The one to try first.
    current: AtomicUsize,
    prefix: String,
    login: Option<(String, String)>,
    session: Mutex<Option<String>>,
}

impl Gateway {
    pub(super) fn new(config: &EtcdConfig) -> Result<Self, String> {
        let mut endpoints = Vec::new();
        let mut prefix = "/shardwell".to_owned();
        for text in config.url.split(',') {
            let url = reqwest::Url::parse(text.trim()).ok();
            let url =
                url.filter(|it| matches!(it.scheme(), "http" | "https") && it.password().is_none());
            let url = url
                .ok_or("an etcd URL is http://HOST:PORT or https://HOST:PORT, with no password")?;
            if url.scheme() == "http" && (config.ca.is_some() || config.identity.is_some()) {
                return Err("etcd's certificates need an https:// URL".into());
            }
            endpoints.push(url.origin().ascii_serialization());
            if url.path() != "/" {
                prefix = url.path().trim_end_matches('/').into();
            }
        }
        let _ = shardwell_tls::provider().install_default();
        let read =
            |path: &PathBuf| std::fs::read(path).map_err(|error| format!("{path:?}: {error}"));
        // HTTP/2 would turn the errors of TLS into text.
        let mut client =
            reqwest::Client::builder().no_proxy().http1_only().timeout(REQUEST_TIMEOUT);
        if let Some(path) = &config.ca {
            let found = reqwest::Certificate::from_pem_bundle(&read(path)?)
                .ok()
                .filter(|it| !it.is_empty());
            client = client
                .tls_certs_only(found.ok_or_else(|| format!("{path:?} holds no certificate"))?);
        } else if endpoints.iter().all(|it| it.starts_with("http:")) {
            // A container may have no certificates to load.
            client = client.tls_certs_only([]);
        }
        if let Some((certificate, key)) = &config.identity {
            let pem = [read(certificate)?, b"\n".into(), read(key)?].concat();
            let wrong =
                |_| format!("{certificate:?} and {key:?} are not a certificate and its key");
            client = client.identity(reqwest::Identity::from_pem(&pem).map_err(wrong)?);
        }
        Ok(Self {
            client: client.build().map_err(|error| explain(&error))?,
            endpoints,
            current: 0.into(),
            prefix,
            login: config.login.clone(),
            session: None.into(),
        })
    }

    /// One of the cluster's keys, as a request spells it.
    pub(super) fn key(&self, name: &str) -> String {
        BASE64_STANDARD.encode(format!("{}/{name}", self.prefix))
    }

    /// A session expires when it is idle, and with its etcd.
    pub(super) async fn call(&self, path: &str, body: Value) -> Result<Value, StoreError> {
        let session = || lock(&self.session);
        let Some((name, password)) = &self.login else { return self.post(path, &body, None).await };
        let known = session().clone();
        if let Some(token) = known {
            match self.post(path, &body, Some(&token)).await {
                Err(StoreError::Refused(_)) => {}
                answered => return answered,
            }
        }
        let entered = self
            .post("auth/authenticate", &json!({ "name": name, "password": password }), None)
            .await?;
        let token = entered["token"].as_str().unwrap_or_default();
        *session() = Some(token.into());
        self.post(path, &body, Some(token)).await
    }

    async fn post(
        &self,
        path: &str,
        body: &Value,
        token: Option<&str>,
    ) -> Result<Value, StoreError> {
        let at = self.current.load(Relaxed);
        let mut request =
            self.client.post(format!("{}/v3/{path}", self.endpoints[at])).body(body.to_string());
        if let Some(token) = token {
            request = request.header("authorization", token);
        }
        let answered = async {
            let response = request.send().await?;
            Ok((response.status(), response.bytes().await?))
        };
        let error = match answered.await {
            Ok((status, bytes)) => {
                let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
                if status.is_success() && answer.is_object() {
                    return Ok(answer);
                }
                let text = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
                let message = answer["message"].as_str().unwrap_or(&text);
                self.refusal(status, answer["code"].as_u64(), message)
            }
            Err(error) if is_of_tls(&error) => {
                StoreError::Refused(format!("TLS with etcd failed: {}", explain(&error)))
            }
            Err(error) => {
                StoreError::Absent(format!("etcd cannot be reached: {}", explain(&error)))
            }
        };
        if matches!(error, StoreError::Absent(_)) {
            self.current.store((at + 1) % self.endpoints.len(), Relaxed);
        }
        Err(error)
    }

    /// An answer without a code is from a proxy, or from etcd's HTTP server.
    fn refusal(&self, status: StatusCode, code: Option<u64>, message: &str) -> StoreError {
        let refused = |cause: &str| StoreError::Refused(format!("etcd {cause}: {message:?}"));
        match code {
            Some(INVALID_ARGUMENT | FAILED_PRECONDITION) => refused("refuses the request"),
            Some(UNAUTHENTICATED) => refused("does not accept the login"),
            Some(PERMISSION_DENIED) => {
                refused(&format!("must let this user read and write all under {}/", self.prefix))
            }
            Some(RESOURCE_EXHAUSTED) => StoreError::Absent(format!(
                "etcd is full or overloaded: {message:?}. If it is full, run `etcdctl compact`, \
                 `defrag` and `alarm disarm`"
            )),
            Some(code) => {
                StoreError::Absent(format!("etcd cannot answer: {message:?} (code {code})"))
            }
            None if matches!(status.as_u16(), 400 | 401 | 403) => {
                refused(&format!("says {status}"))
            }
            None => StoreError::Absent(format!("etcd cannot be reached: {message:?} ({status})")),
        }
    }
}

fn causes(error: &reqwest::Error) -> impl Iterator<Item = &(dyn Error + 'static)> {
    std::iter::successors(Some(error as &dyn Error), |&cause| cause.source())
}

fn explain(error: &reqwest::Error) -> String {
    causes(error).map(|cause| cause.to_string()).collect::<Vec<_>>().join(": ")
}

fn is_of_tls(error: &reqwest::Error) -> bool {
    causes(error).any(|mut cause| {
        // An `io::Error` does not give the error that it wraps as its source.
        while let Some(inner) = cause.downcast_ref().and_then(io::Error::get_ref) {
            cause = inner;
        }
        cause.is::<rustls::Error>()
    })
}
