//! A node's HTTP port: probes, metrics, and the status page. Nothing here changes the cluster.

mod metrics;
mod survey;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, WWW_AUTHENTICATE,
    X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use shardwell_model::limits::{HANDSHAKE_TIMEOUT, MAX_HTTP_CONNECTIONS};
use shardwell_wire::transport::handshake::is_token;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

use self::survey::Survey;
use crate::node::Node;
use crate::{Phase, StartError, address};

const TEXT: &str = "text/plain; charset=utf-8";

#[derive(Clone)]
pub struct HttpConfig {
    /// `HOST:PORT`.
    pub listen: String,
    /// What a visitor must give, unless the port is on loopback.
    pub token: Option<String>,
}

pub(crate) struct Http {
    listener: std::net::TcpListener,
    pub(crate) address: SocketAddr,
    token: Option<String>,
}

impl Http {
    pub(crate) fn bind(config: HttpConfig) -> Result<Self, StartError> {
        let (listener, address) = address::bind(&config.listen, config.token.is_some())?;
        Ok(Self { listener, address, token: config.token })
    }

    pub(crate) async fn run(self, node: Arc<Node>) {
        let listener = match self.listener.try_clone().and_then(tokio::net::TcpListener::from_std) {
            Ok(listener) => listener,
            Err(error) => return node.enter(Phase::Failed(format!("cannot listen: {error}"))),
        };
        let (http, mut seats) = (Arc::new(self), VecDeque::<JoinHandle<_>>::new());
        loop {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(crate::clock::TICK).await;
                continue;
            };
            let (http, node) = (http.clone(), node.clone());
            // Were a new one to wait, silent connections could keep a liveness probe out.
            seats.retain(|it| !it.is_finished());
            if seats.len() == MAX_HTTP_CONNECTIONS {
                seats.pop_front().inspect(|oldest| oldest.abort());
            }
            seats.push_back(tokio::spawn(tokio::time::timeout(HANDSHAKE_TIMEOUT, async move {
                match &node.tls {
                    Some(tls) => http.attend(tls.http.accept(socket).await.ok()?, &node).await,
                    None => http.attend(socket, &node).await,
                }
            })));
        }
    }

    /// One request to a connection, so that none keeps its seat.
    async fn attend(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        node: &Arc<Node>,
    ) -> Option<()> {
        let service = hyper::service::service_fn(async |request| {
            let (status, kind, body) = self.answer(&request, node).await;
            let mut response = Response::builder()
                .status(status)
                .header(CONTENT_TYPE, kind)
                .header(CACHE_CONTROL, "no-store")
                .header(X_CONTENT_TYPE_OPTIONS, "nosniff")
                .header(
                    CONTENT_SECURITY_POLICY,
                    "default-src 'self'; img-src data:; frame-ancestors 'none'",
                );
            if status == StatusCode::UNAUTHORIZED {
                response = response.header(WWW_AUTHENTICATE, "Basic realm=\"Shardwell\"");
            }
            Ok::<_, Infallible>(response.body(Full::new(body)).expect("the headers are fixed"))
        });
        let mut builder = hyper::server::conn::http1::Builder::new();
        builder
            .keep_alive(false)
            .max_buf_size(32 << 10)
            .serve_connection(TokioIo::new(stream), service)
            .await
            .ok()
    }

    async fn answer(
        &self,
        request: &Request<Incoming>,
        node: &Arc<Node>,
    ) -> (StatusCode, &'static str, Bytes) {
        let refuse = |status, why: &'static str| (status, TEXT, why.into());
        let (kind, body) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                return refuse(StatusCode::METHOD_NOT_ALLOWED, "this port only shows\n");
            }
            "/healthz" => (TEXT, "alive\n".into()),
            "/readyz" => match why_not_ready(node) {
                Some(why) => return refuse(StatusCode::SERVICE_UNAVAILABLE, why),
                None => (TEXT, "ready\n".into()),
            },
            _ if !self.admits(request) => {
                return refuse(
                    StatusCode::UNAUTHORIZED,
                    "give the token, as a bearer token or as any user's password\n",
                );
            }
            "/" => ("text/html; charset=utf-8", include_str!("page.html").into()),
            "/page.css" => ("text/css", include_str!("page.css").into()),
            "/page.js" => ("text/javascript", include_str!("page.js").into()),
            "/page.json" => ("application/json", Survey::take(node, true).await.for_page().into()),
            "/metrics" => (
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(&Survey::take(node, false).await).into(),
            ),
            _ => {
                return refuse(
                    StatusCode::NOT_FOUND,
                    "there are /, /metrics, /healthz and /readyz\n",
                );
            }
        };
        (StatusCode::OK, kind, body)
    }

    fn admits(&self, request: &Request<Incoming>) -> bool {
        let header = |name| request.headers().get(name).and_then(|value| value.to_str().ok());
        // Another site's page can reach loopback too, but only under that site's name.
        let is_local = |host: Authority| {
            let ip = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
            host.host() == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
        };
        if self.address.ip().is_loopback()
            && header(HOST).and_then(|it| it.parse().ok()).is_some_and(is_local)
        {
            return true;
        }
        let given = header(AUTHORIZATION).and_then(|value| match value.split_once(' ')? {
            (scheme, token) if scheme.eq_ignore_ascii_case("bearer") => Some(token.to_owned()),
            (_, login) => Some(
                String::from_utf8(BASE64_STANDARD.decode(login).ok()?)
                    .ok()?
                    .split_once(':')?
                    .1
                    .into(),
            ),
        });
        given.zip(self.token.as_ref()).is_some_and(|(given, token)| is_token(&given, token))
    }
}

fn why_not_ready(node: &Node) -> Option<&'static str> {
    let state = node.state();
    Some(if *node.leaving.borrow() || *node.phase.borrow() == Phase::Stopped {
        "it is leaving\n"
    } else if state.map.is_none() {
        "the cluster waits for its servers\n"
    } else if node.shard().is_ok() && state.member(node.member.node_id).is_none() {
        "it is not in the cluster\n"
    } else {
        return None;
    })
}
