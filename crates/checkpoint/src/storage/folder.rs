//! A folder, on a local or a shared file system.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use shardwell_model::ErrorKind;
use tempfile::TempPath;

use super::{Attempt, Backend, Fault, Listing, Upload};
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
            match metadata.is_dir() {
                true => listing.folders.push(name),
                false => listing.files.push((name, metadata.len())),
            }
        }
        Ok(listing)
    }

    fn make_folder(&self, folder: &str) -> Attempt<()> {
        let path = self.path(folder)?;
        let new: Vec<_> = path.ancestors().take_while(|it| !it.exists()).collect();
        fs::create_dir_all(&path)?;
        Ok(new.into_iter().try_for_each(sync_parent)?)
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

    fn commit(&self, draft: &str, file: &str, bytes: &[u8]) -> Attempt<()> {
        let mut upload = self.create(draft)?;
        upload.write(bytes).and_then(|()| upload.finish())?;
        let path = self.path(file)?;
        let draft = TempPath::try_from_path(self.path(draft)?)?;
        draft.persist_noclobber(&path).map_err(|failed| failed.error)?;
        sync_parent(&path)
            .map_err(|error| Fault::Other(ErrorKind::OutcomeUnknown, error.to_string()))
    }

    fn delete(&self, file: &str) -> Attempt<()> {
        let path = self.path(file)?;
        fs::remove_file(&path)?;
        // A manifest must be gone for good before its data goes.
        Ok(if file.contains('/') { Ok(()) } else { sync_parent(&path) }?)
    }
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
