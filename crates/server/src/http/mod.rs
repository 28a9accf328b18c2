//! A node's HTTP port: probes, metrics, and the status page. Nothing here changes the cluster.

mod metrics;
pub(crate) mod survey;
mod visitor;

use std::collections::VecDeque;
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use http_body_util::Full;
use hyper::body::{Bytes, Incoming};
use hyper::header::{
    AUTHORIZATION, CACHE_CONTROL, CONTENT_SECURITY_POLICY, CONTENT_TYPE, HOST, HeaderName,
    WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS,
};
use hyper::http::uri::Authority;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use shardwell_model::limits::{HANDSHAKE_TIMEOUT, MAX_HTTP_CONNECTIONS};
use shardwell_wire::messages::Member;
use shardwell_wire::transport::handshake::is_token;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::task::JoinHandle;

use self::survey::Surveyor;
use crate::lifecycle::{Lifecycle, Phase};

const TEXT: &str = "text/plain; charset=utf-8";

pub(crate) struct Http {
    pub(crate) address: SocketAddr,
    pub(crate) token: Option<String>,
    pub(crate) tls: Option<tokio_rustls::TlsAcceptor>,
    pub(crate) lifecycle: Arc<Lifecycle>,
    pub(crate) surveyor: Surveyor,
}

impl Http {
    pub(crate) async fn run(self, listener: std::net::TcpListener) {
        let listener = match tokio::net::TcpListener::from_std(listener) {
            Ok(listener) => listener,
            Err(error) => return self.lifecycle.fail(format!("cannot listen: {error}")),
        };
        let http = Arc::new(self);
        let mut connections = VecDeque::<JoinHandle<_>>::new();
        loop {
            let Ok((socket, visitor)) = listener.accept().await else {
                tokio::time::sleep(crate::clock::TICK).await;
                continue;
            };
            let http = http.clone();
            // Were a new one to wait, silent connections could keep a liveness probe out.
            connections.retain(|it| !it.is_finished());
            if connections.len() == MAX_HTTP_CONNECTIONS {
                connections.pop_front().inspect(|oldest| oldest.abort());
            }
            connections.push_back(tokio::spawn(tokio::time::timeout(
                HANDSHAKE_TIMEOUT,
                async move {
                    match &http.tls {
                        Some(tls) => http.attend(tls.accept(socket).await.ok()?, visitor).await,
                        None => http.attend(socket, visitor).await,
                    }
                },
            )));
        }
    }

    /// One request to a connection, so that none stays open.
    async fn attend(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        visitor: SocketAddr,
    ) -> Option<()> {
        let service = hyper::service::service_fn(async |request| {
            let (status, kind, body) = self.answer(&request, visitor).await;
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
        visitor: SocketAddr,
    ) -> (StatusCode, &'static str, Bytes) {
        let refuse = |status, why: &'static str| (status, TEXT, why.into());
        let (kind, body) = match request.uri().path() {
            _ if !matches!(*request.method(), Method::GET | Method::HEAD) => {
                return refuse(StatusCode::METHOD_NOT_ALLOWED, "this port only shows\n");
            }
            "/healthz" => (TEXT, "alive\n".into()),
            "/readyz" => match self.why_not_ready() {
                Some(why) => return refuse(StatusCode::SERVICE_UNAVAILABLE, why),
                None => (TEXT, "ready\n".into()),
            },
            _ if !self.has_token(request) && !self.is_from_owner(request, visitor).await => {
                return refuse(
                    StatusCode::UNAUTHORIZED,
                    "give the token, as a bearer token or as any user's password\n",
                );
            }
            "/" => ("text/html; charset=utf-8", include_str!("page.html").into()),
            "/page.css" => ("text/css", include_str!("page.css").into()),
            "/page.js" => ("text/javascript", include_str!("page.js").into()),
            "/page.json" => ("application/json", self.surveyor.take(true).await.for_page().into()),
            "/metrics" => (
                "text/plain; version=0.0.4; charset=utf-8",
                metrics::render(&self.surveyor.take(false).await).into(),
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

    async fn is_from_owner(&self, request: &Request<Incoming>, visitor: SocketAddr) -> bool {
        // Another site's page can reach loopback too, but only under that site's name.
        let is_local = |host: Authority| {
            let ip = host.host().trim_matches(['[', ']']).parse::<IpAddr>();
            host.host() == "localhost" || ip.is_ok_and(|ip| ip.is_loopback())
        };
        let page = self.address;
        let host = header(request, HOST).and_then(|host| host.parse().ok());
        if !page.ip().is_loopback() || !host.is_some_and(is_local) {
            return false;
        }
        tokio::task::spawn_blocking(move || visitor::is_owner(visitor, page)).await.unwrap_or(false)
    }

    fn has_token(&self, request: &Request<Incoming>) -> bool {
        let given =
            header(request, AUTHORIZATION).and_then(|value| match value.split_once(' ')? {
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

    fn why_not_ready(&self) -> Option<&'static str> {
        let Surveyor { leadership, member, holds_rows, .. } = &self.surveyor;
        let state = leadership.state();
        let is_elected = leadership.store.is_shared();
        let is_missed =
            |server: &Member| !server.is_up() && !state.only_on(server.node_id).is_empty();
        Some(
            if *self.lifecycle.leaving.borrow() || *self.lifecycle.phase.borrow() == Phase::Stopped
            {
                "it is leaving\n"
            } else if state.is_of_follower() {
                // While its source is down, it is ready with what it has.
                state.map.is_none().then_some("it does not have all its tables yet\n")?
            } else if state.map.is_none() {
                "the cluster waits for its servers\n"
            } else if state.is_in_doubt() {
                "the coordinator waits for its servers\n"
            } else if *holds_rows && state.member(member.node_id).is_none() {
                "it is not in the cluster\n"
            } else if *holds_rows && self.lifecycle.is_joining() {
                "it is not in the cluster again yet\n"
            } else if *holds_rows && !*self.lifecycle.in_touch.borrow() && !is_elected {
                "its coordinator does not answer\n"
            } else if state.servers.iter().any(is_missed) {
                "a server with the only copy of some slots is down\n"
            } else {
                return None;
            },
        )
    }
}

fn header(request: &Request<Incoming>, name: HeaderName) -> Option<&str> {
    request.headers().get(name)?.to_str().ok()
}
