//! Sends an object store's requests, tries them again, and times them out only when nothing moves.
//!
//! `object_store`'s own client limits a request's whole time, which a slow link exceeds, and does
//! not repeat a `POST`, a conditional `PUT` or a 400. Ours may all be repeated, since a data file's
//! name is random and a manifest is read back.

use std::convert::Infallible;
use std::error::Error;
use std::sync::Arc;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::header::{CONTENT_LENGTH, IF_NONE_MATCH};
use http::{Response, StatusCode};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey as Setting, ClientOptions};
use shardwell_model::limits::STORAGE_RETRY_TIMEOUT;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::identity;
use crate::Meter;

/// Each piece of this size that moves is a sign of life.
const PIECE_BYTES: usize = 64 << 10;
/// The kernel takes up to this much of a body before it has sent any, and sends it unseen.
const SOCKET_BUFFER_BYTES: usize = 4 << 20;
/// On a slow link, a single try can outlast the time for retries.
const LEAST_TRIES: u32 = 3;
const FIRST_BACKOFF: Duration = Duration::from_millis(100);
pub(super) const MOST_BACKOFF: Duration = Duration::from_secs(2);

type Failure = Box<dyn Error + Send + Sync>;

#[derive(Debug)]
pub(super) struct Connector(pub(super) Arc<Meter>);

impl HttpConnector for Connector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        let sender = Sender::new(options, self.0.clone());
        let invalid = |source| object_store::Error::Generic { store: "HTTP client", source };
        sender.map(HttpClient::new).map_err(invalid)
    }
}

#[derive(Debug)]
struct Sender {
    client: reqwest::Client,
    /// How long a request may go without progress.
    stall_timeout: Duration,
    meter: Arc<Meter>,
}

impl Sender {
    fn new(options: &ClientOptions, meter: Arc<Meter>) -> Result<Self, Failure> {
        let get = |setting| options.get_config_value(&setting);
        let is_on = |setting| {
            let value = get(setting).unwrap_or_default().to_ascii_lowercase();
            ["1", "true", "on", "yes", "y"].contains(&value.as_str())
        };
        let duration = |setting| humantime::parse_duration(&get(setting).unwrap_or_default());
        let mut builder = reqwest::Client::builder()
            .user_agent(get(Setting::UserAgent).unwrap_or("shardwell".into()))
            .connect_timeout(duration(Setting::ConnectTimeout)?)
            .https_only(!is_on(Setting::AllowHttp))
            .danger_accept_invalid_certs(is_on(Setting::AllowInvalidCertificates))
            .http1_only();
        if let Some(url) = get(Setting::ProxyUrl) {
            let excluded = get(Setting::ProxyExcludes).unwrap_or_default();
            let excluded = reqwest::NoProxy::from_string(&excluded);
            builder = builder.proxy(reqwest::Proxy::all(url)?.no_proxy(excluded));
        }
        if let Some(pem) = get(Setting::ProxyCaCertificate) {
            builder = builder.tls_certs_merge([reqwest::Certificate::from_pem(pem.as_bytes())?]);
        }
        Ok(Self { client: builder.build()?, stall_timeout: duration(Setting::Timeout)?, meter })
    }

    /// One try, up to the last byte of the reply.
    async fn send(&self, request: HttpRequest) -> Result<Response<Vec<Bytes>>, Failure> {
        let (mut head, body) = request.into_parts();
        let length = body.content_length();
        let chunks: Vec<_> = body.into_data_stream().collect().await;
        let mut pieces = Vec::new();
        for chunk in chunks {
            let mut chunk = chunk?;
            while !chunk.is_empty() {
                pieces.push(chunk.split_to(chunk.len().min(PIECE_BYTES)));
            }
        }
        let moved = Arc::new(Notify::new());
        let body = if length == 0 {
            reqwest::Body::from(Bytes::new())
        } else {
            head.headers.insert(CONTENT_LENGTH, length.into());
            let moved = moved.clone();
            let mut pulse = Pulse::new(&self.meter);
            // The connection takes a piece only when it has room for one.
            reqwest::Body::wrap(StreamBody::new(stream::iter(pieces).map(move |piece| {
                moved.notify_one();
                pulse.count(piece.len());
                Ok::<_, Infallible>(Frame::data(piece))
            })))
        };
        let request = reqwest::Request::try_from(http::Request::from_parts(head, body))?;

        // A piece a second is slow enough. The kernel itself ends a connection that sends nothing.
        let draining = Duration::from_secs((length.min(SOCKET_BUFFER_BYTES) / PIECE_BYTES) as u64);
        let stalled = |_| format!("nothing moved for {:?}", self.stall_timeout);
        let mut sending = std::pin::pin!(self.client.execute(request));
        let reply = loop {
            tokio::select! {
                reply = &mut sending => break reply.map_err(reqwest::Error::without_url)?,
                moved = timeout(self.stall_timeout + draining, moved.notified()) => {
                    moved.map_err(stalled)?;
                }
            }
        };
        let (head, mut body) = Response::<reqwest::Body>::from(reply).into_parts();
        let mut pulse = Pulse::new(&self.meter);
        let mut chunks = Vec::new();
        while let Some(frame) = timeout(self.stall_timeout, body.frame()).await.map_err(stalled)? {
            if let Ok(chunk) = frame?.into_data() {
                pulse.count(chunk.len());
                chunks.push(chunk);
            }
        }
        Ok(Response::from_parts(head, chunks))
    }
}

#[async_trait]
impl HttpService for Sender {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        // `object_store` does not try again after an error of this kind.
        let last = |error| HttpError::new_boxed(HttpErrorKind::Unknown, error);
        identity::check_allowed(request.headers()).map_err(|refusal| last(refusal.into()))?;
        let mut retries = Retries::default();
        let outcome = loop {
            let outcome = self.send(request.clone()).await;
            let may_pass = match &outcome {
                Ok(reply) => is_transient(&request, reply),
                Err(error) => !error.downcast_ref().is_some_and(reqwest::Error::is_builder),
            };
            if !may_pass || self.meter.is_cancelled() || !retries.wait().await {
                break outcome;
            }
        };
        let reply = outcome.map_err(|error| last(with_causes(&*error).into()))?;
        Ok(reply.map(|chunks| {
            let frames = chunks.into_iter().map(|chunk| Ok(Frame::data(chunk)));
            HttpResponseBody::new(StreamBody::new(stream::iter(frames)))
        }))
    }
}

fn is_transient(request: &HttpRequest, reply: &Response<Vec<Bytes>>) -> bool {
    match reply.status() {
        StatusCode::BAD_REQUEST => {
            let body = reply.body().concat();
            String::from_utf8_lossy(&body).contains("<Code>RequestTimeout</Code>")
        }
        // To a conditional write it may mean that the name is taken, which only reading back tells.
        StatusCode::CONFLICT => !request.headers().contains_key(IF_NONE_MATCH),
        StatusCode::REQUEST_TIMEOUT | StatusCode::TOO_MANY_REQUESTS => true,
        status => status.is_server_error(),
    }
}

fn with_causes(error: &(dyn Error + 'static)) -> String {
    let causes = std::iter::successors(Some(error), |&error| error.source());
    causes.map(ToString::to_string).collect::<Vec<_>>().join(": ")
}

/// Exponential backoff with jitter. Its time counts from the first failure.
#[derive(Default)]
pub(super) struct Retries {
    first_failure: Option<Instant>,
    failures: u32,
}

impl Retries {
    /// Waits until the next try is due. Returns `false` if there is to be none.
    pub(super) async fn wait(&mut self) -> bool {
        let failing = self.first_failure.get_or_insert_with(Instant::now).elapsed();
        self.failures += 1;
        if failing > STORAGE_RETRY_TIMEOUT && self.failures >= LEAST_TRIES {
            return false;
        }
        let longest = (FIRST_BACKOFF * (1 << self.failures.min(8))).min(MOST_BACKOFF);
        sleep(longest.mul_f64(shardwell_model::random_u64() as f64 / u64::MAX as f64)).await;
        true
    }
}

/// Tells the meter of a long transfer's progress, so that the save is not taken for stuck.
struct Pulse {
    meter: Arc<Meter>,
    unreported: usize,
}

impl Pulse {
    fn new(meter: &Arc<Meter>) -> Self {
        Self { meter: meter.clone(), unreported: 0 }
    }

    fn count(&mut self, bytes: usize) {
        self.unreported += bytes;
        if self.unreported >= PIECE_BYTES {
            self.unreported = 0;
            self.meter.beat();
        }
    }
}
