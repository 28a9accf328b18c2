//! A federation's checkpoints. Rounds, enrolments, settings and fixed tensors each have a series, so
//! that a revocation is saved without the model, and a round without what never changes. Every
//! call blocks.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use shardwell_checkpoint::{Access, Draft, Storage};
use shardwell_federated::{check_model, saved};
use shardwell_memory::{Buffer, Charge};
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::{Enrolments, Fixed, Ledger, Open, Saved, Settings};

use super::arrays::Blob;
use super::federation::Contents;
use crate::coordinator::files::Files;
use crate::memory::no_buffer;

pub(super) struct FederationStore {
    rounds: Series,
    clients: Series,
    fixed: Series,
    /// Only a checkpoint that the user has named has these. Otherwise the register keeps them, and
    /// nobody could use earlier rounds.
    settings: Option<Series>,
}

enum Series {
    Checkpoints(Storage),
    /// Only the last is kept, under this name.
    Replicated(Arc<Files>, String),
}

impl Series {
    fn corrupt(&self, why: impl Display) -> Error {
        match self {
            Self::Checkpoints(storage) => Error::corrupt(storage.location(), why),
            Self::Replicated(_, name) => Error::corrupt(name, why),
        }
    }
}

impl FederationStore {
    pub(super) fn replicated(files: &Arc<Files>, prefix: &str) -> Self {
        let series = |part| Series::Replicated(files.clone(), format!("{prefix}{part}"));
        Self {
            rounds: series("round"),
            clients: series("clients"),
            fixed: series("fixed"),
            settings: None,
        }
    }

    pub(super) fn open(url: &str, access: &Access) -> Result<Self, Error> {
        let open = |part| {
            Storage::open(&format!("{}/{part}", url.trim_end_matches('/')), access, Arc::default())
                .map(Series::Checkpoints)
        };
        Ok(Self {
            rounds: open("rounds")?,
            clients: open("clients")?,
            fixed: open("fixed")?,
            settings: Some(open("settings")?),
        })
    }

    pub(super) fn in_data_folder(folder: &Path) -> Result<Self, Error> {
        let not_text = || Error::invalid(format!("{folder:?} is not a name in UTF-8"));
        let store = Self::open(folder.to_str().ok_or_else(not_text)?, &Access::Anywhere)?;
        Ok(Self { settings: None, ..store })
    }

    pub(super) fn save_first(&self, contents: &Contents) -> Result<(), Error> {
        let Contents { settings, ledger, state, fixed, .. } = contents;
        if !fixed.is_empty() {
            save(&self.fixed, &Fixed { id: ledger.fixed }, &[fixed], Some(1))?;
        }
        self.save_settings(settings)?;
        self.save_round(settings, ledger, &[bytemuck::cast_slice(state)])
    }

    pub(super) fn save_round(
        &self,
        settings: &Settings,
        ledger: &Ledger,
        arrays: &[&[u8]],
    ) -> Result<(), Error> {
        let stored = Settings { checkpoint: None, ..settings.clone() };
        let saved = Saved { settings: Some(stored), ledger: Some(ledger.clone()) };
        save(
            &self.rounds,
            &saved,
            arrays,
            self.settings.as_ref().map_or(Some(1), |_| settings.keep),
        )
    }

    pub(super) fn save_settings(&self, settings: &Settings) -> Result<(), Error> {
        let stored = Settings { checkpoint: None, ..settings.clone() };
        self.settings.iter().try_for_each(|series| save(series, &stored, &[], Some(1)))
    }

    pub(super) fn save_clients(&self, enrolments: &Enrolments) -> Result<(), Error> {
        save(&self.clients, enrolments, &[], Some(1))
    }

    pub(super) fn load_clients(&self) -> Result<Enrolments, Error> {
        Ok(load(&self.clients, |enrolments, _| Ok(enrolments))?.unwrap_or_default())
    }

    /// The latest round, under the settings that are asked for and the saved ones that those leave
    /// unnamed. One who only resumes may know older settings than a checkpoint does.
    pub(super) fn load(
        &self,
        asked: &Settings,
        open: &Open,
        reserve: impl FnOnce(&Settings) -> Result<Charge, Error>,
    ) -> Result<Option<Contents>, Error> {
        load(&self.rounds, |saved: Saved, bytes| {
            let corrupt = |why: String| self.rounds.corrupt(why);
            let ledger = saved.ledger.unwrap_or_default();
            let latest = self.settings.as_ref().map(|it| load(it, |it, _| Ok(it))).transpose()?;
            let old = (latest.flatten())
                .unwrap_or_else(|| without_proximal_mu(saved.settings.unwrap_or_default()));
            let old = Settings { checkpoint: asked.checkpoint.clone(), ..old };
            let mut asked = asked.clone();
            if open.only_resumes && self.settings.is_some() {
                asked = Settings { name: asked.name, tensors: asked.tensors, ..old.clone() };
            }
            let settings =
                asked.merged(&open.unnamed, &old, ledger.completed()).map_err(Error::invalid)?;
            let charge = reserve(&settings)?;
            let parts = bytes.split_at_checked(4 * settings.state_words());
            let parts = parts.filter(|(_, rest)| rest.is_empty() || settings.is_custom());
            let (words, rest) =
                parts.ok_or_else(|| corrupt("its model is of the wrong size".into()))?;
            let mut state = Buffer::dirty(settings.state_words()).map_err(no_buffer)?;
            bytemuck::cast_slice_mut(&mut state).copy_from_slice(words);
            check_model(&settings, &state).map_err(corrupt)?;
            let strategy_state = Blob::copy_of(rest, charge.budget())?;
            let fixed = self.load_fixed(ledger.fixed, settings.fixed_bytes())?;
            if settings != old {
                self.save_settings(&settings)?;
            }
            Ok(Contents { settings, ledger, state, strategy_state, fixed, charge })
        })
    }

    fn load_fixed(&self, id: u64, size: usize) -> Result<Buffer<u8>, Error> {
        if size == 0 {
            return Ok(Buffer::default());
        }
        let found = load(&self.fixed, |header: Fixed, bytes| {
            ((header.id, bytes.len()) == (id, size))
                .then(|| Buffer::concat(&[bytes]).map_err(no_buffer))
                .transpose()
        });
        found?
            .flatten()
            .ok_or_else(|| self.fixed.corrupt("the frozen tensors are missing, or another model's"))
    }
}

/// Format 1 has FedProx's `mu` in the config too, where it would overrule a new one.
fn without_proximal_mu(mut settings: Settings) -> Settings {
    if let Ok(mut config) = serde_json::from_str::<serde_json::Map<_, _>>(&settings.config)
        && settings.rule().kind() == shardwell_wire::federated::strategy::Kind::FedProx
        && config.remove("proximal_mu").is_some_and(|mu| mu == settings.rule().mu)
    {
        settings.config = serde_json::Value::from(config).to_string();
    }
    settings
}

fn save(
    series: &Series,
    header: &impl Message,
    arrays: &[&[u8]],
    keep: Option<u64>,
) -> Result<(), Error> {
    let head = saved::head(header);
    let extra = Buffer::concat(&[&[&head[..]], arrays].concat()).map_err(no_buffer)?;
    let storage = match series {
        Series::Checkpoints(storage) => storage,
        Series::Replicated(files, name) => return files.write(name, &extra),
    };
    let draft = Draft::begin(storage, |_| false)?;
    let saved = draft.complete(Vec::new(), &extra, true).and_then(|it| draft.commit(&it));
    match &saved {
        Ok(()) => {
            _ = shardwell_checkpoint::prune(storage, draft.stamp, keep)
                .inspect_err(|error| tracing::warn!("old checkpoints were not deleted: {error}"))
        }
        Err(error) => draft.abandon(error),
    }
    saved
}

/// From the latest checkpoint, if there is one.
fn load<M: Message + Default, T>(
    series: &Series,
    take: impl FnOnce(M, &[u8]) -> Result<T, Error>,
) -> Result<Option<T>, Error> {
    match series {
        Series::Checkpoints(storage) => {
            let manifest = match shardwell_checkpoint::find(storage, None) {
                Err(error) if error.kind == ErrorKind::NotFound => return Ok(None),
                found => found?,
            };
            let number = manifest.stamp.number;
            let corrupt = |why: &str| series.corrupt(format_args!("checkpoint {number} {why}"));
            decode(&manifest.read_extra(storage)?, corrupt, take).map(Some)
        }
        Series::Replicated(files, name) => {
            let corrupt = |why: &str| series.corrupt(format_args!("it {why}"));
            files.read(name)?.map(|bytes| decode(&bytes, corrupt, take)).transpose()
        }
    }
}

fn decode<M: Message + Default, T>(
    extra: &[u8],
    corrupt: impl Fn(&str) -> Error,
    take: impl FnOnce(M, &[u8]) -> Result<T, Error>,
) -> Result<T, Error> {
    let (header, arrays) = saved::decode(extra).map_err(corrupt)?;
    take(header, arrays)
}
