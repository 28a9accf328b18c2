//! The handle with which the holder of the cluster's token runs a federation.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;

use serde::Serialize;
use shardwell_federated::Parts;
use shardwell_model::limits::BLOCK_BYTES;
use shardwell_model::random_u64;
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::response::{self, Body};
use shardwell_wire::federated::{
    self as messages, Command, Drive, Open, Put, Revoke, Settings, Versions, put,
};
use shardwell_wire::messages::request;
use shardwell_wire::table::settings::check_name_of;

use super::channel::{Attempt, Channel};
use super::download::{Download, FixedCache};
use super::model::arrange;
use super::{FederationOptions, Model, Tensor};
use crate::transport::Call;
use crate::{Cluster, Error, ErrorKind, Result};

/// What a federation with privacy has released.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Spending {
    /// At the federation's delta.
    pub epsilon: f64,
    /// The norm that the next round's updates are scaled down to.
    pub max_norm: f64,
    /// The rounds and evaluations that it covers.
    pub releases: Vec<Release>,
}

/// Sums with Gaussian noise.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Release {
    /// The chance of each client to be in one, or 1 where no secret draw was made.
    pub sampling_rate: f64,
    /// The noise's deviation, over the most that one client can add.
    pub noise_multiplier: f64,
    /// How many there were.
    pub count: u64,
}

/// What the coordinator says of a federation.
pub(super) struct Opened {
    pub(super) settings: Arc<Settings>,
    completed: u64,
    pub(super) versions: Versions,
    spending: Option<messages::Spending>,
}

/// A model that clients train in rounds. With a checkpoint, the handle outlives its coordinator.
#[derive(Clone)]
pub struct Federation {
    pub(super) channel: Channel,
    pub(super) settings: Arc<Settings>,
    /// The last round that this handle has given.
    pub(super) seen: Arc<AtomicU64>,
    fixed: FixedCache,
}

impl Cluster {
    /// Creates a federation, or opens it if it is open already or has a checkpoint. `initial` then
    /// only has to be of the same form, and the settings that are not named stay as they are.
    pub fn federation(
        &self,
        name: &str,
        initial: &[Tensor<'_>],
        options: &FederationOptions,
    ) -> Result<Federation> {
        check_name_of("federation", name).map_err(Error::invalid)?;
        let settings = options.to_wire(name, initial)?;
        let asked = Open {
            unnamed: options.unnamed(&settings)?,
            settings: Some(settings.clone()),
            ..Open::default()
        };
        Federation::open(self, name, |attempt| match open(attempt, name, asked.clone()) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                let parts = settings.check().and_then(|()| arrange(&settings, initial, true));
                let parts =
                    parts.map_err(|why| Error::invalid(format!("federation {name:?}: {why}")))?;
                let id = random_u64().max(1);
                let header = |offset| Action::Open(Open { id, offset, ..asked.clone() });
                opened(send_blocks(attempt, name, &parts, header)?)
            }
            found => found,
        })
    }

    /// Opens a federation that is open on the coordinator.
    pub fn open_federation(&self, name: &str) -> Result<Federation> {
        check_name_of("federation", name).map_err(Error::invalid)?;
        Federation::open(self, name, |attempt| open(attempt, name, Open::default()))
    }
}

pub(super) fn command(name: &str, action: Action) -> request::Call {
    request::Call::Command(Command { name: name.into(), action: Some(action) })
}

pub(super) fn call<'a>(name: &str, action: Action, payload: Vec<&'a [u8]>) -> Call<'a> {
    Call::new(command(name, action)).with_arrays(payload)
}

/// `header` is given each block's offset.
fn send_blocks(
    attempt: &mut Attempt<'_>,
    name: &str,
    parts: &Parts<'_>,
    header: impl Fn(u64) -> Action,
) -> Result<Option<Body>> {
    let block = |offset: usize| {
        call(name, header(offset as u64), parts.stretch(offset..offset + BLOCK_BYTES))
    };
    Ok(attempt.send((0..parts.bytes()).step_by(BLOCK_BYTES).map(block).collect())?.0)
}

fn opened(body: Option<Body>) -> Result<Opened> {
    match body {
        Some(Body::Opened(response::Opened {
            settings: Some(settings),
            completed,
            versions,
            spending,
        })) if settings.check().is_ok() => Ok(Opened {
            settings: settings.into(),
            completed,
            versions: versions.unwrap_or_default(),
            spending,
        }),
        _ => Err(Error::unexpected("a federation")),
    }
}

fn open(attempt: &mut Attempt<'_>, name: &str, open: Open) -> Result<Opened> {
    opened(attempt.send(vec![call(name, Action::Open(open), Vec::new())])?.0)
}

impl Federation {
    fn open(
        cluster: &Cluster,
        name: &str,
        open: impl FnMut(&mut Attempt<'_>) -> Result<Opened>,
    ) -> Result<Self> {
        let channel = Channel::new(cluster.clone());
        let Opened { settings, completed, .. } =
            channel.retry(cluster.client().topology()?.has_succession(), open)?;
        if settings.name != name {
            return Err(Error::unexpected("that federation"));
        }
        Ok(Self {
            channel,
            settings,
            seen: Arc::new(completed.into()),
            fixed: FixedCache::default(),
        })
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

    /// As the latest round has left it.
    pub fn model(&self) -> Result<Model> {
        self.fetch_model(true)
    }

    /// The same, without the fixed tensors.
    pub fn shared_model(&self) -> Result<Model> {
        self.fetch_model(false)
    }

    fn fetch_model(&self, with_fixed: bool) -> Result<Model> {
        let (mut words, mut fixed) = (Download::default(), Download::default());
        let call = &|fetch| command(self.name(), Action::Fetch(fetch));
        self.retry(|attempt| {
            let Opened { settings, versions, .. } = self.describe(attempt)?;
            words.go_on(
                attempt,
                Part::Model,
                [0, versions.model],
                settings.layout().words(),
                call,
            )?;
            let fixed = with_fixed
                .then(|| self.fixed.get(&mut fixed, attempt, versions.fixed, &settings, call));
            Ok(Model { fixed: fixed.transpose()?, settings, words: words.take() })
        })
    }

    /// Replaces all but the fixed tensors, and saves them. A round that is under way begins anew.
    pub fn set_model(&self, model: &[Tensor<'_>]) -> Result<()> {
        let parts = arrange(&self.settings, model, false).map_err(Error::invalid)?;
        self.put(put::Kind::Model, 0, &parts).map(drop)
    }

    /// Nothing without privacy.
    pub fn spending(&self) -> Result<Option<Spending>> {
        let release = |messages::Release { sampling_rate, noise_multiplier, count }| Release {
            sampling_rate,
            noise_multiplier,
            count,
        };
        Ok(self.retry(|attempt| self.describe(attempt))?.spending.map(|it| Spending {
            epsilon: it.epsilon,
            max_norm: it.clip,
            releases: it.releases.into_iter().map(release).collect(),
        }))
    }

    pub(super) fn describe(&self, attempt: &mut Attempt<'_>) -> Result<Opened> {
        open(attempt, self.name(), Open::default())
    }

    /// Returns the id that it has given the bytes.
    pub(super) fn put(&self, kind: put::Kind, serial: u64, parts: &Parts<'_>) -> Result<u64> {
        let put = Put {
            kind: kind.into(),
            id: random_u64().max(1),
            offset: 0,
            total: parts.bytes() as u64,
            serial,
        };
        self.retry(|attempt| {
            send_blocks(attempt, self.name(), parts, |offset| Action::Put(Put { offset, ..put }))
        })?;
        Ok(put.id)
    }

    /// Tells the clients to finish, and frees the coordinator's memory. A checkpoint stays.
    pub fn close(&self) -> Result<()> {
        let closed = self.channel.retry(false, |attempt| {
            let drive = Drive { wait_millis: attempt.wait_millis().min(100), ..Drive::default() };
            while self.action(attempt, Action::Close(drive.clone()))?.is_none() {}
            Ok(())
        });
        closed
            .or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(()) } else { Err(error) })
    }

    fn action(&self, attempt: &mut Attempt<'_>, action: Action) -> Result<Option<Body>> {
        Ok(attempt.send(vec![call(self.name(), action, Vec::new())])?.0)
    }

    /// Has a coordinator that was started again resume from the checkpoint.
    pub(super) fn retry<T>(
        &self,
        mut work: impl FnMut(&mut Attempt<'_>) -> Result<T>,
    ) -> Result<T> {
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
