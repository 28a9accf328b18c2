//! A folder, on a local or a shared file system.

use std::fs::{self, File, TryLockError};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use shardwell_model::ErrorKind;
use tempfile::TempPath;

use super::{Attempt, Backend, Claim, Fault, Listed, Listing, Upload};
use crate::{Access, Location};

/// After each stretch of this size, the disk is told to start on it.
const STRETCH_BYTES: u64 = 8 << 20;
/// At most this much is not yet durable, so that no single wait is long enough to look like a stall.
const UNSYNCED_BYTES: u64 = 256 << 20;

impl From<io::Error> for Fault {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::*;
        let reason = match error.kind() {
            NotFound => return Self::Missing,
            AlreadyExists => return Self::Exists,
            PermissionDenied | ReadOnlyFilesystem => ErrorKind::Unauthorized,
            NotADirectory | IsADirectory | InvalidFilename => ErrorKind::InvalidInput,
            UnexpectedEof => ErrorKind::Corrupt,
            _ => ErrorKind::Unavailable,
        };
        Self::Other(reason, error.to_string())
    }
}

#[derive(Clone)]
pub(super) struct Folder {
    pub(super) path: PathBuf,
    pub(super) access: Access,
}

impl Folder {
    /// Each path is checked, since any file may be a link.
    fn path(&self, relative: &str) -> Attempt<PathBuf> {
        let path = self.path.join(relative);
        self.access.check(&Location::Folder(path.clone())).map_err(Fault::Refused)?;
        Ok(path)
    }
}

/// Makes a file's name durable.
fn sync_parent(path: &Path) -> io::Result<()> {
    match File::open(path.parent().unwrap_or(path)).and_then(|folder| folder.sync_all()) {
        // Some network file systems cannot sync a folder, and have no need to.
        Err(error)
            if matches!(error.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) =>
        {
            Ok(())
        }
        synced => synced,
    }
}

impl Backend for Folder {
    fn list(&self, folder: &str) -> Attempt<Listing> {
        let mut listing = Listing::default();
        for entry in fs::read_dir(self.path(folder)?)? {
            let entry = entry?;
            let (Ok(name), Ok(metadata)) = (entry.file_name().into_string(), entry.metadata())
            else {
                continue;
            };
            if metadata.is_dir() {
                listing.folders.push(name);
                continue;
            }
            // Unlike the time of modification, no program can set this one back.
            let changed_micros = (metadata.ctime() as u64)
                .wrapping_mul(1_000_000)
                .wrapping_add(metadata.ctime_nsec() as u64 / 1000);
            listing.files.push(Listed {
                name,
                bytes: metadata.len(),
                changed_micros,
                version: None,
            });
        }
        Ok(listing)
    }

    fn claim(&self, draft: &str) -> Attempt<Option<Box<dyn Claim>>> {
        let path = self.path(draft)?;
        let folder = path.parent().expect("a draft is in a folder");
        let new: Vec<_> = folder.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
        fs::create_dir_all(folder)?;
        let file = match File::create_new(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        // Where the file system has no locks, nobody else gets one either, and so the folder stays.
        if matches!(file.try_lock(), Err(TryLockError::WouldBlock)) || !path.try_exists()? {
            return Ok(None);
        }
        new.into_iter().try_for_each(sync_parent)?;
        let path = TempPath::try_from_path(&path)?;
        Ok(Some(Box::new(LockedDraft { folder: self.clone(), file, path })))
    }

    /// Without its draft a save cannot commit, so a lock that other machines do not see can fail a
    /// save, but not damage a checkpoint.
    fn break_dead_claim(&self, draft: &str, _: &Listing) -> Attempt<bool> {
        // NFS locks only a file that is open for writing.
        let file = match File::options().read(true).write(true).open(self.path(draft)?) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(true),
            file => file?,
        };
        if file.try_lock().is_err() {
            return Ok(false);
        }
        self.delete(draft).map(|()| true)
    }

    fn has_folder(&self, folder: &str) -> Attempt<()> {
        Ok(fs::read_dir(self.path(folder)?).map(drop)?)
    }

    fn remove_folder(&self, folder: &str) {
        let _ = self.path(folder).map(fs::remove_dir);
    }

    fn size(&self, file: &str) -> Attempt<u64> {
        match fs::metadata(self.path(file)?)? {
            metadata if metadata.is_file() => Ok(metadata.len()),
            // Opening a pipe would wait for ever.
            _ => Err(Fault::Other(ErrorKind::Corrupt, "it is not a plain file".into())),
        }
    }

    fn read(&self, file: &str, offset: u64, out: &mut [u8]) -> Attempt<()> {
        Ok(File::open(self.path(file)?)?.read_exact_at(out, offset)?)
    }

    fn create(&self, file: &str) -> Attempt<Box<dyn Upload>> {
        let path = self.path(file)?;
        let file = BufWriter::with_capacity(64 << 10, File::create_new(&path)?);
        Ok(Box::new(Writing { path, file, written: 0 }))
    }

    fn delete(&self, file: &str) -> Attempt<()> {
        let path = self.path(file)?;
        match fs::remove_file(&path) {
            // NFS says so too when it has sent the request twice.
            Err(error) if error.kind() == io::ErrorKind::NotFound => {}
            removed => removed?,
        }
        // A manifest must be gone for good before its data goes.
        Ok(if file.contains('/') { Ok(()) } else { sync_parent(&path) }?)
    }
}

/// The file that becomes the manifest. Its lock ends with its process.
struct LockedDraft {
    folder: Folder,
    file: File,
    path: TempPath,
}

impl Claim for LockedDraft {
    fn commit(mut self: Box<Self>, name: &str, bytes: &[u8]) -> Attempt<()> {
        self.file.write_all(bytes)?;
        self.file.sync_all()?;
        let path = self.folder.path(name)?;
        let doubt = |error: io::Error| Fault::Other(ErrorKind::OutcomeUnknown, error.to_string());
        // Over NFS, a link whose reply was lost is made again, and fails because it has succeeded.
        if let Err(failed) = self.path.persist_noclobber(&path) {
            match holds(&path, bytes) {
                Ok(true) => {}
                Ok(false) => return Err(Fault::Exists),
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(doubt(error)),
                Err(_) => {
                    return Err(Fault::Other(ErrorKind::Unavailable, failed.error.to_string()));
                }
            }
        }
        sync_parent(&path).map_err(doubt)
    }
}

fn holds(path: &Path, bytes: &[u8]) -> io::Result<bool> {
    Ok(fs::metadata(path)?.len() == bytes.len() as u64 && fs::read(path)? == bytes)
}

struct Writing {
    path: PathBuf,
    file: BufWriter<File>,
    written: u64,
}

impl Writing {
    /// Starts writing what is dirty and frees what is clean, so that the disk works while rows are
    /// copied, and the page cache does not count against the server's cgroup.
    fn shed_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = rustix::fs::fadvise(self.file.get_ref(), 0, None, rustix::fs::Advice::DontNeed);
    }
}

impl Upload for Writing {
    fn write(&mut self, bytes: &[u8]) -> Attempt<()> {
        self.file.write_all(bytes)?;
        let before = self.written;
        self.written += bytes.len() as u64;
        let passed = |step| before / step != self.written / step;
        if passed(UNSYNCED_BYTES) {
            self.file.get_ref().sync_data()?;
        }
        if passed(STRETCH_BYTES) {
            self.shed_pages();
        }
        Ok(())
    }

    fn finish(&mut self) -> Attempt<()> {
        self.file.flush()?;
        self.file.get_ref().sync_all()?;
        self.shed_pages();
        Ok(sync_parent(&self.path)?)
    }
}
