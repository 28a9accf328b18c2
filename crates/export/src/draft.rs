//! Where exports go. A file appears whole or not at all, and never changes under its readers.

use std::fmt::{Display, Write};
use std::fs::{File, Metadata, Permissions};
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use shardwell_model::Error;
use tempfile::{NamedTempFile, TempPath};
use xxhash_rust::xxh3::xxh3_64;

use crate::Result;

/// With a hash and the extension, this is within what file systems allow.
const MOST_STEM_BYTES: usize = 200;

/// The file for a table in a folder of exports. No two tables get the same, and none is hidden.
pub fn file_name(table: &str) -> String {
    let mut stem = String::new();
    for (at, letter) in table.char_indices() {
        if stem.len() > MOST_STEM_BYTES {
            return format!("{stem}+{:016x}.safetensors", xxh3_64(table.as_bytes()));
        }
        if letter.is_alphanumeric() || letter == '_' || (at > 0 && ".-".contains(letter)) {
            stem.push(letter);
        } else {
            for byte in letter.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(stem, "%{byte:02X}");
            }
        }
    }
    stem + ".safetensors"
}

fn cannot_write(out: &Path, why: impl Display) -> Error {
    Error::unavailable(format!("cannot write {out:?}: {why}"))
}

/// A file that is being written under another name. It goes when this is dropped.
pub struct Draft {
    file: NamedTempFile,
    out: PathBuf,
}

impl Draft {
    pub fn new(out: &Path) -> Result<Self> {
        if out.is_dir() {
            return Err(cannot_write(out, "it is a folder"));
        }
        let folder = out.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."));
        let mut builder = tempfile::Builder::new();
        let file = builder.permissions(Permissions::from_mode(0o666)).tempfile_in(folder);
        Ok(Self { file: file.map_err(|error| cannot_write(out, error))?, out: out.into() })
    }

    pub fn file(&self) -> &File {
        self.file.as_file()
    }

    pub(crate) fn folder(&self) -> &Path {
        self.file.path().parent().expect("it was made in a folder")
    }

    /// Makes an error say which file could not be written.
    pub fn named<T>(&self, result: Result<T, impl Display>) -> Result<T> {
        result.map_err(|error| cannot_write(&self.out, error))
    }

    pub fn write_at(&self, bytes: &[u8], offset: usize) -> Result<()> {
        self.named(self.file().write_all_at(bytes, offset as u64))
    }

    /// Syncs and closes it.
    pub fn finish(self) -> Result<Finished> {
        self.named(self.file().sync_all())?;
        let written = self.named(self.file().metadata())?;
        Ok(Finished { path: self.file.into_temp_path(), written, out: self.out })
    }
}

/// A whole file that has yet to take its name. It goes when this is dropped.
#[must_use]
pub struct Finished {
    path: TempPath,
    written: Metadata,
    out: PathBuf,
}

impl Finished {
    pub fn publish(self) -> Result<()> {
        let Self { path, written, out } = self;
        let is_written = |it: Metadata| (it.dev(), it.ino()) == (written.dev(), written.ino());
        match path.persist(&out) {
            // Over NFS, a rename whose reply was lost is made again, and fails because it has succeeded.
            Err(_) if out.metadata().is_ok_and(is_written) => Ok(()),
            renamed => renamed.map_err(|error| cannot_write(&out, error)),
        }
    }
}
