//! A federation's checkpoints. Rounds and enrolments each have a series, so that a revocation is
//! saved at once without the model. Every call blocks.

use std::fmt::Display;
use std::path::Path;
use std::sync::Arc;

use prost::Message;
use shardwell_checkpoint::{Access, Draft, Storage};
use shardwell_federated::check_model;
use shardwell_memory::Buffer;
use shardwell_model::{Error, ErrorKind};
use shardwell_wire::federated::{Enrolments, Ledger, Saved, Settings};

use crate::coordinator::files::Files;
use crate::memory::no_buffer;

const MAGIC: &[u8; 8] = b"SHWLFEDS";
const FORMAT: u32 = 1;

pub(super) struct FederationStore {
    rounds: Series,
    clients: Series,
    /// It is in a data folder, where nobody could use earlier rounds.
    is_own: bool,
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
        Self { rounds: series("round"), clients: series("clients"), is_own: true }
    }

    pub(super) fn open(url: &str, access: &Access) -> Result<Self, Error> {
        let open = |part| {
            Storage::open(&format!("{}/{part}", url.trim_end_matches('/')), access, Arc::default())
                .map(Series::Checkpoints)
        };
        Ok(Self { rounds: open("rounds")?, clients: open("clients")?, is_own: false })
    }

    pub(super) fn in_data_folder(folder: &Path) -> Result<Self, Error> {
        let not_text = || Error::invalid(format!("{folder:?} is not a name in UTF-8"));
        let store = Self::open(folder.to_str().ok_or_else(not_text)?, &Access::Anywhere)?;
        Ok(Self { is_own: true, ..store })
    }

    pub(super) fn save_round(
        &self,
        settings: &Settings,
        ledger: &Ledger,
        state: &[f32],
    ) -> Result<(), Error> {
        let stored = Settings { checkpoint: None, ..settings.clone() };
        let saved = Saved { settings: Some(stored), ledger: Some(ledger.clone()) };
        save(
            &self.rounds,
            &saved,
            bytemuck::cast_slice(state),
            if self.is_own { Some(1) } else { settings.keep },
        )
    }

    pub(super) fn save_clients(&self, enrolments: &Enrolments) -> Result<(), Error> {
        save(&self.clients, enrolments, &[], Some(1))
    }

    pub(super) fn load_clients(&self) -> Result<Enrolments, Error> {
        Ok(load(&self.clients, |enrolments, _| Ok(enrolments))?.unwrap_or_default())
    }

    pub(super) fn load_round(
        &self,
        settings: &Settings,
    ) -> Result<Option<(Ledger, Buffer<f32>)>, Error> {
        load(&self.rounds, |saved: Saved, bytes| {
            let corrupt = |why: String| self.rounds.corrupt(why);
            settings.check_change(&saved.settings.unwrap_or_default()).map_err(Error::invalid)?;
            if bytes.len() != 4 * settings.state_words() {
                return Err(corrupt("its model is of the wrong size".into()));
            }
            let mut state = Buffer::dirty(settings.state_words()).map_err(no_buffer)?;
            bytemuck::cast_slice_mut(&mut state).copy_from_slice(bytes);
            check_model(settings, &state).map_err(corrupt)?;
            Ok((saved.ledger.unwrap_or_default(), state))
        })
    }
}

fn save(
    series: &Series,
    header: &impl Message,
    arrays: &[u8],
    keep: Option<u64>,
) -> Result<(), Error> {
    let head =
        [&MAGIC[..], &FORMAT.to_le_bytes(), &header.encode_length_delimited_to_vec()].concat();
    let extra = Buffer::concat(&[&head, arrays]).map_err(no_buffer)?;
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
    let (format, mut rest) = extra
        .strip_prefix(MAGIC)
        .and_then(<[u8]>::split_first_chunk)
        .ok_or_else(|| corrupt("is not a federation's"))?;
    if u32::from_le_bytes(*format) != FORMAT {
        return Err(corrupt("is of a newer format; upgrade Shardwell"));
    }
    let header = M::decode_length_delimited(&mut rest).map_err(|_| corrupt("is damaged"))?;
    take(header, rest)
}
