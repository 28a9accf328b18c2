//! The federations that are open, as they are kept through a restart. Each has its settings and,
//! unless it names a checkpoint, its last round and its clients. Every call blocks.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use prost::Message;
use shardwell_model::Error;
use shardwell_wal::replace_file;
use shardwell_wire::federated::Settings;
use shardwell_wire::transport::participant::tag_of;
use xxhash_rust::xxh3::xxh3_64;

use super::store::FederationStore;
use crate::coordinator::files::Files;

/// It is followed by a checksum, and then the settings.
const MAGIC: &[u8] = b"SHWLOPN1";

#[derive(Clone)]
pub(super) enum Register {
    /// In the coordinator's data folder, with a folder for each.
    Folder(PathBuf),
    /// In slot 0, for a coordinator that may have another disk or machine next time.
    Replicated(Arc<Files>),
}

fn id(name: &str) -> String {
    format!("{:016x}", tag_of(name))
}

/// How the names of a federation's files in slot 0 begin.
fn prefix(tag: u64) -> String {
    format!("federations/{tag:016x}/")
}

fn settings_file(tag: u64) -> String {
    format!("{}settings", prefix(tag))
}

/// One step removes all its files, so none is ever without the others.
fn remove_files(files: &Files, tag: u64) -> Result<(), Error> {
    files.remove(&prefix(tag))?;
    files.note_federation(tag, false)
}

fn failed(folder: &Path) -> impl Fn(io::Error) -> Error {
    move |error| Error::unavailable(format!("cannot keep it in {folder:?}: {error}"))
}

impl Register {
    /// For a federation that names no checkpoint.
    pub(super) fn store_of(&self, name: &str) -> Result<FederationStore, Error> {
        match self {
            Self::Folder(root) => FederationStore::in_data_folder(&root.join(id(name))),
            Self::Replicated(files) => {
                Ok(FederationStore::replicated(files, &prefix(tag_of(name))))
            }
        }
    }

    pub(super) fn put(&self, settings: &Settings) -> Result<(), Error> {
        let bytes = settings.encode_to_vec();
        let file = [MAGIC, &xxh3_64(&bytes).to_le_bytes(), &bytes].concat();
        let Settings { name, .. } = settings;
        match self {
            Self::Folder(root) => {
                replace_file(&root.join(id(name)).join("settings"), &file).map_err(failed(root))
            }
            Self::Replicated(files) => {
                files.note_federation(tag_of(name), true)?;
                files.write(&settings_file(tag_of(name)), &file)
            }
        }
    }

    pub(super) fn has(&self, name: &str) -> Result<bool, Error> {
        match self {
            Self::Folder(root) => Ok(root.join(id(name)).join("settings").exists()),
            Self::Replicated(files) => Ok(files.read(&settings_file(tag_of(name)))?.is_some()),
        }
    }

    /// The settings go first, since without them the rest counts for nothing.
    pub(super) fn remove(&self, name: &str) -> Result<(), Error> {
        match self {
            Self::Folder(root) => remove_folder(&root.join(id(name))).map_err(failed(root)),
            Self::Replicated(files) => remove_files(files, tag_of(name)),
        }
    }

    pub(super) fn list(&self) -> Result<Vec<Result<Settings, Error>>, Error> {
        match self {
            Self::Folder(root) => {
                let folders = fs::read_dir(root).into_iter().flatten().flatten();
                let files = folders.map(|folder| folder.path().join("settings"));
                let read = |file: PathBuf| {
                    let place = format!("{file:?}");
                    decode(&place, &fs::read(&file).map_err(|it| Error::corrupt(&place, it))?)
                };
                Ok(files.filter(|file| file.exists()).map(read).collect())
            }
            Self::Replicated(files) => {
                let mut all = Vec::new();
                for tag in files.federations() {
                    let name = settings_file(tag);
                    match files.read(&name)? {
                        Some(bytes) => all.push(decode(&name, &bytes)),
                        // Its opening or closing was cut short, or slot 0 has been given up.
                        None => remove_files(files, tag)?,
                    }
                }
                Ok(all)
            }
        }
    }
}

fn remove_folder(folder: &Path) -> io::Result<()> {
    if folder.join("settings").exists() {
        fs::remove_file(folder.join("settings"))?;
        fs::File::open(folder)?.sync_all()?;
    }
    if folder.exists() { fs::remove_dir_all(folder) } else { Ok(()) }
}

fn decode(place: &str, bytes: &[u8]) -> Result<Settings, Error> {
    let parts = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let sound = parts.filter(|(checksum, rest)| u64::from_le_bytes(**checksum) == xxh3_64(rest));
    let settings = sound.and_then(|(_, rest)| Settings::decode(rest).ok());
    settings.ok_or_else(|| Error::corrupt(place, "it is damaged"))
}
