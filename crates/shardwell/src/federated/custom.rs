//! What a strategy that runs on the driver takes and gives.

use shardwell_federated::{Format, Rules};
use shardwell_memory::Buffer;
use shardwell_wire::federated::command::Action;
use shardwell_wire::federated::fetch::Part;
use shardwell_wire::federated::{self as messages, Contribution, Fetch, Terms, put};

use super::download::Download;
use super::driver::command;
use super::model::arrange;
use super::{Federation, Model, Score, Tensor};
use crate::{Error, ErrorKind, Result};

/// One client's update.
#[non_exhaustive]
pub struct Update {
    /// Whose it is.
    pub client: String,
    /// Its change is within `max_norm`.
    pub model: Model,
    /// Its examples are within `max_examples`.
    pub score: Score,
    /// What the client has sent beside the model.
    pub extra: Vec<u8>,
}

/// A round's updates, which wait on the coordinator in the order of their clients' names.
pub struct Updates {
    /// From 1.
    pub round: u64,
    federation: Federation,
    serial: u64,
    clients: Vec<(String, Contribution)>,
    base: Model,
}

impl Updates {
    pub(super) fn new(federation: &Federation, updates: messages::Updates) -> Result<Self> {
        let messages::Updates { serial, round, clients } = updates;
        let base = federation.shared_model()?;
        Ok(Self {
            round,
            federation: federation.clone(),
            serial,
            clients: clients.into_iter().collect(),
            base,
        })
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.clients.len()
    }

    /// A copy of the model that the clients began from.
    pub fn model(&self) -> Result<Model> {
        Ok(Model {
            settings: self.base.settings.clone(),
            words: Buffer::concat(&[&self.base.words])?,
            fixed: None,
        })
    }

    /// Fetches one. Nothing means that the round has been begun anew, so that the next step is due.
    ///
    /// # Panics
    /// If there are not so many.
    pub fn get(&self, position: usize) -> Result<Option<Update>> {
        let (client, Contribution { examples, metrics, extra_bytes, .. }) =
            self.clients[position].clone();
        let rules = Rules::new(self.base.settings.clone(), Terms::default());
        let own = Format::of(&rules).bytes();
        let call = &|fetch| {
            command(
                self.federation.name(),
                Action::Fetch(Fetch { client: client.clone(), ..fetch }),
            )
        };
        let mut download = Download::<u8>::default();
        let len = own.saturating_add(extra_bytes as usize);
        match self
            .federation
            .retry(|attempt| download.go_on(attempt, Part::Update, [0, self.serial], len, call))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            fetched => fetched?,
        }
        let bytes = download.take();
        let mut model = self.model()?;
        rules.apply(&self.base.words, &bytes[..own], &mut model.words).map_err(Error::invalid)?;
        let extra = crate::memory::copied(&bytes[own..])?;
        Ok(Some(Update { client, model, score: Score { examples, metrics }, extra }))
    }

    /// Sends the next model, and the strategy's `state`, which is saved with it.
    pub fn conclude(&self, model: &[Tensor<'_>], state: &[u8]) -> Result<()> {
        let parts = arrange(&self.base.settings, model, false);
        let parts = parts.map_err(|why| Error::invalid(format!("the strategy's model: {why}")))?;
        self.federation.put(put::Kind::Conclusion, self.serial, &parts.and(state)).map(drop)
    }
}

impl Federation {
    /// What a custom strategy gave with the latest round's model.
    pub fn strategy_state(&self) -> Result<Vec<u8>> {
        let mut download = Download::default();
        let call = &|fetch| command(self.name(), Action::Fetch(fetch));
        self.retry(|attempt| {
            let versions = self.describe(attempt)?.versions;
            download.go_on(
                attempt,
                Part::State,
                [0, versions.model],
                versions.state_bytes as usize,
                call,
            )
        })?;
        crate::memory::copied(&download.take())
    }
}
