//! The handle with which the holder of the cluster's token runs a federation.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prost::Message;
use serde::Serialize;
use shardwell_model::limits::{BLOCK_BYTES, MAX_PAYLOAD_BYTES};
use shardwell_model::{Error as Refusal, random_u64};
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::response::{Body, Opened};
use shardwell_wire::federated::{
    Command, Drive, Open, Outcome, Revoke, RoundEvent, Settings, round_event,
};
use shardwell_wire::messages::request;
use shardwell_wire::table::settings::check_name_of;

use super::channel::{Attempt, Channel};
use super::model::{Download, arrange, stretch};
use super::{FederationOptions, Model, Selector, Tensor, selector};
use crate::transport::Call;
use crate::{Cluster, Error, ErrorKind, Result};

/// A round that has ended. Names are in ascending order.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Round {
    /// From 1.
    pub number: u64,
    /// The clients that were told to join.
    pub joined: Vec<String>,
    /// Those whose updates went into the model.
    pub counted: Vec<String>,
    /// Those that were given up.
    pub dropped: Vec<String>,
    /// Why each of those was.
    pub reasons: BTreeMap<String, String>,
    /// Each one's mean over the updates that have it, weighted by examples.
    pub metrics: BTreeMap<String, f64>,
}

/// A model that clients train in rounds. With a checkpoint, the handle outlives its coordinator.
#[derive(Clone)]
pub struct Federation {
    channel: Channel,
    settings: Arc<Settings>,
    /// The last round that this handle has given.
    seen: Arc<AtomicU64>,
}

impl Cluster {
    /// Creates a federation, or opens it if it is open already or has a checkpoint. `initial` then
    /// only has to be of the same form.
    pub fn federation(
        &self,
        name: &str,
        initial: &[Tensor<'_>],
        options: &FederationOptions,
    ) -> Result<Federation> {
        let settings = options.to_wire(name, initial)?;
        let parts = settings.check().and_then(|()| arrange(&settings, initial));
        let parts = parts.map_err(|why| Error::invalid(format!("federation {name:?}: {why}")))?;
        let bytes = 4 * settings.layout().words();
        Federation::open(self, name, |attempt| match open(attempt, name, Some(&settings)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let id = random_u64().max(1);
                let calls = (0..bytes).step_by(BLOCK_BYTES).map(|offset| {
                    let open = Open {
                        settings: Some(settings.clone()),
                        id,
                        offset: offset as u64,
                        only_resumes: false,
                    };
                    call(name, Action::Open(open), stretch(&parts, offset..offset + BLOCK_BYTES))
                });
                opened(attempt.send(calls.collect())?.0)
            }
            found => found,
        })
    }

    /// Opens a federation that is open on the coordinator.
    pub fn open_federation(&self, name: &str) -> Result<Federation> {
        check_name_of("federation", name).map_err(Error::invalid)?;
        Federation::open(self, name, |attempt| open(attempt, name, None))
    }
}

fn command(name: &str, action: Action) -> request::Call {
    request::Call::Command(Command { name: name.into(), action: Some(action) })
}

fn call<'a>(name: &str, action: Action, payload: Vec<&'a [u8]>) -> Call<'a> {
    Call::new(command(name, action)).with_arrays(payload)
}

fn opened(body: Option<Body>) -> Result<(Settings, u64)> {
    match body {
        Some(Body::Opened(Opened { settings: Some(settings), completed })) => {
            Ok((settings, completed))
        }
        _ => Err(Error::unexpected("a federation")),
    }
}

fn open(
    attempt: &mut Attempt<'_>,
    name: &str,
    settings: Option<&Settings>,
) -> Result<(Settings, u64)> {
    let open = Open { settings: settings.cloned(), ..Open::default() };
    opened(attempt.send(vec![call(name, Action::Open(open), Vec::new())])?.0)
}

impl Federation {
    fn open(
        cluster: &Cluster,
        name: &str,
        open: impl FnMut(&mut Attempt<'_>) -> Result<(Settings, u64)>,
    ) -> Result<Self> {
        let channel = Channel::new(cluster.clone());
        let (settings, completed) =
            channel.retry(cluster.client().topology()?.has_succession(), open)?;
        if settings.name != name {
            return Err(Error::unexpected("that federation"));
        }
        Ok(Self { channel, settings: settings.into(), seen: Arc::new(completed.into()) })
    }

    /// Its name.
    pub fn name(&self) -> &str {
        &self.settings.name
    }

    /// Gives a client's token: the same one each time, until it is revoked.
    pub fn enroll(&self, client: &str) -> Result<String> {
        check_name_of("client", client).map_err(Error::invalid)?;
        self.retry(|attempt| match self.action(attempt, Action::Enroll(client.into()))? {
            Some(Body::Token(token)) => Ok(token),
            _ => Err(Error::unexpected("a token")),
        })
    }

    /// Ends a client's token and its connections. An update of its that has counted stays.
    pub fn revoke(&self, client: &str) -> Result<()> {
        check_name_of("client", client).map_err(Error::invalid)?;
        let revoke = Revoke { client: client.into(), id: random_u64() };
        self.retry(|attempt| self.action(attempt, Action::Revoke(revoke.clone()))).map(drop)
    }

    /// Runs a round, or gives `None` after the last. After an error it can be called again.
    pub fn next_round(&self, selector: &mut dyn Selector) -> Result<Option<Round>> {
        let round = self.seen.load(Relaxed) + 1;
        let id = random_u64();
        let mut plan = Vec::new();
        loop {
            let (_, event) = self.retry(|attempt| {
                let drive = Drive { round, id, wait_millis: attempt.wait_millis() };
                attempt.send(vec![call(self.name(), Action::Drive(drive), vec![&plan])])
            })?;
            plan = match RoundEvent::decode(&event[..])
                .map_err(|_| Error::unexpected("a round's event"))?
                .event
            {
                None => Vec::new(),
                Some(round_event::Event::Offer(offer)) => {
                    let given_up = || Error::new(ErrorKind::Interrupted, "the selector gave up");
                    selector::plan(offer, selector)?.ok_or_else(given_up)?.encode_to_vec()
                }
                Some(round_event::Event::Outcome(Outcome {
                    round: number,
                    joined,
                    counted,
                    dropped: reasons,
                    metrics,
                })) => {
                    self.seen.fetch_max(number, Relaxed);
                    let dropped = reasons.keys().cloned().collect();
                    return Ok(Some(Round { number, joined, counted, dropped, reasons, metrics }));
                }
                Some(round_event::Event::Failure(failure)) => {
                    return Err(Refusal::from(failure)
                        .within(format_args!("federation {:?}", self.name()))
                        .into());
                }
                Some(round_event::Event::Finished(_)) => return Ok(None),
            };
            if plan.len() > MAX_PAYLOAD_BYTES {
                return Err(Error::invalid(format!(
                    "the clients' configs are over {MAX_PAYLOAD_BYTES} bytes"
                )));
            }
        }
    }

    /// As the latest round has left it.
    pub fn model(&self) -> Result<Model> {
        let mut download = Download::default();
        self.retry(|attempt| {
            let (settings, completed) = open(attempt, self.name(), None)?;
            download.go_on(attempt, settings, [0, completed], |fetch| {
                command(self.name(), Action::Fetch(fetch))
            })
        })
    }

    /// Tells the clients to finish, and frees the coordinator's memory. A checkpoint stays.
    pub fn close(&self) -> Result<()> {
        let closed = self.channel.retry(false, |attempt| {
            let drive = Drive { wait_millis: attempt.wait_millis().min(100), ..Drive::default() };
            while self.action(attempt, Action::Close(drive))?.is_none() {}
            Ok(())
        });
        closed
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    fn action(&self, attempt: &mut Attempt<'_>, action: Action) -> Result<Option<Body>> {
        Ok(attempt.send(vec![call(self.name(), action, Vec::new())])?.0)
    }

    /// Has a coordinator that was started again resume from the checkpoint.
    fn retry<T>(&self, mut work: impl FnMut(&mut Attempt<'_>) -> Result<T>) -> Result<T> {
        let can_resume = self.settings.checkpoint.is_some();
        self.channel.retry(can_resume || self.channel.has_succession(), |attempt| {
            match work(attempt) {
                Err(error) if can_resume && error.kind() == ErrorKind::NotFound => {
                    let settings = Some((*self.settings).clone());
                    self.action(
                        attempt,
                        Action::Open(Open { settings, only_resumes: true, ..Open::default() }),
                    )?;
                    work(attempt)
                }
                result => result,
            }
        })
    }
}
