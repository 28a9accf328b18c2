//! The federations that are open, as a coordinator's data folder holds them. Each has a folder with
//! its settings and, unless it names a checkpoint, its last round and its clients. Every call blocks.

use std::path::{Path, PathBuf};
use std::{fs, io};

use prost::Message;
use shardwell_model::Error;
use shardwell_wal::replace_file;
use shardwell_wire::federated::Settings;
use shardwell_wire::transport::participant::tag_of;
use xxhash_rust::xxh3::xxh3_64;

/// It is followed by a checksum, and then the settings.
const MAGIC: &[u8] = b"SHWLOPN1";

pub(super) struct Register<'a>(pub(super) &'a Path);

impl Register<'_> {
    pub(super) fn folder_of(&self, name: &str) -> PathBuf {
        self.0.join(format!("{:016x}", tag_of(name)))
    }

    fn failed(&self, error: io::Error) -> Error {
        Error::unavailable(format!("cannot keep it in {:?}: {error}", self.0))
    }

    pub(super) fn put(&self, settings: &Settings) -> Result<(), Error> {
        let bytes = settings.encode_to_vec();
        let file = [MAGIC, &xxh3_64(&bytes).to_le_bytes(), &bytes].concat();
        replace_file(&self.folder_of(&settings.name).join("settings"), &file)
            .map_err(|error| self.failed(error))
    }

    pub(super) fn has(&self, name: &str) -> bool {
        self.folder_of(name).join("settings").exists()
    }

    /// The settings go first, since without them the rest counts for nothing.
    pub(super) fn remove(&self, name: &str) -> Result<(), Error> {
        let folder = self.folder_of(name);
        let remove = || {
            if self.has(name) {
                fs::remove_file(folder.join("settings"))?;
                fs::File::open(&folder)?.sync_all()?;
            }
            if folder.exists() { fs::remove_dir_all(&folder) } else { Ok(()) }
        };
        remove().map_err(|error| self.failed(error))
    }

    pub(super) fn list(&self) -> Vec<Result<Settings, Error>> {
        let folders = fs::read_dir(self.0).into_iter().flatten().flatten();
        let files = folders.map(|folder| folder.path().join("settings"));
        files.filter(|file| file.exists()).map(|file| read(&file)).collect()
    }
}

fn read(file: &Path) -> Result<Settings, Error> {
    let bytes = fs::read(file).map_err(|error| Error::corrupt(format_args!("{file:?}"), error))?;
    let parts = bytes.strip_prefix(MAGIC).and_then(<[u8]>::split_first_chunk);
    let sound = parts.filter(|(checksum, rest)| u64::from_le_bytes(**checksum) == xxh3_64(rest));
    let settings = sound.and_then(|(_, rest)| Settings::decode(rest).ok());
    settings.ok_or_else(|| Error::corrupt(format_args!("{file:?}"), "it is damaged"))
}
