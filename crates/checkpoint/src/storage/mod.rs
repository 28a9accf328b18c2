//! Files under one location: in a folder, or in an object store.

mod bucket;
mod folder;

use std::sync::Arc;

use shardwell_model::{Error, ErrorKind};

use self::bucket::Bucket;
use self::folder::Folder;
use crate::{Access, Location, Meter, Result};

/// A backend's error, which does not name the file yet.
#[derive(Debug)]
enum Fault {
    Missing,
    Exists,
    Refused(Error),
    Other(ErrorKind, String),
}

type Attempt<T> = std::result::Result<T, Fault>;

#[derive(Hash)]
pub(crate) struct Listed {
    pub(crate) name: String,
    pub(crate) bytes: u64,
    /// When it last changed, by the storage's clock.
    changed_micros: u64,
    /// An object's entity tag.
    version: Option<String>,
}

#[derive(Default)]
pub(crate) struct Listing {
    pub(crate) files: Vec<Listed>,
    pub(crate) folders: Vec<String>,
}

/// Paths are relative to the location, with "" for itself.
trait Backend: Send + Sync {
    fn list(&self, folder: &str) -> Attempt<Listing>;
    /// Makes a folder with the file `draft`, which shows others that a save is under way there.
    /// Returns `None` if another save took the new folder for a leftover first.
    fn claim(&self, draft: &str) -> Attempt<Option<Box<dyn Claim>>>;
    /// Returns whether the save that claimed `draft` is dead, and cannot commit from now on.
    /// `listing` is an earlier one of its folder.
    fn break_dead_claim(&self, draft: &str, listing: &Listing) -> Attempt<bool>;
    fn has_folder(&self, folder: &str) -> Attempt<()>;
    /// Leaves the folder alone unless it is empty.
    fn remove_folder(&self, folder: &str);
    fn size(&self, file: &str) -> Attempt<u64>;
    fn read(&self, file: &str, offset: u64, out: &mut [u8]) -> Attempt<()>;
    fn create(&self, file: &str) -> Attempt<Box<dyn Upload>>;
    fn delete(&self, file: &str) -> Attempt<()>;
}

trait Claim: Send {
    /// Gives a file all its bytes at once and durably, unless the name is taken.
    fn commit(self: Box<Self>, file: &str, bytes: &[u8]) -> Attempt<()>;
}

trait Upload: Send {
    fn write(&mut self, bytes: &[u8]) -> Attempt<()>;
    /// Returns once the file is durable.
    fn finish(&mut self) -> Attempt<()>;
}

/// Clones share the connections. Every byte that moves is counted on the meter.
#[derive(Clone)]
pub struct Storage {
    location: Location,
    backend: Arc<dyn Backend>,
    meter: Arc<Meter>,
}

impl Storage {
    /// Checks the URL and the access to it, but reads and writes nothing.
    pub fn open(url: &str, access: &Access, meter: Arc<Meter>) -> Result<Self> {
        let location = Location::parse(url)?;
        access.check(&location)?;
        let backend: Arc<dyn Backend> = match &location {
            Location::Folder(path) => {
                Arc::new(Folder { path: path.clone(), access: access.clone() })
            }
            Location::Bucket { cloud, name, prefix } => {
                let bucket = Bucket::new(*cloud, name, prefix.clone(), meter.clone());
                Arc::new(
                    bucket
                        .map_err(|why| Error::invalid(format!("cannot use {location}: {why}")))?,
                )
            }
        };
        Ok(Self { location, backend, meter })
    }

    pub fn location(&self) -> &Location {
        &self.location
    }

    pub fn meter(&self) -> &Meter {
        &self.meter
    }

    /// The path as an error should name it.
    pub(crate) fn describe(&self, path: &str) -> String {
        format!("{}/{path}", self.location).trim_end_matches('/').into()
    }

    pub(crate) fn corrupt(&self, path: &str, why: impl std::fmt::Display) -> Error {
        Error::corrupt(self.describe(path), why)
    }

    /// `None` if there is no such folder.
    pub(crate) fn list(&self, folder: &str) -> Result<Option<Listing>> {
        match self.backend.list(folder) {
            Err(Fault::Missing) => Ok(None),
            listed => self.told("list", folder, listed).map(Some),
        }
    }

    /// See [`Backend::claim`].
    pub(crate) fn claim(&self, draft: &str) -> Result<Option<ClaimedFolder>> {
        let claim = self.told("create", draft, self.backend.claim(draft))?;
        Ok(claim.map(|claim| ClaimedFolder { storage: self.clone(), claim }))
    }

    /// See [`Backend::break_dead_claim`].
    pub(crate) fn break_dead_claim(&self, draft: &str, listing: &Listing) -> Result<bool> {
        self.told("delete", draft, self.backend.break_dead_claim(draft, listing))
    }

    /// Checks that this machine sees a folder that another has made.
    pub fn check_shared(&self, folder: &str) -> Result<()> {
        match self.backend.has_folder(folder) {
            Err(Fault::Missing) => Err(Error::invalid(format!(
                "its {} is not the coordinator's; checkpoints need a file system that all \
                 servers share, or an object store",
                self.location
            ))),
            seen => self.told("read", folder, seen),
        }
    }

    pub(crate) fn remove_folder(&self, folder: &str) {
        self.backend.remove_folder(folder);
    }

    pub(crate) fn size(&self, file: &str) -> Result<u64> {
        self.told("read", file, self.backend.size(file))
    }

    pub(crate) fn exists(&self, file: &str) -> Result<bool> {
        match self.backend.size(file) {
            Err(Fault::Missing) => Ok(false),
            size => self.told("read", file, size).map(|_| true),
        }
    }

    pub(crate) fn check_size(&self, file: &str, expected: u64) -> Result<()> {
        match self.size(file)? {
            size if size == expected => Ok(()),
            size => Err(self.corrupt(file, format!("it has {size} bytes, not {expected}"))),
        }
    }

    pub(crate) fn read(&self, file: &str, offset: u64, out: &mut [u8]) -> Result<()> {
        const PIECE_BYTES: usize = 8 << 20;
        for (offset, out) in (offset..).step_by(PIECE_BYTES).zip(out.chunks_mut(PIECE_BYTES)) {
            self.told("read", file, self.backend.read(file, offset, out))?;
            self.meter.advance(out.len() as u64)?;
        }
        Ok(())
    }

    /// The file's folder must exist.
    pub(crate) fn create(&self, file: String) -> Result<NewFile> {
        let upload = self.told("write", &file, self.backend.create(&file))?;
        Ok(NewFile { storage: self.clone(), file, upload })
    }

    pub(crate) fn delete(&self, file: &str) -> Result<()> {
        match self.backend.delete(file) {
            Err(Fault::Missing) => Ok(()),
            done => self.told("delete", file, done),
        }
    }

    fn told<T>(&self, verb: &str, path: &str, attempt: Attempt<T>) -> Result<T> {
        let cannot = |reason, why: &str| {
            Error::new(reason, format!("cannot {verb} {}: {why}", self.describe(path)))
        };
        let value = attempt.map_err(|fault| match fault {
            Fault::Missing if verb == "read" => self.corrupt(path, "the file is missing"),
            Fault::Missing => cannot(ErrorKind::NotFound, "its folder or bucket does not exist"),
            Fault::Exists => cannot(ErrorKind::InvalidInput, "something else has that name"),
            Fault::Refused(error) => error,
            Fault::Other(reason, why) => cannot(reason, &why),
        })?;
        self.meter.beat();
        Ok(value)
    }
}

/// While it lives, no other save takes the folder for a leftover.
pub(crate) struct ClaimedFolder {
    storage: Storage,
    claim: Box<dyn Claim>,
}

impl ClaimedFolder {
    /// Writes the file that makes the folder a checkpoint. Returns whether its name was free.
    pub(crate) fn commit(self, file: &str, bytes: &[u8]) -> Result<bool> {
        match self.claim.commit(file, bytes) {
            Err(Fault::Exists) => Ok(false),
            done => self.storage.told("write", file, done).map(|()| true),
        }
    }
}

pub(crate) struct NewFile {
    storage: Storage,
    file: String,
    upload: Box<dyn Upload>,
}

impl NewFile {
    pub(crate) fn write(&mut self, bytes: &[u8]) -> Result<()> {
        for piece in bytes.chunks(4 << 20) {
            self.storage.told("write", &self.file, self.upload.write(piece))?;
            self.storage.meter.advance(piece.len() as u64)?;
        }
        Ok(())
    }

    pub(crate) fn finish(mut self) -> Result<()> {
        self.storage.told("write", &self.file, self.upload.finish())
    }
}
