//! A cluster's two keys in etcd: who coordinates it, and its state.
//!
//! It uses etcd's JSON gateway, which takes no gRPC stack and no `protoc` to build.

use std::path::PathBuf;
use std::sync::Mutex;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use prost::Message;
use serde_json::{Value, json};
use shardwell_model::limits::{ELECTION_LEASE, MAX_ETCD_CATALOG_BYTES};
use shardwell_wire::messages::{Member, State};

use super::{LeadershipLease, MetaStore, StoreError};
use crate::config::EtcdConfig;
use crate::sync::lock;

/// The first byte of both values.
const FORMAT: u8 = 1;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(2);

pub(crate) struct Etcd {
    client: reqwest::Client,
    endpoints: Vec<String>,
    /// The one to try first.
    current: AtomicUsize,
    leader_key: String,
    state_key: String,
    login: Option<(String, String)>,
    session: Mutex<Option<String>>,
}

/// The gateway writes 64-bit numbers as text, and leaves zeros out.
fn number(value: &Value) -> i64 {
    value.as_str().and_then(|text| text.parse().ok()).unwrap_or(0)
}

fn encode(message: &impl Message) -> String {
    BASE64_STANDARD.encode([&[FORMAT], &message.encode_to_vec()[..]].concat())
}

fn decode<M: Message + Default>(pair: &Value) -> Result<Option<M>, StoreError> {
    let Some(text) = pair["value"].as_str() else { return Ok(None) };
    let message = match BASE64_STANDARD.decode(text).as_deref() {
        Ok([FORMAT, rest @ ..]) => M::decode(rest).ok(),
        _ => None,
    };
    let why = "etcd: a key under the URL's prefix is of a newer release, or of another program";
    message.map(Some).ok_or_else(|| StoreError::Refused(why.into()))
}

impl Etcd {
    pub(crate) fn new(config: &EtcdConfig) -> Result<Self, String> {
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
        let mut client = reqwest::Client::builder().no_proxy().timeout(REQUEST_TIMEOUT);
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
            leader_key: BASE64_STANDARD.encode(format!("{prefix}/coordinator")),
            state_key: BASE64_STANDARD.encode(format!("{prefix}/state")),
            login: config.login.clone(),
            session: None.into(),
        })
    }

    /// A session expires when it is idle, and with its etcd.
    async fn call(&self, path: &str, body: Value) -> Result<Value, StoreError> {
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
        let why = match answered.await.map_err(|error| explain(&error)) {
            Ok((status, bytes)) => {
                let answer: Value = serde_json::from_slice(&bytes).unwrap_or_default();
                if status.is_success() && answer.is_object() {
                    return Ok(answer);
                }
                let text = String::from_utf8_lossy(&bytes[..bytes.len().min(200)]);
                let why = format!("{:?} ({status})", answer["message"].as_str().unwrap_or(&text));
                if matches!(status.as_u16(), 400 | 401 | 403) {
                    return Err(StoreError::Refused(format!("etcd: {why}")));
                }
                why
            }
            Err(why) if why.contains("ertificate") => {
                return Err(StoreError::Refused(format!("etcd: {why}")));
            }
            Err(why) => why,
        };
        self.current.store((at + 1) % self.endpoints.len(), Relaxed);
        Err(StoreError::Absent(format!("etcd cannot be reached: {why}")))
    }
}

#[async_trait]
impl MetaStore for Etcd {
    fn is_shared(&self) -> bool {
        true
    }

    fn catalog_limit(&self) -> usize {
        MAX_ETCD_CATALOG_BYTES
    }

    async fn leader(&self) -> Result<Option<(Member, i64)>, StoreError> {
        let found = self.call("kv/range", json!({ "key": self.leader_key })).await?;
        Ok(decode(&found["kvs"][0])?.map(|member| (member, number(&found["kvs"][0]["lease"]))))
    }

    async fn campaign(&self, member: &Member) -> Result<Option<LeadershipLease>, StoreError> {
        let lease = number(
            &self.call("lease/grant", json!({ "TTL": ELECTION_LEASE.as_secs() })).await?["ID"],
        );
        let request = json!({
            "compare": [{ "key": self.leader_key, "target": "CREATE", "create_revision": "0" }],
            "success": [
                { "request_put": { "key": self.leader_key, "value": encode(member), "lease": lease.to_string() } },
                { "request_range": { "key": self.state_key } },
            ],
        });
        let done = self.call("kv/txn", request).await?;
        let pair = &done["responses"][1]["response_range"]["kvs"][0];
        let held = LeadershipLease {
            id: lease,
            state: decode(pair)?,
            revision: number(&pair["mod_revision"]),
        };
        Ok((done["succeeded"] == true).then_some(held))
    }

    async fn renew(&self, lease: i64) -> Result<bool, StoreError> {
        let renewed = self.call("lease/keepalive", json!({ "ID": lease.to_string() })).await?;
        match renewed.get("result") {
            // A member of etcd that is cut off may go on renewing for a while. A read needs a quorum.
            Some(result) if number(&result["TTL"]) > 0 => {
                Ok(self.leader().await?.is_some_and(|(_, held)| held == lease))
            }
            Some(_) => Ok(false),
            None => Err(StoreError::Absent(format!("etcd: {}", renewed["error"]["message"]))),
        }
    }

    async fn revoke(&self, lease: i64) {
        let _ = self.call("lease/revoke", json!({ "ID": lease.to_string() })).await;
    }

    async fn store(&self, held: &mut LeadershipLease, state: &State) -> Result<bool, StoreError> {
        // A successor would drop the staged tables, and etcd has little room.
        let value = encode(&State { staged: Vec::new(), ..state.clone() });
        loop {
            let request = json!({
                "compare": [
                    { "key": self.leader_key, "target": "LEASE", "lease": held.id.to_string() },
                    { "key": self.state_key, "target": "MOD", "mod_revision": held.revision.to_string() },
                ],
                "success": [{ "request_put": { "key": self.state_key, "value": value } }],
                "failure": [
                    { "request_range": { "key": self.leader_key } },
                    { "request_range": { "key": self.state_key, "keys_only": true } },
                ],
            });
            let done = self.call("kv/txn", request).await?;
            if done["succeeded"] == true {
                held.revision = number(&done["header"]["revision"]);
                return Ok(true);
            }
            let [leader, stored] =
                [0, 1].map(|at| &done["responses"][at]["response_range"]["kvs"][0]);
            if number(&leader["lease"]) != held.id {
                return Ok(false);
            }
            held.revision = number(&stored["mod_revision"]);
        }
    }

    async fn forget(&self) -> Result<(), StoreError> {
        let deletions = [&self.leader_key, &self.state_key]
            .map(|key| json!({ "request_delete_range": { "key": key } }));
        self.call("kv/txn", json!({ "success": deletions })).await.map(drop)
    }
}

fn explain(error: &reqwest::Error) -> String {
    let causes = std::iter::successors(Some(error as &dyn std::error::Error), |it| it.source());
    causes.map(|cause| cause.to_string()).collect::<Vec<_>>().join(": ")
}
